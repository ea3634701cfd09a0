"""Every backend's matmuls, with every format of the weights, against float64."""

import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import Norm, QuantizedWeight, backends, matmul
from pallas_kernels.gemm import Fused, adapted_matmul, add_normed, last_outputs, support
from pallas_kernels.mosaic import launch
from tests.kernels.conftest import MOSAIC

FP8 = jnp.float8_e4m3fn
TOLERANCE = {"bfloat16": 0.01, "float16": 0.002, "float32": 1e-5}
STEPS = [
    (),
    ("norm", "bias"),
    ("norm", "gated", "gemma"),
    ("residual",),
    ("bias", "gated", "residual"),
]
LLAMA = [  # outputs, inputs and steps
    (6144, 4096, ("norm",)),
    (4096, 4096, ("residual",)),
    (28672, 4096, ("norm", "gated")),
    (4096, 14336, ("residual",)),
]
HEAD = np.broadcast_to(0, (128_256, 4096))


# The bits of a weight, the columns of a group, and what else the format has.
FORMATS = {
    "plain": (16, None),
    "fp8": (8, None),
    "int4": (4, 128, "zeros"),
    "w8a8": (8, None, "rounds"),
    "fp8 in groups": (8, 128),
    "symmetric int4": (4, 32),
    "ordered int4": (4, 64, "zeros", "order"),
}


