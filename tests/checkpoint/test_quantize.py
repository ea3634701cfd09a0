"""`quantize=`: rounding, folders, and every way to run them."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import jaxllm
from jaxllm.checkpoint import tensor_files
from jaxllm.checkpoint.folder import Folder
from jaxllm.checkpoint.quantized import rounding
from jaxllm.checkpoint.save import convert
from jaxllm.models.weight_layout import flatten, nest
from jaxllm.quant import leaves
from tests import models

SOURCE = models.REFERENCE / "models/qwen2"


def widened(params):
    """The plain model that has the same weights."""
    flat = {name: np.asarray(w, np.float32) for name, w in flatten(params.weights).items()}
    for name in [name for name in flat if name.endswith("_scales")]:
        matrix, scales = name.removesuffix("_scales"), flat.pop(name)
        if (zeros := flat.pop(f"{matrix}_zeros", None)) is None:
            flat[matrix] *= scales[..., None]
            continue
        codes = np.stack([flat[matrix] // 16**i % 16 for i in range(4)], axis=-1)
        groups = codes.reshape(*scales.shape[1:], len(scales), -1)
        zeros, scales = (np.moveaxis(x, 0, -1)[..., None] for x in (zeros, scales))
        flat[matrix] = ((groups - zeros) * scales).reshape(*groups.shape[:-2], -1)
    return params.replace(weights=nest(flat), round_activations=False)


def assert_equal(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for x, y in zip(*map(jax.tree.leaves, (a, b)), strict=True):
        assert (x.dtype, np.asarray(x).tobytes()) == (y.dtype, np.asarray(y).tobytes())


@pytest.fixture(scope="module", params=["fp8", "int4"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def small(folder, kind):
    return jaxllm.load(folder, dtype="float32", quantize=kind)


def test_each_weight_is_the_nearest_in_its_rows_scale(params, folder, monkeypatch):
    monkeypatch.setattr(rounding, "CHUNK", 1000)
    small = jaxllm.load(folder, dtype="float32", quantize="fp8")
    stored, found = flatten(small.weights), flatten(widened(small).weights)
    for name, weight in flatten(params.weights).items():
        if weight.ndim == 1 or name == "embedding":
            np.testing.assert_array_equal(stored[name], weight)
            continue
        assert stored[name].dtype == jnp.float8_e4m3fn
        peaks = np.abs(weight).max(axis=-1, keepdims=True)  # half of the head's are 0
        half_step = np.maximum(np.abs(weight) / 16, peaks / 448 / 2**10)
        assert (np.abs(found[name] - weight) <= half_step * 1.0001).all()
        np.testing.assert_allclose(np.abs(found[name]).max(-1), peaks[..., 0], rtol=1e-6)


def test_int4_rounds_to_the_nearest_of_a_groups_sixteen_values(tmp_path):
    plain = models.tiny(intermediate_size=256, num_hidden_layers=1)
    down = plain.weights["layer_0"]["mlp"]["down"]
    down["weight"] = weight = np.array(down["weight"])
    weight[0], weight[1], weight[2, :128] = abs(weight[0]), -abs(weight[1]), 0
    jaxllm.save(plain, tmp_path)
    small = jaxllm.load(tmp_path, dtype="float32", quantize="int4")
    assert small.weights["layer_0"]["mlp"]["down"]["weight"].nbytes == weight.size // 2
    np.testing.assert_array_equal(small.weights["head"], plain.weights["head"])
    found = widened(small).weights["layer_0"]["mlp"]["down"]["weight"].reshape(-1, 128)
    groups = weight.reshape(-1, 128)
    step = (groups.max(1, initial=0) - groups.min(1, initial=0)) / 15
    # A scale in bfloat16 is off by at most 1/256, and there are 15 steps.
    assert (abs(found - groups).max(axis=1) <= step * (0.5 + 16 / 256)).all()


@pytest.mark.parametrize("name", ["qwen2", models.exhaustive("llama3")])
def test_logits_and_scores_are_those_of_the_widened_model(name, kind):
    small = jaxllm.load(models.REFERENCE / "models" / name, dtype="float32", quantize=kind)
    tokens = np.arange(24).reshape(2, 12)
    for run in (jaxllm.forward, lambda p, t: jaxllm.score(p, t, np.array([12, 5]))):
        np.testing.assert_allclose(run(small, tokens), run(widened(small), tokens), atol=1e-4)


@pytest.mark.slow
def test_generation(small):
    done = jaxllm.generate(small, models.prompts(9, 3), max_new_tokens=6)
    models.assert_greedy(widened(small), done)
    with pytest.raises(ValueError, match="quantised"):
        jaxllm.Engine(small).update_params(widened(small))


@pytest.mark.slow
def test_gradients_pass_through_the_frozen_matrices(small):
    def total(params):
        return jaxllm.score(params, np.arange(9)[None], np.array([9])).sum()

    found, expected = (jax.grad(total, allow_int=True)(p).weights for p in (small, widened(small)))
    np.testing.assert_allclose(found["embedding"], expected["embedding"], atol=1e-4)
    flat = flatten(found)
    frozen = [x for n, x in flat.items() if leaves.is_quantized(n, flat) and x.dtype.itemsize]
    assert len(frozen) > 2 and not any(x.astype("float32").any() for x in frozen)


@pytest.mark.slow
def test_a_mesh(small, folder, kind):
    mesh = jax.make_mesh((2,), ("model",), devices=jax.devices()[:2])
    spread, tokens = jaxllm.load(folder, mesh=mesh, quantize=kind), np.arange(9)[None]
    expected = jaxllm.forward(small, tokens)
    np.testing.assert_allclose(jaxllm.forward(spread, tokens), expected, atol=1e-4)
    # With a committed key, neither reuses what a shared fixture compiled under other options.
    key = jax.device_put(jax.random.key(0), jax.devices()[0])
    made = [jaxllm.init(small.config, key, mesh=m, quantize=kind) for m in (mesh, None)]
    assert_equal(*(widened(params).weights for params in made))


def test_another_type_leaves_the_matrices_alone(small, folder, kind):
    half, tokens = jaxllm.load(folder, dtype="bfloat16", quantize=kind), np.arange(9)[None]
    assert half.dtype == jnp.bfloat16
    assert_equal(*(params.weights["layer_0"]["mlp"] for params in (half, small)))
    cast = jaxllm.forward(small, tokens, dtype="bfloat16")
    np.testing.assert_array_equal(cast, jaxllm.forward(half, tokens))


@pytest.mark.slow
def test_w8a8_rounds_the_activations_of_large_steps_in_a_16_bit_model(folder):
    both, weights_only = (jaxllm.load(folder, quantize=kind) for kind in ("w8a8", "fp8"))
    assert_equal(both.weights, weights_only.weights)

    def distance(tokens, dtype):
        a, b = (jaxllm.forward(p, [range(tokens)], dtype=dtype) for p in (both, weights_only))
        return np.linalg.norm(a - b) / np.linalg.norm(b)

    assert distance(32, "float32") == distance(8, "bfloat16") == 0 < distance(16, "bfloat16") < 0.2


@pytest.mark.parametrize("quantize", ["fp8", "w8a8", "int4"])
def test_converting_and_saving(folder, tmp_path, monkeypatch, quantize):
    small = jaxllm.load(folder, dtype="float32", quantize=quantize)
    monkeypatch.setattr(tensor_files, "SHARD_BYTES", 10_000)
    convert(folder, tmp_path / "a", quantize=quantize)
    convert(tmp_path / "a", tmp_path / "b", quantize=quantize)
    jaxllm.save(small, tmp_path / "c")
    jaxllm.save(small, tmp_path / "d", format="hf")
    for name in "abcd":
        assert_equal(jaxllm.load(tmp_path / name, dtype="float32"), small)
    assert json.loads((tmp_path / "c/jaxllm.json").read_text())["format_version"] == 3


def test_format_version_2():
    """This folder must never be written again: it stands for those that users have."""
    kept = jaxllm.load(models.REFERENCE / "format_2", dtype="float32")
    made = jaxllm.load(SOURCE, dtype="float32", quantize="fp8")
    assert kept.config == made.config
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-6),
        *(widened(params).weights for params in (kept, made)),
    )


def test_refusals(small, kind, folder, tmp_path):
    with pytest.raises(ValueError, match="quantize must be one of 'fp8'"):
        jaxllm.load(folder, quantize="int3")
    with pytest.raises(ValueError, match="must be float8_e4m3fn"):
        jaxllm.save(jax.tree.map(lambda w: w.astype("float32"), small), tmp_path / "out")
    assert not list(tmp_path.iterdir())

    jaxllm.save(small, tmp_path)
    with pytest.raises(ValueError, match=f"is in {kind} already"):
        jaxllm.load(tmp_path, quantize="w8a8" if kind == "int4" else "int4")
    lost = "head_scales" if kind == "fp8" else "layer_1.mlp.down.weight_zeros"
    kept = tensor_files.read(Folder(tmp_path), "weights", lost.__eq__, tensor_files.QUANTIZED_TYPES)
    tensors = {name: tensor.read() for name, tensor in kept.items()}
    safetensors.numpy.save_file(tensors, tmp_path / "weights.safetensors")
    with pytest.raises(ValueError, match=f"lacks {lost}"):
        jaxllm.load(tmp_path)


def test_a_model_that_fits_only_when_quantized(folder, monkeypatch):
    monkeypatch.setattr(jaxllm.memory, "memory_bytes", lambda: 50_000)
    with pytest.raises(ValueError, match="With quantize='fp8'"):
        jaxllm.load(folder, dtype="bfloat16")
    assert jaxllm.memory.nbytes(jaxllm.load(folder, dtype="bfloat16", quantize="fp8")) < 50_000
