"""Sparse policies in the functional core."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxllm
from jaxllm import memory
from tests import models, rocketkv
from tests.models import exhaustive, slow
from tests.sparse import oracle

ROCKET = jaxllm.RocketKV(window_size=6, kernel_size=5, prompt_budget=32, topr=5, topk=4)
TOKENS = np.array(models.prompts(112, 112, 112))
LENGTHS = np.array([100, 3, 33])  # long, shorter than the window, one over the budget


def prefilled(params, policy, **options):
    cache = jaxllm.KVCache.create(params, 3, 112, page_size=8, sparse=policy, **options)
    return jaxllm.prefill(params, cache, TOKENS[:, :100], LENGTHS)


def held(cache, row, layer=0, pool="k"):
    """A sequence's rows in one pool, as [kv_heads, rows, d]."""
    pages = np.asarray(getattr(cache.pools[layer], pool))[np.asarray(cache.page_table[row])]
    return np.concatenate(pages, axis=1)


def kept_positions(params, policy, row=0, layer=0):
    """Finds each survivor, bit for bit, in a dense cache."""
    dense, cache = prefilled(params, None)[1], prefilled(params, policy)[1]
    found = []
    for pool in "kv":
        survivors = held(cache, row, layer, pool)[:, : int(cache.kv_lens[row])]
        found.append((survivors[:, :, None] == held(dense, row, layer, pool)[:, None]).all(-1))
    assert ((found[0] & found[1]).sum(-1) == 1).all()
    return found[0].argmax(-1)


@pytest.mark.parametrize("kernel_size", [5, exhaustive(1), exhaustive(63)])
def test_survivors_are_those_of_the_specification(params, kernel_size):
    policy = dataclasses.replace(ROCKET, kernel_size=kernel_size)
    for row, length in enumerate(LENGTHS):
        _, expected = oracle.run(params, TOKENS[row, :length], length, policy)
        for layer in range(2):
            assert kept_positions(params, policy, row, layer).tolist() == expected[layer].tolist()


@pytest.mark.parametrize(
    "changes",
    [
        {},
        exhaustive({"prompt_budget": None, "kt_cache_dtype": "fp8", "page_size": 2}),
        exhaustive({"topk": None}),
    ],
    ids=str,
)
def test_logits_in_jit_and_scan(params, changes):
    policy = dataclasses.replace(ROCKET, **changes)
    following = np.stack([row[n : n + 12] for row, n in zip(TOKENS, LENGTHS, strict=True)])

    @jax.jit
    def run(params):
        first, cache = prefilled(params, policy, max_prompt_len=100)
        step = lambda cache, column: jaxllm.decode_step(params, cache, column)[::-1]  # noqa: E731
        cache, rest = jax.lax.scan(step, cache, following.T)
        return jnp.concatenate([first[None], rest]).swapaxes(0, 1), cache

    logits, cache = run(params)
    assert cache.positions.tolist() == (LENGTHS + 12).tolist() and not cache.overflowed.any()
    for row, length in enumerate(LENGTHS):
        expected, _ = oracle.run(params, TOKENS[row, : length + 12], length, policy)
        np.testing.assert_allclose(logits[row], expected[length - 1 :], atol=1e-4)
    dense = jaxllm.forward(params, TOKENS[:1])[0, 99:]
    np.testing.assert_allclose(logits[0, 0], dense[0], atol=1e-4)
    assert np.abs(logits[0, 1:] - dense[1:]).max() > 0.1


@pytest.mark.slow
def test_the_window_may_span_chunks_and_later_appends_are_dense(params):
    cache = jaxllm.KVCache.create(params, 1, 112, page_size=8, sparse=ROCKET)
    for start, stop in itertools.pairwise([0, 96, 99, 100, 105]):
        chunk = np.roll(TOKENS[:1], -start)
        appended, cache = jaxllm.prefill(params, cache, chunk, [stop - start], final=stop >= 100)
    assert (cache.positions.tolist(), cache.kv_lens.tolist()) == ([105], [37])
    decoded, _ = jaxllm.decode_step(params, cache, TOKENS[:1, 105])
    expected, _ = oracle.run(params, TOKENS[0, :106], 100, ROCKET, dense_appends=5)
    np.testing.assert_allclose(np.concatenate([appended, decoded]), expected[104:], atol=1e-4)


@pytest.mark.slow
def test_eviction_shrinks_the_pools(params):
    _, cache = prefilled(params, ROCKET, max_prompt_len=100)
    assert cache.pools[0].k.shape[0] == 3 * 6  # 32 + 12 slots, where 112 would take 14 pages
    assert (cache.kv_lens.tolist(), cache.positions.tolist()) == ([32, 3, 32], [100, 3, 33])
    thirteen = np.ones((3, 13), int), np.array([0, 0, 13])
    with pytest.raises(ValueError, match="45 slots, but the cache has 44"):
        jaxllm.prefill(params, cache, *thirteen)
    _, full = jax.jit(jaxllm.prefill)(params, cache, *thirteen)
    assert full.overflowed.tolist() == [False, False, True]
    with pytest.raises(ValueError, match="larger max_prompt_len"):
        prefilled(params, ROCKET, max_prompt_len=99)


