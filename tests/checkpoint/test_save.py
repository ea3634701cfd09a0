"""Saving and converting lose nothing, whatever happens on the way."""

import dataclasses
import errno
import json
import signal
import subprocess
import sys
import tracemalloc

import jax
import numpy as np
import pytest
import safetensors.numpy
import transformers

import jaxllm
from jaxllm.checkpoint import atomic, tensor_files
from jaxllm.checkpoint.save import convert
from tests import models


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def bits(folder):
    files = [safetensors.numpy.load_file(path) for path in folder.glob("*.safetensors")]
    return {name: (x.dtype, x.shape, x.tobytes()) for file in files for name, x in file.items()}


@pytest.fixture(scope="session")
def params(params):
    """As `load` gives them, with the tokenizer's end token."""
    return models.with_defaults(params, eos_token_id=models.EOS)


def assert_equal(a, b):
    jax.tree.map(np.testing.assert_array_equal, a, b)  # compares the static fields too


@pytest.mark.parametrize("name", models.WRITTEN_BY_TRANSFORMERS)
def test_there_and_back_bit_for_bit(name, tmp_path, monkeypatch):
    monkeypatch.setattr(tensor_files, "SHARD_BYTES", 10_000)
    source, ours, back = models.REFERENCE / "models" / name, tmp_path / "ours", tmp_path / "back"
    convert(source, ours)
    convert(ours, back, format="hf")
    assert len(list(back.glob("*.safetensors"))) > 1
    assert bits(back) == bits(source)
    for folder in (ours, back):
        assert_equal(jaxllm.load(folder), jaxllm.load(source))

    before, after = (transformers.AutoConfig.from_pretrained(f).to_dict() for f in (source, back))
    rope = before.pop("rope_parameters")
    for name in ("mrope_section", "mrope_interleaved"):  # they act on images only
        rope.pop(name, None)
    full = (x.get("full_attention", x) for x in (rope, after["rope_parameters"]))
    assert next(full).items() <= next(full).items()
    assert rope.get("sliding_attention") == after["rope_parameters"].get("sliding_attention")
    for name in ("no_rope_layer_interval", "decoder_sparse_step", "mlp_only_layers"):
        before.pop(name, None)  # they can be spelt in several ways, and the configs are equal
    if before["model_type"] == "lfm2":  # it is saved with the sizes that it really has
        width = ("block_", "intermediate_size", "full_attn_idxs", "rms_norm_eps")
        before = {name: value for name, value in before.items() if not name.startswith(width)}
    before.pop("num_nextn_predict_layers", None)  # jaxllm does not load those
    if before.get("head_dim", 0) is None:
        before["head_dim"] = before["hidden_size"] // before["num_attention_heads"]
    for key in before.keys() - {"_name_or_path", "max_window_layers", "transformers_version"}:
        assert after[key] == before[key], key


@pytest.mark.parametrize("format", ["jaxllm", "hf"])
def test_save_and_load(params, tmp_path, format):
    params = models.with_defaults(
        params, eos_token_id=[1, models.EOS], do_sample=True, custom="kept"
    )
    jaxllm.save(params, tmp_path / "new/folder", format=format)
    assert_equal(jaxllm.load(tmp_path / "new/folder", dtype="float32"), params)
    assert len({path.stat().st_mode for path in (tmp_path / "new/folder").iterdir()}) == 1
    assert [path.name for path in (tmp_path / "new").iterdir()] == ["folder"]


def test_weights_that_are_not_contiguous(params, tmp_path):
    jaxllm.save(jax.tree.map(np.asfortranarray, params), tmp_path)
    assert_equal(jaxllm.load(tmp_path, dtype="float32"), params)


def test_a_model_that_transformers_lacks(params, tmp_path):
    odd = params.replace(config=dataclasses.replace(params.config, activation="gelu_tanh"))
    with pytest.raises(ValueError, match="save it with format='jaxllm'"):
        jaxllm.save(odd, tmp_path / "hf", format="hf")
    assert not list(tmp_path.iterdir())
    jaxllm.save(odd, tmp_path / "ours")
    assert jaxllm.load(tmp_path / "ours").config == odd.config


def test_format_version_1():
    """This folder must never be written again: it stands for those that users have."""
    params = jaxllm.load(models.REFERENCE / "format_1", dtype="float32")
    expected = np.load(models.REFERENCE / "models/yarn/expected.npz")
    logits = jaxllm.forward(params, expected["tokens"][None])[0]
    np.testing.assert_allclose(logits, expected["forward"], atol=1e-4)
    assert params.tokenizer.encode_chat([{"role": "a", "content": ""}])[:2] == [models.BOS, 91]
    assert params.generation_config.sampling_defaults() == {"temperature": 0.7, "top_p": 0.9}
    assert params.generation_config.eos_token_ids == (2, 7)


