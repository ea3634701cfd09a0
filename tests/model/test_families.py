"""What every family must do besides giving transformers' logits, and a family of one's own."""

import dataclasses
import json
import runpy
import shutil
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest
import safetensors.numpy

import jaxllm
from jaxllm import LayerSpec
from jaxllm.checkpoint import hf_config
from jaxllm.checkpoint.quantized.schemes import FP8_BY_TENSOR, Schemes
from jaxllm.config import layer_spec
from jaxllm.layers import uncached_attention
from tests import models
from tests.checkpoint.test_quantize import assert_equal, widened
from tests.models import exhaustive, slow

FAMILIES = [
    "gemma2",
    "gemma3",
    "granite",
    "olmo2",
    "olmo3",
    "phi3",
    "phi4",
    "qwen2_mixed",
    "smollm3",
]
FAMILIES += ["deepseek_v2", "deepseek_v3", "gpt_oss", "granitemoe", "mixtral", "qwen3_moe"]
FAMILIES += ["qwen3_5", "qwen3_5_moe", "qwen3_next", "lfm2", "ministral3", "glm4_moe"]
FAMILIES += ["gemma4_shared", "gemma4_moe", "gemma4_unified"]
EXAMPLE = Path(__file__).parents[2] / "examples/own_family.py"


def each(*in_ci):
    return pytest.mark.parametrize(
        "name", [(slow if n in in_ci else exhaustive)(n) for n in FAMILIES]
    )


def two_devices():
    return jax.make_mesh((2,), ("model",), devices=jax.devices()[:2])


@each("olmo3")
def test_a_mesh_and_quantised_weights(name, tmp_path):
    folder, (params, expected) = models.REFERENCE / "models" / name, models.reference(name)
    divides = not any(size % 2 for size in params.config.sharded_sizes.values())
    mesh, tokens = two_devices() if divides else None, [range(20)]
    spread = jaxllm.load(folder, dtype="float32", mesh=mesh)
    found = jaxllm.forward(spread, expected["tokens"][None])[0]
    np.testing.assert_allclose(found, expected["forward"], atol=1e-4)
    small = jaxllm.load(folder, dtype="float32", mesh=mesh, quantize="fp8")
    plain = widened(small).replace(mesh=None)
    np.testing.assert_allclose(*(jaxllm.forward(p, tokens) for p in (small, plain)), atol=1e-4)


@each("lfm2")
def test_a_rollout_has_the_logprobs_of_score(name):
    params, expected = models.reference(name)
    options = {"max_new_tokens": 16, "n": 2, "ignore_eos": True}
    out = jaxllm.rollout(params, expected["tokens"][None, :17], [17], jax.random.key(0), **options)
    scores = jaxllm.score(params, out.sequences, [33, 33], prompt_lengths=[17, 17])
    np.testing.assert_allclose(out.logprobs, scores[:, 16:], atol=1e-4)


def test_a_quantised_checkpoint_whose_matrices_are_fused(tmp_path):
    small = jaxllm.load(models.REFERENCE / "models/phi3", dtype="float32", quantize="int4")
    jaxllm.save(small, tmp_path, format="hf")
    assert_equal(jaxllm.load(tmp_path, dtype="float32"), small)


@pytest.mark.parametrize("name", sorted(x.name for x in models.REFERENCE.glob("*_multimodal")))
def test_the_text_model_of_a_multimodal_checkpoint(name):
    params = jaxllm.load(models.REFERENCE / name, dtype="float32")
    alone = models.reference(name.removesuffix("_multimodal"))[0]
    assert params.config == alone.config
    assert_equal(params.weights, alone.weights)


@pytest.mark.parametrize(("outer", "inner"), [(True, False), (None, None), (None, False)])
def test_a_multimodal_config_has_settings_on_two_levels(outer, inner, tmp_path):
    folder = shutil.copytree(models.REFERENCE / "ministral3_multimodal", tmp_path / "model")
    (folder / "generation_config.json").unlink()
    file = json.loads((folder / "config.json").read_text())
    for level, tied in (file, outer), (file["text_config"], inner):
        del level["tie_word_embeddings"]
        level |= {} if tied is None else {"tie_word_embeddings": tied}
    file["text_config"]["eos_token_id"] = 7
    (folder / "config.json").write_text(json.dumps(file))
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors = {name: x for name, x in tensors.items() if "lm_head" not in name}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    params = jaxllm.load(folder)
    assert params.config.tie_word_embeddings and params.generation_config.eos_token_ids == (7,)


