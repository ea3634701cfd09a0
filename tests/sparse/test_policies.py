"""What each policy keeps, and which settings it refuses."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxllm
from jaxllm.entrypoints.cli.policies import describe, parse_policy
from tests import models, rocketkv
from tests.models import slow

EXPECTED = json.loads((models.REFERENCE / "eviction.json").read_text())


def keys_of(cache, layer, row=0):
    """A sequence's keys in one layer, as [kv_heads, slots, d]."""
    groups = zip(cache.spec.groups, cache.tables, strict=True)
    ((table, kv_lens),) = [table for group, table in groups if layer in group.layers]
    pages = np.asarray(cache.pools[layer].k)[np.asarray(table[row])]
    return np.concatenate(pages, axis=1)[:, : int(kv_lens[row])]


@pytest.mark.parametrize(
    "text",
    [
        "tova:prompt_budget=24",
        slow("keynorm:prompt_budget=24"),
        slow("streamingllm:prompt_budget=24,sinks=3"),
        slow("snapkv:prompt_budget=24,window_size=4,kernel_size=3,pooling=mean"),
        slow("pyramidkv:prompt_budget=24,window_size=4,kernel_size=3,beta=2"),
    ],
)
def test_the_kept_positions_are_those_of_kvpress(text):
    params, expected = models.reference("qwen2")
    cache = jaxllm.KVCache.create(params, 1, 48, sparse=parse_policy(text))
    _, whole = jaxllm.prefill(params, cache, expected["tokens"][None], [48], final=False)
    evicted = jaxllm.evict(whole)
    for layer, positions in enumerate(EXPECTED["kept"][text.partition(":")[0]]):
        kept = np.take_along_axis(keys_of(whole, layer), np.array(positions)[..., None], axis=1)
        np.testing.assert_array_equal(keys_of(evicted, layer), kept)


def test_rkv_weighs_attention_against_redundancy():
    rng, (n, window) = np.random.default_rng(0), (150, 3)
    keys, queries = rng.standard_normal((n, 8)), rng.standard_normal((window, 2, 8))
    votes = rocketkv.softmax((queries @ keys[:-window].T).max(axis=1) / 8**0.5).mean(axis=0)
    attention = [votes[max(j - 1, 0) : j + 2].max() for j in range(n - window)]
    units = keys / np.linalg.norm(keys, axis=1, keepdims=True)
    cosines = units @ units.T - np.eye(n)
    for row in cosines:
        row[np.flatnonzero(row > 0.5)[-1:]] = 0
    redundancy = rocketkv.softmax(cosines.mean(axis=0))[:-window]

    padded = jnp.pad(keys, ((0, 10), (0, 0)))
    prompt = jaxllm.CachedPrompt(padded, padded, jnp.asarray(queries), n, 0, 0)
    scores = jax.jit(jaxllm.RKV(window_size=window, kernel_size=3).rank_tokens)(prompt)
    expected = 0.1 * np.array(attention) - 0.9 * redundancy
    np.testing.assert_allclose(scores[: n - window], expected, atol=1e-7)


def test_random_eviction_draws_for_each_seed_layer_and_head_whatever_the_padding():
    def draws(seed=0, layer=0, head=0, rows=16):
        keys = jnp.zeros((rows, 2))
        prompt = jaxllm.CachedPrompt(keys, keys, jnp.zeros((1, 1, 2)), 16, layer, head)
        return tuple(jaxllm.RandomEviction(seed=seed).rank_tokens(prompt).tolist()[:16])

    assert draws() == draws(rows=32) and len(set(draws())) == 16
    assert len({draws(), draws(seed=1), draws(layer=1), draws(head=1)}) == 4


def test_attention_is_a_causal_softmax_even_of_large_scores():
    rng = np.random.default_rng(0)
    keys, queries = rng.standard_normal((40, 4)), 50 * rng.standard_normal((3, 2, 4))
    prompt = jaxllm.CachedPrompt(jnp.asarray(keys), keys, jnp.asarray(queries), 30, 0, 0)
    seen = np.arange(40) <= np.arange(27, 30)[:, None, None]
    expected = rocketkv.softmax(np.where(seen, queries @ keys.T / 2, -np.inf))
    np.testing.assert_allclose(jax.jit(jaxllm.CachedPrompt.attention)(prompt), expected, atol=1e-4)


