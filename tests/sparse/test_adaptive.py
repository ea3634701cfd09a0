"""Budgets that adapt to the heads, and scores that a policy keeps or reconstructs."""

import dataclasses
import functools
import json
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxllm
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.sizing import choose_limits
from jaxllm.kv_cache import heads
from tests import models
from tests.models import exhaustive
from tests.sparse import oracle

pytestmark = pytest.mark.slow

EXPECTED = json.loads((models.REFERENCE / "eviction.json").read_text())["adaptive"]
IDS = {"instruction": [7, 8, 9], "continuation": [10, 11], "after": [3]}
WEIGHTS = np.random.default_rng(0).standard_normal((2, 32, 4)).astype("float32")
SNAP = jaxllm.SnapKV(prompt_budget=20, window_size=3, kernel_size=1, adaptive_heads=True)
(TEXT,) = models.prompts(100)
PROMPTS = [TEXT[:73], TEXT[:2], TEXT, TEXT[:21], TEXT[:73], *models.prompts(45, seed=1)]
SIZES = {"page_size": 8, "max_batch_size": 8, "num_pages": 24, "max_num_tokens": 23}


@pytest.fixture(scope="module")
def params():
    return models.tiny(num_attention_heads=8, num_key_value_heads=4)


def linear(weights, hidden, layer):
    return hidden @ jnp.asarray(weights)[layer]


def halved(prompt):
    return prompt.scores / 2


def learned(weights=WEIGHTS, **options):
    settings = {"prompt_budget": 20, "window_size": 2, "adaptive_heads": True} | options
    return jaxllm.SparsePolicy(halved, score_hidden=Partial(linear, weights), **settings)


POLICIES = {
    "snapkv": SNAP,
    "a share": dataclasses.replace(SNAP, prompt_budget=0.29),
    "an even share": dataclasses.replace(SNAP, prompt_budget=0.5, adaptive_heads=False),
    "selection and evict_every": jaxllm.RocketKV(
        prompt_budget=20,
        window_size=3,
        kernel_size=1,
        adaptive_heads=True,
        topk=(3, 5),
        evict_every=7,
    ),
    "h2o": jaxllm.H2O(prompt_budget=20, window_size=3),
    "h2o again": jaxllm.H2O(
        prompt_budget=(20, 12), window_size=3, evict_every=5, adaptive_heads=True
    ),
    "learned": learned(evict_every=6, accumulate="max"),
}
UPDATES = {"learned": {"update": lambda scores: scores / 2}}


def forms(*in_ci):
    return [name if name in in_ci else exhaustive(name) for name in POLICIES]


def positions(cache, whole, layer):
    """Where each head's keys of row 0 lie in the dense cache."""
    pool, table = cache.pools[layer], jax.tree.map(lambda x: x[0], cache.sequences().tables[0])
    (tables, lens), _ = heads.of_sequence(
        heads.lens_of(pool, table[0]), table, cache.positions[0], pool.page_size
    )
    keys = np.asarray(pool.with_heads(1).k)[np.asarray(tables), 0].reshape(
        len(lens), -1, pool.k.shape[3]
    )
    every = np.concatenate(
        np.asarray(whole.pools[layer].k)[np.asarray(whole.page_table[0])], axis=1
    )
    return [
        (k[:n, None] == all_).all(2).argmax(1).tolist()
        for k, n, all_ in zip(keys, lens, every, strict=True)
    ]


@pytest.mark.parametrize(
    "name", ["snapkv", "kvzip in chunks", exhaustive("keynorm"), exhaustive("kvzip")]
)
def test_it_keeps_what_kvpress_does_and_has_transformers_logprobs(name):
    params, reference = models.reference("qwen2")
    tokens = reference["tokens"][:48]
    in_chunks = jaxllm.Reconstruction(**IDS, before=tokens[:6].tolist(), chunk_size=12)
    policy = {
        "snapkv": dataclasses.replace(
            SNAP, prompt_budget=0.5, window_size=4, kernel_size=3, pooling="mean"
        ),
        "keynorm": jaxllm.KeyNorm(prompt_budget=10, adaptive_heads=True),
        "kvzip": jaxllm.KVzip(prompt_budget=0.5, reconstruction=jaxllm.Reconstruction(**IDS)),
        "kvzip in chunks": jaxllm.KVzip(prompt_budget=0.25, reconstruction=in_chunks),
    }[name]
    cache = jaxllm.KVCache.create(params, 1, 48, sparse=policy, page_size=4, max_prompt_len=40)
    _, whole = jaxllm.prefill(params, cache, tokens[None, :40], [40], final=False)
    cache = jaxllm.evict(whole, params=params)
    assert [positions(cache, whole, layer) for layer in range(2)] == EXPECTED[name]["kept"]
    logprobs = jax.nn.log_softmax(jaxllm.verify(params, cache, tokens[None, 40:47])[0][0])
    np.testing.assert_allclose(
        logprobs[np.arange(7), tokens[41:]], EXPECTED[name]["logprobs"], atol=1e-4
    )