def weights(format, outputs, inputs, dtype):
    """The weight, and the real matrix that it stands for."""
    rng, (bits, size, *extras) = np.random.default_rng(1), FORMATS[format]
    if bits == 16:
        matrix = np.asarray(rng.standard_normal((outputs, inputs), np.float32) / 64, dtype)
        return matrix, matrix.astype(np.float64)
    scales = rng.uniform(1, 3, (inputs // size, outputs) if size else outputs).astype(np.float32)
    zeros = rng.integers(0, 16, scales.shape, np.uint8) if "zeros" in extras else None

    def by_column(x):
        return np.repeat(x.T.astype(np.float64), size, axis=1) if size else x[:, None]

    if bits == 8:
        values = (rng.standard_normal((outputs, inputs), np.float32) * 64).astype(FP8)
        scales, matrix = scales / 2**13, values.astype(np.float64)
    else:
        codes = rng.integers(0, 16, (outputs, inputs), np.uint8)
        values = np.ascontiguousarray(codes[:, ::2] + 16 * codes[:, 1::2]).view("<u2")
        scales, matrix = scales / 2**10, codes - (8.0 if zeros is None else by_column(zeros))
    matrix *= by_column(scales)
    order = rng.permutation(inputs) if "order" in extras else None
    if order is not None:
        matrix[:, order] = matrix.copy()
    return QuantizedWeight(values, scales, zeros, order, "rounds" in extras), matrix


def problem(rows, outputs, inputs, steps=(), dtype="bfloat16", format="plain"):
    rng, dtype, gated = np.random.default_rng(0), jnp.dtype(dtype), "gated" in steps

    def normal(*shape, size=1):
        return np.asarray(rng.standard_normal(shape, np.float32) * size, dtype)

    x = normal(rows, inputs, size=rng.uniform(0.5, 2, (rows, 1)))
    options = {
        "norm": Norm(normal(inputs), 0.25, int("gemma" in steps)) if "norm" in steps else None,
        "activation": "gelu_tanh" if "gemma" in steps else "silu",
        "bias": normal(outputs, size=0.3) if "bias" in steps else None,
        "gated": gated,
        "residual": normal(rows, outputs // (1 + gated), size=0.3) if "residual" in steps else None,
    }
    return x, *weights(format, outputs, inputs, dtype), options


def oracle(x, weight, matrix, options):
    wide, norm = functools.partial(np.asarray, dtype=np.float64), options["norm"]
    y = wide(x)
    if norm:
        y = (
            y
            / np.sqrt((y * y).mean(1, keepdims=True) + norm.epsilon)
            * (wide(norm.scale) + norm.offset)
        )
    if getattr(weight, "round_activations", False) and len(x) > 16 and x.dtype.itemsize == 2:
        y = y.astype(x.dtype).astype(np.float32)
        factors = np.float32(447.9) / abs(y).max(axis=1, keepdims=True)
        y = wide((y * factors).astype(FP8)) / factors
    y = y @ matrix.T + (0 if options["bias"] is None else wide(options["bias"]))
    if options["gated"]:
        gate, up = np.split(y, 2, axis=1)
        gelu = (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) / 2
        y = gate * up * (1 / (1 + np.exp(-gate)) if options["activation"] == "silu" else gelu)
    return y + (0 if options["residual"] is None else wide(options["residual"]))


def run(backend, x, weight, _, options, **more):
    return jax.jit(functools.partial(matmul, backend=backend, **options, **more))(x, weight)


def check(backend, *operands):
    found, expected = run(backend, *operands), oracle(*operands)
    assert found.shape == expected.shape
    errors = np.linalg.norm(np.asarray(found, np.float64) - expected, axis=1)
    assert (errors < TOLERANCE[found.dtype.name] * np.linalg.norm(expected, axis=1)).all()


@pytest.mark.parametrize("format", ["plain", "fp8"])
@pytest.mark.parametrize("steps", STEPS, ids="-".join)
@pytest.mark.interpreted(8)
def test_steps(backend, steps, format):
    """The ring of stages goes round more than once."""
    check(backend, *problem(3 if "gated" in steps else 24, 64, 640, steps, format=format))


@pytest.mark.parametrize(
    ("rows", "results", "steps", "dtype"),
    [
        (256, 224, ("norm", "gated", "gemma"), "bfloat16"),
        (128, 96, ("gated", "residual"), "float16"),
        (17 * 128, 128, ("gated",), "bfloat16"),
    ],
)
@pytest.mark.interpreted(2)
def test_a_gate_on_many_rows(backend, rows, results, steps, dtype):
    check(backend, *problem(rows, 2 * results, 320, steps, dtype))


def test_an_adapter_has_the_gradient_of_the_merged_matrix():
    x, weight, _, options = problem(8, 64, 256, ("norm", "gated"), "float16")
    a, b = weights("plain", 16, 256, "float16")[0], weights("plain", 64, 16, "float16")[0]
    found = jax.grad(
        lambda a: adapted_matmul(x, weight, a, b, Fused(**options), "interpret").sum()
    )(a)
    expected = jax.grad(lambda a: matmul(x, weight + b @ a, backend="xla", **options).sum())(a)
    found, expected = np.float32([found, expected])
    assert np.linalg.norm(found - expected) < 0.01 * np.linalg.norm(expected)


def test_a_wider_weight_gives_the_type_of_x_and_has_a_gradient():
    x, weight = jnp.ones((2, 4), "bfloat16"), jnp.ones((3, 4), "float32")
    y, pull = jax.vjp(functools.partial(matmul, x, backend="xla"), weight)
    assert y.dtype == x.dtype
    np.testing.assert_array_equal(pull(jnp.ones_like(y))[0], 2 * weight)


def test_few_rows_have_xlas_gradients():
    x, weight, _, options = problem(8, 64, 128, ("norm", "residual"))

    def gradients(backend):
        def loss(x, weight):
            return matmul(x, weight, backend=backend, out_dtype="float32", **options).sum()

        return jax.grad(loss, (0, 1))(x, weight)

    jax.tree.map(np.testing.assert_array_equal, gradients("interpret"), gradients("xla"))


def test_a_gate_on_many_rows_has_xlas_gradients():
    x, weight, _, options = problem(128, 256, 64, ("norm", "gated"))

    def gradients(backend):
        def total(x, weight):
            return matmul(x, weight, backend=backend, **options).astype("float32").sum()

        return jax.jit(jax.grad(total, (0, 1)))(x, weight)

    for found, expected in zip(gradients("mosaic"), gradients("xla"), strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "results"), [(512, 14336), (2304, 8192), (4096, 2880)])
def test_a_gate_on_several_tiles_for_each_block(rows, results):
    check("mosaic", *problem(rows, 2 * results, 1024, ("norm", "gated")))


@pytest.mark.parametrize("format", list(FORMATS)[2:])
@pytest.mark.parametrize(
    ("rows", "steps", "dtype"), [(24, STEPS[1], "bfloat16"), (3, STEPS[4], "float16")]
)
@pytest.mark.interpreted(5)
def test_formats(backend, format, rows, steps, dtype):
    check(backend, *problem(rows, 64, 512, steps, dtype, format))


@pytest.mark.parametrize(
    ("rows", "inputs", "steps"),
    [(32, 2560, STEPS[4]), (20, 128, STEPS[2]), (24, 16_512, STEPS[1])],
    ids=["few rows", "other rows", "long rows"],
)
@pytest.mark.interpreted(2)
def test_rounded_rows(backend, rows, inputs, steps):
    check(backend, *problem(rows, 64, inputs, steps, format="w8a8"))


def test_a_row_of_zeros_is_rounded_to_zeros(backend):
    x, *rest = problem(24, 64, 128, format="w8a8")
    x[3] = 0
    found = np.asarray(run(backend, x, *rest), np.float32)
    assert not found[3].any() and found[4].all()


@pytest.mark.parametrize("format", list(FORMATS)[1:])
def test_float32_is_exact_and_gradients_reach_x_alone(format):
    x, weight, matrix, options = problem(20, 24, 128, (), "float32", format)
    check("auto", x, weight, matrix, options)
    if isinstance(weight, QuantizedWeight):
        np.testing.assert_allclose(weight.dequantize(), matrix, rtol=1e-6)

    def total(x, scales):
        return matmul(x, dataclasses.replace(weight, scales=scales)).astype("float32").sum()

    for dtype in ("float32", "bfloat16"):
        dx, dscales = jax.jit(jax.grad(total, (0, 1)))(jnp.asarray(x, dtype), weight.scales)
        error = np.linalg.norm(np.asarray(dx, np.float64) - matrix.sum(axis=0), axis=1)
        assert (error < TOLERANCE[dtype] * np.linalg.norm(matrix.sum(axis=0))).all()
        assert not dscales.any()


def test_rows_and_outputs_may_have_several_axes_and_orders():
    x, weight, matrix, _ = problem(6, 32, 128, (), "float32", "ordered int4")
    shaped = jax.tree.map(lambda y: y.reshape(2, 2, 16), (weight.scales, weight.zeros))
    orders = np.stack([weight.order, np.arange(128)])[:, None]
    matrix[16:] = matrix[16:, weight.order]
    found = matmul(
        x.reshape(2, 3, 128), QuantizedWeight(weight.values.reshape(2, 16, -1), *shaped, orders)
    )
    np.testing.assert_allclose(found, (x @ matrix.T).reshape(2, 3, 32), atol=1e-5)


@pytest.mark.parametrize(
    ("rows", "steps"),
    [(8, ("residual",)), *((rows, ("norm", "bias", "gated")) for rows in (8, 1))],
    ids=str,
)
@pytest.mark.interpreted(3)
def test_tiles_that_do_not_divide_the_outputs(backend, rows, steps, monkeypatch):
    monkeypatch.setattr(support, "multiprocessors", lambda: 2)
    outputs = 160 if "gated" in steps else 80
    assert support.matmul_tiles(outputs, "gated" in steps) == (2, 48)
    check(backend, *problem(rows, outputs, 128, steps))


@pytest.mark.parametrize(
    ("rows", "heads", "count", "inputs"), [(3, 2, 32, 128), (8, 8, 384, 4096), (64, 5, 192, 960)]
)
def test_the_last_outputs_of_each_head(backend, rows, heads, count, inputs):
    x, weight, matrix, _ = problem(rows, heads * (count + 64), inputs)
    found = last_outputs(x, weight.reshape(heads, -1, inputs), count, backend)
    expected = (np.float64(x) @ matrix.T).reshape(rows, heads, -1)[..., -count:]
    errors = np.linalg.norm(np.float64(found) - expected, axis=2)
    assert (errors < TOLERANCE["bfloat16"] * np.linalg.norm(expected, axis=2)).all()


@pytest.mark.parametrize(
    ("rows", "width", "offset", "gain", "dtype"),
    [(2, 384, 1, 0.5, "bfloat16"), (1, 3840, 0, 3, "bfloat16"), (64, 8192, 0, None, "float16")],
)
def test_a_norm_after_a_block(backend, rows, width, offset, gain, dtype):
    rng, gains = np.random.default_rng(0), gain and jnp.full(1, gain, dtype)
    residual, x, scale = jnp.asarray(rng.standard_normal((3, rows, width)), dtype)
    x *= 300  # its squares would overflow in float16

    def run(residual):
        return add_normed(residual, x, Norm(scale[0], 1e-6, offset), gains, backend)

    unit = np.float64(x) / np.sqrt(np.square(np.float64(x)).mean(axis=1, keepdims=True))
    expected = (np.float64(residual) + unit * (np.float64(scale[0]) + offset)) * (gain or 1)
    errors = np.linalg.norm(np.float64(run(residual)) - expected, axis=1)
    assert (errors < TOLERANCE[dtype] * np.linalg.norm(expected, axis=1)).all()
    assert (jax.grad(lambda residual: run(residual).sum())(residual) == (gain or 1)).all()


@pytest.mark.parametrize("backend", MOSAIC, indirect=True)
@pytest.mark.parametrize(
    ("rows", "rank", "shape", "dtype"),
    [(64, 32, LLAMA[2], "bfloat16"), (1, 16, LLAMA[3], "bfloat16"), (8, 96, LLAMA[0], "float16")],
)
def test_an_adapter(backend, small, rows, rank, shape, dtype):
    outputs, inputs = (64, 768) if small else shape[:2]
    x, weight, matrix, options = problem(rows, outputs, inputs, shape[2], dtype)
    a, b = weights("plain", rank, inputs, dtype)[0], weights("plain", outputs, rank, dtype)[0] * 16
    found = adapted_matmul(x, weight, a, b, Fused(**options), backend)
    expected = oracle(x, weight, matrix + np.float64(b) @ np.float64(a), options)
    errors = np.linalg.norm(np.float64(found) - expected, axis=1)
    assert (errors < TOLERANCE[dtype] * np.linalg.norm(expected, axis=1)).all()


@pytest.mark.parametrize("rows", [8, 64])
def test_an_lm_head_gives_float32(backend, small, rows):
    x, _, matrix, _ = operands = problem(rows, 144 if small else 128_256, 256)
    found = run(backend, *operands, out_dtype="float32")
    assert found.dtype == jnp.float32 and support.kernel_is_faster(x, HEAD, Fused())
    np.testing.assert_allclose(found, np.float64(x) @ matrix.T, atol=1e-4)


@pytest.mark.parametrize(
    ("rows", "dtype"), [(1, "bfloat16"), (13, "bfloat16"), (16, "float16"), (32, "bfloat16")]
)
@pytest.mark.parametrize("format", ["int4", "fp8"])
def test_quantized_weights_go_round_their_long_stages(backend, rows, dtype, format, monkeypatch):
    monkeypatch.setattr(launch, "multiprocessors", lambda: 1)  # so that the inputs are not split
    check(backend, *problem(rows, 128, 2560, ("norm", "gated"), dtype, format))


@pytest.mark.parametrize("format", ["plain", "fp8", "int4"])
@pytest.mark.interpreted(2)
def test_float16_whose_parts_would_overflow(backend, format):
    x, *rest, options = problem(8, 64, 256, ("norm",), "float16", format)
    x[:, 3], options["norm"].scale[3] = 30_000, 20
    check(backend, x, *rest, options)


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 64, 1024), (70, 128, 128)])
def test_fp8_takes_any_rows_and_gives_float32(backend, rows, outputs, inputs):
    operands = problem(rows, outputs, inputs, format="fp8")
    found, expected = run(backend, *operands, out_dtype="float32"), oracle(*operands)
    assert found.dtype == jnp.float32
    assert np.abs(found - expected).max() < 1e-4 * np.abs(expected).max()


