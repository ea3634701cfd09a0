"""`keep_cache`, and completions as a `Rollout`."""

import jax
import numpy as np
import pytest

import jaxllm
from tests import models

PROMPT = models.prompts(20)[0]


@pytest.mark.slow
def test_running_requests_keep_their_cache_and_no_other_sees_it(params):
    engine, other = jaxllm.Engine(params, **models.SMALL_POOL), models.tiny(seed=1)
    engine.add(PROMPT, max_new_tokens=24, logprobs=True)
    before = [token for _ in range(5) for update in engine.step() for token in update.token_ids]
    engine.update_params(other, keep_cache=True)
    done = models.drain(engine)[-1].completion
    assert engine.stats.computed_tokens == 20 + 23 and len(before) == 4

    logits, cache = jaxllm.prefill(params, jaxllm.KVCache.create(params, 1, 64), [PROMPT], [20])
    for index, (token, logprob) in enumerate(zip(done.token_ids, done.logprobs, strict=True)):
        assert abs(jax.nn.log_softmax(logits)[0, token] - logprob) < 1e-4
        logits, cache = jaxllm.decode_step(params if index < 4 else other, cache, np.array([token]))

    first, second = (engine.generate([PROMPT + done.token_ids], max_new_tokens=3)[0] for _ in "ab")
    assert (first.cached_tokens, second.cached_tokens) == (0, 40)
    models.assert_greedy(other, [first, second])
    with pytest.raises(ValueError, match="another score_mod function"):
        engine.update_params(models.with_fading(other), keep_cache=True)


@pytest.mark.slow
def test_completions_become_what_rollout_gives(params):
    prompts, options = models.prompts(5, 9), {"max_new_tokens": 12, "n": 2, "temperature": 0}
    options["stop_token_ids"] = range(20)
    done = jaxllm.generate(params, prompts, logprobs=True, **options, **models.DEFAULT_SIZES)
    padded = np.array([row + [0] * (10 - len(row)) for row in prompts])
    expected = jaxllm.rollout(params, padded, [5, 9], jax.random.key(0), **options)
    found = jaxllm.Rollout.from_completions(done, max_prompt_len=10, max_new_tokens=12)
    assert found.stopped.any()
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4, strict=True), found, expected
    )


def test_bad_completions():
    fields = {"text": "", "token_ids": [1, 2], "prompt_token_ids": [3], "finish_reason": "length"}
    for message, logprobs, options in [
        ("generate them with logprobs=True", None, {}),
        ("max_new_tokens must be at least 2", [0, 0], {"max_new_tokens": 1}),
    ]:
        with pytest.raises(ValueError, match=message):
            jaxllm.Rollout.from_completions(
                [jaxllm.Completion(**fields, logprobs=logprobs)], **options
            )
    with pytest.raises(TypeError, match="a list of at least one"):
        jaxllm.Rollout.from_completions([])