@pytest.mark.parametrize("name", forms())
def test_the_core(params, name):
    """Rows are long, shorter than the window, and one over the budget. They fork, and go on."""
    policy, lengths = POLICIES[name], np.array([70, 2, 21])
    texts = np.array(models.prompts(100, 100, 100))
    cache = jaxllm.KVCache.create(params, 3, 80, page_size=8, sparse=policy, max_prompt_len=70)
    _, cache = jaxllm.prefill(params, cache, texts[:, :30], lengths.clip(max=30), final=False)
    _, cache = jaxllm.prefill(params, cache, texts[:, 30:70], (lengths - 30).clip(0))
    rows = np.array([0, 2, 1, 0])
    cache, texts, lengths, found = (
        cache.fork(rows, max_new_tokens=26),
        texts[rows],
        lengths[rows],
        [],
    )
    texts[3, 70:] = TEXT[:30]
    for step in range(26):
        logits, cache = jaxllm.decode_step(params, cache, texts[range(4), lengths + step])
        found.append(logits)
    for text, length, own in zip(texts, lengths, np.swapaxes(found, 0, 1), strict=True):
        expected, _ = oracle.run(
            params, text[: length + 26], length, policy, **UPDATES.get(name, {})
        )
        np.testing.assert_allclose(own, expected[length:], atol=2e-4)


@pytest.mark.parametrize("name", forms())
def test_the_engine_with_samples_drafts_and_preemption(params, name):
    draft = jaxllm.DraftModel(models.similar(params), 2)
    engine = jaxllm.Engine(params, sparse=POLICIES[name], draft=draft, **SIZES)
    done = engine.generate(PROMPTS, max_new_tokens=40, n=2, temperature=1, seed=0, logprobs=True)
    stats = engine.stats
    assert stats.accepted_tokens and (stats.preemptions or POLICIES[name].evict_every)
    for completion in done:
        oracle.assert_logprobs(params, POLICIES[name], completion, **UPDATES.get(name, {}))
    assert not stats.pages_in_use


@pytest.mark.parametrize("n", [3, exhaustive(1)])
@pytest.mark.parametrize("name", forms("a share"))
def test_rollout(params, name, n):
    tokens, lengths = np.array(models.prompts(60, 60, 60)), np.array([60, 2, 23])
    options = {"max_new_tokens": 21, "sparse": POLICIES[name], "page_size": 8, "max_batch_size": 2}
    out = jax.device_get(jaxllm.rollout(params, tokens, lengths, jax.random.key(0), n=n, **options))
    for text, length, new, logprobs in zip(
        out.sequences, out.prompt_lengths, out.tokens, out.logprobs, strict=True
    ):
        ids = {"prompt_token_ids": text[:length].tolist(), "token_ids": new.tolist()}
        done = types.SimpleNamespace(**ids, logprobs=logprobs)
        oracle.assert_logprobs(params, POLICIES[name], done, **UPDATES.get(name, {}))


