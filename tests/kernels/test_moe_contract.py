"""Routing, and every backend's experts, against float64."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import QuantizedWeight, fused_experts, route
from pallas_kernels.moe.tiles import plan_tiles
from tests.kernels.oracle import E2M1
from tests.kernels.test_lowering import assert_lowers
from tests.kernels.test_matmul_contract import TOLERANCE, weights
from tests.models import exhaustive

pytestmark = pytest.mark.slow


def matrices(format, shape, dtype):
    """The weight, and the real matrices that it stands for."""
    rows, inputs, rng = int(np.prod(shape[:-1])), shape[-1], np.random.default_rng(shape[-1])
    if format == "mxfp4":
        codes, scales = (
            rng.integers(0, 16, (rows, inputs)),
            rng.integers(119, 123, (inputs // 32, rows)),
        )
        real = np.r_[E2M1, -E2M1][codes] * np.repeat(2.0 ** (scales.T - 127), 32, axis=1)
        packed = (codes[:, ::2] + 16 * codes[:, 1::2]).astype(np.uint8).view("<u2")
        weight = QuantizedWeight(packed, scales.astype(np.uint8))
    else:
        weight, real = weights(format, rows, inputs, jnp.dtype(dtype))
    if format == "plain":
        return weight.reshape(shape), real.reshape(shape)
    scales, zeros = jax.tree.map(
        lambda x: x.reshape(*x.shape[:-1], *shape[:-1]), (weight.scales, weight.zeros)
    )
    values = weight.values.reshape(*shape[:-1], -1)
    return dataclasses.replace(weight, values=values, scales=scales, zeros=zeros), real.reshape(
        shape
    )


def check(
    backend, chosen, count=4, hidden=128, width=128, format="plain", dtype="bfloat16", oss=False
):
    rng, chosen = np.random.default_rng(0), np.asarray(chosen)
    x, shares = (
        rng.normal(0, 4, (len(chosen), hidden)).astype(jnp.dtype(dtype)),
        rng.random(chosen.shape, "f"),
    )
    gate_up, first = matrices(format, (count, 2, width, hidden), dtype)
    down, second = matrices(format, (count, hidden, width), dtype)
    biases = [oss * rng.normal(0, 0.1, m.shape[:-1]).astype(np.float32) for m in (first, second)]
    options = (
        {"gate_up_bias": biases[0], "down_bias": biases[1], "swiglu_limit": 0.7} if oss else {}
    )
    if format == "plain":  # an expert that is not in use is not read
        gate_up[np.setdiff1d(range(count), chosen)] = np.nan
    found = fused_experts(x, gate_up, down, shares, chosen, backend=backend, **options)

    expected = np.zeros(x.shape)
    for expert in range(count):
        tokens, places = np.nonzero(chosen == expert)
        gate, up = (
            x[tokens].astype(float) @ first[expert].swapaxes(1, 2) + biases[0][expert, :, None]
        )
        if oss:
            gate, up = np.minimum(gate, 0.7), up.clip(-0.7, 0.7) + 1
        y = gate / (1 + np.exp(-gate * (1.702 if oss else 1))) * up @ second[expert].T
        np.add.at(expected, tokens, (y + biases[1][expert]) * shares[tokens, places, None])
    errors = np.linalg.norm(np.asarray(found, float) - expected, axis=1)
    assert found.dtype == x.dtype
    assert (errors <= TOLERANCE[dtype] * np.linalg.norm(expected, axis=1)).all()


def at_random(tokens, count, k):
    return np.random.default_rng(0).random((tokens, count)).argsort()[:, :k]


CHOICES = {
    "an empty expert, and others' experts": [[0, 3], [3, 4], [-1, 2], [7, 9], [2, 0]],
    "all on one": [[2]] * 70,
    "one token": [[3, 5, 1]],
    "many rows": at_random(150, 4, 2),
}


@pytest.mark.parametrize("chosen", CHOICES.values(), ids=CHOICES)
def test_choices(backend, chosen):
    check(backend, chosen, hidden=640, width=64)


@pytest.mark.parametrize(
    ("format", "dtype"),
    [
        ("int4", "bfloat16"),
        ("fp8", "float16"),
        ("fp8 in groups", "bfloat16"),
        ("symmetric int4", "float16"),
        ("mxfp4", "float16"),
    ],
)
@pytest.mark.interpreted(2)
def test_formats(backend, format, dtype):
    check(backend, at_random(5, 2, 1), 2, format=format, dtype=dtype)


def test_gpt_oss(backend):
    check(backend, at_random(5, 2, 2), 2, 192, 64, "mxfp4", oss=True)


def test_float32_of_any_size_and_order():
    check("xla", at_random(9, 4, 2), hidden=20, width=12, dtype="float32", oss=True)
    check("xla", at_random(9, 4, 2), format="ordered int4", dtype="float32")


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["plain", "fp8", "int4", "mxfp4"])
@pytest.mark.parametrize("tokens", [1, 8, 64, 2048])
def test_qwen3_shapes(tokens, format):
    check("mosaic", at_random(tokens, 32, 8), 32, 2048, 768, format)


def test_gradients():
    rng, chosen = np.random.default_rng(0), at_random(11, 3, 2)
    arrays = [
        rng.normal(size=shape).astype("f") for shape in ((11, 6), (3, 2, 5, 6), (3, 6, 5), (11, 2))
    ]

    def dense(x, gate_up, down, shares):
        gate, up = jnp.einsum("th,tkgwh->gtkw", x, gate_up[chosen])
        return jnp.einsum("tkw,tkhw,tk->th", jax.nn.silu(gate) * up, down[chosen], shares)

    found, expected = (
        jax.jit(jax.grad(lambda arrays, f=f: jnp.square(f(*arrays)).sum()))(arrays)
        for f in (functools.partial(fused_experts, experts=chosen, backend="xla"), dense)
    )
    for a, b in zip(found, expected, strict=True):
        assert np.linalg.norm(a - b) < 1e-5 * np.linalg.norm(b)


def check_gradients(backend, chosen, count=4, hidden=128, width=64, format="plain", oss=False):
    """Against JAX's own of the dense formula, in float64."""
    rng, chosen, plain = np.random.default_rng(0), np.asarray(chosen), format == "plain"
    x, d_out = rng.normal(0, 4, (2, len(chosen), hidden)).astype(jnp.bfloat16)
    gate_up, first = matrices(format, (count, 2, width, hidden), "bfloat16")
    down, second = matrices(format, (count, hidden, width), "bfloat16")
    arrays = {"x": x, "weights": rng.random(chosen.shape, "f")}
    if oss:
        arrays["gate_up_bias"] = rng.normal(0, 0.1, first.shape[:-1]).astype("f")
        arrays["down_bias"] = rng.normal(0, 1, second.shape[:-1]).astype("f")
    arrays |= {"gate_up": gate_up, "down": down} if plain else {}

    def fused(arrays):
        options = {"experts": chosen, "swiglu_limit": 1e3 if oss else None, "backend": backend}
        return fused_experts(**{"gate_up": gate_up, "down": down} | arrays | options)

    def dense(arrays):
        sums = jnp.einsum("th,egwh->tegw", arrays["x"], arrays.get("gate_up", first))
        gate, up = jnp.moveaxis(sums + arrays.get("gate_up_bias", 0), 2, 0)
        gated = gate * jax.nn.sigmoid(gate * (1.702 if oss else 1)) * (up + oss)
        y = jnp.einsum("tew,ehw->teh", gated, arrays.get("down", second))
        shares = (arrays["weights"][..., None] * (chosen[..., None] == np.arange(count))).sum(1)
        return jnp.einsum("teh,te->th", y + arrays.get("down_bias", 0), shares)

    def pulled(function, arrays, d_out):
        out, pull = jax.vjp(function, arrays)
        return out, pull(d_out)

    pulled = jax.jit(pulled, static_argnums=0)
    found = jax.device_get(pulled(fused, arrays, d_out))
    with jax.enable_x64():
        exact = jax.device_get(pulled(dense, *jax.tree.map(np.float64, (arrays, d_out))))
    for a, b in zip(*map(jax.tree.leaves, (found, exact)), strict=True):
        assert np.linalg.norm(np.float64(a) - b) <= TOLERANCE["bfloat16"] * np.linalg.norm(b)


