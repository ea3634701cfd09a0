"""`batch_invariant=True`: the same bits from every interface, and the refusals."""

import dataclasses
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxllm
import pallas_kernels
from jaxllm.models import invariance
from jaxllm.models.params import cast
from pallas_kernels import backends
from pallas_kernels.invariance import batch_invariant
from tests import models
from tests.models import exhaustive

KEY = jax.random.key(0)
TOKENS, LENGTHS = np.array(models.prompts(150, 150, 150)) % 64, np.array([150, 5, 120])
ON = {"batch_invariant": True}
REFUSED = ("deepseek_v2", "deepseek_v3", "lfm2", "qwen3_5", "qwen3_5_moe", "qwen3_next")
H100 = types.SimpleNamespace(platform="gpu", compute_capability="9.0", core_count=132)


def model(name, dtype="bfloat16"):
    params = models.with_defaults(models.reference(name)[0])
    config = dataclasses.replace(params.config, max_position_embeddings=256)
    return cast(
        params if params.config.rope.follows_length else params.replace(config=config),
        jnp.dtype(dtype),
    )


def assert_score_is_rollout(params, dtype=None, **options):
    options["dtype"] = dtype
    out = jaxllm.rollout(
        params, TOKENS, LENGTHS, KEY, max_new_tokens=12, n=2, temperature=0.7, **ON, **options
    )

    def total(params, **options):
        options |= {"prompt_lengths": out.prompt_lengths, "temperature": 0.7, "dtype": dtype}
        scores = jaxllm.score(params, out.sequences, out.sequence_lengths, **options)
        return scores.sum(), scores

    gradient = jax.jit(jax.grad(total, has_aux=True), static_argnames=("n", *ON))
    gradients, packed = gradient(params, n=2, **ON)
    np.testing.assert_array_equal(packed, out.sequence_logprobs)
    np.testing.assert_array_equal(total(params, **ON)[1], out.sequence_logprobs)
    return (gradients, packed), lambda: gradient(params, n=2)


@pytest.mark.slow
def test_score_is_rollout_and_has_the_usual_gradient():
    params = models.with_adapter(model("gpt_oss", "float32"))
    found, usual = assert_score_is_rollout(params, draft=jaxllm.NGram(2), page_size=5)
    for ours, theirs in zip(*map(jax.tree.leaves, (found, usual())), strict=True):
        assert np.linalg.norm(ours - theirs) <= 1e-4 * np.linalg.norm(theirs)


