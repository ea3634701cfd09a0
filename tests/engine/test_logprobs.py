"""The logprobs of prompts and of the likeliest tokens, and what adjusts the logits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxllm
from jaxllm import Sampling
from jaxllm.layers.logprobs import greatest
from tests import models
from tests.models import exhaustive

ADJUSTED = {
    "logit_bias": {70: 2.5, 71: -np.inf, 127: 30.0},
    "stop_token_ids": [127],
    "min_new_tokens": 14,
    "repetition_penalty": 1.2,
    "presence_penalty": -3.0,
    "frequency_penalty": 0.9,
}


def logits_of(params, tokens):
    return np.array(jaxllm.forward(params, [tokens + [0] * (128 - len(tokens))])[0], np.float64)


def assert_top(found, logprobs, k):
    expected = np.sort(logprobs)[::-1][:k]
    np.testing.assert_allclose(list(found.values()), expected, atol=2e-4)
    np.testing.assert_allclose(logprobs[list(found)], expected, atol=2e-4)


def processor(logits, step):
    return logits + jnp.sin(
        jnp.arange(258) * (step.token + 2 * step.position + 5 * step.num_generated) % 7
    )


def adjusted(params, prompt, output, temperature):
    """Each step's logprobs under `ADJUSTED` and `processor`."""
    for count, logits in enumerate(
        logits_of(params, prompt + output)[len(prompt) - 1 :][: len(output)]
    ):
        text = prompt + output[:count]
        for token, bias in ADJUSTED["logit_bias"].items():
            logits[token] += bias
        logits[127] = logits[127] if count >= 14 else -np.inf
        seen, counts = list(set(text)), np.bincount(output[:count], minlength=258)
        logits[seen] *= np.where(logits[seen] > 0, 1 / 1.2, 1.2)
        logits += 3 * (counts > 0) - 0.9 * counts
        logits += np.sin(np.arange(258) * (text[-1] + 2 * (len(text) - 1) + 5 * count) % 7)
        yield np.asarray(jax.nn.log_softmax(logits / (temperature or 1)))


@pytest.mark.parametrize("vocab", [5, 1000])
def test_the_greatest_with_ties(vocab):
    logits = np.random.default_rng(0).integers(0, 200, (3, vocab)).astype(np.float32)
    found, expected = greatest(logits, 8), jax.lax.top_k(logits, min(vocab, 8))
    assert [x[:, :vocab].tolist() for x in found] == [x.tolist() for x in expected]


@pytest.mark.parametrize("draft", [None, exhaustive(jaxllm.NGram(2))])
@pytest.mark.slow
def test_logprobs_under_chunks_prefix_hits_and_preemption(params, draft):
    engine = jaxllm.Engine(params, **models.SMALL_POOL, max_num_tokens=32, draft=draft)
    prompts = [models.prompts(40)[0] + rest for rest in models.prompts(1, 9, 20, seed=1)] + [[7]]
    asked = {"max_new_tokens": 30, "top_logprobs": 3, "prompt_logprobs": True}
    each = [Sampling(n=2), Sampling(prompt_logprobs_from=33, top_logprobs=5), None, None]
    results = engine.generate(prompts, sampling=each, **asked)
    assert engine.stats.prefix_hit_tokens >= 32 and engine.stats.preemptions
    for done, first, k in zip(results, (1, 1, 33, 1, 1), (3, 3, 5, 3, 3), strict=True):
        text, count = done.prompt_token_ids + done.token_ids, len(done.prompt_token_ids)
        logprobs = np.asarray(jax.nn.log_softmax(logits_of(params, text)))[
            first - 1 : len(text) - 1
        ]
        expected = logprobs[range(count - first), text[first:count]]
        np.testing.assert_allclose(done.prompt_logprobs, expected, atol=2e-4)
        for found, row in zip(done.prompt_top_logprobs + done.top_logprobs, logprobs, strict=True):
            assert_top(found, row, k)


@pytest.mark.exhaustive
def test_adjustments_in_a_tree_of_drafts(params):
    """Each reported distribution is the one that the options define, at drafted tokens too."""
    options = {"draft": jaxllm.DraftModel(params, tree=(3, 1)), "logits_processor": processor}
    each = [
        Sampling(temperature=t, seed=1, logprobs=True, top_logprobs=4) for t in (0, 0, 0.7, 0.7)
    ]
    engine = jaxllm.Engine(params, **models.SMALL_POOL, **options)
    results = engine.generate(
        models.prompts(9, 3, 9, 3), sampling=each, max_new_tokens=20, **ADJUSTED
    )
    assert engine.stats.accepted_tokens
    for done, sampling in zip(results, each, strict=True):
        assert len(done.token_ids) == 15 and done.finish_reason == "stop"
        rows = adjusted(params, done.prompt_token_ids, done.token_ids, sampling.temperature)
        for token, logprob, top, row in zip(
            done.token_ids, done.logprobs, done.top_logprobs, rows, strict=True
        ):
            assert_top(top, row, 4)
            assert abs(logprob - row[token]) < 2e-4 and (
                sampling.temperature or token == row.argmax()
            )
    with pytest.raises(FloatingPointError, match="every token is banned"):
        engine.generate([[1]], logit_bias=dict.fromkeys(range(258), -np.inf), top_logprobs=4)


@pytest.mark.slow
def test_adjustments_in_a_rollout(params):
    (prompt,), options = models.prompts(9), ADJUSTED | {"logits_processor": processor}
    out = jaxllm.rollout(
        params, [prompt], [9], jax.random.key(0), max_new_tokens=20, temperature=0.7, **options
    )
    output = out.tokens[0, :15].tolist()
    expected = np.array(list(adjusted(params, prompt, output, 0.7)))[range(15), output]
    np.testing.assert_allclose(out.logprobs[0], np.pad(expected, (0, 5)), atol=2e-4)


def test_entropy_and_whether_a_token_was_the_likeliest():
    params, expected = models.reference("gemma2")
    tokens, logits = expected["tokens"].copy(), expected["forward"][:-1]
    tokens[-1] = logits[-1].argmax()
    asked = {"return_entropy": True, "return_greedy": True, "prompt_lengths": [3], "temperature": 2}
    _, entropy, greedy = jaxllm.score(params, tokens[None], [48], **asked)
    logprobs, scored = jax.nn.log_softmax(logits / 2), np.arange(47) >= 2
    np.testing.assert_allclose(
        entropy[0], -(np.exp(logprobs) * logprobs).sum(1) * scored, atol=1e-4
    )
    assert greedy[0].tolist() == ((logits.argmax(axis=1) == tokens[1:]) & scored).tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_logprobs": 65}, "at most 64"),
        ({"logit_bias": {"x": 1}}, "a token of logit_bias"),
        ({"logit_bias": {"258": 1}}, "outside the vocabulary"),
        ({"logit_bias": {1: np.inf}}, "the bias of 1 must be finite"),
        ({"presence_penalty": np.nan}, "must be finite"),
        ({"min_new_tokens": 5, "max_new_tokens": 4}, "more than max_new_tokens"),
        ({"min_new_tokens": 1, "stop_token_ids": range(17)}, "allows 16 end tokens"),
        ({"prompt_logprobs_from": 2}, "needs prompt_logprobs"),
        ({"logits_processor": 3}, "must be a function"),
    ],
)
def test_bad_options(params, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxllm.generate(params, [[1]], **options)
