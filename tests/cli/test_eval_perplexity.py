"""`jaxllm eval --task perplexity`"""

import gzip
import json

import numpy as np
import pytest
from scipy.special import log_softmax

import jaxllm
from jaxllm.evaluation import perplexity
from tests import models

TEXT = bytes(models.prompts(300)[0]).decode()
WINDOWS = np.array([[models.BOS, *TEXT[start : start + 127].encode()] for start in (0, 127)])


def perplexity_of(logits):
    """From the logits before each of the windows' last 32 tokens."""
    logprobs = np.take_along_axis(log_softmax(logits, axis=2), WINDOWS[:, 96:, None], axis=2)
    return np.exp(-logprobs.mean())


@pytest.fixture
def run(cli, folder, tmp_path):
    def run(*flags, data=None):
        (tmp_path / "text").write_bytes(TEXT.encode() if data is None else data)
        files = [] if "--input" in flags else ["--input", tmp_path / "text"]
        files += ["-o", tmp_path / "o.json"]
        return cli("eval", folder, "--task", "perplexity", *files, *flags, "-q")

    return run


@pytest.mark.slow
def test_dense_perplexity_is_that_of_forward(run, params, tmp_path):
    result = run("--policy", "dense", "--length", 128, data=gzip.compress(TEXT.encode("utf-16")))
    report = json.loads((tmp_path / "o.json").read_text())
    (summary,) = report["summaries"]
    expected = perplexity_of(jaxllm.forward(params, WINDOWS)[:, 95:-1])
    assert summary["perplexity"] == pytest.approx(expected, rel=1e-4)
    assert (summary["windows"], summary["scored_tokens"], report["complete"]) == (2, 64, True)
    assert result.status == 0 and f"{summary['perplexity']:.3f}" in result.out


@pytest.mark.exhaustive
def test_sparse_perplexity_is_that_of_decoding(run, params, tmp_path):
    run("--policy", "streamingllm:prompt_budget=16", "--length", 128)
    cache = jaxllm.KVCache.create(params, 2, 128, sparse=jaxllm.StreamingLLM(prompt_budget=16))
    logits, cache = jaxllm.prefill(params, cache, WINDOWS[:, :96], np.array([96, 96]))
    steps = [logits]
    for tokens in WINDOWS.T[96:-1]:
        logits, cache = jaxllm.decode_step(params, cache, tokens)
        steps.append(logits)
    (summary,) = json.loads((tmp_path / "o.json").read_text())["summaries"]
    assert summary["perplexity"] == pytest.approx(perplexity_of(np.stack(steps, 1)), rel=1e-4)


@pytest.mark.slow
def test_a_budget_that_holds_every_prompt(run):
    result = run("--policy", "streamingllm:prompt_budget=96", "--length", 128)
    assert result.status == 0 and "the longest has 96 tokens and it keeps 96" in result.err


def test_windows_are_whole_and_begin_like_prompts(params):
    for most in (1, 2, 3):
        found = perplexity.cut(params.tokenizer, TEXT, 128, most, "the text")
        np.testing.assert_array_equal(found, WINDOWS[:most])


def test_only_the_start_of_a_corpus_is_read(tmp_path):
    (tmp_path / "text").write_bytes(b"caf\xe9\r\n" * 100_000)
    text = perplexity.read_text(tmp_path / "text", "cp1252", 100)
    assert text.startswith("café\ncafé\n") and len(text) < 50_000


@pytest.mark.parametrize(
    ("flags", "data", "message"),
    [
        (["--seed", 0, "--no-prefix-cache"], None, "leave out --seed, --prefix-cache"),
        (["--kv-cache-dtype", "fp8"], None, "leave out --kv-cache-dtype"),
        (["--plot", "out.png"], None, "not with --task perplexity"),
        (["--task", "needle"], None, "without other tasks"),
        (["--length", 257], None, "--length must be at most 256"),
        (["--length", 3], None, "--length must be at least 4"),
        (["--input", "absent.txt"], None, "no input file"),
        (["--encoding", "latin-99"], None, "no encoding"),
        (["--windows", 1], b"short", "has 6 tokens, fewer than one window of 256"),
        ([], b"", "fewer than one window"),
        ([], b"tea\ncaf\xe9", "line 2 is not text in UTF-8"),
    ],
)
def test_refusals(run, flags, data, message):
    result = run(*flags, data=data)
    assert (result.status, result.out) == (2, "") and message in result.err


def test_it_needs_a_text(cli, folder):
    assert "pass --input FILE" in cli("eval", folder, "--task", "perplexity").err
