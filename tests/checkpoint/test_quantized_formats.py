"""Checkpoints that other libraries quantised. reference/make_quantized.py wrote them."""

import json
import shutil
import warnings

import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxllm
from jaxllm.checkpoint import tensor_files
from jaxllm.checkpoint.source import open_folder
from jaxllm.quant import leaves
from tests import models
from tests.checkpoint.test_quantize import assert_equal

FOLDER = models.REFERENCE / "quantized"
NAMES = sorted(path.name for path in FOLDER.iterdir())
DOWN, ATTENTION = "model.layers.0.mlp.down_proj", "model.layers.0.self_attn"
SCALES = {"awq": "scales", "gptq": "scales", "fp8_block": "weight_scale_inv"}


def load(name, **options):
    return jaxllm.load(FOLDER / name, dtype="float32", **options)


def assert_logits(params, name):
    expected = np.load(FOLDER / name / "expected.npz")
    found = jaxllm.forward(params, expected["tokens"])
    np.testing.assert_allclose(found, expected["logits"], atol=2e-5)


@pytest.fixture
def altered(tmp_path):
    """Copies a checkpoint. `change` edits its tensors and its quantization_config."""

    def copy(name, change):
        path = shutil.copytree(FOLDER / name, tmp_path / name)
        config = json.loads((path / "config.json").read_text())
        stored = tensor_files.read(
            open_folder(path, None, None, False),
            "model",
            lambda _: False,
            tensor_files.QUANTIZED_TYPES,
        )
        tensors = {key: tensor.read() for key, tensor in stored.items()}
        change(tensors, config["quantization_config"])
        (path / "config.json").write_text(json.dumps(config))
        tensors = {key: x.copy() for key, x in tensors.items()}
        safetensors.numpy.save_file(tensors, path / "model.safetensors")
        return path

    return copy


@pytest.mark.parametrize("name", NAMES)
def test_the_logits_are_those_of_the_dequantised_copy(name):
    params = load(name)
    assert_logits(params, name)
    assert params.round_activations == (name in ("ct_fp8_dynamic", "ct_fp8_static"))
    down = params.weights["layer_0"]["mlp"]["down"]["weight"]
    assert down.nbytes == 128 * 256 // (1 if "fp8" in name else 2)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("format", ["jaxllm", "hf"])
@pytest.mark.filterwarnings("ignore:The weights are in activation order")
def test_saving_changes_no_bit(name, format, tmp_path):
    jaxllm.save(load(name), tmp_path, format=format)
    assert_equal(jaxllm.load(tmp_path, dtype="float32"), load(name))


def test_format_version_3():
    """These folders must never be written again: they stand for those that users have."""
    for name in ("gptq", "ct_fp8_static"):
        assert_equal(jaxllm.load(models.REFERENCE / "format_3" / name, dtype="float32"), load(name))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["gptq", "ct_fp8_block", *map(models.exhaustive, ("awq", "ct_int4"))]
)
def test_a_mesh(name, tmp_path):
    mesh = jax.make_mesh((2,), ("model",), devices=jax.devices()[:2])
    assert_logits(load(name, mesh=mesh), name)
    jaxllm.save(load(name, mesh=mesh), tmp_path)
    assert_equal(jaxllm.load(tmp_path, dtype="float32"), load(name))


def respell_kv_scales(tensors, _):
    tensors[f"{ATTENTION}.k_proj.output_scale"] = tensors.pop(f"{ATTENTION}.k_scale")
    tensors[f"{ATTENTION}.v_proj.v_scale"] = tensors.pop(f"{ATTENTION}.v_scale")


def unpack_zero_points(tensors, _):
    for key in [key for key in tensors if key.endswith("zero_point")]:
        codes = np.stack([tensors[key] >> shift & 15 for shift in range(0, 32, 4)], axis=1)
        tensors[key] = (codes.reshape(-1, codes.shape[2]) - 8).astype(np.int8)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("ct_fp8_static", respell_kv_scales),
        ("ct_int4_zeros", unpack_zero_points),
        ("fp8_block", lambda _, s: s.pop("weight_block_size")),
        ("gptq", lambda _, s: s.update(meta={"quantizer": "gptqmodel:0.10.0"})),
        ("gptq", lambda _, s: s.update(dynamic={"+:.*mlp": {"bits": 4, "group_size": 32}})),
    ],
)
def test_other_spellings(altered, name, change):
    assert_equal(jaxllm.load(altered(name, change), dtype="float32"), load(name))


