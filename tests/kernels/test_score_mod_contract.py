"""A function of one's own on the scores, in every attention op."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_kernels
from pallas_kernels.attention.mosaic import score_mod
from pallas_kernels.attention.score_mod import TracedScoreMod
from tests.kernels.problems import Problem, packed, tree_mask
from tests.models import exhaustive

GAINS = np.linspace(0.5, 1.5, 16, dtype=np.float32)


def uses_everything(xp, score, head, query, key):
    """Absolute slots, a table of the heads, a condition on the head, and a mask."""
    bias = xp.asarray(GAINS)[head] * xp.tanh((query - 2 * key) / 90) + 0.002 * query
    hidden = (head % 2 == 1) & (key % 3 == 0) & (key != query)
    return xp.where(hidden, -xp.inf, score * xp.asarray(GAINS)[head] + bias)


CASES = {
    "plain": {"return_lse": True},
    "after a cap and slopes": {"logits_soft_cap": 2.0, "with_alibi": True, "traced": True},
    "a window and sinks": {"window_left": 70, "with_sinks": True},
}


@pytest.mark.slow
@pytest.mark.parametrize("options", CASES.values(), ids=CASES)
@pytest.mark.parametrize("op", ["decode", "prefill", "ragged"])
@pytest.mark.interpreted(3)
def test_every_op(backend, op, options):
    q_lens = [2] * 2 if op == "decode" else [20, 140]
    problem = Problem([20, 300], q_lens, (4, 2), score_mod=uses_everything, **options)
    problem.check(getattr(problem, op)(backend))


def test_latent_attention_of_sequences_that_share_pages(backend):
    latent = {"d": 576, "value_d": 512, "scale": 0.07, "page_size": 64, "shared": [0, 384]}
    problem = Problem([400, 450], [1] * 2, (16, 1), score_mod=uses_everything, **latent)
    problem.check(problem.decode(backend))


def test_a_token_of_a_tree_stands_at_its_depth(backend):
    mask = tree_mask(np.random.default_rng(0), 2, 6)
    problem = Problem([20, 131], [6] * 2, (4, 2), mask=mask, score_mod=uses_everything)
    problem.check(problem.decode(backend))


def test_a_row_that_it_masks_wholly_gives_zeros(backend):
    problem = Problem([100], [1])
    out, lse = pallas_kernels.paged_decode(
        np.stack(problem.q),
        *problem.paged,
        score_mod=lambda score, head, query, key: -jnp.inf,
        return_lse=True,
        backend=backend,
    )
    assert (out == 0).all() and (lse == -np.inf).all()


def lowered(function, op="decode"):
    problem = Problem([20, 300], [1, 1] if op == "decode" else [20, 140])
    options = {"score_mod": function, "backend": "mosaic"}
    if op == "decode":
        run, inputs = pallas_kernels.paged_decode, (np.stack(problem.q), *problem.paged)
    else:
        q, starts = packed(problem.q)
        run, inputs = pallas_kernels.paged_prefill, (q, *problem.paged, starts)
    if op == "backward":
        k, kv_starts = packed(problem.keys)
        attend = functools.partial(pallas_kernels.ragged_attention, k=k, v=k, kv_starts=kv_starts)
        run, inputs = jax.grad(lambda q, **o: attend(q, q_starts=starts, **o).sum()), (q,)
    traced = jax.jit(functools.partial(run, **options)).trace(*inputs)
    return traced.lower(lowering_platforms=("cuda",)).as_text()


def every_operation(score, head, query, key):
    for unary in (lax.sqrt, lax.rsqrt, lax.exp, lax.exp2, lax.log, lax.logistic, lax.tanh):
        score = lax.sin(lax.cos(unary(score)))
    truth, score = jnp.bool_(key), score * score + lax.stop_gradient(score) * score**2
    for x in (score, query):
        y = lax.div(lax.neg(jnp.abs(x)) * lax.sign(x) - lax.square(x), x**3 + 1)
        y = jnp.minimum(jnp.maximum(y, 0), 9)
        truth ^= ((y == 1) & (y != 2) | (y < 3)) != ~((y <= 4) & (y > 5) == (y >= 6))
    floats = jnp.minimum(jnp.maximum(jnp.abs(score) / score**3, 0), lax.square(-score))
    bits = lax.rem(~((query << 1) >> 2) & key | head ^ key, 5)
    return jnp.where(truth, score, bits) + floats


@pytest.mark.parametrize("op", ["decode", exhaustive("backward")])
@pytest.mark.slow
def test_every_operation_that_is_allowed_lowers(op):
    traced = TracedScoreMod.of(None, None, every_operation)
    eqns = score_mod._flattened(score_mod._with_derivatives(score_mod._split(traced.jaxpr).within))
    used = {(eqn.invars[0].aval.dtype.name, eqn.primitive.name) for eqn in eqns}
    allowed = score_mod.ELEMENTWISE.items()
    assert used >= {(dtype, name) for dtype, names in allowed for name in names.split()}
    assert "@mosaic_gpu" in lowered(every_operation, op)


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (lambda s, h, q, k: jnp.arctan(s), ValueError, "applies atan "),
        (lambda s, h, q, k: s + jnp.asarray(GAINS)[k], ValueError, "applies dynamic_slice"),
        (lambda s, h, q, k: s.astype("bfloat16"), ValueError, "bfloat16"),
        (lambda s, h, q, k: s % 2, ValueError, "applies rem "),
        (lambda s, h, q, k: s + GAINS, ValueError, "must be elementwise"),
        (3, TypeError, "must be a function"),
    ],
)
def test_what_mosaic_cannot_run_is_named(function, error, words):
    with pytest.raises(error, match=words):
        lowered(function)


def test_the_arrays_of_a_partial_change_without_compiling(compilations):
    problem = Problem([100], [1])

    def sloped(slopes, score, head, query, key):
        return score - slopes[head] * (query - key)

    def decode(**options):
        return pallas_kernels.paged_decode(np.stack(problem.q), *problem.paged, **options)

    first, second = jnp.array([0.5, 0.0]), jnp.array([0.01, 0.25])
    expected = decode(alibi_slopes=second)
    decode(score_mod=jax.tree_util.Partial(sloped, first))
    compilations.clear()
    found = decode(score_mod=jax.tree_util.Partial(sloped, second))
    assert not compilations
    np.testing.assert_array_equal(found, expected)
