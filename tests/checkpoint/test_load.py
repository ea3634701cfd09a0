"""Folders as they are found, and what is said when one cannot be used."""

import json
import re

import jax
import numpy as np
import pytest

import jaxllm
from tests import models

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def assert_loads_like(folder, name):
    found, (expected, _) = jaxllm.load(folder, dtype="float32"), models.reference(name)
    assert found.config == expected.config
    jax.tree.map(np.testing.assert_array_equal, found.weights, expected.weights)


@pytest.mark.parametrize("key", ["rope_type", "type"])
@pytest.mark.parametrize("name", [n for n in models.WRITTEN_BY_TRANSFORMERS if "gemma4" not in n])
def test_the_older_spelling_of_rope(copy, name, key):
    old = copy(name)
    rope = old.config.pop("rope_parameters")
    if name == "gemma3":
        old.config["rope_local_base_freq"] = rope["sliding_attention"]["rope_theta"]
    elif name == "olmo3":  # the older spelling has no theta for the windowed layers alone
        old.config["rope_parameters"] = {"sliding_attention": rope["sliding_attention"]}
    rope = rope.get("full_attention", rope)
    theta, kind = rope.pop("rope_theta"), rope.pop("rope_type")
    if "partial_rotary_factor" in rope and kind == "default":
        old.config["partial_rotary_factor"] = rope["partial_rotary_factor"]
    scaling = None if kind == "default" else {key: kind, **rope}
    assert_loads_like(old.write(rope_theta=theta, rope_scaling=scaling), name)


def test_tied_embeddings(copy):
    tied = copy("tied")
    assert HEAD not in tied.tensors
    with pytest.raises(ValueError, match=f"lacks {HEAD}"):
        jaxllm.load(tied.write(tie_word_embeddings=False))
    tied.tensors[HEAD] = tied.tensors[EMBEDDING].copy()
    assert_loads_like(tied.write(), "tied")
    embedding = tied.tensors.pop(EMBEDDING)
    assert_loads_like(tied.write(), "tied")
    tied.tensors[EMBEDDING] = -embedding
    with pytest.raises(ValueError, match=f"its {HEAD} differs"):
        jaxllm.load(tied.write())


def test_the_index_decides(copy):
    sharded = copy()
    sharded.tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(8, np.float64)
    sharded.shard()
    (sharded.path / "model.safetensors").unlink()
    for stray in ("consolidated.safetensors", "pytorch_model.bin"):
        (sharded.path / stray).write_text("stray")
    assert_loads_like(sharded.path, "llama3")


def test_a_single_file_wins_over_the_index_of_an_earlier_save(copy):
    source = copy()
    new, source.tensors = source.tensors, {name: -x for name, x in source.tensors.items()}
    source.shard()
    source.tensors = new
    assert_loads_like(source.write(), "llama3")
    (source.path / "part-0.safetensors").unlink()
    assert_loads_like(source.path, "llama3")


@pytest.mark.parametrize(
    ("name", "prefix"), [("tied", ""), ("llama3", "_orig_mod.model."), ("llama3", "module.model.")]
)
def test_names_from_a_wrapped_or_headless_model(copy, name, prefix):
    source = copy(name)
    source.tensors = {
        prefix + key.removeprefix("model.") if key != HEAD else prefix[:-6] + key: x
        for key, x in source.tensors.items()
    }
    assert_loads_like(source.write(), name)


def fuse_the_experts(tensors):
    """As `save_pretrained(save_original_format=False)` names and stacks them."""
    renamed = {
        "input_linear.weight": "experts.gate_up_proj",
        "output_linear.weight": "experts.down_proj",
        "router.layer": "router",
        "block_sparse_moe.gate": "mlp.gate",
    }
    fused, experts = {}, {}
    for name, x in sorted(tensors.items()):  # a gate, or w1, comes before its up projection
        if match := re.fullmatch(r"(.*)\.\w+\.experts\.(\d+)\.(\w+)\.weight", name):
            kind = "down_proj" if match[3] in ("w2", "down_proj") else "gate_up_proj"
            own = experts.setdefault(f"{match[1]}.mlp.experts.{kind}", {})
            own.setdefault(int(match[2]), []).append(x)
        else:
            fused[re.sub("|".join(renamed), lambda found: renamed[found[0]], name)] = x
    for name, own in experts.items():
        fused[name] = np.stack([np.vstack(own[index]) for index in range(len(own))])
    return fused


