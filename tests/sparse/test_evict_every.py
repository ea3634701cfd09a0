"""Eviction while decoding, and a budget for each layer."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxllm
from jaxllm import memory
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.sizing import choose_limits
from tests import models
from tests.models import exhaustive, tokens_of
from tests.sparse import oracle
from tests.sparse.test_engine import assert_greedy
from tests.sparse.test_policies import EXPECTED, keys_of

pytestmark = pytest.mark.slow

# It has everything at once: two cache groups, which are cut at different tokens, and selection.
POLICY = jaxllm.RocketKV(
    prompt_budget=(14, 21), evict_every=6, window_size=4, kernel_size=3, topk=4, page_size=2
)
(TEXT,) = models.prompts(100)
PROMPTS = [TEXT[:41], TEXT[:1], TEXT[:60], TEXT[:17], TEXT[:41]]
SIZES = {"page_size": 8, "max_batch_size": 4, "num_pages": 13, "max_num_tokens": 23}
TOKENS, LENGTHS = np.array(models.prompts(70, 70, 70)), np.array([30, 3, 17])


def expected_logits(params, row, stop, **options):
    """After each token from the prompt's last on."""
    return oracle.run(params, TOKENS[row, :stop], LENGTHS[row], POLICY, **options)[0][
        LENGTHS[row] - 1 :
    ]


def following(start, stop):
    """Each row's tokens from `start` to `stop` after its prompt."""
    return np.stack([row[n + start : n + stop] for row, n in zip(TOKENS, LENGTHS, strict=True)])


@jax.jit
def decoded(params, cache, tokens):
    step = lambda cache, column: jaxllm.decode_step(params, cache, column)[::-1]  # noqa: E731
    cache, logits = jax.lax.scan(step, cache, tokens.T)
    return logits.swapaxes(0, 1), cache


@pytest.fixture
def cache(params):
    options = {"page_size": 4, "sparse": POLICY, "max_prompt_len": 30, "max_drafts": 4}
    empty = jaxllm.KVCache.create(params, 3, 10**6, **options)
    return jaxllm.prefill(params, empty, TOKENS[:, :30], LENGTHS)[1]


def test_the_score_function_sees_each_slots_position(params):
    """Sinks 0 and 1 and the latest tokens stay: 0 1 6 7 8 9, then 0 1 8 9 10 11, and so on."""
    seen = []

    def latest(prompt):
        jax.debug.callback(
            lambda p, n: seen.append(p[:n].tolist()), prompt.positions, prompt.length
        )
        return jnp.where(prompt.positions < 2, jnp.inf, prompt.positions)

    policy = jaxllm.SparsePolicy(latest, prompt_budget=6, window_size=1, evict_every=2)
    cache = jaxllm.KVCache.create(params, 1, 16, sparse=policy)
    _, cache = jaxllm.prefill(params, cache, [TEXT[:10]], [10])
    _, cache = decoded(params, cache, np.array([TEXT[10:15]]))
    assert (cache.kv_lens.tolist(), cache.positions.tolist()) == ([7], [15])
    held = [list(range(10)), [0, 1, *range(6, 12)], [0, 1, *range(8, 14)]]
    assert seen == [positions for positions in held for _ in range(4)]  # 2 layers of 2 KV heads


def test_greedy_tokens_are_those_of_transformers_with_the_matching_mask():
    params, expected = models.reference("qwen2")
    policy = jaxllm.StreamingLLM(prompt_budget=12, sinks=2, evict_every=5)
    tokens, key = np.stack([expected["tokens"][:20]] * 2), jax.random.key(0)
    asked = {"max_new_tokens": 40, "temperature": 0, "ignore_eos": True, "n": 2}
    out = jaxllm.rollout(params, tokens, [3, 20], key, sparse=policy, **asked)
    assert out.tokens.tolist() == [EXPECTED["greedy"][n] for n in ("3", "3", "20", "20")]


