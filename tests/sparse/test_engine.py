"""Sparse policies in the engine, beside each of its other features."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxllm
from tests import models
from tests.models import exhaustive, tokens_of
from tests.sparse import oracle

ROCKET = jaxllm.RocketKV(window_size=6, kernel_size=5, prompt_budget=30, topr=5, topk=4)
POLICIES = {
    "both": ROCKET,
    "eviction": dataclasses.replace(ROCKET, topk=None),
    "selection": dataclasses.replace(ROCKET, prompt_budget=None),
}
(TEXT,) = models.prompts(100)
PROMPTS = [TEXT[:73], TEXT[:1], TEXT, TEXT[:30], TEXT[:73], *models.prompts(31, seed=1)]
SIZES = {"page_size": 8, "max_batch_size": 8, "num_pages": 19, "max_num_tokens": 23}


def assert_greedy(params, policy, completions):
    for done in completions:
        count = len(done.prompt_token_ids)
        logits, _ = oracle.run(params, done.prompt_token_ids + done.token_ids, count, policy)
        assert done.token_ids == logits[count - 1 : -1].argmax(1).tolist()


@pytest.mark.parametrize("name", ["both", exhaustive("eviction"), exhaustive("selection")])
@pytest.mark.slow
def test_chunks_prefix_hits_and_preemption_change_nothing(params, name):
    busy = jaxllm.Engine(params, sparse=POLICIES[name], **SIZES)
    expected = busy.generate(PROMPTS, max_new_tokens=50)
    assert_greedy(params, POLICIES[name], expected)
    assert busy.stats.preemptions and busy.stats.prefix_hit_tokens and not busy.stats.pages_in_use
    # An answer was computed sparsely, so its pages must not serve a prompt that contains it.
    busy.generate(PROMPTS[:1], max_new_tokens=50)
    again = busy.generate([PROMPTS[0] + expected[0].token_ids[:30]], max_new_tokens=8)
    assert_greedy(params, POLICIES[name], again)


@pytest.mark.exhaustive
def test_budgets_that_cover_everything_give_dense_tokens(params):
    policy = jaxllm.RocketKV(prompt_budget=100, topk=32)
    models.assert_greedy(params, jaxllm.generate(params, PROMPTS, max_new_tokens=20, sparse=policy))


def test_eviction_returns_pages(params):
    engine = jaxllm.Engine(params, sparse=ROCKET, **SIZES)
    for prompt in models.prompts(80, 80):
        engine.add(prompt, max_new_tokens=10)
    for _ in range(9):
        engine.step()
    # Two dense prompts would need 20 pages. These hold 30 survivors and a few new tokens each.
    assert (engine.stats.pages_in_use, engine.stats.preemptions) == (9, 0)


def test_samples_share_one_prefill_and_one_eviction(params):
    asked = {"n": 4, "temperature": 1, "seed": 0, "max_new_tokens": 12}
    engine = jaxllm.Engine(params, sparse=ROCKET, prefix_cache=False, **SIZES)
    together = tokens_of(engine.generate([TEXT[:60]], **asked))
    assert engine.stats.computed_tokens == 60 + 4 * 11
    assert len(set(map(tuple, together))) == 4
    again = engine.generate([TEXT[:60]], logprobs=True, **asked)
    for tokens, done in zip(together, again, strict=True):
        logprobs = jax.nn.log_softmax(oracle.run(params, TEXT[:60] + tokens, 60, ROCKET)[0][59:-1])
        np.testing.assert_allclose(done.logprobs, logprobs[np.arange(12), tokens], atol=1e-4)


@pytest.mark.exhaustive
def test_more_prompts_in_a_step_than_there_are_query_buffers(params):
    prompts = models.prompts(*range(31, 43))
    done = jaxllm.generate(params, prompts, sparse=ROCKET, max_new_tokens=3, max_batch_size=16)
    assert_greedy(params, ROCKET, done)


@pytest.mark.exhaustive
def test_a_contiguous_cache_selects_and_refuses_to_evict(params):
    options = {"cache_layout": "contiguous", "max_new_tokens": 9}
    policy = POLICIES["selection"]
    assert_greedy(params, policy, jaxllm.generate(params, PROMPTS[:2], sparse=policy, **options))
    with pytest.raises(ValueError, match="eviction needs cache_layout='paged'"):
        jaxllm.generate(params, PROMPTS, sparse=ROCKET, **options)


@pytest.mark.exhaustive
def test_an_fp8_cache_gives_what_it_gives_in_the_core(params):
    policy, scales = dataclasses.replace(ROCKET, kt_cache_dtype="fp8"), (0.5, 0.25)
    options = {"kv_cache_dtype": "fp8", "kv_scales": scales, "sparse": policy, "logprobs": True}
    (done,) = jaxllm.generate(params, [TEXT], max_new_tokens=9, **options)
    cache = jaxllm.KVCache.create(params, 1, 128, dtype="fp8", kv_scales=scales, sparse=policy)
    logits, cache = jaxllm.prefill(params, cache, [TEXT], [100])
    for token, logprob in zip(done.token_ids, done.logprobs, strict=True):
        np.testing.assert_allclose(jax.nn.log_softmax(logits)[0, token], logprob, atol=1e-4)
        logits, cache = jaxllm.decode_step(params, cache, [token])


def test_new_weights_replay_live_requests(params):
    engine = jaxllm.Engine(params, sparse=ROCKET, **SIZES)
    engine.add(TEXT, max_new_tokens=12)
    other, before, done = models.swap_weights(engine, steps=9)
    assert_greedy(params, ROCKET, [dataclasses.replace(done, token_ids=before)])
    logits, _ = oracle.run(other, TEXT + done.token_ids, len(TEXT), ROCKET)
    assert done.token_ids[len(before) :] == logits[len(TEXT + before) - 1 : -1].argmax(1).tolist()


def test_an_equal_policy_compiles_nothing(params, compilations):
    jaxllm.generate(params, [TEXT], sparse=ROCKET, max_new_tokens=3, **SIZES)
    compilations.clear()
    jaxllm.generate(
        params, [TEXT[:70]], sparse=dataclasses.replace(ROCKET), max_new_tokens=5, **SIZES
    )
    assert not compilations


def test_a_faulty_function_is_refused_when_the_engine_is_made(params):
    with pytest.raises(ValueError, match="score_summaries must return one score"):
        jaxllm.Engine(params, sparse=jaxllm.SparsePolicy(score_summaries=lambda *a: 0, topk=2))


def test_the_pool_must_hold_the_prompt_and_its_survivors_but_not_the_output_too(params):
    engine = jaxllm.Engine(params, sparse=ROCKET, **SIZES)
    with pytest.raises(ValueError, match=r"20 pages with those that survive.*has 19"):
        engine.generate(models.prompts(121))
    assert len(engine.generate(models.prompts(120), max_new_tokens=100)[0].token_ids) == 100
