"""Generation inside `jit`."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxllm
from jaxllm.core import rollout_loop
from tests import models
from tests.models import exhaustive, slow
from tests.sparse import oracle
from tests.sparse.test_engine import ROCKET

TOKENS, LENGTHS = np.array(models.prompts(21, 21, 21)), np.array([21, 8, 3])
KEY = jax.random.key(1)
# With every option given, most tests share one compilation.
OPTIONS = {"n": 2, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}
rollout = functools.partial(jaxllm.rollout, max_new_tokens=12, page_size=4, **OPTIONS)


def assert_scores_agree(params, out, temperature):
    lengths = out.prompt_lengths + out.lengths
    options = {"temperature": temperature, "prompt_lengths": out.prompt_lengths}
    scores = np.asarray(jaxllm.score(params, out.sequences, lengths, **options))
    for row, start in enumerate(out.prompt_lengths.tolist()):
        expected = np.zeros(scores.shape[1])
        expected[start - 1 : start + 11] = out.logprobs[row]
        np.testing.assert_allclose(scores[row], expected, atol=1e-4, rtol=0)


def expected_logits(params, text, prompt_len, sparse=None, kv_cache_dtype=None):
    """After each token, from a model that shares no step with `rollout`."""
    if sparse:
        return oracle.run(params, text, prompt_len, sparse)[0]
    padded = np.array([text + [0] * (128 - len(text))])
    if kv_cache_dtype:
        cache = jaxllm.KVCache.create(params, 1, 128, dtype=kv_cache_dtype)
        return jaxllm.verify(params, cache, padded)[0][0, : len(text)]
    return jaxllm.forward(params, padded)[0, : len(text)]


def assert_right(params, out, ends=(), greedy=False, **model):
    new = out.tokens.shape[1]
    for row in (jax.tree.map(lambda x, i=i: np.asarray(x)[i], out) for i in range(len(out.tokens))):
        start, count = int(row.prompt_lengths), int(row.lengths)
        text, tokens = row.sequences[: start + count].tolist(), row.tokens[:count]
        logprobs = jax.nn.log_softmax(np.asarray(expected_logits(params, text, start, **model)))
        logprobs = np.asarray(logprobs)[start - 1 : -1]
        expected = np.pad(logprobs[np.arange(count), tokens], (0, new - count))
        np.testing.assert_allclose(row.logprobs, expected, atol=2e-4, rtol=0)
        assert text[start:] == tokens.tolist() and not row.sequences[start + count :].any()
        assert not np.isin(tokens[:-1], ends).any() and row.stopped == (tokens[-1] in ends)
        assert (row.stopped or count == new) and not row.failed
        assert not greedy or tokens.tolist() == logprobs.argmax(axis=1).tolist()


def test_greedy_tokens_are_the_models(params):
    out = rollout(params, TOKENS, LENGTHS, KEY, temperature=0)
    assert_right(params, out, greedy=True)
    assert out.sequences[::2, :3].tolist() == TOKENS[:, :3].tolist()


def mixed_windows():
    return models.tiny(
        layers=[jaxllm.LayerSpec(windowed=True), jaxllm.LayerSpec()], sliding_window=7
    )


def drafter(params, **options):
    return jaxllm.DraftModel(models.similar(params), **options)


EVERY = dataclasses.replace(ROCKET, prompt_budget=(20, 12), evict_every=5)
# Each gives a model and options.
FORMS = {
    "plain": lambda params: (params, {}),
    "fp8": lambda params: (params, {"kv_cache_dtype": "fp8"}),
    "policy": lambda params: (params, {"sparse": ROCKET}),
    "evict_every": lambda params: (params, {"sparse": EVERY}),
    "windows and a tree": lambda _: (own := mixed_windows(), {"draft": drafter(own, tree=(2, 1))}),
    "policy and a chain": lambda params: (params, {"sparse": EVERY, "draft": jaxllm.NGram(2)}),
    "one window": lambda _: (models.tiny(sliding_window=9), {"draft": jaxllm.NGram(2)}),
    "latent": lambda _: (models.with_defaults(models.reference("deepseek_v3")[0]), {}),
}


@pytest.mark.parametrize(
    ("form", "n"),
    [
        (slow if (form, n) == ("plain", 3) else exhaustive)(form, n)
        for form in FORMS
        for n in (1, 3)
    ],
)
def test_rows_are_refilled_and_the_batch_shrinks(params, form, n, monkeypatch):
    """The prompts come in waves, in passes that end in mid-prompt, and wait for their pages."""
    monkeypatch.setattr(rollout_loop, "PASS_TOKENS", 13)
    monkeypatch.setattr(rollout_loop, "WAVE_TOKENS", 90)
    monkeypatch.setattr(rollout_loop, "LINGERING", 1)
    monkeypatch.setattr(rollout_loop, "SMALLER_BATCHES", (2,) * (form == "plain"))
    params, options = FORMS[form](params)
    prompts, lengths = (
        np.array(models.prompts(*[41] * 9)) % 64,
        np.array([41, 8, 3, 32, 1, 40, 9, 2, 17]),
    )
    asked = {"max_new_tokens": 24, "n": n, "stop_token_ids": range(16), "page_size": 4} | options
    out = jaxllm.rollout(params, prompts, lengths, KEY, max_batch_size=5, **asked)
    options.pop("draft", None)
    assert_right(params, out, range(16), **options)
    assert len(set(out.lengths.tolist())) > 4
    if form == "plain":
        at_once = jaxllm.rollout(params, prompts, lengths, KEY, **asked)
        assert at_once.tokens.tolist() == out.tokens.tolist()


@pytest.mark.exhaustive
def test_drafts_save_steps_and_stop_sequences_end_among_them(params, steps):
    asked = {"max_new_tokens": 20, "temperature": 0, "hidden_layers": (1,), "top_logprobs": 2}
    free = rollout(params, TOKENS, LENGTHS, KEY, **asked)
    asked["stop_sequences"] = [free.tokens[0, 4:7].tolist()]
    steps.clear()
    out = rollout(params, TOKENS, LENGTHS, KEY, draft=jaxllm.DraftModel(params, 3), **asked)
    assert out.lengths[0] <= 7 and out.stop_sequence[0] == 0 and out.lengths.max() == 20
    jax.effects_barrier()
    assert len(steps) == 5
    kept = np.arange(20) < out.lengths[:, None]
    for name in ("tokens", "logprobs", "hidden", "top_tokens", "top_logprobs"):
        found, expected = (np.squeeze(getattr(each, name))[kept] for each in (out, free))
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.slow
def test_logits_that_are_not_finite_end_a_sample(params):
    free = rollout(params, TOKENS, LENGTHS, KEY)
    bad = next(t for t in free.tokens[0, 2:].tolist() if t not in TOKENS)
    embedding = params.weights["embedding"].at[bad].set(np.nan)
    out = rollout(
        params.replace(weights={**params.weights, "embedding": embedding}), TOKENS, LENGTHS, KEY
    )
    for row, tokens in enumerate(free.tokens.tolist()):
        count = tokens.index(bad) + 1 if bad in tokens else 12
        assert (out.lengths[row], out.failed[row]) == (count, count < 12)
        assert out.tokens[row].tolist() == tokens[:count] + [0] * (12 - count)
        assert np.isnan(out.logprobs[row]).tolist() == [n == count for n in range(12)]
    assert np.isfinite(out.sequence_logprobs).all()
    assert out.failed.any() and not out.failed.all() and not out.stopped.any()


@pytest.mark.parametrize("name", ["dynamic", "mistral", "longrope"])
@pytest.mark.exhaustive
def test_score_gives_the_same_logprobs(name):
    params, _ = models.reference(name)
    options = {"temperature": 0.6, "top_k": 20, "n": 4, "stop_token_ids": range(8)}
    out = rollout(params, TOKENS % 64, LENGTHS, KEY, **options)
    assert len({tuple(row) for row in out.tokens.tolist()}) > 6 and out.stopped.any()
    assert_scores_agree(params, out, 0.6)


@pytest.mark.slow
def test_rows_end_at_their_end_tokens(params):
    free = rollout(params, TOKENS, LENGTHS, KEY)
    end = int(free.tokens[0, 4])
    params = models.with_defaults(params, eos_token_id=end)
    out = rollout(params, TOKENS, LENGTHS, KEY)
    for row, tokens in enumerate(free.tokens.tolist()):
        count = tokens.index(end) + 1 if end in tokens else 12
        assert (out.lengths[row], out.stopped[row]) == (count, end in tokens)
        assert out.tokens[row].tolist() == tokens[:count] + [0] * (12 - count)
        assert not out.logprobs[row, count:].any()
    assert not out.stopped.all()
    again = rollout(params, TOKENS, LENGTHS, KEY, ignore_eos=True)
    np.testing.assert_array_equal(again.tokens, free.tokens)


@pytest.fixture
def steps(monkeypatch):
    """A list that gains the rows of each decode step, and how many of them are live."""
    found, step = [], rollout_loop.step

    def counted(model, state, *args):
        live = state.requests.live
        jax.debug.callback(lambda count: found.append((len(live), int(count))), live.sum())
        return step(model, state, *args)

    monkeypatch.setattr(rollout_loop, "step", counted)
    return found


@pytest.mark.slow
def test_finished_rows_cost_no_steps(params, steps):
    out = rollout(params, TOKENS, LENGTHS, KEY, n=12, max_new_tokens=99, stop_token_ids=range(30))
    jax.effects_barrier()
    assert out.stopped.all() and len(steps) == out.lengths.max() - 1
    assert set(steps) <= {(40 if live > 8 else 8, live) for live in range(1, 37)}
    assert {rows for rows, _ in steps} == {40, 8}


@pytest.mark.exhaustive
def test_samples_share_their_prompts_pages(params):
    def temporaries(n):
        run = functools.partial(jaxllm.rollout, max_new_tokens=8, temperature=0, n=n, page_size=16)
        lowered = jax.jit(run).lower(params, np.ones((1, 8192), int), np.array([8192]), KEY)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    one_copy = 8192 * 2 * 2 * 2 * 8 * 4
    assert temporaries(32) - temporaries(2) < 2 * one_copy


@pytest.mark.parametrize(
    ("batch", "options", "slots"),
    [
        (512, {}, 512 * 128),
        (512, {"max_batch_size": 64}, (64 + 16) * 128),
        (512, {"max_batch_size": 64, "n": 8}, (3 * 8 + 2) * 64 + 64 * 128),
    ],
)
def test_the_pools_hold_little_more_than_what_runs(params, batch, options, slots, monkeypatch):
    def allocate(*args, allocate=rollout_loop.PageLayout.allocate):
        raise StopIteration(len(jax.eval_shape(lambda: allocate(*args))[0].pools[0].stored_k) * 64)

    monkeypatch.setattr(rollout_loop.PageLayout, "allocate", allocate)
    with pytest.raises(StopIteration, match=rf"^{slots}\b"):
        jaxllm.rollout(
            params, np.ones((batch, 64), int), [64] * batch, KEY, max_new_tokens=64, **options
        )


def test_draws_follow_the_key_and_the_prompts_index(params):
    same = np.stack([TOKENS[0]] * 3)
    out = rollout(params, same, [21] * 3, KEY, n=2).tokens.tolist()
    assert len(set(map(tuple, out))) == 6
    assert rollout(params, same, [21] * 3, jax.random.key_data(KEY), n=2).tokens.tolist() == out
    assert rollout(params, same, [21] * 3, jax.random.key(2), n=2).tokens.tolist() != out
    assert rollout(params, TOKENS, [21, 1, 1], KEY).tokens[:2].tolist() == out[:2]


@pytest.mark.slow
def test_draws_do_not_depend_on_the_batch_or_on_n(params):
    out = rollout(params, TOKENS, LENGTHS, KEY).tokens.tolist()
    # A traced length is not checked: 0 generates nothing, and one beyond the row is clipped.
    run = jax.jit(functools.partial(rollout, n=1))
    found = run(params, np.concatenate([TOKENS, TOKENS[:2]]), np.array([*LENGTHS, 0, 99]), KEY)
    assert found.tokens[:3].tolist() == out[::2] and not found.stopped.any()
    assert found.lengths[3:].tolist() == [0, 12] and found.prompt_lengths[3:].tolist() == [0, 21]


@pytest.mark.parametrize(
    "only", [{"top_p": 0.4}, *map(exhaustive, [{}, {"top_k": 2}, {"min_p": 0.5}])]
)
@pytest.mark.slow
def test_first_tokens_have_the_models_frequencies(params, only):
    out = rollout(params, TOKENS[:1], [21], KEY, max_new_tokens=1, n=4000, temperature=0.5, **only)
    p = np.asarray(jax.nn.softmax(jaxllm.forward(params, TOKENS[:1])[0, -1] / 0.5))
    above = (p[:, None] < p) * 1.0
    p = p * (above.sum(1) < only.get("top_k", 999)) * (above @ p < only.get("top_p", 2))
    p *= p >= only.get("min_p", 0) * p.max()
    found = np.bincount(out.tokens[:, 0], minlength=len(p)) / 4000
    assert not found[p == 0].any()
    np.testing.assert_allclose(found, p / p.sum(), atol=0.025)


@pytest.mark.exhaustive
def test_inside_scan_and_grad_with_master_weights(params):
    def update(params, inputs):
        def loss(params):
            out = rollout(
                params, TOKENS, LENGTHS, inputs[0], temperature=inputs[1], dtype="bfloat16"
            )
            lengths = out.prompt_lengths + out.lengths
            return -jaxllm.score(params, out.sequences, lengths, dtype="bfloat16").mean(), out

        gradient, out = jax.grad(loss, has_aux=True)(params)
        return jax.tree.map(lambda w, g: w - 0.1 * g, params, gradient), out

    keys = jax.random.split(KEY, 2)
    new, outs = jax.lax.scan(update, params, (keys, jnp.array([0.7, 1.0])))
    assert (
        new.dtype == jnp.float32 and np.abs(new.weights["head"] - params.weights["head"]).max() > 0
    )
    half = jax.tree.map(lambda w: w.astype(jnp.bfloat16), params)
    expected = rollout(half, TOKENS, LENGTHS, keys[0], temperature=0.7)
    np.testing.assert_array_equal(outs.tokens[0], expected.tokens)


def test_the_phases_have_names(params):
    policy = jaxllm.RocketKV(prompt_budget=9, window_size=4, kernel_size=3, topk=2)
    run = jax.jit(functools.partial(rollout, sparse=policy))
    text = run.lower(params, TOKENS, LENGTHS, KEY).as_text(debug_info=True)
    scopes = {part for name in re.findall(r'loc\("(.*?)"', text) for part in name.split("/")}
    assert scopes >= {"cache_write", "paged_prefill", "paged_decode", "mlp", "sampling"}
    assert scopes >= {"eviction", "score_summaries", "top_k", "sparse_decode"}


def test_other_settings_compile_nothing(params, compilations):
    rollout(params, TOKENS, LENGTHS, KEY, top_p=0.9)
    compilations.clear()
    rollout(params, TOKENS[::-1], [1, 2, 3], KEY, top_p=0.5, temperature=0.1)
    assert not compilations


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lengths": [0, 1, 2]}, "lengths must lie in 1..21"),
        ({"key": 0}, "key must be one key"),
        ({"key": jax.random.split(KEY)}, "key must be one key"),
        ({"max_new_tokens": 0}, "max_new_tokens must be at least 1"),
        ({"temperature": -1}, "temperature must be at least 0"),
        ({"temperature": np.ones(3)}, "temperature must be one number"),
        ({"top_k": 0.5}, "top_k must be an integer"),
        ({"top_k": jnp.array(0.5)}, "top_k must be an integer"),
        ({"stop_token_ids": np.array(5)}, "stop_token_ids must be a list"),
        ({"top_p": 0}, "top_p must be above 0"),
        ({"stop_token_ids": [258]}, "stop_token_ids must be at most 257"),
        ({"stop_token_ids": 5}, "stop_token_ids must be a list"),
        ({"dtype": "int8"}, "dtype must be one of"),
        ({"sparse": "rocketkv"}, "sparse must be a policy"),
        ({"top_n": 3}, "unknown option 'top_n'; did you mean"),
        ({"max_batch": 3}, "did you mean 'max_batch_size'"),
        ({"options": {"top_k": 3}}, "unknown option 'options'"),
        ({"draft": "ngram"}, "draft must be a drafter"),
        ({"draft": jaxllm.DraftModel(models.tiny(), tree=(2,)), "sparse": ROCKET}, "chains only"),
        ({"max_batch_size": 0}, "max_batch_size must be at least 1"),
        ({"resume": True}, "resume needs after"),
        ({"backend": ["xla"]}, "backend must be one of"),
    ],
)
def test_bad_arguments(params, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rollout(params, **{"tokens": TOKENS, "lengths": LENGTHS, "key": KEY} | changes)
