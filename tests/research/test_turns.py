"""Rollouts of several turns, and what a loss needs of them."""

import jax
import numpy as np
import pytest

import jaxllm
from tests import models

TOKENS, LENGTHS, KEY = np.array(models.prompts(9, 9)), np.array([9, 4]), jax.random.key(0)
ASKED = {"max_new_tokens": 8, "hidden_layers": (1,), "top_logprobs": 3}


@pytest.mark.exhaustive
def test_two_turns(params):
    free = jaxllm.rollout(params, TOKENS, LENGTHS, KEY, **ASKED).tokens.tolist()
    stops = [[TOKENS[1, 3], free[1][0]], free[0][2:4]]  # the first would reach into the prompt
    first = jaxllm.rollout(
        params, TOKENS, LENGTHS, KEY, **ASKED, stop_sequences=stops, prompt_logprobs=True
    )
    assert first.tokens.tolist() == [free[0][:4] + [0] * 4, free[1]]
    assert (first.stopped.tolist(), first.stop_sequence.tolist()) == ([True, False], [1, -1])
    np.testing.assert_allclose(
        first.prompt_logprobs, jaxllm.score(params, TOKENS, LENGTHS), atol=1e-4
    )

    out = jaxllm.rollout(params, [[50, 51, 52]] * 2, [2, 0], KEY, **ASKED, after=first, n=2)
    texts = [TOKENS[0].tolist() + free[0][:4] + [50, 51], TOKENS[1, :4].tolist() + free[1]]
    masks = [[0] * 8 + [1] * 4 + [0] * 2 + [1] * 8, [0] * 3 + [1] * 8]
    assert out.lengths.tolist() == [8, 8, 0, 0] and not out.stopped.any()
    for row in range(4):
        text = texts[row // 2] + out.tokens[row, : out.lengths[row]].tolist()
        assert out.sequences[row].tolist() == (text + [0] * 28)[:28]
        assert out.loss_mask[row].tolist() == (masks[row // 2] + [0] * 27)[:27]
    scores = jaxllm.score(params, out.sequences, out.sequence_lengths)
    np.testing.assert_allclose(out.sequence_logprobs, scores * out.loss_mask, atol=1e-4)

    logits, hidden = jaxllm.forward(params, out.sequences, return_hidden=True)
    np.testing.assert_allclose(out.hidden[0][:2], hidden[1][:2, 14:22], atol=1e-4)
    top = jax.lax.top_k(jax.nn.log_softmax(logits[:2, 14:22]), 3)
    np.testing.assert_allclose(out.top_logprobs[:2], top[0], atol=1e-4)
    assert out.top_tokens[:2].tolist() == top[1].tolist() and not out.hidden[0][2:].any()


@pytest.mark.exhaustive
def test_a_resumed_sample_goes_on_as_if_it_had_not_been_cut(params):
    """Its penalties and its stop sequence reach back across the cut."""
    asked = {"frequency_penalty": 2.0, "min_new_tokens": 3}
    tokens, lengths = np.array(models.prompts(9, 9, 9)), np.array([9, 4, 1])
    free = jaxllm.rollout(params, tokens, lengths, KEY, max_new_tokens=12, **asked)
    asked["stop_sequences"] = [free.tokens[0, 5:8].tolist(), free.tokens[1, 1:3].tolist()]
    first = jaxllm.rollout(params, tokens, lengths, KEY, max_new_tokens=6, **asked)
    out = jaxllm.rollout(params, None, None, KEY, max_new_tokens=6, after=first, **asked)
    assert (first.lengths.tolist(), out.lengths.tolist()) == ([6, 3, 6], [2, 0, 6])
    assert (out.stopped.tolist(), out.stop_sequence.tolist()) == ([True, True, False], [0, 1, -1])
    kept = np.arange(21) < (lengths + np.array([8, 3, 12]))[:, None]
    np.testing.assert_array_equal(out.sequences, free.sequences * kept)
    np.testing.assert_array_equal(out.loss_mask, free.loss_mask * kept[:, 1:])
    np.testing.assert_allclose(
        out.sequence_logprobs, free.sequence_logprobs * kept[:, 1:], atol=1e-4
    )

    answers = np.full((3, 1), 50), np.array([0, 1, 0])
    mixed = jaxllm.rollout(
        params, *answers, KEY, max_new_tokens=6, after=first, resume=True, **asked
    )
    assert mixed.tokens[::2].tolist() == out.tokens[::2].tolist() and mixed.lengths[1] == 6


def test_bad_input(params):
    for options, message in (
        ({"stop_sequences": [[]]}, "at least one token"),
        ({"stop_sequences": [1, 2]}, "a stop sequence must be a list"),
        ({"after": TOKENS}, "after must be a Rollout"),
        ({"logit_bias": {999: 1}}, "at most 257"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            jaxllm.rollout(params, TOKENS, LENGTHS, KEY, max_new_tokens=2, **options)