def test_the_core_scans_in_pools_of_each_layers_size(params, cache):
    assert [len(pools.k) for pools in cache.pools] == [3 * 6, 3 * 8]  # the budget, 6 and 4 slots
    logits, cache = decoded(params, cache, following(0, 20))
    more, cache = decoded(params, cache.fork([0, 1, 2], max_new_tokens=20), following(20, 40))
    assert not cache.overflowed.any()
    for row, found in enumerate(np.concatenate([logits, more], axis=1)):
        expected = expected_logits(params, row, LENGTHS[row] + 40)[1:]
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.exhaustive
def test_a_later_turn_evicts_again(params, cache):
    shapes = jax.tree.map(jnp.shape, cache)
    last, cache = jaxllm.prefill(params, cache, following(0, 13), [13] * 3)
    assert jax.tree.map(jnp.shape, cache) == shapes
    assert [len(keys_of(cache, 0, row)[0]) for row in range(3)] == [14, 16, 14]
    logits, _ = decoded(params, cache, following(13, 33))
    for row in range(3):
        expected = expected_logits(params, row, LENGTHS[row] + 33, dense_appends=13)[13:]
        np.testing.assert_allclose(np.vstack([last[row], logits[row]]), expected, atol=1e-4)


def test_drafts_in_the_core_stop_at_the_next_eviction(params, cache):
    done, chain = np.zeros(3, int), np.tile(np.arange(4), (3, 1))
    expected = [expected_logits(params, row, 70)[1:] for row in range(3)]
    for _ in range(6):
        drafts = np.stack([following(n, n + 4)[row] for row, n in enumerate(done)])
        drafts[:, 3] = 1  # the last is always wrong
        counts = np.minimum(cache.steps_until_eviction, 3)
        logits, drafted = jaxllm.verify(params, cache, drafts)
        if counts.min() < 3:
            with pytest.raises(ValueError, match="beyond its next eviction"):
                jaxllm.rewind(drafted, 4, chain, [3] * 3)
        cache = jaxllm.rewind(drafted, 4, chain, counts)
        for row, (start, count) in enumerate(zip(done, counts, strict=True)):
            np.testing.assert_allclose(
                logits[row, :count], expected[row][start:][:count], atol=1e-4
            )
        done += counts
    assert done.min() < 18
    with pytest.raises(ValueError, match="created with max_drafts=5"):
        jaxllm.verify(params, cache, following(0, 5))
    with pytest.raises(ValueError, match="chains only"):
        jaxllm.verify(params, cache, following(0, 3), [-1, 0, 0])


def test_score_gives_the_logprobs_of_generation(params):
    ends = np.array([70, 50, 17])
    options = {"prompt_lengths": LENGTHS, "sparse": POLICY, "temperature": 0.5}
    for row, found in enumerate(jaxllm.score(params, TOKENS, ends, **options)):
        start, stop, expected = LENGTHS[row], ends[row], np.zeros(69)
        logprobs = jax.nn.log_softmax(expected_logits(params, row, stop)[:-1] / 0.5)
        expected[start - 1 : stop - 1] = logprobs[np.arange(stop - start), TOKENS[row, start:stop]]
        np.testing.assert_allclose(found, expected, atol=2e-4)


@pytest.mark.exhaustive
def test_the_gradient_of_a_sparse_score_is_an_error(params):
    def loss(params, stop=lambda x: x):
        sparse = jaxllm.score(params, TOKENS, [70, 50, 17], prompt_lengths=LENGTHS, sparse=POLICY)
        return stop(sparse).sum() * params.weights["head"].sum()

    with pytest.raises(TypeError, match="no gradient under a sparse policy"):
        jax.eval_shape(jax.grad(loss), params)
    gradient = jax.grad(loss)(params, jax.lax.stop_gradient)
    assert (gradient.weights["head"] < 0).all() and not gradient.weights["embedding"].any()


@pytest.mark.parametrize("steps", [1, 8])
def test_the_engine_with_chunks_prefix_hits_and_preemption(params, steps):
    engine = jaxllm.Engine(params, sparse=POLICY, steps_per_launch=steps, **SIZES)
    assert_greedy(params, POLICY, engine.generate(PROMPTS, max_new_tokens=40))
    short = engine.generate(models.prompts(2, 3, 4, 5), max_new_tokens=40)
    assert_greedy(params, POLICY, short)
    assert engine.stats.preemptions and engine.stats.prefix_hit_tokens
    assert engine.stats.pages_in_use == 0


def test_the_pages_in_use_stay_flat_in_a_text_longer_than_the_pool(params):
    engine, pages = jaxllm.Engine(params, sparse=POLICY, **SIZES), []
    engine.add(TEXT[:9], max_new_tokens=240)
    while engine.busy:
        updates = engine.step()
        pages.append(engine.stats.pages_in_use)
    assert len(updates[-1].completion.token_ids) == 240 and set(pages[20:-2]) == {4}