@pytest.mark.parametrize("format", ["plain", "fp8", "w8a8", "int4"])
@pytest.mark.interpreted(2)
def test_nan_stays_in_its_row(backend, format):
    x, *rest = problem(24, 64, 128, ("norm",), format=format)
    x[2, 5] = np.nan
    found = np.isnan(np.asarray(run(backend, x, *rest), np.float32))
    assert found[2].all() and found.sum() == 64


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "format"),
    [
        (64, "plain"),
        (1, "plain"),
        (1, "fp8"),
        (200, "fp8"),
        (64, "w8a8"),
        (200, "w8a8"),
        (1, "int4"),
        (200, "int4"),
        (1024, "int4"),
    ],
)
@pytest.mark.parametrize(("outputs", "inputs", "steps"), [*LLAMA, (5120, 5120, ("residual",))])
def test_llama_shapes(outputs, inputs, steps, rows, format):
    check("mosaic", *problem(rows, outputs, inputs, steps, format=format))


def uses_a_kernel(
    rows, outputs, inputs, steps=(), format="plain", dtype="bfloat16", backend="mosaic"
):
    def run():
        zeros, (bits, size, *extras) = functools.partial(jnp.zeros, dtype=dtype), FORMATS[format]
        weight = zeros((outputs, inputs), dtype=dtype if bits == 16 else FP8)
        if bits < 16:
            scales = zeros((inputs // size, outputs)) if size else jnp.ones(outputs)
            weight = QuantizedWeight(
                weight if bits == 8 else jnp.zeros((outputs, inputs // 4), jnp.uint16),
                scales,
                scales.astype(jnp.uint8) if "zeros" in extras else None,
                round_activations="rounds" in extras,
            )
        return matmul(
            zeros((rows, inputs)),
            weight,
            norm=Norm(zeros(inputs), 1e-5, int("gemma" in steps)) if "norm" in steps else None,
            activation="gelu_tanh" if "gemma" in steps else "silu",
            bias=zeros(outputs) if "bias" in steps else None,
            gated="gated" in steps,
            residual=zeros((rows, outputs)) if "residual" in steps else None,
            backend=backend,
            only_if_faster=True,
        )

    lowered = jax.jit(run).trace().lower(lowering_platforms=("cuda",))
    return "@mosaic_gpu" in lowered.as_text()


@pytest.mark.parametrize(
    ("rows", "shape", "format", "dtype"),
    [
        (64, LLAMA[2], "plain", "bfloat16"),
        (5, (4608, 3584, ("norm", "bias")), "plain", "float16"),
        (8, (30720, 3840, ("norm", "gated", "gemma")), "plain", "bfloat16"),
        (1, (8704, 3840, ("norm",)), "plain", "bfloat16"),  # its last two tiles overlap
        (1, LLAMA[3], "fp8", "bfloat16"),
        (16, LLAMA[0], "fp8", "float16"),
        (64, LLAMA[2], "w8a8", "bfloat16"),
        (512, LLAMA[3], "w8a8", "float16"),
        (32, (16384, 384, ("norm",)), "w8a8", "bfloat16"),
        (32, (8192, 768, ()), "w8a8", "bfloat16"),
        (1, LLAMA[0], "int4", "bfloat16"),
        (256, LLAMA[3], "symmetric int4", "float16"),
        (32, LLAMA[1], "fp8 in groups", "bfloat16"),
    ],
)
def test_large_matmuls_of_few_rows_lower_to_a_kernel(rows, shape, format, dtype):
    assert uses_a_kernel(rows, *shape, format, dtype)


@pytest.mark.parametrize(("rows", "format"), [(128, "plain"), (8192, "plain"), (8192, "int4")])
def test_a_large_gated_matmul_lowers_to_a_kernel(rows, format):
    assert uses_a_kernel(rows, *LLAMA[2], format)


def test_an_h100_pcie_uses_the_kernel_too(monkeypatch):
    card = types.SimpleNamespace(platform="gpu", compute_capability="9.0", core_count=114)
    monkeypatch.setattr(backends, "default_device", lambda: card)
    assert all(uses_a_kernel(8, *shape) for shape in LLAMA)


def test_other_matmuls_are_left_to_xla():
    assert not any(uses_a_kernel(rows, 4096, 4096) for rows in (20, 128))
    assert not uses_a_kernel(64, 1024, 1024) and not uses_a_kernel(512, 4096, 4096, format="fp8")
    assert not uses_a_kernel(256, 28672, 4096, ("bias", "gated"))
    assert not uses_a_kernel(192, *LLAMA[2]) and not uses_a_kernel(128, 4096, 4096, ("gated",))
    assert not uses_a_kernel(64, 4096, 4096, dtype="float32")
    assert not uses_a_kernel(64, 4096, 4096, backend="triton")


@pytest.mark.parametrize(
    ("sizes", "message"),
    [((9, 64, 128), "multiple of 8"), ((8, 64, 100), "multiples of"), ((0, 64, 128), "empty")],
)
def test_a_kernel_that_is_named_refuses_what_it_cannot_do(sizes, message):
    with pytest.raises(ValueError, match=message):
        run("mosaic", *problem(*sizes))


@pytest.mark.parametrize(
    ("rows", "results", "steps", "message"),
    [
        (256, 128, ("bias", "gated"), "cannot have a bias"),
        (192, 128, ("gated",), "a multiple of 128 rows, not 192"),
        (256, 160, ("gated",), "needs results that are .* not 160"),
    ],
)
def test_a_gate_on_many_rows_is_refused_for_its_own_reason(rows, results, steps, message):
    with pytest.raises(ValueError, match=message):
        run("mosaic", *problem(rows, 2 * results, 128, steps))


def test_bad_arguments():
    x, weight, *_ = problem(2, 8, 128, format="int4")
    replace = functools.partial(dataclasses.replace, weight)
    for message, (w, options) in {
        "x has 128 inputs": (np.zeros((8, 64), np.float32), {}),
        "no QuantizedWeight": (np.zeros((8, 128), FP8), {}),
        "the scales of weight": (replace(scales=weight.scales[:, :4]), {}),
        "the zeros of weight": (replace(zeros=weight.scales), {}),
        "the order of weight": (replace(order=np.arange(64)), {}),
        "bias": (weight, {"bias": np.zeros(4)}),
        "residual": (weight, {"gated": True, "residual": np.zeros((2, 8))}),
    }.items():
        with pytest.raises((ValueError, TypeError), match=message):
            matmul(x, w, **options)