@pytest.mark.parametrize(
    "target", [r"re:model\.language_model\.layers\..*", "language_model.model.layers.0.mlp.up_proj"]
)
def test_a_quantisation_target_may_name_the_text_model(target):
    schemes = Schemes({target: FP8_BY_TENSOR})
    assert schemes.of("model.layers.0.mlp.up_proj") and not schemes.of("lm_head")


def test_an_adapter_for_keys_that_a_layer_shares_is_left_out(tmp_path):
    params = models.reference("gemma4_shared")[0]
    adapter = jaxllm.lora.init(params, jax.random.key(0), rank=2, targets=["v_proj"])
    jaxllm.lora.save(adapter, tmp_path / "lora")
    tensors = safetensors.numpy.load_file(file := tmp_path / "lora/adapter_model.safetensors")
    more = {n.replace("layers.0.", "layers.3."): x for n, x in tensors.items() if "layers.0." in n}
    safetensors.numpy.save_file(more | tensors, file)
    assert more.keys() - tensors.keys()
    assert_equal(jaxllm.lora.load(params, tmp_path / "lora").weights, adapter.weights)


def test_published_configs_leave_much_to_the_defaults():
    text = {"hidden_size": 3840, "intermediate_size": 15360, "num_hidden_layers": 48}
    text |= {"num_attention_heads": 16, "num_key_value_heads": 8, "sliding_window": 1024}
    text["rope_scaling"] = {"factor": 8.0, "rope_type": "linear"}
    gemma = hf_config.from_hf({"model_type": "gemma3", "text_config": text})
    assert gemma == jaxllm.Config.named("gemma-3-12b") and gemma.context_length == 131_072

    phi = json.loads((models.REFERENCE / "models/phi4/config.json").read_text())
    rope = phi.pop("rope_parameters")
    older = {"type": "su", "short_factor": rope["short_factor"], "long_factor": rope["long_factor"]}
    phi |= {"rope_scaling": older, "rope_theta": 100, "partial_rotary_factor": 0.75}
    phi["auto_map"] = {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}
    assert hf_config.from_hf(phi | {"sliding_window": 262144}) == models.reference("phi4")[0].config


@pytest.mark.parametrize("name", ["gemma2", slow("mistral")])
def test_xla_attention_in_blocks(name, monkeypatch):
    monkeypatch.setattr(uncached_attention, "BLOCK", 10)
    params, expected = models.reference(name)
    params = params.replace(config=dataclasses.replace(params.config, model_type="in blocks"))
    found = jaxllm.forward(params, expected["tokens"][None], backend="xla")
    np.testing.assert_allclose(found[0], expected["forward"], atol=1e-4)


def test_a_pattern_of_layers_repeats():
    windowed, full = LayerSpec(windowed=True), LayerSpec(rope=False)
    config = dataclasses.replace(jaxllm.Config.named("llama-3.2-1b"), num_hidden_layers=5)
    mixed = dataclasses.replace(config, layers=[windowed, full] * 2, sliding_window=8)
    assert mixed.layers == (windowed, full) and mixed.windowed_layers == (0, 2, 4)
    for changes in ({"layers": [windowed]}, {"layers": [full], "sliding_window": 8}):
        with pytest.raises(ValueError, match="set both, or neither"):
            dataclasses.replace(config, **changes)


@pytest.mark.parametrize(
    ("values", "lacking"),
    [
        ({"model_type": "falcon", "alibi": True}, "ALiBi"),
        (
            {"model_type": "llama4"}
            | {"text_config": {"layer_types": ["chunked_attention"], "num_local_experts": 16}},
            "attention in chunks",
        ),
    ],
)
def test_a_family_that_cannot_be_added_is_told_why(values, lacking):
    with pytest.raises(ValueError, match=f"it has {lacking}, which jaxllm lacks") as raised:
        hf_config.from_hf(values)
    assert "docs/" not in str(raised.value)


