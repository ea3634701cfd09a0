"""The gradient of ragged attention, against JAX's own of the dense formula in float64."""

import dataclasses
import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import pallas_kernels
from pallas_kernels import backends
from tests.kernels.problems import TOLERANCE, Problem, packed
from tests.models import exhaustive


def learned(weights, score, head, query, key):
    """It has a gain, a bias that is NaN for the keys that causality hides, and a mask."""
    bias = weights["bias"][head] * jnp.log(1.0 + query - key) + jnp.sin(0.1 * key)
    hidden = (head % 2 == 1) & (key % 3 == 0) & (key != query)
    return jnp.where(hidden, -jnp.inf, jax.nn.leaky_relu(score, 0.9) * weights["gain"] + bias)


def dense(q, k, v, arrays, causal=True, window_left=-1, logits_soft_cap=None):
    """One sequence's output and LSE."""
    k, v = (x.repeat(q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    head, key = jnp.arange(q.shape[1])[:, None, None], jnp.arange(len(k))
    query = jnp.arange(len(k) - len(q), len(k))[:, None]
    seen = ((key <= query) | (not causal)) & ((key >= query - window_left) | (window_left < 0))
    scores = jnp.einsum("qhd,khd->hqk", q, k) * arrays.get("scale", q.shape[2] ** -0.5)
    if logits_soft_cap:
        scores = logits_soft_cap * jnp.tanh(scores / logits_soft_cap)
    if "alibi_slopes" in arrays:
        scores -= arrays["alibi_slopes"][head] * jnp.abs(query - key)
    if "weights" in arrays:
        scores = learned(arrays["weights"], scores, head, query, jnp.minimum(key, query))
    weights = jnp.exp(jnp.where(seen, scores, -jnp.inf))
    total = weights.sum(axis=2).T + jnp.exp(arrays.get("sinks", -jnp.inf))
    total = jnp.where(total == 0, 1, total)
    out = jnp.einsum("hqk,khd->qhd", weights, v) / total[..., None]
    return out * arrays.get("out_scale", 1), jnp.log(total)


@dataclasses.dataclass
class Gradients(Problem):
    with_weights: bool = False
    around: tuple[int, int] = (3, 10)  # rows of NaN that belong to no sequence

    def __post_init__(self):
        super().__post_init__()
        rng, heads = np.random.default_rng(1), self.heads[0]
        shapes = [(*q.shape[:2], self.value_d or self.d) for q in self.q]
        self.d_out = [rng.standard_normal(shape).astype(self.dtype) for shape in shapes]
        self.d_lse = [rng.standard_normal(shape[:2], "f") * self.return_lse for shape in shapes]
        arrays = {"sinks": self.sinks, "alibi_slopes": self.alibi_slopes}
        if self.traced:
            arrays |= {"scale": np.float32(0.1), "out_scale": np.float32(0.7)}
        if self.with_weights:
            arrays["weights"] = {
                "bias": np.linspace(-1, 1, heads, dtype="f"),
                "gain": np.float32(1.2),
            }
        self.arrays = {name: x for name, x in arrays.items() if x is not None}
        self.fixed = {n: getattr(self, n) for n in ("causal", "window_left", "logits_soft_cap")}

    def found(self, backend):
        """Of q, k and v with the rows around them, and of the arrays."""
        before, after = self.around
        (q, starts), (k, kv_starts) = (
            packed(self.q, before, after),
            packed(self.keys, after, before),
        )
        v, d_out = packed(self.values, after, before)[0], packed(self.d_out, before, after)[0]
        d_lse = packed([x[..., None] for x in self.d_lse], before, after)[0][..., 0]

        def attend(q, k, v, arrays):
            options = arrays | self.fixed | {"return_lse": self.return_lse, "backend": backend}
            if "weights" in options:
                options["score_mod"] = Partial(learned, options.pop("weights"))
            return pallas_kernels.ragged_attention(q, k, v, starts, kv_starts, **options)

        pull = jax.jit(lambda given, *inputs: jax.vjp(attend, *inputs)[1](given))
        given = (d_out, d_lse) if self.return_lse else d_out
        return jax.device_get(pull(given, q, k, v, self.arrays))

    @jax.enable_x64()
    def exact(self):
        def attend(*inputs):
            *sequences, arrays = inputs
            return [dense(*one, arrays, **self.fixed) for one in zip(*sequences, strict=True)]

        given = list(zip(self.d_out, self.d_lse, strict=True))
        inputs = jax.tree.map(np.float64, (given, self.q, self.keys, self.values, self.arrays))
        pull = jax.jit(lambda given, *inputs: jax.vjp(attend, *inputs)[1](given))
        return jax.device_get(pull(*inputs))

    def check(self, backend):
        (*found, arrays), (*exact, exact_arrays) = self.found(backend), self.exact()
        # The output and the scores' gradient are rounded too, and each is in a difference.
        tolerance, (before, after) = 2 * TOLERANCE[self.dtype], self.around
        for mine, sequences, first in zip(found, exact, (before, after, after), strict=True):
            bounds = np.cumsum([first, *map(len, sequences)])
            head, *parts, tail = np.split(np.float64(mine), bounds)
            assert not head.any() and not tail.any()
            for part, expected in zip(parts, sequences, strict=True):
                errors, sizes = (np.linalg.norm(x, axis=2) for x in (part - expected, expected))
                assert (errors <= tolerance * (sizes + 1)).all()
                assert np.linalg.norm(errors) <= tolerance * (np.linalg.norm(sizes) + 1)
        if self.traced:  # by the scale's logarithm, whose terms have the size of the others'
            for found in (arrays, exact_arrays):
                found["scale"] = found["scale"] * self.arrays["scale"]
        for mine, expected in zip(*map(jax.tree.leaves, (arrays, exact_arrays)), strict=True):
            # Each is a sum of terms of both signs, of which there is one for each query.
            bound = tolerance * (np.abs(expected).max() + sum(self.q_lens) ** 0.5)
            np.testing.assert_allclose(mine, expected, atol=bound, rtol=0, equal_nan=False)


CASES = {
    "plain": {},
    "a function, sinks and the LSE": {"with_weights": True, "with_sinks": True, "return_lse": True},
    "a window, a cap and slopes": {"window_left": 70, "logits_soft_cap": 2.0, "with_alibi": True},
    "heads of 256": {"d": 256, "heads": (2, 1)},
    "heads of 128, float16": {"d": 128, "dtype": "float16", "heads": (3, 1)},
    "heads of 96, no groups": {"d": 96, "heads": (2, 2)},
    "keys of 192, values of 128": {"d": 192, "value_d": 128, "heads": (1, 1)},
    "not causal, traced scales": {"causal": False, "traced": True},
    "a window of one": {"window_left": 0},
}


@pytest.mark.slow
@pytest.mark.parametrize("options", CASES.values(), ids=CASES)
def test_gradients(backend, small, options):
    """Sequences that are empty, of one token, and with more queries than keys or fewer."""
    kv_lens, q_lens = [0, 1, 9, 150, 0, 5], [0, 1, 12, 140, 2, 0]
    if not small:
        kv_lens, q_lens = [*kv_lens, 1100, 128, 700], [*q_lens, 1100, 128, 333]
    Gradients(kv_lens, q_lens, **{"heads": (4, 2)} | options).check(backend)


def test_float32_with_everything():
    options = CASES["a function, sinks and the LSE"] | CASES["a window, a cap and slopes"]
    Gradients([1, 0, 300], [1, 0, 290], dtype="float32", traced=True, **options).check("xla")


@pytest.mark.exhaustive
@jax.enable_x64()
def test_a_function_may_hold_float64():
    problem = Gradients([30], [30], dtype="float32", with_weights=True)
    problem.arrays = jax.tree.map(np.float64, problem.arrays)
    problem.check("xla")


@pytest.mark.slow
@pytest.mark.interpreted(0)
def test_nan_stays_in_its_sequence(backend):
    problem = Gradients([20, 5, 30], [20, 5, 30], around=(0, 0))
    clean = problem.found(backend)[:3]
    for array in (problem.q, problem.keys, problem.values, problem.d_out):
        array[1][:] = np.nan
    for found, expected in zip(problem.found(backend), clean, strict=False):
        np.testing.assert_array_equal(*(np.delete(x, slice(20, 25), 0) for x in (found, expected)))


@pytest.mark.gpu
def test_every_run_gives_the_same_bits():
    problem = Gradients([3000, 77, 1500], [3000, 77, 1500], (16, 4), 128, with_weights=True)
    first, *others = (problem.found("mosaic") for _ in range(4))
    for other in others:
        jax.tree.map(np.testing.assert_array_equal, first, other)


@pytest.mark.gpu
def test_triton_has_the_backward_pass_of_xla():
    Gradients([1, 300], [1, 290]).check("triton")


def of_ones(backend, tokens=256, d=128, value_d=128, **options):
    def loss(q, k, v, starts):
        found = pallas_kernels.ragged_attention(q, k, v, starts, starts, backend=backend, **options)
        return found.astype("float32").sum()

    shapes = (tokens, 4, d), (tokens, 2, d), (tokens, 2, value_d)
    inputs = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in shapes]
    return jax.jit(jax.grad(loss, (0, 1, 2))).trace(*inputs, np.int32([0, tokens]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "sizes", [(128, 128), *map(exhaustive, [(64, 64), (96, 96), (256, 256), (192, 128)])]
)
def test_it_lowers_for_hopper(sizes):
    score_mod = functools.partial(learned, {"bias": jnp.ones(4), "gain": 1.2})
    traced = of_ones("mosaic", 256, *sizes, score_mod=score_mod, logits_soft_cap=3.0)
    assert "keys_gradient" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.slow
def test_heads_of_512_leave_only_the_backward_pass_to_xla(monkeypatch):
    with pytest.raises(ValueError, match="the gradient needs heads of up to 256, not 512"):
        of_ones("mosaic", 256, 512, 512)
    h100 = types.SimpleNamespace(platform="gpu", compute_capability="9.0", core_count=132)
    monkeypatch.setattr(backends, "default_device", lambda: h100)
    backends._warn_once.cache_clear()
    with pytest.warns(UserWarning, match="runs in XLA.* the gradient needs"):
        text = of_ones("auto", 256, 512, 512).lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("@mosaic_gpu") == 1


@pytest.mark.slow
def test_the_memory_of_xla_grows_with_the_length_alone():
    short, long = (of_ones("xla", n).lower().compile().memory_analysis() for n in (8192, 32768))
    assert long.temp_size_in_bytes < 4.2 * short.temp_size_in_bytes


@pytest.mark.slow
def test_a_derivative_that_mosaic_lacks_is_named():
    @jax.custom_jvp
    def odd(score):
        return score * 2

    odd.defjvps(lambda tangent, _, score: tangent * jnp.arctan(score))
    with pytest.raises(ValueError, match="the derivative of score_mod applies atan "):
        of_ones("mosaic", score_mod=lambda score, *_: odd(score))


@pytest.mark.slow
@pytest.mark.interpreted(0)
def test_parts_with_their_first_slots_merge_into_the_whole(backend):
    """Values and gradients, also of an array that the function closes over."""
    problem = Problem([200], [60], (4, 2))
    rows = np.int32([0, 60])

    def attend(parts, q, k, v, bias):
        def score_mod(score, head, query, key):
            return score + bias[head] * jnp.cos(0.3 * query + 0.1 * key)

        def over(start, stop):
            inputs = q, k[start:stop], v[start:stop], rows, np.int32([0, stop - start])
            slots = {"first_slots": (np.int32([140]), np.int32([start]))} if len(parts) > 1 else {}
            options = {"causal": stop == 200, "return_lse": True, "backend": backend}
            return pallas_kernels.ragged_attention(*inputs, score_mod=score_mod, **slots, **options)

        out, _ = pallas_kernels.merge_attention(*zip(*(over(*x) for x in parts), strict=True))
        return jnp.sin(out.astype("float32")).sum(), out

    inputs = problem.q[0], problem.keys[0], problem.values[0], np.float32([1, -1, 2, 0])
    run = jax.jit(jax.grad(attend, (1, 2, 3, 4), has_aux=True), static_argnums=0)
    whole, merged = (run(parts, *inputs) for parts in [((0, 200),), ((0, 140), (140, 200))])
    for a, b in zip(*map(jax.tree.leaves, jax.tree.map(np.float32, (whole, merged))), strict=True):
        assert np.linalg.norm(a - b) < 2 * TOLERANCE["bfloat16"] * np.linalg.norm(a)