@pytest.mark.exhaustive
def test_kvzip_is_the_same_in_the_engine_the_core_and_a_rollout_with_an_fp8_cache(params):
    policy = jaxllm.KVzip(prompt_budget=0.3, reconstruction=jaxllm.Reconstruction(chunk_size=32))
    stored = {"kv_scales": (0.5, 0.25), "sparse": policy, "page_size": 8}
    asked = {"max_new_tokens": 9, "temperature": 0, "kv_cache_dtype": "fp8", **stored}
    text = params.tokenizer.encode_chat([{"role": "user", "content": bytes(TEXT[:70]).decode()}])
    (done,) = jaxllm.generate(
        params, [text], logprobs=True, draft=jaxllm.DraftModel(params), **asked
    )
    out = jaxllm.rollout(params, [text], [len(text)], jax.random.key(0), **asked)
    np.testing.assert_allclose(out.logprobs[0], done.logprobs, atol=1e-4)
    cache = jaxllm.KVCache.create(params, 1, 128, dtype="fp8", **stored)
    logits, cache = jaxllm.prefill(params, cache, [text], [len(text)])
    for token, logprob in zip(done.token_ids, done.logprobs, strict=True):
        np.testing.assert_allclose(jax.nn.log_softmax(logits)[0, token], logprob, atol=1e-4)
        logits, cache = jaxllm.decode_step(params, cache, [token])


@pytest.mark.exhaustive
def test_a_later_turn_counts_the_attention_of_the_tokens_before_it(params):
    policy = dataclasses.replace(POLICIES["h2o again"], prompt_budget=20, evict_every=9)
    cache = jaxllm.KVCache.create(params, 1, 100, page_size=8, sparse=policy, max_prompt_len=40)
    _, cache = jaxllm.prefill(params, cache, [TEXT[:40]], [40])
    for token in TEXT[40:44]:
        _, cache = jaxllm.decode_step(params, cache, [token])
    _, cache = jaxllm.prefill(params, cache, [TEXT[44:60]], [16])
    logits, _ = jaxllm.decode_step(params, cache, [TEXT[60]])
    np.testing.assert_allclose(
        logits[0], oracle.run(params, TEXT[:61], 40, policy, 20)[0][-1], atol=2e-4
    )