def test_experts_and_latent_attention_do_not_stop_a_new_family():
    values = {"model_type": "glm4_moe_lite", "n_routed_experts": 64, "kv_lora_rank": 512}
    with pytest.raises(ValueError, match=r"is not supported; docs/models\.md .* can add"):
        hf_config.from_hf(values)


class PlainAttention(jaxllm.Block):
    """It knows nothing of the config's settings for the scores."""

    @nn.compact
    def __call__(self, x, norm, residual, attend):
        config, tokens = self.config, x.shape[:-1]
        kv_heads = config.num_key_value_heads
        shape = kv_heads, config.num_attention_heads // kv_heads + 2, config.head_dim
        qkv = self.linear("qkv", *shape, bias=config.qkv_bias)(x, norm)
        out = self.linear("out", config.hidden_size, bias=config.out_bias, row_parallel=True)
        return out(attend(qkv.reshape(*tokens, *shape)).reshape(*tokens, -1), residual=residual)


@pytest.mark.parametrize("name", ["granite", slow("gemma2"), slow("gpt_oss")])
def test_an_attention_block_of_ones_own_keeps_the_scale_cap_window_and_sinks(name):
    params, expected = models.reference(name)
    layers = [dataclasses.replace(s, attention=PlainAttention) for s in params.config.layer_specs]
    params = params.replace(config=dataclasses.replace(params.config, layers=layers))
    found = jaxllm.forward(params, expected["tokens"][None])[0]
    np.testing.assert_allclose(found, expected["forward"], atol=1e-4)


@pytest.mark.slow
def test_a_family_of_ones_own(tmp_path, monkeypatch):
    block = runpy.run_path(EXAMPLE)["SquaredReLU"]
    assert len(EXAMPLE.read_text().splitlines()) < 50
    folder = models.REFERENCE / "arcee"
    params, expected = jaxllm.load(folder, dtype="float32"), np.load(folder / "expected.npz")
    for own in (params, jaxllm.load(folder, dtype="float32", mesh=two_devices())):
        found = jaxllm.forward(own, expected["tokens"][None])[0]
        np.testing.assert_allclose(found, expected["forward"], atol=1e-4)
    assert own.weights["layer_0"]["mlp"]["up"]["weight"].addressable_data(0).shape == (12, 32)

    params = params.replace(config=dataclasses.replace(params.config, extra={"sizes": [1, 2]}))
    jaxllm.save(params, tmp_path)
    assert_equal(jaxllm.load(tmp_path, dtype="float32"), params)
    with pytest.raises(ValueError, match="has registered a block called SquaredReLU"):
        jaxllm.register(type("SquaredReLU", (block,), {"__module__": "other"}))
    with pytest.raises(ValueError, match="has the family 'llama' already"):
        jaxllm.register(jaxllm.Family(model_type="llama", architecture="Other"))
    monkeypatch.delitem(layer_spec.BLOCKS, "SquaredReLU")
    with pytest.raises(ValueError, match="a block of its own, SquaredReLU"):
        jaxllm.load(tmp_path)
    with pytest.raises(ValueError, match=r"only after jaxllm\.register"):
        jaxllm.save(params, tmp_path / "again")


@each("qwen3_5")
def test_an_adapter_on_every_matrix_merges_and_comes_back(name, tmp_path):
    params, expected = models.reference(name)
    tokens, rng = expected["tokens"][None, :20], np.random.default_rng(0)
    adapter = jaxllm.lora.init(params, jax.random.key(0), rank=2, alpha=2)
    adapter = jax.tree.map(lambda x: rng.normal(0, 0.1, x.shape).astype("float32"), adapter)
    adapted = params.with_adapter(adapter)
    jaxllm.lora.save(adapter, tmp_path)
    merged = jaxllm.lora.merge(params.with_adapter(jaxllm.lora.load(params, tmp_path)))
    found = jaxllm.forward(adapted, tokens)
    assert np.abs(found[0] - expected["forward"][:20]).max() > 0.1
    np.testing.assert_allclose(found, jaxllm.forward(merged, tokens), atol=1e-4)