@pytest.mark.slow
def test_converting_holds_one_shard_at_a_time(tmp_path, monkeypatch):
    params = models.tiny(hidden_size=128, intermediate_size=256, num_hidden_layers=1)
    layers = {f"layer_{index}": params.weights["layer_0"] for index in range(32)}
    config = dataclasses.replace(params.config, num_hidden_layers=32)
    params = params.replace(weights=params.weights | layers, config=config)
    jaxllm.save(params, tmp_path / "source", format="hf")
    monkeypatch.setattr(tensor_files, "SHARD_BYTES", 2**20)
    convert(tmp_path / "source", tmp_path / "warm")
    tracemalloc.start()
    convert(tmp_path / "source", tmp_path / "ours")
    convert(tmp_path / "ours", tmp_path / "back", format="hf")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 2 * 2**20 < jaxllm.memory.nbytes(params) / 8


@pytest.mark.parametrize("exchange", [True, False])
def test_overwriting(params, tmp_path, monkeypatch, exchange):
    if not exchange:
        monkeypatch.setattr(atomic, "_exchange", lambda a, b: False)
    other, folder = params.replace(weights=models.tiny(seed=1).weights), tmp_path / "model"
    jaxllm.save(params, folder, format="hf")
    (folder / "README.md").write_text("mine")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        jaxllm.save(other, folder)
    for overwrite in (False, True):
        with pytest.raises(FileExistsError, match="holds no checkpoint"):
            jaxllm.save(other, tmp_path, overwrite=overwrite)
    jaxllm.save(other, folder, overwrite=True)
    convert(folder, folder, overwrite=True)
    assert_equal(jaxllm.load(folder, dtype="float32"), other)
    assert contents(folder)["README.md"] == b"mine" and "config.json" not in contents(folder)
    assert list(tmp_path.iterdir()) == [folder]


def test_overwriting_keeps_what_it_could_not_write(params, tmp_path):
    bare = params.replace(tokenizer=None)
    jaxllm.save(bare, tmp_path)
    (tmp_path / "tokenizer.model").write_text("pieces")
    with (tmp_path / "train.log").open("w") as log:
        jaxllm.save(bare, tmp_path, overwrite=True)
        log.write("later")
    assert contents(tmp_path).items() >= {("train.log", b"later"), ("tokenizer.model", b"pieces")}
    (tmp_path / "jaxllm.json").rename(tmp_path / "config.json")
    (tmp_path / "config.json").write_text('{"my": "app"}')
    with pytest.raises(FileExistsError, match="holds no checkpoint"):
        jaxllm.save(bare, tmp_path, overwrite=True)


def test_a_full_disk_leaves_the_old_folder(params, tmp_path, monkeypatch):
    jaxllm.save(params, folder := tmp_path / "model")
    before = contents(folder)

    def full(arrays, path, metadata):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(safetensors.numpy, "save_file", full)
    with pytest.raises(OSError, match="No space left"):
        jaxllm.save(models.tiny(seed=1), folder, overwrite=True)
    assert contents(folder) == before and list(tmp_path.iterdir()) == [folder]


@pytest.mark.slow
def test_a_kill_leaves_the_old_folder(params, tmp_path):
    jaxllm.save(params, folder := tmp_path / "model")
    before = contents(folder)
    script = (
        "import os, sys; from jaxllm.checkpoint import atomic, save;"
        "atomic._flush = lambda path: os.kill(os.getpid(), 9);"
        "save.convert(sys.argv[1], sys.argv[1], format='hf', overwrite=True)"
    )
    assert subprocess.call([sys.executable, "-c", script, folder]) == -signal.SIGKILL
    assert contents(folder) == before
    jaxllm.save(params, folder, overwrite=True)
    assert list(tmp_path.iterdir()) == [folder]


@pytest.mark.slow
def test_the_script(folder, tmp_path):
    script = models.REFERENCE.parents[1] / "weights/convert_hf.py"
    command = [sys.executable, script, folder, tmp_path / "half", "--dtype", "float16"]
    subprocess.run(command, check=True)
    assert {dtype for dtype, _, _ in bits(tmp_path / "half").values()} == {np.dtype("float16")}
    assert json.loads((tmp_path / "half/jaxllm.json").read_text())["format_version"] == 3
    assert jaxllm.load(tmp_path / "half").tokenizer == models.byte_tokenizer()