@pytest.mark.parametrize(
    "name", ["qwen3_moe", "mixtral", "granitemoe", "deepseek_v2", "deepseek_v3"]
)
def test_fused_experts(copy, name):
    source = copy(name)
    source.tensors = fuse_the_experts(source.tensors)
    assert_loads_like(source.write(), name)
    down = next(key for key in source.tensors if key.endswith("experts.down_proj"))
    source.tensors[down] = source.tensors[down].mT.copy()
    with pytest.raises(ValueError, match="has shape"):
        jaxllm.load(source.write())


def test_an_adapter_beside_the_weights_is_refused_by_name(copy):
    folder = copy().path
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="holds a PEFT adapter"):
        jaxllm.load(folder)


def test_a_scaling_that_drops_the_theta_is_named(copy):
    source = copy()
    source.config["rope_parameters"] = {"rope_type": "default", "rope_theta": 5e5}
    with pytest.warns(UserWarning, match="rope_theta is 10000.0 and not 500000.0"):
        params = jaxllm.load(source.write(rope_scaling={"rope_type": "linear", "factor": 2}))
    assert (params.config.rope_theta, params.config.rope.factor) == (10_000, 2)


def test_a_weight_that_the_config_has_no_place_for_is_named():
    params = models.tiny()
    params.weights["layer_0"]["mlp"]["down"]["bias"] = np.ones(32, np.float32)
    with pytest.warns(UserWarning, match="has layer_0.mlp.down.bias, for which"):
        jaxllm.KVCache.create(params, 1, 8)


def test_a_subfolder(copy):
    folder = copy().path
    assert jaxllm.load(folder.parent, subfolder="llama3").config.rope.rope_type == "llama3"
    with pytest.raises(FileNotFoundError, match="pass subfolder='llama3'"):
        jaxllm.load(folder.parent)


def test_links_marks_and_stored_types(copy, tmp_path):
    source = copy()
    source.tensors = {name: x.astype(np.float32) for name, x in source.tensors.items()}
    source.write()
    (source.path / "config.json").write_text(json.dumps(source.config), "utf-8-sig")
    (linked := tmp_path / "snapshot").mkdir()
    for name in ("config.json", "model.safetensors"):
        (linked / name).symlink_to(f"../llama3/{name}")
    assert_loads_like(linked, "llama3")
    assert jaxllm.load(linked, dtype="float16").dtype == np.float16
    assert jaxllm.load(linked).tokenizer is None


def test_end_tokens_of_both_files(copy):
    folder = copy().write(eos_token_id=2)
    generation = folder / "generation_config.json"
    for listed, expected in (([2, 7], {2, 7}), (7, {2, 7}), (None, {2})):
        generation.write_text(json.dumps({"eos_token_id": listed}))
        assert set(jaxllm.load(folder).generation_config.eos_token_ids) == expected
    generation.unlink()
    assert jaxllm.load(folder).generation_config.eos_token_ids == (2,)


def test_a_generation_setting_that_is_not_applied_is_named(copy):
    folder = copy().path
    (folder / "generation_config.json").write_text('{"num_beams": 4, "typical_p": 1.0}')
    with pytest.warns(UserWarning, match="sets num_beams, which"):
        jaxllm.load(folder)


def test_a_rope_setting_that_transformers_ignores_is_named(copy):
    yarn = copy("yarn")
    yarn.config["rope_parameters"]["attn_factor"] = 0.9
    with pytest.warns(UserWarning, match="'attn_factor' is unknown"):
        assert_loads_like(yarn.write(), "yarn")


