import json
import runpy
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import jaxllm
from jaxllm.config import layer_spec
from jaxllm.models import families
from tests import models

EXAMPLES = Path(__file__).parents[1] / "examples"
PROMPT = "The capital of France is"


@pytest.mark.parametrize(
    ("name", "shown"), [("generate.py", str), ("decode_loop.py", lambda text: repr(text)[1:-1])]
)
@pytest.mark.slow
def test_examples_print_the_greedy_text(name, shown, params, folder, monkeypatch, capsys):
    run(monkeypatch, name, folder)
    assert shown(PROMPT + greedy_text(params, PROMPT, 24)) in capsys.readouterr().out


def greedy_text(params, prompt, count):
    """Without `load`, an engine or a cache, which are what the examples use."""
    tokens = params.tokenizer.encode(prompt)
    for _ in range(count):
        logits = jaxllm.forward(params, [tokens + [0] * (128 - len(tokens))])
        tokens.append(int(np.asarray(logits)[0, len(tokens) - 1].argmax()))
    return params.tokenizer.decode(tokens[-count:])


def run(monkeypatch, name, *args):
    monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


@pytest.fixture
def own_registry(monkeypatch):
    monkeypatch.setattr(layer_spec, "BLOCKS", blocks := {})
    monkeypatch.setattr(families, "BLOCKS", blocks)
    with mock.patch.dict(families.FAMILIES):
        yield


@pytest.mark.parametrize(
    "name", sorted({path.name for path in EXAMPLES.glob("*.py")} - {"own_model.py"})
)
def test_examples_that_take_arguments_have_help(name, own_registry, monkeypatch, capsys):
    with pytest.raises(SystemExit) as ended:
        run(monkeypatch, name, "--help")
    assert ended.value.code == 0 and capsys.readouterr().out.startswith("usage: ")


@pytest.mark.exhaustive
def test_a_family_of_ones_own_saves_loads_and_generates(own_registry, monkeypatch, capsys):
    run(monkeypatch, "own_family.py", models.REFERENCE / "arcee")
    by_transformers = (models.REFERENCE / "arcee/greedy.json").read_text()
    assert capsys.readouterr().out == f"arcee {by_transformers}"


@pytest.mark.exhaustive
def test_attention_of_ones_own_learns(folder, monkeypatch, capsys):
    run(monkeypatch, "own_attention.py", folder)
    losses = [float(line.split()[1]) for line in capsys.readouterr().out.splitlines()[:20]]
    assert losses[-1] < losses[9] < losses[0]


@pytest.mark.exhaustive
def test_a_policy_of_ones_own_frees_pages(folder, monkeypatch, capsys):
    run(monkeypatch, "own_policy.py", folder)
    dense, ours = capsys.readouterr().out.splitlines()
    assert dense.endswith("from 31 pages") and ours.endswith("from 2 pages")


@pytest.mark.exhaustive
def test_a_policy_of_ones_own_keeps_evicting(folder, monkeypatch, capsys):
    run(monkeypatch, "evict_while_decoding.py", folder)
    assert capsys.readouterr().out.endswith("200 tokens in 4 pages of 16\n")


@pytest.mark.exhaustive
def test_a_drafter_of_ones_own_keeps_the_text(params, folder, monkeypatch, capsys):
    prompt = "The months of the year are January, February,"
    run(monkeypatch, "own_drafter.py", folder)
    assert prompt + greedy_text(params, prompt, 20) in capsys.readouterr().out


@pytest.mark.exhaustive
def test_a_model_of_ones_own_mixes_a_decode_with_a_prompt(monkeypatch, capsys):
    run(monkeypatch, "own_model.py")
    assert float(capsys.readouterr().out.split()[-1]) < (
        1e-5 if jax.default_backend() == "cpu" else 0.1
    )