def test_fp8_without_a_block_size_may_have_one_scale_a_matrix(altered):
    def respell(tensors, settings):
        settings.clear()
        settings["quant_method"] = "fp8"
        for key in [key for key in tensors if key.endswith("weight_scale")]:
            tensors[f"{key}_inv"] = tensors.pop(key)

    found = jaxllm.load(altered("ct_fp8_static", respell), dtype="float32")
    assert_equal(found, load("ct_fp8_static"))


def test_gptq_of_another_writer_is_read_if_no_zero_point_is_0(altered):
    zeros = np.random.default_rng(0).integers(1, 16, (8, 128))

    def rewrite(tensors, settings):
        del settings["meta"]
        for key in [key for key in tensors if key.endswith("qzeros")]:
            groups, words = tensors[key].shape
            stored = np.resize(zeros - 1, (groups, words, 8)) << np.arange(0, 32, 4)
            tensors[key] = stored.sum(axis=2).astype(np.int32)

    down = jaxllm.load(altered("gptq", rewrite)).weights["layer_0"]["mlp"]["down"]
    np.testing.assert_array_equal(down["weight" + leaves.ZEROS], zeros)


def test_w8a8_refuses_scales_for_blocks():
    with pytest.raises(ValueError, match="w8a8 needs a scale for each output channel"):
        load("fp8_block", quantize="w8a8")


@pytest.mark.slow
def test_parts_of_a_fused_matrix_in_different_orders(altered, tmp_path):
    def reorder_the_keys(tensors, _):
        def codes(words):
            return np.stack([words >> shift & 15 for shift in range(0, 32, 4)], axis=-1)

        own = {key: tensors[f"{ATTENTION}.k_proj.{key}"] for key in ("qweight", "qzeros", "scales")}
        groups = tensors[f"{ATTENTION}.k_proj.g_idx"] = tensors[f"{ATTENTION}.k_proj.g_idx"][::-1]
        values = codes(own["qweight"]).swapaxes(1, 2).reshape(128, 64)
        zeros = codes(own["qzeros"]).reshape(4, 64) + 1
        keys.append(((values - zeros[groups]) * own["scales"][groups].astype(np.float32)).T)

    keys, mesh = [], jax.make_mesh((2,), ("model",), devices=jax.devices()[:2])
    path = altered("gptq", reorder_the_keys)
    with pytest.warns(UserWarning, match="differ in their activation order"):
        params, spread = (jaxllm.load(path, dtype="float32", mesh=m) for m in (None, mesh))
    qkv = leaves.matrices(params.weights["layer_0"]["attention"]["qkv"])["weight"]
    np.testing.assert_allclose(qkv.dequantize()[:, -2].reshape(64, 128), keys[0], rtol=1e-6)
    tokens = np.arange(12)[None]
    np.testing.assert_allclose(*(jaxllm.forward(p, tokens) for p in (params, spread)), atol=2e-5)
    with warnings.catch_warnings(action="ignore"):
        jaxllm.save(params, tmp_path / "out", format="hf")
        assert_equal(jaxllm.load(tmp_path / "out", dtype="float32"), params)


def test_an_fp8_cache_gets_the_checkpoints_scales():
    params = load("ct_fp8_static")
    with safetensors.safe_open(FOLDER / "ct_fp8_static/model.safetensors", "numpy") as file:
        stored = tuple(file.get_tensor(f"{ATTENTION}.{x}_scale").item() for x in "kv")
    assert params.kv_scales == (stored,)

    def scales(**options):
        return jaxllm.KVCache.create(params, 1, 16, **options).pools[0].scales

    assert scales() is None and tuple(scales(dtype="fp8")) == stored
    assert tuple(scales(dtype="fp8", kv_scales=(2, 4))) == (2, 4)


@pytest.mark.exhaustive
def test_rollout_and_the_command_line_take_kv_scales(cli, folder):
    params, arguments = load("ct_fp8_static"), ([range(12)], [12], jax.random.key(0))

    def logprobs(**options):
        return jaxllm.rollout(
            params, *arguments, max_new_tokens=4, temperature=1, **options
        ).logprobs

    # Keys and values this far below their scale all round to zero.
    own, zeroed = (logprobs(kv_cache_dtype="fp8", kv_scales=s) for s in (None, (1e9, 1e9)))
    assert abs(own - logprobs()).max() < 0.1 < abs(own - zeroed).max()
    with pytest.raises(ValueError, match="belong to an fp8 cache"):
        logprobs(kv_scales=(1, 1))
    for text, message in {
        "1,x": "must be like",
        "1,-2": "positive",
        "[[1,2]]": "each of the",
    }.items():
        asked = ("Hi", "--kv-cache-dtype", "fp8", "--kv-scales", text)
        assert message in cli("generate", folder, *asked).err


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("fault", ["missing", "misshapen", "integers"])
def test_a_bad_scale_is_named(altered, name, fault):
    key = f"{DOWN}.{SCALES.get(name, 'weight_scale')}"

    def spoil(tensors, _):
        scales = np.atleast_1d(tensors.pop(key))
        if fault == "misshapen":
            tensors[key] = scales[..., :-1] if scales.shape[-1] > 1 else scales.repeat(3, axis=-1)
        elif fault == "integers":
            tensors[key] = scales.astype(np.int32)

    with pytest.raises(ValueError, match=key.removesuffix("_inv")):
        jaxllm.load(altered(name, spoil))