@pytest.mark.parametrize(
    "name", [name for name in models.WRITTEN_BY_TRANSFORMERS if name not in REFUSED]
)
@pytest.mark.exhaustive
def test_each_family(name):
    assert_score_is_rollout(model(name), max_batch_size=4)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "changes",
    [
        {"head_dim": 128, "qk_norm": True, "qkv_bias": True, "attention_multiplier": 0.07},
        {"attention_gate": True, "head_dim": 512},
        {"sliding_window": 40, "attn_logit_softcapping": 3.0, "attention_sinks": True},
        {"layers": [jaxllm.LayerSpec(norms="both")] * 2, "rms_norm_offset": 1.0},
        {"partial_rotary_factor": 0.5, "final_logit_softcapping": 5.0},
        {"moe": jaxllm.MoEConfig(num_experts=6, experts_per_token=2, intermediate_size=128)},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_on_the_kernels(changes):
    params = models.tiny(dtype="bfloat16", hidden_size=256, intermediate_size=512, **changes)
    assert_score_is_rollout(params)
    assert_score_is_rollout(models.with_adapter(params), max_batch_size=1)
    master = jax.tree.map(lambda x: x.astype("float32") * 1.001 + 1e-3, params)
    assert_score_is_rollout(master, dtype="bfloat16")


@pytest.mark.parametrize("device", [exhaustive("any"), pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("cache", [{}, {"kv_cache_dtype": "fp8", "kv_scales": (0.3, 0.7)}], ids=str)
def test_engines_of_any_size_agree(cache, device):
    params, prompts = (
        model("qwen2_mixed"),
        [row[:n].tolist() for row, n in zip(TOKENS, LENGTHS, strict=True)],
    )
    if device == "gpu":  # with a table wide enough for splits
        params = models.tiny(dtype="bfloat16", hidden_size=256, max_position_embeddings=8192)
        prompts[0] *= 30
    options = {"max_new_tokens": 12, "seed": 0, "temperature": 0.9, "top_k": 20, "top_p": 0.9}
    options |= {"repetition_penalty": 1.3, "frequency_penalty": 0.3, "presence_penalty": 0.1}
    options |= {"logprobs": True, "top_logprobs": 3, "prompt_logprobs": True, **ON, **cache}

    def results(**sizes):
        each = [jaxllm.Sampling(seed=7)] * len(prompts)
        done = jaxllm.generate(params, prompts, sampling=each, **options, **sizes)
        return [dataclasses.replace(one, cached_tokens=0) for one in done]

    expected = results(max_batch_size=1, page_size=16, max_num_tokens=32)
    assert results(cache_layout="contiguous") == expected
    assert results(steps_per_launch=4, draft=jaxllm.NGram(3)) == expected


def test_second_derivatives_are_the_usual_ones():
    def total(x):
        return pallas_kernels.Norm(jnp.arange(4.0), 1e-6)(jnp.sin(x))[0].prod(where=x[0] > 1)

    x = jnp.arange(4.0)[None]
    with batch_invariant(True):
        found = jax.jit(jax.hessian(total))(x)
    np.testing.assert_allclose(found, jax.jit(jax.hessian(total))(x), atol=1e-5)


class Own(jaxllm.Block):
    def __call__(self, x, norm, residual):
        return x


def test_what_cannot_keep_the_promise_is_refused():
    params = models.tiny()
    mesh = jax.make_mesh((2,), ("model",), devices=jax.devices()[:2])
    refused = {
        "quantised weights": jaxllm.init(params.config, KEY, quantize="fp8"),
        "latent attention": models.reference("deepseek_v2")[0],
        "recurrent layers": models.reference("lfm2")[0],
        "a mesh that splits the model": jaxllm.init(params.config, KEY, mesh=mesh),
        "hooks": params.with_hooks({0: lambda x, _: x}),
        r"a block of your own \(Own\)": models.tiny(layers=[jaxllm.LayerSpec(mlp=Own)] * 2),
    }
    calls = (
        lambda params, **options: jaxllm.generate(params, [[1]], **ON, **options),
        lambda params, **x: jaxllm.rollout(params, [[1]], [1], KEY, max_new_tokens=1, **ON, **x),
        lambda params, **options: jaxllm.score(params, [[1, 2]], [2], **ON, **options),
    )
    for call in calls:
        for what, other in refused.items():
            with pytest.raises(ValueError, match=f"batch_invariant cannot go with {what}"):
                call(other)
        with pytest.raises(ValueError, match="cannot go with a sparse policy"):
            call(params, sparse=jaxllm.KeyNorm(prompt_budget=8))
        with pytest.raises(ValueError, match="cannot go with backend='triton'"):
            call(params, backend="triton")
    for call in calls[:2]:
        with pytest.raises(ValueError, match="cannot go with a tree of drafts"):
            call(params, draft=jaxllm.DraftModel(params, tree=(2, 1)))
    with pytest.raises(ValueError, match="cannot go with segment_ids"):
        calls[2](params, segment_ids=[[0, 1]])
    with pytest.raises(TypeError, match="batch_invariant"):
        jaxllm.Engine(params, batch_invariant="no")


def test_a_gpu_needs_the_kernels(monkeypatch):
    windowed = models.tiny(dtype="bfloat16", hidden_size=256, sliding_window=8)
    with pytest.raises(ValueError, match="needs a page_size that is a multiple of 64"):
        jaxllm.Engine(windowed, backend="mosaic", page_size=16, **ON)
    moe = jaxllm.MoEConfig(num_experts=2, experts_per_token=1, intermediate_size=48)
    with pytest.raises(ValueError, match="experts whose sizes are multiples of 64"):
        jaxllm.Engine(models.tiny(0, "bfloat16", hidden_size=256, moe=moe), backend="mosaic", **ON)
    params, a100 = models.tiny(), {"compute_capability": "8.0", "device_kind": "NVIDIA A100"}
    monkeypatch.setattr(invariance, "default_device", lambda: H100)
    with pytest.raises(ValueError, match="needs the Mosaic kernels on a GPU, and the type must"):
        jaxllm.score(params, [[1, 2]], [2], **ON)
    with pytest.raises(ValueError, match="cannot go with backend='xla'"):
        jaxllm.Engine(params, backend="xla", **ON)
    other = types.SimpleNamespace(**vars(H100) | a100)
    monkeypatch.setattr(invariance, "default_device", lambda: other)
    with pytest.raises(ValueError, match="needs a Hopper GPU or a CPU, not NVIDIA A100"):
        jaxllm.Engine(params, **ON)


@pytest.mark.slow
def test_no_matmul_of_a_rollout_is_left_to_xla_on_a_gpu(monkeypatch):
    for module in (invariance, backends):
        monkeypatch.setattr(module, "default_device", lambda: H100)
    config = dataclasses.replace(jaxllm.Config.named("qwen3-30b-a3b"), num_hidden_layers=1)

    def run(params, tokens, lengths):
        return jaxllm.rollout(params, tokens, lengths, KEY, max_new_tokens=8, ignore_eos=True, **ON)

    traced = jax.jit(run).trace(models.abstract(config), np.ones((1, 4200), int), np.array([9]))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "@mosaic_gpu" in text and "dot_general" not in text
