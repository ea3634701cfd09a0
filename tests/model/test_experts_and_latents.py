"""What is particular to mixtures of experts and to latent attention."""

import dataclasses
import json

import jax
import numpy as np
import pytest

import jaxllm
from jaxllm.checkpoint import hf_config
from jaxllm.checkpoint.save import convert
from jaxllm.kv_cache import latent_attention
from tests import models
from tests.checkpoint.conftest import Copy
from tests.checkpoint.test_quantize import assert_equal, widened
from tests.checkpoint.test_save import bits
from tests.models import exhaustive

MXFP4 = models.REFERENCE / "gpt_oss_mxfp4"


def test_mxfp4_stays_in_four_bits(tmp_path):
    params, expected = jaxllm.load(MXFP4, dtype="float32"), np.load(MXFP4 / "expected.npz")
    assert params.weights["layer_0"]["mlp"]["experts_down"]["weight"].nbytes == 5 * 32 * 64 // 2
    np.testing.assert_allclose(
        jaxllm.forward(params, expected["tokens"]), expected["logits"], atol=1e-4
    )
    convert(MXFP4, tmp_path / "ours")
    convert(tmp_path / "ours", tmp_path / "back", format="hf")
    assert bits(tmp_path / "back") == bits(MXFP4)
    assert_equal(jaxllm.load(tmp_path / "back", dtype="float32").weights, params.weights)


@pytest.mark.exhaustive
def test_int4_experts_on_a_mesh_and_in_compressed_tensors(tmp_path):
    folder, tokens = models.REFERENCE / "models/qwen3_moe", [range(20)]
    small = jaxllm.load(folder, dtype="float32", quantize="int4")
    jaxllm.save(small, tmp_path, format="hf")
    assert (
        "model.layers.1.mlp.gate"
        in json.loads((tmp_path / "config.json").read_text())["quantization_config"]["ignore"]
    )
    mesh = jax.make_mesh((2,), ("model",), devices=jax.devices()[:2])
    spread = jaxllm.load(tmp_path, dtype="float32", mesh=mesh)
    assert len(spread.weights["layer_1"]["mlp"]["experts_down"]["weight"].addressable_data(0)) == 3
    np.testing.assert_allclose(
        *(jaxllm.forward(p, tokens) for p in (spread, widened(small))), atol=1e-4
    )


def test_refusals(tmp_path):
    granite = jaxllm.load(models.REFERENCE / "models/granitemoe", quantize="fp8")
    with pytest.raises(ValueError, match="cannot hold the quantised experts"):
        jaxllm.save(granite, tmp_path / "out", format="hf")
    with pytest.raises(ValueError, match="RocketKV scores each KV head's keys"):
        jaxllm.Engine(models.reference("deepseek_v2")[0], sparse=jaxllm.RocketKV())
    with pytest.raises(ValueError, match="latent attention has no attention_sinks"):
        dataclasses.replace(jaxllm.Config.named("deepseek-v2-lite"), attention_sinks=True)
    with pytest.raises(ValueError, match="is in MXFP4 already"):
        jaxllm.load(MXFP4, quantize="fp8")
    copy = Copy("granitemoe", tmp_path / "copy")
    with pytest.raises(ValueError, match=r"put_linear\.weight .* has shape"):
        jaxllm.load(copy.write(num_local_experts=4))


def test_deepseek_v3_as_published(tmp_path):
    copy, bias = (
        Copy("deepseek_v3", tmp_path / "copy"),
        "model.layers.1.mlp.gate.e_score_correction_bias",
    )
    copy.tensors[bias] = copy.tensors[bias].astype(np.float32) + 5.001
    copy.tensors["model.layers.2.eh_proj.weight"] = np.zeros(3, np.float32)
    code = {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"}
    params = jaxllm.load(copy.write(auto_map=code, scoring_func="sigmoid"), dtype="bfloat16")
    np.testing.assert_array_equal(
        params.weights["layer_1"]["mlp"]["selection_bias"], copy.tensors[bias]
    )
    assert hf_config.to_hf(params.config)["topk_method"] == "noaux_tc"


@pytest.mark.parametrize("name", ["qwen3-30b-a3b", "deepseek-v2-lite"])
def test_the_named_shapes(name):
    config = jaxllm.Config.named(name)
    assert hf_config.from_hf(hf_config.to_hf(config)) == config
    params = jax.eval_shape(lambda: jaxllm.init(config, jax.random.key(0), dtype="bfloat16"))
    cache = jax.eval_shape(lambda params: jaxllm.KVCache.create(params, 1, 64), params)
    found = (
        round(jaxllm.memory.nbytes(params) / 2e9, 1),
        jaxllm.memory.nbytes(cache.pools[0]) / 128,
    )
    assert found == ((15.7, 576) if config.latent else (30.5, 1024))


@pytest.mark.parametrize(
    ("name", "sharded"),
    [
        exhaustive("deepseek_v2", False),
        exhaustive("deepseek_v3", True),
        *(exhaustive(name, False) for name in ("gpt_oss", "granitemoe", "mixtral", "qwen3_moe")),
    ],
)
def test_the_engine_shares_preempts_and_drafts(name, sharded, monkeypatch):
    monkeypatch.setattr(latent_attention, "SPAN", 16)
    params, expected = models.reference(name)
    mesh = jax.make_mesh((2,), ("model",), devices=jax.devices()[:2]) if sharded else None
    served = jaxllm.load(models.REFERENCE / "models" / name, dtype="float32", mesh=mesh)
    sizes = {"max_batch_size": 4, "page_size": 4, "num_pages": 22, "max_num_tokens": 24}
    engine = jaxllm.Engine(
        served, **sizes, draft=jaxllm.DraftModel(models.similar(params), tree=(2, 1))
    )
    prompts = [expected["tokens"][:length].tolist() for length in (37, 9, 29, 22)]
    each = [jaxllm.Sampling(prompt_logprobs=True), None, None, None]
    results = engine.generate(prompts, sampling=each, max_new_tokens=24, ignore_eos=True)
    logprobs = np.asarray(jax.nn.log_softmax(expected["forward"]))[range(36), prompts[0][1:]]
    np.testing.assert_allclose(results[0].prompt_logprobs, logprobs, atol=1e-4)
    models.assert_greedy(params, results)
    assert engine.stats.prefix_hit_tokens and engine.stats.accepted_tokens
    assert engine.stats.preemptions or params.config.sliding_window


@pytest.mark.exhaustive
def test_an_fp8_latent_cache_rounds_a_prompt_as_it_does_a_decode():
    params, expected = models.reference("deepseek_v3")
    tokens = expected["tokens"][None].repeat(2, axis=0)
    cache = jaxllm.KVCache.create(params, 2, 48, dtype="fp8", kv_scales=(0.05, 7))
    whole, cache = jaxllm.prefill(params, cache, tokens, [20, 19])
    stepped, _ = jaxllm.decode_step(params, cache, tokens[:, 19])
    np.testing.assert_allclose(whole[0], stepped[1], atol=1e-4)
    assert 1e-3 < abs(whole[0] - expected["forward"][19]).max() < 0.3
