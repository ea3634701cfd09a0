"""Our logits and tokens against those of transformers, which tests/reference/make.py wrote."""

import json

import jax
import numpy as np
import pytest

import jaxllm
from tests import models
from tests.models import exhaustive, slow

each_model = pytest.mark.parametrize("name", models.WRITTEN_BY_TRANSFORMERS)


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0)


@each_model
def test_forward(name):
    params, expected = models.reference(name)
    assert_close(jaxllm.forward(params, expected["tokens"][None])[0], expected["forward"])


# `forward` covers what differs among the others. These differ in how the cache is written or read.
CACHED = {"llama3": pytest.param} | dict.fromkeys(
    ("gpt_oss", "dynamic", "phi4", "qwen3_5", "gemma4_shared"), slow
)
CHUNKED = {"dynamic": pytest.param} | dict.fromkeys(
    ("mistral", "gemma3", "longrope", "qwen3_5", "lfm2"), slow
)


@pytest.mark.parametrize(
    "name", [CACHED.get(name, exhaustive)(name) for name in models.WRITTEN_BY_TRANSFORMERS]
)
def test_cached_decoding_inside_jit_and_scan(name):
    """Two prompts of unequal lengths share a batch; transformers ran each alone."""
    params, expected = models.reference(name)
    tokens, starts = expected["tokens"], np.array([9, 29])

    @jax.jit
    def run(params, prompts, following):
        cache = jaxllm.KVCache.create(params, 2, 48, page_size=8, backend="xla")
        first, cache = jaxllm.prefill(params, cache, prompts, starts)
        step = lambda cache, column: jaxllm.decode_step(params, cache, column)[::-1]  # noqa: E731
        return first, jax.lax.scan(step, cache, following)[1]

    first, rest = run(params, np.stack([tokens[:29]] * 2), tokens[starts + np.arange(19)[:, None]])
    for row, start in enumerate(starts):
        assert_close(np.vstack([first[row], rest[:, row]]), expected[f"cached_{start}"][:20])


@pytest.mark.parametrize(
    "name", [CHUNKED.get(n, exhaustive)(n) for n in models.WRITTEN_BY_TRANSFORMERS]
)
def test_prefill_in_chunks(name):
    params, expected = models.reference(name)
    tokens, total = expected["tokens"][None], np.array([29])
    cache = jaxllm.KVCache.create(params, 1, 48, page_size=8, backend="xla")
    _, cache = jaxllm.prefill(params, cache, tokens, [10], final=False, total_lengths=total)
    logits, _ = jaxllm.prefill(params, cache, np.roll(tokens, -10), [19], total_lengths=total)
    assert_close(logits[0], expected["cached_29"][0])


@pytest.mark.parametrize(
    "name", [slow("dynamic"), *map(exhaustive, ("phi4", "mistral", "gemma2", "olmo3"))]
)
def test_engine_rotates_and_shares_like_the_core(name):
    """The prompts begin alike, but only some of them rotate alike."""
    params, expected = models.reference(name)
    engine = jaxllm.Engine(params, page_size=4, num_pages=32, max_num_tokens=8, max_batch_size=4)
    prompts = [expected["tokens"][:length].tolist() for length in (9, 29, 24, 29)]
    results = engine.generate(prompts, max_new_tokens=12, ignore_eos=True, logprobs=True)
    assert engine.stats.prefix_hit_tokens > 0
    for prompt, result in zip(prompts, results, strict=True):
        cache = jaxllm.KVCache.create(params, 1, 48, page_size=8, backend="xla")
        logits, cache = jaxllm.prefill(params, cache, expected["tokens"][None], [len(prompt)])
        for token, logprob in zip(result.token_ids, result.logprobs, strict=True):
            assert_close(jax.nn.log_softmax(logits[0])[token], logprob)
            logits, cache = jaxllm.decode_step(params, cache, [token])


@pytest.mark.hub
@pytest.mark.slow
def test_smollm2():
    params = jaxllm.load(models.SMOLLM, dtype="float32")
    lines = (models.REFERENCE / "smollm2.jsonl").read_text().splitlines()
    rows = [json.loads(line) for line in lines]
    sampling = [jaxllm.Sampling(repetition_penalty=row["repetition_penalty"]) for row in rows]
    prompts = [row["prompt"] for row in rows]
    results = jaxllm.generate(params, prompts, sampling=sampling, max_new_tokens=32)
    for row, result in zip(rows, results, strict=True):
        for field in ("prompt_token_ids", "token_ids", "text"):
            assert getattr(result, field) == row[field]
    assert {result.finish_reason for result in results} == {"stop", "length"}
    # What tokenizer.json gives; transformers' AutoTokenizer drops its splitting of digits.
    assert params.tokenizer.encode("x =  1\n\n  23 a") == [104, 446, 256, 33, 39892, 34, 35, 253]