@pytest.mark.parametrize("dtype", [None, slow("fp8")])
def test_summaries_bound_the_stored_keys(params, dtype):
    _, cache = prefilled(params, ROCKET, dtype=dtype)
    for column in TOKENS.T[:5]:
        _, cache = jaxllm.decode_step(params, cache, column)
    for row, head in np.ndindex(3, 2):
        keys = held(cache, row)[head, : int(cache.kv_lens[row])].astype(np.float32)
        expected = rocketkv.summaries(keys, 4)
        assert (
            held(cache, row, pool="summaries")[head, : len(expected)].tolist() == expected.tolist()
        )


@pytest.mark.parametrize("dtype", [None, "bfloat16", "fp8"])
@pytest.mark.parametrize("summary_dtype", [None, "float16", "fp8"])
def test_planned_bytes_are_the_pytrees(params, dtype, summary_dtype):
    policy = dataclasses.replace(ROCKET, kt_cache_dtype=summary_dtype)
    cache = jaxllm.KVCache.create(params, 3, 40, page_size=8, dtype=dtype, sparse=policy)
    buffers = cache.spec.nbytes(cache.spec.groups[0], buffers=3)
    assert memory.nbytes(cache.pools) == 3 * 40 * cache.spec.bytes_per_slot + buffers


@pytest.mark.exhaustive
def test_baselines(params):
    streaming = kept_positions(params, jaxllm.StreamingLLM(prompt_budget=10, sinks=3))
    assert streaming.tolist() == [[0, 1, 2, *range(93, 100)]] * 2
    snap = jaxllm.SnapKV(window_size=6, kernel_size=5, prompt_budget=32)
    assert kept_positions(params, snap).tolist() == kept_positions(params, ROCKET).tolist()
    random = jaxllm.RandomEviction(prompt_budget=20, window_size=4)
    draws = [*kept_positions(params, random), *kept_positions(params, random, layer=1)]
    assert len({tuple(draw) for draw in draws}) == 4
    assert all(draw[-4:].tolist() == [96, 97, 98, 99] for draw in draws)


@pytest.mark.slow
def test_a_function_of_the_values(params):
    policy = jaxllm.SparsePolicy(lambda p: p.values[:, 0] * p.keys[:, 1], prompt_budget=40)
    dense = prefilled(params, None)[1]
    scores = held(dense, 0, pool="v")[:, :68, 0] * held(dense, 0)[:, :68, 1]
    expected = [rocketkv.best(row, 8) + list(range(68, 100)) for row in scores]
    assert kept_positions(params, policy).tolist() == expected


@pytest.mark.slow
def test_no_score_displaces_the_window_and_nan_comes_last(params):
    def score(prompt):
        return jnp.array([jnp.nan, -jnp.inf, *[jnp.inf] * (len(prompt.keys) - 2)])

    policy = jaxllm.SparsePolicy(score, prompt_budget=32, window_size=2)
    assert kept_positions(params, policy)[0].tolist() == [*range(2, 32), 98, 99]
    assert kept_positions(params, policy, row=2)[0].tolist() == list(range(1, 33))


@pytest.mark.exhaustive
def test_a_selection_of_ones_own(params):
    def like_rocketkv(q, least, greatest, candidate):
        bounds = jnp.where(q.sum(0) > 0, greatest, least)
        return jax.nn.softmax(q @ bounds.T / q.shape[1] ** 0.5, where=candidate).sum(0)

    def step(policy):
        return jaxllm.decode_step(params, prefilled(params, policy)[1], TOKENS[:, 100])[0]

    expected = step(jaxllm.RocketKV(prompt_budget=None, topk=4))
    np.testing.assert_array_equal(step(jaxllm.SparsePolicy(topk=4)), expected)
    own = step(jaxllm.SparsePolicy(score_summaries=like_rocketkv, topk=4))
    np.testing.assert_allclose(own, expected, atol=1e-5)
    opposite = jaxllm.SparsePolicy(score_summaries=lambda *args: -like_rocketkv(*args), topk=4)
    assert np.abs(step(opposite) - expected).max() > 0.1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jaxllm.RocketKV(kernel_size=4), "must be odd"),
        (lambda: jaxllm.SnapKV(prompt_budget=32), "more than window_size"),
        (lambda: jaxllm.RocketKV(topk=0), "topk must be at least 1"),
        (lambda: jaxllm.RocketKV(topr=1.5), "topr must be an integer"),
        (lambda: jaxllm.RocketKV(kt_cache_dtype="int8"), "kt_cache_dtype must be one of"),
        (lambda: jaxllm.StreamingLLM(prompt_budget=4), "more than sinks"),
        (lambda: jaxllm.SparsePolicy(), "give score_tokens"),
        (lambda: jaxllm.SparsePolicy(abs), "needs prompt_budget"),
        (lambda: jaxllm.SparsePolicy(score_summaries=abs), "needs topk"),
        (lambda: jaxllm.SparsePolicy("norm", prompt_budget=64), "must be a function"),
    ],
)
def test_bad_policies(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()


def test_bad_uses(params):
    with pytest.raises(TypeError, match="must be a policy"):
        prefilled(params, jaxllm.RocketKV)
    with pytest.raises(ValueError, match="must divide"):
        prefilled(params, jaxllm.RocketKV(page_size=3))
    with pytest.raises(ValueError, match="sliding window"):
        prefilled(models.tiny(sliding_window=8), ROCKET)
    with pytest.raises(ValueError, match="one score for each of its 80 rows"):
        prefilled(params, jaxllm.SparsePolicy(lambda prompt: prompt.keys, prompt_budget=40))
    with pytest.raises(ValueError, match="final=True first"):
        jaxllm.decode_step(params, jaxllm.KVCache.create(params, 1, 8, sparse=ROCKET), [1])
