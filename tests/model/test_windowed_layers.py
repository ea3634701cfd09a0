"""Windowed layers beside full ones are a cache group of their own, which holds only the window."""

import dataclasses

import jax
import numpy as np
import pytest

import jaxllm
from jaxllm import LayerSpec, memory
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.sizing import choose_limits
from tests import models

LAYERS = [LayerSpec(windowed=True), LayerSpec()]
GEMMA = jaxllm.Config.named("gemma-3-12b")
FULL_BYTES = 32_768 * 48 * 2 * 8 * 256 * 2


@pytest.fixture(scope="module")
def mixed():
    return models.tiny(num_hidden_layers=3, layers=LAYERS, sliding_window=11)


@pytest.fixture(autouse=True)
def short_rings(request, monkeypatch):
    if "mixed" in request.fixturenames:
        monkeypatch.setattr("jaxllm.kv_cache.cache.RING_SLACK", 12)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=2e-4)


@pytest.mark.slow
def test_the_core_goes_round_its_rings(mixed):
    tokens, lengths = np.array(models.prompts(90, 90)), np.array([70, 31])
    expected, rows = np.asarray(jaxllm.forward(mixed, tokens)), np.array([0, 1, 0])
    cache = jaxllm.KVCache.create(mixed, 2, 80, page_size=4)
    assert [len(pools.k) for pools in cache.pools] == [14, 40, 14]
    logits, cache = jaxllm.prefill(mixed, cache, tokens, lengths)
    assert_close(logits, expected[[0, 1], lengths - 1])
    cache, lengths = cache.fork(rows, max_new_tokens=20), lengths[rows]
    for _ in range(4):  # a wrong draft, and then a path of three right ones beside it
        path = tokens[rows[:, None], lengths[:, None] + np.arange(3)]
        logits, cache = jaxllm.verify(mixed, cache, np.c_[[0] * 3, path], np.array([-1, -1, 1, 2]))
        cache, lengths = jaxllm.rewind(cache, 4, [[1, 2, 3]] * 3, [3] * 3), lengths + 3
        assert_close(logits[:, 3], expected[rows, lengths - 1])
    with pytest.raises(ValueError, match="room for 12 drafts"):
        jaxllm.verify(mixed, cache, np.ones((3, 13), int))


@pytest.mark.exhaustive
@pytest.mark.parametrize("draft", ["tree", None])
def test_the_engine_shares_preempts_and_drafts(mixed, draft):
    draft = draft and jaxllm.DraftModel(models.similar(mixed), tree=(2, 1))
    engine = jaxllm.Engine(mixed, **models.SMALL_POOL, max_num_tokens=32, draft=draft)
    start = models.prompts(41)[0]
    prompts = [start + rest for rest in models.prompts(3, 9, 20, seed=1)]
    models.assert_greedy(mixed, engine.generate(prompts, max_new_tokens=40, n=2))
    stats = engine.stats
    assert stats.prefix_hit_tokens and stats.preemptions and not stats.pages_in_use
    assert bool(stats.accepted_tokens) == bool(draft)


@pytest.mark.exhaustive
@pytest.mark.parametrize("every", [4, None])
def test_a_policy_acts_on_the_full_layers(mixed, every):
    """With one sink and the latest tokens, the full layer has a mask that is easy to write down."""
    policy = jaxllm.StreamingLLM(prompt_budget=6, sinks=1, evict_every=every)
    engine = jaxllm.Engine(mixed, **models.SMALL_POOL, sparse=policy)
    (done,) = engine.generate(models.prompts(30), max_new_tokens=14, logprobs=True)
    tokens = np.array(done.prompt_token_ids + done.token_ids)
    distances = np.arange(44)[:, None] - np.arange(44)
    reach = np.r_[[99] * 30, 5 + np.arange(14) % (every or 99)][:, None]
    masks = [distances < 11, (distances <= reach) | (np.arange(44) == 0), distances < 11]

    def attend(qkv, mask):
        q, k, v = qkv.apart()
        return jax.nn.dot_product_attention(q, k, v, mask=mask, is_causal=True), mask

    inputs = tokens, np.arange(44), 0, jax.tree_util.Partial(attend), masks
    head, _ = jaxllm.models.decoder.Decoder(mixed.config).apply({"params": mixed.weights}, *inputs)
    expected = jax.nn.log_softmax(head.logits())[np.arange(29, 43), tokens[30:]]
    assert_close(done.logprobs, expected)
    scores = jaxllm.score(mixed, tokens[None], [44], prompt_lengths=[30], sparse=policy)
    assert_close(scores[0, 29:], expected)


def test_budgets_are_for_the_full_layers(mixed):
    with pytest.raises(ValueError, match="has 1 layers that cache the whole text"):
        jaxllm.KVCache.create(mixed, 1, 8, sparse=jaxllm.KeyNorm(prompt_budget=(4, 4, 4)))


@pytest.fixture(scope="module")
def gemma():
    return jax.eval_shape(lambda: jaxllm.init(GEMMA, jax.random.key(0), dtype="bfloat16"))


def test_gemma_at_32k_holds_a_quarter_of_what_full_layers_would(gemma, monkeypatch):
    cache = jax.eval_shape(lambda params: jaxllm.KVCache.create(params, 1, 32_768), gemma)
    assert memory.nbytes(cache.pools) <= FULL_BYTES / 4

    monkeypatch.setattr(memory, "memory_bytes", lambda: 60 * 2**30)
    for batch in (1, 8):
        options = EngineOptions(max_batch_size=batch, max_seq_len=32_768, kv_cache_fraction=0.9)
        full, windowed = choose_limits(gemma, options).pool_sizes
        assert full == batch * 512
        held = (8 * full + 40 * windowed) / (48 * batch * 512)
        assert held <= 1 / 4


def test_short_of_memory_the_groups_fit_and_hold_more_tokens(gemma, monkeypatch):
    monkeypatch.setattr(memory, "memory_bytes", lambda: 60 * 2**30)
    options = EngineOptions(kv_cache_fraction=0.9)
    config = dataclasses.replace(GEMMA, layers=[LayerSpec(norms="both")], sliding_window=None)
    plain = choose_limits(gemma.replace(config=config), options).num_pages
    full, windowed = choose_limits(gemma, options).pool_sizes
    assert 2 * plain < full and plain / 2 < windowed
    assert 8 * full + 40 * windowed < 1.07 * 48 * plain