@pytest.mark.exhaustive
def test_grpo_compiles_once_and_its_reward_rises(folder, monkeypatch, capsys, compilations):
    run(monkeypatch, "grpo.py", folder, "--updates", 100, "--learning-rate", 0.01)
    rewards = [float(line.split()[3]) for line in capsys.readouterr().out.splitlines()]
    assert len(rewards) == 100 and np.mean(rewards[:5]) < 0.3 < 0.8 < np.mean(rewards[-5:])
    assert compilations.count("jit(update)") == 1


@pytest.mark.exhaustive
def test_grpo_with_lora_on_a_quantised_model(params, monkeypatch, capsys, tmp_path):
    """An adapter changes neither the last norm nor the head, and these bound the logits. The usual
    head leaves other tokens so likely that most letters cannot earn 0.8, so this one is doubled."""
    folder, saved = tmp_path / "model", tmp_path / "adapter"
    weights = params.weights | {"head": 2 * params.weights["head"]}
    jaxllm.save(params.replace(weights=weights), folder, format="hf")
    asked = "--updates", 100, "--learning-rate", 0.002, "--quantize", "int4", "--save", saved
    run(monkeypatch, "grpo_lora.py", folder, *asked, "--beta", 0.01)
    rewards = [float(line.split()[3]) for line in capsys.readouterr().out.splitlines()]
    assert np.mean(rewards[:5]) < 0.3 < 0.8 < np.mean(rewards[-5:])
    assert jaxllm.load(folder, adapter=saved).has_adapter


@pytest.mark.exhaustive
def test_steering_by_nothing_changes_nothing(params, folder, monkeypatch, capsys):
    prompt = "I went to the new restaurant yesterday, and"
    run(monkeypatch, "steering.py", folder)
    less, none, more = (line[6:] for line in capsys.readouterr().out.splitlines())
    assert less != none == repr(greedy_text(params, prompt, 20)) != more


@pytest.mark.exhaustive
@pytest.mark.hub
def test_the_tool_answers_in_the_episode(monkeypatch, capsys):
    run(monkeypatch, "tool_episode.py")
    assert "calc(17 * 23) = 391." in capsys.readouterr().out


@pytest.mark.exhaustive
def test_sparse_attention(folder, monkeypatch, capsys, tmp_path):
    row = json.dumps({"input_context": "x" * 90, "input_query": "Why?", "outputs": ["Because"]})
    (tmp_path / "in").write_text(f"{row}\r\n\r\n{row}\r\nbroken", encoding="utf-16")
    flags = f"""--model_path {folder} --input_file {tmp_path / "in"} --algo rocketkv
        --attention_backend vanilla --window_size 8 --kernel_size 5 --prompt_budget 40
        --max_seq_len 128 --max_batch_size 2 --max_new_tokens 3 --max_num_tokens 256
        --tensor_parallel_size {min(jax.device_count(), 2)}
        --kv_cache_dtype FP8 --kv_cache_fraction 0.1""".split()
    run(monkeypatch, "sparse_attention.py", *flags, "--num_samples", 2)
    out = capsys.readouterr().out
    assert out.count("Kept 40 of 94 prompt tokens") == out.count("Reference: ['Because']") == 2
    with pytest.raises(SystemExit):
        run(monkeypatch, "sparse_attention.py", *flags)
    assert "line 4: a row is a JSON object" in capsys.readouterr().err


def test_sparse_attention_has_the_defaults_of_tensorrt_llms_example():
    args = runpy.run_path(str(EXAMPLES / "sparse_attention.py"))["arguments"]().parse_args([])
    assert (args.max_new_tokens, args.max_seq_len) == (128, 8192)


@pytest.mark.exhaustive
def test_a_drafter_learns_from_the_models_samples(folder, monkeypatch, capsys, tmp_path):
    sizes = "--texts", 64, "--length", 24, "--updates", 201, "--save", tmp_path / "drafter"
    run(monkeypatch, "train_drafter.py", folder, *sizes)
    first, last, *batches = (line.split() for line in capsys.readouterr().out.splitlines())
    assert float(last[-1]) < float(first[-1]) and all(float(line[2]) > 1 for line in batches)
    assert jaxllm.drafters.load(jaxllm.load(folder), tmp_path / "drafter").num_drafts == 3