def test_two_loads_share_their_compilations(folder, compilations):
    first, second = jaxllm.load(folder), jaxllm.load(folder)
    jaxllm.forward(first, [[1]])
    compilations.clear()
    jaxllm.forward(second, [[1]])
    assert not compilations


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "model_type 'gpt2' is not supported"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "architecture .* not supported"),
        ({"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "never runs remote code"),
        ({"quantization_config": {"quant_method": "hqq"}}, "'hqq' is not supported"),
        ({"hidden_act": "gelu"}, "hidden_act must be"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor, which the family 'llama'"),
        ({"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "not know .*llama_4_scaling_beta"),
        ({"rope_interleaved": True}, "rope_interleaved=True"),
        ({"rope_parameters": {"rope_type": "ntk"}}, "rope_type must be one of"),
        ({"rope_parameters": {"rope_type": "linear"}}, "needs factor"),
        ({"rope_scaling": {"factor": 2}}, "no rope_type"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "layers differ"),
        ({"hidden_size": "32"}, "hidden_size must be an integer"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2"),
        ({"num_hidden_layers": 1}, "has model.layers.1.*would not use"),
        ({"intermediate_size": 25}, r"has shape \(\d+, \d+\), not"),
        ({"vocab_size": 2**31 - 1}, "billion weights"),
    ],
)
def test_unusable_configs(copy, changes, message):
    with pytest.raises(ValueError, match=message):
        jaxllm.load(copy().write(**changes))


def test_a_window_in_the_later_layers(copy):
    params = jaxllm.load(copy("qwen2_window").write(layer_types=None, max_window_layers=1))
    assert params.config.windowed_layers == (1,)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", lambda data: data[:-10], "truncated or damaged"),
        ("model.safetensors", lambda data: b"", "truncated or damaged"),
        ("model.safetensors", lambda data: data.replace(b'"BF16"', b'"I16" '), "stored as I16"),
        ("model.safetensors", lambda _: b"version https://git-lfs.github.com/spec/v1", "lfs pull"),
        ("config.json", lambda data: data[:-10], "config.json is not valid JSON"),
        ("config.json", lambda _: b"[]", "must hold a JSON object"),
        ("tokenizer.json", lambda _: b"{}", "tokenizer.json is not a tokenizer"),
        ("jaxllm.json", lambda _: b'{"format_version": 99, "config": {}}', "upgrade jaxllm"),
    ],
)
def test_damaged_files(copy, name, content, message):
    path = copy().path / name
    path.write_bytes(content(path.read_bytes() if path.exists() else b""))
    with pytest.raises(ValueError, match=message):
        jaxllm.load(path.parent)


def test_bad_indexes(copy):
    sharded = copy()
    homes = sharded.shard()
    (sharded.path / "model.safetensors").unlink()
    other = next(file for file in homes.values() if file != homes[HEAD])
    for home, message in {
        "../llama3/part-0.safetensors": "no safetensors file in its folder",
        str(sharded.path / "part-0.safetensors"): "no safetensors file in its folder",
        "weights.bin": "no safetensors file in its folder",
        "gone.safetensors": "has no file gone.safetensors",
        other: f"puts {HEAD} in {other}, which lacks it",
    }.items():
        sharded.index(homes | {HEAD: home})
        with pytest.raises((ValueError, OSError), match=message):
            jaxllm.load(sharded.path)


def test_what_is_no_checkpoint(copy, tmp_path):
    folder = copy().path
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    for source, message in {
        folder: "is a pickle, which can run code",
        folder / "config.json": "is a file; give the checkpoint's folder",
        tmp_path: "neither config.json nor jaxllm.json",
        str(tmp_path / "missing"): "there is no folder",
    }.items():
        with pytest.raises(OSError, match=message):
            jaxllm.load(source)


def test_values_too_large_for_float16(copy):
    loud = copy()
    loud.tensors[HEAD][0, 0] = 1e6
    with pytest.raises(ValueError, match="head has values too large for float16"):
        jaxllm.load(loud.write(), dtype="float16")