def test_a_score_function_can_differentiate_the_attention():
    keys, queries = np.random.default_rng(0).standard_normal((2, 6, 4), np.float32)

    def ours(keys):
        return jaxllm.CachedPrompt(keys, keys, queries[None, :2], 6, 0, 0).attention()[0]

    def plain(keys):
        return jax.nn.softmax(queries[:2] @ keys.T / 2)

    np.testing.assert_allclose(*(jax.jit(jax.jacrev(f))(keys) for f in (ours, plain)), atol=1e-5)


def test_rocketkv_from_one_budget():
    sizes = {"max_seq_len": 16384, "max_new_tokens": 128, "head_dim": 128}
    expected = {"prompt_budget": 1467, "page_size": 4, "topr": 82, "topk": 32}
    assert jaxllm.RocketKV.for_budget(256, **sizes) == jaxllm.RocketKV(**expected)
    assert jaxllm.RocketKV.for_budget(256, **sizes, page_size=16).topk == 8
    ample = jaxllm.RocketKV.for_budget(16384, **sizes, kernel_size=5)
    assert (ample.prompt_budget, ample.page_size, ample.kernel_size) == (16256, 1, 5)


def test_a_kernel_that_is_too_wide_for_the_budget(recwarn):
    jaxllm.SnapKV(prompt_budget=256, kernel_size=15), jaxllm.RocketKV(), jaxllm.PyramidKV()
    assert not recwarn
    with pytest.warns(UserWarning, match=r"only 3\.6 of them.*kernel_size of 27 or less") as seen:
        jaxllm.RocketKV(prompt_budget=256)
    assert seen[0].filename == __file__


def test_settings_on_the_command_line_and_in_a_jobs_digest():
    policy = parse_policy("rkv:prompt_budget=512/256,importance=0.25,evict_every=64")
    assert policy == jaxllm.RKV(prompt_budget=[512, 256], importance=0.25, evict_every=64)
    settings = describe(policy)["RKV"]
    assert (settings["prompt_budget"], settings["importance"]) == ((512, 256), 0.25)
    released = {"window_size": 32, "kernel_size": 63, "prompt_budget": 2048, "page_size": 1}
    assert describe(jaxllm.SnapKV()) == {"SnapKV": released}


def create(params, policy):
    return jaxllm.KVCache.create(params, 1, 64, sparse=policy)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda _: jaxllm.SnapKV(prompt_budget=(600, 32)), r"\(32\) includes the window"),
        (lambda _: jaxllm.SnapKV(prompt_budget=()), "empty list"),
        (lambda _: jaxllm.SnapKV(prompt_budget=(600, 0.5)), "must be an integer"),
        (lambda _: jaxllm.StreamingLLM(prompt_budget=(9, 4)), r"\(4\) must be more than sinks"),
        (lambda _: jaxllm.RocketKV(prompt_budget=None, evict_every=8), "needs a prompt_budget"),
        (lambda _: jaxllm.TOVA(evict_every=0), "evict_every must be at least 1"),
        (lambda _: jaxllm.PyramidKV(prompt_budget=256), "is 13, and must be more than window"),
        (lambda _: jaxllm.PyramidKV(beta=0.5), "beta must be at least 1"),
        (lambda _: jaxllm.RKV(importance=2), "importance must be"),
        (
            lambda p: create(p, jaxllm.TOVA(prompt_budget=(9, 8, 7))),
            "3 budgets, but the model has 2",
        ),
        (lambda p: jaxllm.score(p, [[1, 2]], [2], sparse=jaxllm.TOVA()), "needs prompt_lengths"),
        (lambda p: jaxllm.evict(create(p, None)), "nothing to evict"),
        (lambda p: create(p, jaxllm.TOVA()).steps_until_eviction, "has no evict_every"),
    ],
)
def test_bad_settings(params, make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(params)