def test_heads_need_at_most_one_more_page_than_even_ones():
    rng, size = np.random.default_rng(0), 8
    for budget, new in rng.integers(1, 40, (30, 2)):
        kept = rng.multinomial(4 * budget, rng.dirichlet([0.5] * 4))
        tables = np.asarray(heads.head_tables(jnp.arange(64), jnp.asarray(kept), size, 32))
        used = np.concatenate(
            [row[: -(-(n + new) // size)] for row, n in zip(tables, kept, strict=True)]
        )
        assert sorted(used) == list(range(len(used)))
        assert len(used) <= 4 * -(-(budget + new + size - 1) // size)


def test_given_scores_take_the_policys_place(params):
    cache = jaxllm.KVCache.create(params, 1, 64, page_size=8, sparse=SNAP)
    _, whole = jaxllm.prefill(params, cache, [TEXT[:50]], [50], final=False)
    scores = np.random.default_rng(0).integers(0, 4, (2, 1, 4, 50)) * np.array([[1], [0], [2], [1]])
    cache = jaxllm.evict(whole, scores=scores)
    for layer in range(2):
        assert positions(cache, whole, layer) == oracle.divided(scores[layer, 0], 20, 3, 4)
    for bad, message in [(scores[..., :49], "49 columns"), (scores[:, :, :3], "must broadcast")]:
        with pytest.raises(ValueError, match=message):
            jaxllm.evict(whole, scores=bad)


@pytest.mark.exhaustive
def test_a_learned_scorer_changes_without_compiling(params, compilations):
    asked, other = {"max_new_tokens": 8, "logprobs": True}, learned(jnp.asarray(-WEIGHTS))
    engine = jaxllm.Engine(params, sparse=learned(), **SIZES)
    (before,) = engine.generate([TEXT], **asked)
    compilations.clear()
    engine.update_params(params, sparse=other)
    (after,) = engine.generate([TEXT], **asked)
    assert jaxllm.Engine(params, sparse=other, **SIZES).generate([TEXT], **asked) == [after]
    assert not compilations and before.logprobs != after.logprobs
    oracle.assert_logprobs(params, other, after)
    with pytest.raises(ValueError, match="new policy must have the functions"):
        engine.update_params(params, sparse=learned(prompt_budget=21))


def create(params, policy):
    return jaxllm.KVCache.create(params, 1, 64, sparse=policy)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda _: jaxllm.H2O(prompt_budget=1.0), "share of the prompt between 0 and 1"),
        (lambda _: jaxllm.H2O(prompt_budget=0.5, evict_every=4), "prompt_budget in tokens"),
        (lambda _: jaxllm.KVzip(prompt_budget=64, evict_every=4), "whole prompt once"),
        (
            lambda _: jaxllm.RocketKV(prompt_budget=None, adaptive_heads=True),
            "needs a prompt_budget",
        ),
        (lambda _: jaxllm.TOVA(adaptive_heads=1), "true or false"),
        (lambda _: learned(accumulate="mean"), "accumulate must be one of"),
        (lambda _: jaxllm.Reconstruction(instruction=3), "string or a list of token ids"),
        (lambda p: create(p, jaxllm.RocketKV(topk=(4, 4, 4))), "topk lists 3"),
        (lambda p: create(p, learned(WEIGHTS[..., :3])), r"must return \[tokens, kv_heads\]"),
        (lambda p: create(p, jaxllm.SparsePolicy(halved, prompt_budget=40)), "prompt.scores needs"),
        (lambda p: create(p.replace(tokenizer=None), jaxllm.KVzip()), "needs a tokenizer"),
        (lambda p: jaxllm.evict(create(p, jaxllm.KVzip())), "evict needs params="),
        (lambda _: create(models.reference("qwen2_mixed")[0], jaxllm.KVzip()), "sliding window"),
        (lambda _: create(models.reference("gpt_oss")[0], SNAP), "attention sinks"),
        (
            lambda p: jaxllm.Engine(p, sparse=SNAP, draft=jaxllm.DraftModel(p, tree=(2,))),
            "chains only",
        ),
    ],
)
def test_bad_settings(params, make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make(params)


@pytest.mark.exhaustive
def test_a_reply_in_the_prefix_cache_has_its_scores(params):
    def rounded(weights, hidden, layer):  # so that the rounding of floats breaks no tie
        return jnp.round(20 * linear(weights, hidden, layer))

    policy = dataclasses.replace(learned(prompt_budget=30), score_hidden=Partial(rounded, WEIGHTS))
    engine = jaxllm.Engine(params, sparse=policy, **SIZES)
    (first,) = engine.generate([TEXT[:10]], max_new_tokens=40, temperature=0)
    turn = TEXT[:10] + first.token_ids + TEXT[10:30]
    (second,) = engine.generate([turn], max_new_tokens=8, temperature=0, logprobs=True)
    assert second.cached_tokens == 48
    oracle.assert_logprobs(params, policy, second)


def test_a_request_that_is_never_cut_needs_no_slack(params):
    options = EngineOptions(sparse=jaxllm.SnapKV(adaptive_heads=True), max_batch_size=1)
    limits = choose_limits(params, options)
    assert limits.pages_needed(limits.groups[0], 30, 255) <= limits.num_pages


def first_channels(count, reduce, weights, prompt):
    return getattr(prompt.keys[:, :count] * weights, reduce)(axis=1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("weights", [1, np.ones(2, "float32")], ids=["none", "some"])
def test_only_the_arrays_of_a_partial_are_traced(params, weights):
    def tokens(partial):
        policy = jaxllm.SparsePolicy(partial(first_channels, 2, "max", weights), prompt_budget=40)
        (done,) = jaxllm.generate(params, [TEXT], sparse=policy, max_new_tokens=8, **SIZES)
        return done.token_ids

    assert tokens(Partial) == tokens(functools.partial)


def test_a_partial_splits_into_its_arrays_and_the_rest():
    policy = jaxllm.SparsePolicy(Partial(first_channels, 2, "max", WEIGHTS), prompt_budget=40)
    static, arrays = policy.split()
    assert static == policy.split()[0] and jax.tree.leaves(arrays)[0] is WEIGHTS
    assert static.with_arrays({"score_tokens": [7]}).score_tokens.args == (2, "max", 7)


def test_budgets_and_policies_that_cannot_be(params):
    with pytest.raises(ValueError, match="first layer would need more than the whole prompt"):
        jaxllm.PyramidKV(prompt_budget=0.75)
    assert jaxllm.PyramidKV(prompt_budget=np.float32(0.25)).prompt_budget == 0.25
    with pytest.raises(TypeError, match="each layer's prompt_budget, in tokens"):
        jaxllm.SnapKV(prompt_budget=(0.5, 0.25))
    engine = jaxllm.Engine(params, sparse=SNAP, **SIZES)
    with pytest.raises(ValueError, match="the new policy must have"):
        engine.update_params(params, sparse=jaxllm.RocketKV(prompt_budget=None, topk=None))