def group(settings):
    return settings["config_groups"]["group_0"]


def unquantize_the_keys(tensors, _):
    del tensors[f"{ATTENTION}.k_proj.weight_scale"]
    tensors[f"{ATTENTION}.k_proj.weight"] = np.zeros((64, 128), np.float32)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gptq", lambda _, s: s.update(quant_method="bitsandbytes"), "'bitsandbytes'.*quantize="),
        ("gptq", lambda _, s: s.update(bits=3), "gptq with bits=3 is not supported"),
        ("gptq", lambda _, s: s.update(checkpoint_format="marlin"), "format 'marlin'"),
        ("gptq", lambda _, s: s.update(is_marlin_format=True), "format 'marlin'"),
        ("gptq", lambda _, s: s.update(rotation="hadamard"), "gptq with a rotation"),
        ("gptq", lambda _, s: s.update(dynamic={".*mlp": {"bits": 8}}), "differ between matrices"),
        ("gptq", lambda _, s: s.pop("meta"), "has a zero point of 0"),
        ("gptq", lambda _, s: s.update(meta={"quantizer": ["gptqmodel:0.8.1"]}), "zero point of 0"),
        ("gptq", lambda _, s: s.update(activation={"mode": "w4afp8"}), "activation=.*w4afp8"),
        ("gptq", lambda _, s: s.update(adapter={"name": "lora"}), "gptq with an adapter"),
        ("fp8_block", lambda _, s: s.update(weight_scale_semantics="inverse"), "scales divide"),
        ("gptq", lambda _, s: s.update(dynamic=["mlp"]), "dynamic must be an object"),
        ("fp8_block", lambda _, s: s.update(weight_block_size=128), "a list of two sizes"),
        ("gptq", lambda _, s: s.update(group_size=64), "qzeros .* has shape"),
        ("gptq", lambda t, _: t[f"{DOWN}.g_idx"].fill(0), "down_proj.g_idx .* 32 columns"),
        ("awq", lambda _, s: s.update(version="gemv", format=None, checkpoint_format=None), "gemv"),
        ("ct_int4", lambda _, s: group(s)["weights"].update(num_bits=8), "int8 weights"),
        ("ct_int4", lambda _, s: group(s)["weights"].update(type="float"), "float4 weights"),
        ("ct_int4", lambda _, s: group(s).update(input_activations={"type": "int"}), "int8 activ"),
        ("ct_int4", lambda _, s: group(s).update(targets=["re:("]), r"the target '\(' of group_0"),
        ("ct_int4", lambda _, s: group(s).update(targets=["re:.*mlp"]), "no config group"),
        ("ct_int4", lambda _, s: s.update(transform_config={"a": 1}), "transform_config"),
        ("ct_int4", lambda _, s: s.update(sparsity_config={"format": "2:4"}), "sparse storage"),
        ("ct_int4", lambda _, s: s.update(kv_cache_scheme={"type": "int"}), "a KV cache in int8"),
        ("ct_int4", lambda _, s: group(s).update(targets="Linear"), "must be a list of strings"),
        ("ct_int4", lambda _, s: group(s)["weights"].update(strategy="token"), "strategy 'token'"),
        ("ct_fp8_dynamic", lambda _, s: group(s)["weights"].update(symmetric=False), "zero points"),
        ("ct_fp8_dynamic", lambda _, s: s.clear(), "needs a supported quantization_config"),
        ("ct_fp8_dynamic", unquantize_the_keys, "not quantised alike"),
        ("ct_fp8_static", lambda t, _: t.pop(f"{ATTENTION}.v_scale"), "lacks .*v_scale"),
        ("ct_fp8_static", lambda t, _: t[f"{ATTENTION}.k_scale"].fill(0), "k_scale .* positive"),
    ],
)
def test_refusals(altered, name, change, message):
    with pytest.raises(ValueError, match=message):
        jaxllm.load(altered(name, change))
