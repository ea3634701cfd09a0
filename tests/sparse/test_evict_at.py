"""A context that is cut once, and the questions that share its pages."""

import dataclasses
import json

import jax
import numpy as np
import pytest

import jaxllm
from tests import models
from tests.models import exhaustive, slow
from tests.server.conftest import serving_here
from tests.sparse import oracle

ADAPTIVE = jaxllm.SnapKV(prompt_budget=0.4, window_size=3, kernel_size=1, adaptive_heads=True)
POLICIES = {
    "adaptive": ADAPTIVE,
    "h2o": jaxllm.H2O(prompt_budget=(27, 16), window_size=3),
    "selection": jaxllm.RocketKV(prompt_budget=26, window_size=3, kernel_size=1, topk=3),
}
CONTEXT, *QUESTIONS = models.prompts(75, 9, 1, 30, 0, 4)
PROMPTS = [CONTEXT + question for question in QUESTIONS]
SIZES = {"page_size": 8, "max_batch_size": 8, "num_pages": 24, "max_num_tokens": 23}
ASKED = {"evict_at": 75, "temperature": 1, "seed": 0, "logprobs": True}


@pytest.mark.parametrize("name", [slow("adaptive"), exhaustive("h2o"), exhaustive("selection")])
def test_questions_see_what_was_kept_and_share_it(params, name):
    engine = jaxllm.Engine(params, sparse=POLICIES[name], **SIZES)
    done = engine.generate(PROMPTS[:3], max_new_tokens=3, **ASKED)
    assert [one.cached_tokens for one in done] == [0, 75, 75]
    assert engine.stats.computed_tokens == 75 + 9 + 1 + 30 + 3 * 2
    done += engine.generate(PROMPTS, max_new_tokens=50, n=2, **ASKED)
    done += engine.generate(PROMPTS[:1], max_new_tokens=5, **ASKED | {"evict_at": 2})
    assert engine.stats.preemptions and not engine.stats.pages_in_use
    for one in done:
        oracle.assert_logprobs(params, POLICIES[name], one, evict_at=2 if one is done[-1] else 75)

    (scored,) = engine.generate(PROMPTS[:1], max_new_tokens=1, prompt_logprobs=True, **ASKED)
    logits, _ = oracle.run(params, PROMPTS[0], len(PROMPTS[0]), POLICIES[name], evict_at=75)
    expected = np.asarray(jax.nn.log_softmax(logits))[range(83), PROMPTS[0][1:]]
    np.testing.assert_allclose(scored.prompt_logprobs, expected, atol=2e-4)


@pytest.mark.exhaustive
def test_windowed_layers_go_on_from_the_cut_too():
    params, _ = models.reference("qwen2_mixed")
    context, *questions = (np.array(text) % 64 for text in models.prompts(37, 5, 11))
    prompts, asked = [[*context, *question] for question in questions], ASKED | {"evict_at": 37}
    shared, alone = (
        jaxllm.generate(
            params,
            prompts,
            sparse=ADAPTIVE,
            prefix_cache=cached,
            max_new_tokens=9,
            **asked,
            **SIZES,
        )
        for cached in (True, False)
    )
    assert [one.cached_tokens for one in shared + alone] == [0, 37, 0, 0]
    for a, b in zip(shared, alone, strict=True):
        np.testing.assert_allclose(a.logprobs, b.logprobs, atol=1e-4)


@pytest.mark.exhaustive
def test_a_batch_job_and_the_server_take_it(params, folder, cli, tmp_path):
    flag, asked = "--sparse=kvzip:prompt_budget=0.5", {"evict_at": 75, "temperature": 0}
    expected = jaxllm.generate(
        params, PROMPTS[:2], sparse=jaxllm.KVzip(prompt_budget=0.5), max_new_tokens=9, **asked
    )
    rows = (
        json.dumps({"token_ids": prompt, "max_new_tokens": 9, **asked}) for prompt in PROMPTS[:2]
    )
    (tmp_path / "in.jsonl").write_text("\n".join(rows))
    assert (
        cli("batch", folder, tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", flag).status == 0
    )
    lines = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [line["text"] for line in lines] == [one.text for one in expected]
    with serving_here(folder, tmp_path / "log", flag) as server:
        for prompt, one in zip(PROMPTS, expected, strict=False):
            reply = server.http.post(
                "/v1/completions", json={"prompt": prompt, "max_tokens": 9, **asked}
            ).json()
            assert reply["choices"][0]["text"] == one.text
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 75
        assert server.http.post("/v1/completions", json={"prompt": [1], **asked}).status_code == 400


@pytest.mark.parametrize(
    ("policy", "evict_at", "message"),
    [
        (None, 3, "evict_at needs sparse="),
        (ADAPTIVE, 76, "evict_at is 76, but prompt 0 has 75 tokens"),
        (ADAPTIVE, 0, "evict_at must be at least 1"),
        (dataclasses.replace(POLICIES["h2o"], evict_every=4), 3, "cannot go with evict_every"),
    ],
)
def test_bad_settings(params, policy, evict_at, message):
    with pytest.raises(ValueError, match=message):
        jaxllm.generate(params, [CONTEXT], sparse=policy, evict_at=evict_at)