@pytest.mark.parametrize(
    "options",
    [
        {"chosen": CHOICES["an empty expert, and others' experts"], "oss": True},
        {"chosen": CHOICES["many rows"]},
        {"chosen": CHOICES["one token"], "hidden": 192},
        {"chosen": CHOICES["all on one"], "width": 128},
        {"chosen": at_random(5, 2, 2), "count": 2, "width": 128, "format": "int4"},
        {"chosen": at_random(5, 2, 2), "count": 2, "format": "mxfp4", "oss": True},
    ],
)
def test_gradients_in_bfloat16(backend, options):
    check_gradients(backend, **options)


@pytest.mark.gpu
def test_gradients_of_many_tokens():
    check_gradients("mosaic", at_random(2048, 9, 3), 8, 1024, 768)


@pytest.mark.parametrize("tokens", [8, exhaustive(512)])
def test_the_gradient_lowers_for_cuda(tokens):
    def loss(*arrays):
        return fused_experts(*arrays, at_random(tokens, 4, 2), backend="mosaic").sum(
            dtype="float32"
        )

    shapes = (tokens, 256), (4, 2, 192, 256), (4, 256, 192), (tokens, 2)
    arrays = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes)
    traced = jax.jit(jax.grad(loss, range(4))).trace(*arrays)
    assert "grouped_outer" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    ("tokens", "hidden", "width", "format"),
    [
        (1, 2048, 768, "plain"),
        (8192, 2048, 768, "plain"),
        (8, 2880, 2880, "mxfp4"),
        exhaustive(8192, 2880, 2880, "mxfp4"),
        exhaustive(64, 2048, 1408, "plain"),
        exhaustive(256, 2048, 768, "int4"),
        exhaustive(64, 2048, 768, "fp8"),
        exhaustive(2048, 7168, 2048, "fp8 in groups"),
    ],
)
def test_it_lowers_for_cuda(tokens, hidden, width, format):
    def weight(*shape):
        if format == "plain":
            return jnp.zeros(shape, "bfloat16")
        values = jnp.zeros(shape, "float8_e4m3fn")
        if "4" in format:
            values = jnp.zeros((*shape[:-1], shape[-1] // 4), "uint16")
        groups = {"fp8": (), "mxfp4": (shape[-1] // 32,)}.get(format, (shape[-1] // 128,))
        scales = jnp.zeros((*groups, *shape[:-1]), "uint8" if format == "mxfp4" else "float32")
        return QuantizedWeight(values, scales, scales.astype("uint8") if format == "int4" else None)

    def run():
        options = (
            {"down_bias": jnp.zeros((64, hidden)), "swiglu_limit": 7} if "mx" in format else {}
        )
        experts = weight(64, 2, width, hidden), weight(64, hidden, width)
        chosen = route(jnp.zeros((tokens, 64)), 8)
        x = jnp.zeros((tokens, hidden), "bfloat16")
        return fused_experts(x, *experts, *chosen, backend="mosaic", **options)

    assert_lowers(jax.jit(run).trace())


def test_routing():
    scores = np.array([[0.9, 0.1, 0.6, 0.5, 0.2, 0.3]], np.float32)
    logits = np.log(scores / (1 - scores))

    def routed(**options):
        shares, chosen = route(logits, 2, scoring="sigmoid", **options)
        return dict(zip(chosen[0].tolist(), shares[0].tolist(), strict=True))

    assert routed() == pytest.approx({0: 0.6, 2: 0.4})
    assert routed(num_groups=3, renormalize=False) == pytest.approx({0: 0.9, 1: 0.1})
    bias = np.array([0, 0, 0, 0, 0.5, 0.5], np.float32)
    assert routed(num_groups=3, bias=bias) == pytest.approx({5: 0.6, 4: 0.4})
    np.testing.assert_allclose(route(np.log(scores), 1, renormalize=False)[0], 0.9 / 2.6, rtol=1e-6)


@pytest.mark.parametrize("tokens", [1, 32, 100])
def test_routing_takes_the_first_of_equal_experts_in_a_batch_of_any_size(tokens):
    logits = np.random.default_rng(0).integers(-20, 20, (tokens, 128)).astype(np.float32) / 4
    logits[0] = np.tile([-0.0, 0.0], 64)
    shares, chosen = jax.jit(route, static_argnums=1)(logits, 8)
    np.testing.assert_array_equal(chosen, np.argsort(-logits, kind="stable")[:, :8])
    expected = np.exp(np.take_along_axis(logits, np.asarray(chosen), axis=1))
    np.testing.assert_allclose(shares, expected / expected.sum(axis=1, keepdims=True), rtol=1e-5)


def test_bad_arguments():
    x, gate_up, down = np.zeros((2, 8), "f"), np.zeros((3, 2, 4, 8), "f"), np.zeros((3, 8, 4), "f")
    chosen = np.zeros((2, 1), "f"), np.zeros((2, 1), int)
    for message, call in {
        "gate_up must be": lambda: fused_experts(x, down, down, *chosen),
        "one for each chosen": lambda: fused_experts(x, gate_up, down, x, chosen[1]),
        "down_bias": lambda: fused_experts(x, gate_up, down, *chosen, down_bias=x),
        "multiples of 64": lambda: fused_experts(x, gate_up, down, *chosen, backend="mosaic"),
        "cannot make 3 groups": lambda: route(x, 1, num_groups=3),
        "can use only 4": lambda: route(x, 5, num_groups=2),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_each_of_many_choices_has_a_row_of_its_own_in_a_tile_of_its_expert():
    chosen = np.random.default_rng(0).integers(-1, 7, (700, 3), np.int32)
    tiles, (tokens, _) = jax.device_get(plan_tiles(chosen, 7)), np.nonzero(chosen >= 0)
    rows = tiles.rows[chosen >= 0]
    assert len(set(rows)) == len(rows)
    np.testing.assert_array_equal(tiles.tokens.ravel()[rows], tokens)
    np.testing.assert_array_equal(tiles.experts[rows // tiles.tokens.shape[1]], chosen[chosen >= 0])