def test_samples_share_one_prefill(params):
    engine = jaxllm.Engine(params, sparse=POLICY, **SIZES)
    asked = {"n": 2, "temperature": 1, "seed": 0, "max_new_tokens": 20, "logprobs": True}
    samples = engine.generate([TEXT[:23]], **asked)
    assert engine.stats.computed_tokens == 23 + 2 * 19 and samples[0].text != samples[1].text
    for done in samples:
        logits, _ = oracle.run(params, TEXT[:23] + done.token_ids, 23, POLICY)
        expected = jax.nn.log_softmax(logits[22:-1])[np.arange(20), done.token_ids]
        np.testing.assert_allclose(done.logprobs, expected, atol=1e-4)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("policy", "tree"),
    [
        (POLICY, (1, 1, 1)),
        exhaustive(dataclasses.replace(POLICY, evict_every=None, topk=None), (2, 1)),
    ],
    ids=["a chain", "a tree under budgets alone"],
)
def test_drafts_in_the_engine_change_no_token(params, policy, tree):
    drafter = jaxllm.DraftModel(models.similar(params), tree=tree)
    engine = jaxllm.Engine(params, sparse=policy, draft=drafter, steps_per_launch=3, **SIZES)
    assert_greedy(params, policy, engine.generate(PROMPTS, max_new_tokens=40))
    assert 0 < engine.stats.accepted_tokens < engine.stats.drafted_tokens


@pytest.mark.exhaustive
@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_an_fp8_engine_on_a_mesh_gives_what_a_rollout_gives_on_one_device(params):
    """TOVA averages over all heads, and so over the devices."""
    options = {"sparse": jaxllm.TOVA(prompt_budget=(9, 13), evict_every=4), "kv_cache_dtype": "fp8"}
    options |= {"max_new_tokens": 20, "temperature": 0}
    mesh = jax.make_mesh((2,), ("model",), devices=jax.devices()[:2])
    prompts = [row[:n].tolist() for row, n in zip(TOKENS, LENGTHS, strict=True)]
    found = jaxllm.generate(params.replace(mesh=mesh), prompts, **options, **SIZES)
    out = jaxllm.rollout(params, TOKENS, LENGTHS, jax.random.key(0), **options)
    assert tokens_of(found) == out.tokens.tolist()


def test_smaller_budgets_leave_memory_for_more_requests(params, monkeypatch):
    monkeypatch.setattr(memory, "memory_bytes", lambda: 2**23)

    def pages(budget, **options):
        policy = jaxllm.KeyNorm(prompt_budget=budget, evict_every=8)
        limits = choose_limits(params, EngineOptions(sparse=policy, page_size=8, **options))
        return limits.pool_sizes

    assert len(set(pages((24, 120), max_batch_size=2))) == 1  # memory is not short
    (equal,), (large, small) = pages(120), pages((24, 120))
    assert large > 1.4 * equal and small < large / 2
    assert (large + small) / 2 == pytest.approx(equal, rel=1 / 16)  # sizes have 5 significant bits


def test_a_short_text_gets_no_pages_for_the_whole_budget(params):
    def shapes(room):
        cache = jaxllm.KVCache.create(params, 1, 64, sparse=jaxllm.RKV(evict_every=128))
        return jaxllm.evict(cache).fork(1, max_new_tokens=room).pools[0].k

    found = [len(jax.eval_shape(functools.partial(shapes, room))) for room in (None, 100, 10**6)]
    assert found == [1, 3, (2048 + 128) // 64]


def test_a_second_question_finds_what_the_first_turn_evicted(params):
    """The history is kept whole, and each turn evicts from it afresh."""
    policy = jaxllm.SnapKV(prompt_budget=14, window_size=4, kernel_size=3)
    history = jaxllm.KVCache.create(params, 1, 64, sparse=policy)
    turn = functools.partial(jaxllm.prefill, params, final=False)
    _, first = turn(history, [TEXT[:40]], [40])
    _, second = turn(first, [TEXT[40:80]], [12])
    kept = []
    for history, length in ((first, 40), (second, 52)):
        expected = oracle.run(params, TEXT[:length], length, policy)[1][0][0]
        found = keys_of(jaxllm.evict(history), layer=0)[0]
        np.testing.assert_array_equal(found, keys_of(history, layer=0)[0, expected])
        kept.append(set(expected))
    assert min(kept[1] - kept[0]) < 36
