"""The model and the engine on the Mosaic kernels."""

import contextlib
import dataclasses
import functools
import re
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxllm
from jaxllm import devices
from jaxllm.core.state import Model
from jaxllm.core.wants import Wants
from jaxllm.engine import launch
from jaxllm.engine.buckets import Bucket
from jaxllm.engine.limits import Limits
from jaxllm.engine.runner import empty_arrays
from jaxllm.kv_cache.eviction import evict_layer
from jaxllm.kv_cache.paged_cache import allocate
from jaxllm.kv_cache.spec import CacheSpec
from jaxllm.kv_cache.survivors import Moves
from jaxllm.layers import linear
from jaxllm.models.params import cast
from pallas_kernels import backends
from pallas_kernels.gemm.ops import UNROUNDED_ROWS
from pallas_kernels.gemm.xla import round_rows
from tests import models
from tests.kernels.triton_interpreter import interpreted
from tests.models import similar

KEY = jax.random.key(0)
# Every token uses all the experts, so that rounding cannot change its choice.
DEEPSEEK = {"latent": jaxllm.LatentConfig()}
DEEPSEEK["moe"] = jaxllm.MoEConfig(num_experts=3, experts_per_token=3, intermediate_size=64)
GEMMA = {"attn_logit_softcapping": 3.0, "activation": "gelu_tanh", "rms_norm_offset": 1.0}
GEMMA["qk_norm"] = True
GEMMA["layers"] = [jaxllm.LayerSpec(windowed=True, norms="both"), jaxllm.LayerSpec(norms="both")]


def abstract_step(
    config,
    pages,
    rows,
    tokens,
    dtype=None,
    params=None,
    page_size=64,
    backend="mosaic",
    sparse=None,
):
    """The arguments of an engine's launch, without their memory."""
    params = params or models.abstract(config)
    spec = CacheSpec.create(params, dtype, policy=sparse).resolve(page_size, backend, traced=True)
    sizes = {"max_batch_size": rows, "max_seq_len": 2048, "max_num_tokens": 8192}
    limits = Limits(groups=spec.groups, pool_sizes=(pages,) * len(spec.groups), **sizes)
    arrays = jax.eval_shape(lambda: empty_arrays(None, specs=(spec,), limits=limits))
    return Model(params), *arrays, launch.no_inputs(Bucket(rows, tokens), limits)


def traced(arguments, compiler_options=()):
    """A whole launch, as one program."""

    def halves(model, caches, held, inputs):
        caches, (outputs, _) = launch.model_half(model, caches, held, inputs, wants=Wants())
        return launch.sampler_half(None, caches, held, inputs.rows, outputs, None, top_logprobs=0)

    def decodes(*arguments):
        return launch.decode_steps(*arguments, wants=Wants())

    whole, options = halves if arguments[-1].chunks else decodes, dict(compiler_options)
    return jax.jit(whole, donate_argnums=(1, 2), compiler_options=options).trace(*arguments)


def kernels_in(*args):
    """Lowers the step for CUDA, and names the functions in it that call a Mosaic kernel."""
    text = traced(args).lower(lowering_platforms=("cuda",)).as_text()
    functions = text.split("func.func private @")[1:]
    return {re.match(r"\w+?(?=(_\d+)?\()", f)[0] for f in functions if "@mosaic_gpu" in f}


@pytest.mark.parametrize(("tokens", "own"), [(None, set()), (512, {"paged_prefill"})])
@pytest.mark.slow
def test_a_whole_step_lowers_for_cuda(tokens, own):
    args = abstract_step(jaxllm.Config.named("llama-3.1-8b"), 256, 8, tokens)
    assert kernels_in(*args) == {*own, "matmul", "paged_decode", "rope_and_append", "thresholds"}


@pytest.mark.slow
def test_attention_that_mosaic_cannot_serve_leaves_it_the_other_ops(monkeypatch):
    h100 = types.SimpleNamespace(platform="gpu", compute_capability="9.0", core_count=132)
    monkeypatch.setattr(backends, "default_device", lambda: h100)
    config = dataclasses.replace(
        jaxllm.Config.named("qwen3-30b-a3b"), num_hidden_layers=1, head_dim=80
    )
    with pytest.warns(UserWarning, match="runs in XLA.* not 80"):
        arguments = abstract_step(config, 256, 8, None, backend="auto")
    found = kernels_in(*arguments)
    assert found >= {"matmul", "grouped_matmul", "thresholds"} and "paged_decode" not in found


@pytest.mark.parametrize("tokens", [models.slow(None), models.exhaustive(512)])
@pytest.mark.parametrize(
    "changes", [{"attn_logit_softcapping": 50.0}, models.exhaustive({"head_dim": 96})], ids=str
)
def test_other_families_attend_on_the_kernels(changes, tokens):
    config = dataclasses.replace(jaxllm.Config.named("gemma-3-12b"), num_hidden_layers=6, **changes)
    own = "paged_prefill" if tokens else "matmul"
    assert kernels_in(*abstract_step(config, 256, 8, tokens)) >= {own, "paged_decode"}


@pytest.mark.parametrize(
    ("name", "tokens", "own"),
    [
        models.slow("deepseek-v2-lite", 512, {"mla_decode", "paged_prefill"}),
        models.exhaustive("deepseek-v2-lite", None, {"mla_decode"}),
        models.exhaustive("qwen3-30b-a3b", None, {"paged_decode"}),
    ],
)
def test_experts_and_latent_attention_run_on_the_kernels(name, tokens, own):
    config = dataclasses.replace(jaxllm.Config.named(name), num_hidden_layers=2)
    assert kernels_in(*abstract_step(config, 256, 64, tokens)) >= {"grouped_matmul", *own}


@pytest.mark.parametrize(
    ("tokens", "own"),
    [models.slow(None, {"delta_net_decode"}), models.exhaustive(512, {"delta_net_conv"})],
)
def test_a_delta_net_runs_on_its_kernels(tokens, own):
    config = dataclasses.replace(jaxllm.Config.named("qwen3.5-9b"), num_hidden_layers=4)
    assert kernels_in(*abstract_step(config, 256, 8, tokens)) >= own


@pytest.mark.exhaustive
def test_an_adapter_runs_on_its_kernel():
    plain = models.abstract(config := jaxllm.Config.named("llama-3.1-8b"))
    params = jax.eval_shape(lambda p: p.with_adapter(jaxllm.lora.init(p, KEY, rank=16)), plain)
    assert "adapted_matmul" in kernels_in(*abstract_step(config, 256, 64, None, params=params))


@pytest.mark.parametrize("around", ["map", "checkpoint", "map of vmap"])
@pytest.mark.slow
def test_kernels_that_write_in_place_lower_inside_a_gradient(around):
    params = models.tiny(0, "bfloat16", hidden_size=128, head_dim=128, num_hidden_layers=1)

    def loss(weight, tokens):
        cache = jaxllm.KVCache.create(params, 1, 64, backend="mosaic")
        _, cache = jaxllm.verify(params, cache, tokens)
        cache = jaxllm.rewind(cache, 2, np.array([[1]]), np.array([1]))
        return weight * jaxllm.decode_step(params, cache, tokens[:, 0])[0].sum()

    def total(weight, tokens):
        if around == "checkpoint":
            return jax.checkpoint(loss)(weight, tokens[0])
        return jax.lax.map(
            lambda t: loss(weight, t), tokens, batch_size=2 if "vmap" in around else None
        ).sum()

    traced = jax.jit(jax.grad(total)).trace(1.0, np.ones((4, 1, 2), int))
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def compare_with_float32(backend, lengths, count, **options):
    """Returns the engine's stats. Each logprob must be as near to float32's as bfloat16 allows."""
    window = options.pop("sliding_window", None)
    shape = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    shape["head_dim"] = options.pop("head_dim", 64)
    shape |= options.pop("config", {})
    params = models.tiny(0, "bfloat16", **shape, max_position_embeddings=512, sliding_window=window)
    if tree := options.pop("tree", None):
        options["draft"] = jaxllm.DraftModel(similar(params), tree=tree)
    served = params.replace(mesh=options.pop("mesh", None))
    engine = jaxllm.Engine(served, backend=backend, max_batch_size=2 * len(lengths), **options)
    (text,) = models.prompts(max(lengths))
    results = engine.generate([text[:n] for n in lengths], max_new_tokens=count, logprobs=True, n=2)
    wide = jax.tree.map(lambda w: w.astype(jnp.float32), params)
    for result in results:
        length = len(result.prompt_token_ids)
        tokens = result.prompt_token_ids + result.token_ids
        padded = np.array([tokens + [0] * (512 - len(tokens))])
        if params.config.latent and "kv_cache_dtype" in options:
            # A row stands for the keys and values of all heads, so the reference rounds it too.
            cache = jaxllm.KVCache.create(wide, 1, 512, dtype="fp8", backend="xla")
            logits = jaxllm.verify(wide, cache, padded)[0][0]
        else:
            logits = jaxllm.forward(wide, padded, backend="xla")[0]
        rows = np.asarray(jax.nn.log_softmax(logits))[length - 1 :]
        error = np.abs(rows[range(count), result.token_ids] - result.logprobs)
        assert error.max() < (0.4 if "kv_cache_dtype" in options else 0.08)
    return engine.stats


@pytest.mark.slow
def test_engine_on_the_interpreter():
    if jax.__version_info__ < (0, 12, 1) or jax.default_backend() != "cpu":
        pytest.skip("kernels are interpreted on the CPU, with JAX 0.12.1 or later")
    stats = compare_with_float32("interpret", [3, 40], 3, num_pages=8, max_num_tokens=32)
    assert stats.steps == 4


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        {"page_size": 16, "num_pages": 30, "head_dim": 128},
        {"cache_layout": "contiguous", "head_dim": 128},
        {"page_size": 32, "num_pages": 64, "kv_cache_dtype": "fp8", "kv_scales": (0.5, 0.25)},
        {"page_size": 16, "num_pages": 16, "sliding_window": 50},
        {"page_size": 16, "num_pages": 40, "tree": (2, 2, 1), "head_dim": 128},
        {"page_size": 16, "num_pages": 18, "sliding_window": 50, "tree": (1, 1, 1)},
        {
            "num_pages": 12,
            "sparse": jaxllm.RocketKV(topk=100, kt_cache_dtype="fp8"),
            "tree": (1, 1),
        },
        {"page_size": 16, "num_pages": 40, "sliding_window": 50, "head_dim": 256, "config": GEMMA},
        {"num_pages": 12, "head_dim": 96, "tree": (2, 1)},
        {"num_pages": 20, "max_num_tokens": 64, "tree": (2, 1), "config": DEEPSEEK},
        {"num_pages": 20, "kv_cache_dtype": "fp8", "config": DEEPSEEK},
    ],
    ids=[
        "starved",
        "contiguous",
        "fp8",
        "window",
        "tree",
        "chain",
        "policy",
        "gemma",
        "96",
        "mla",
        "mla8",
    ],
)
def test_engine_on_the_gpu(options):
    options = {"max_num_tokens": 128} | options
    stats = compare_with_float32("mosaic", [1, 70, 300, 200], 90, **options)
    assert stats.pages_in_use == 0
    assert ("tree" in options) == (0 < stats.accepted_tokens < stats.drafted_tokens)


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "options",
    [models.exhaustive({"tree": (2, 1)}), {"sparse": jaxllm.RocketKV(topk=100)}],
    ids=["tree", "selection"],
)
@pytest.mark.slow
def test_engine_on_triton(device, options):
    """The rewind and the selection run in XLA beside it."""
    if device == "cpu" and not (jax.default_backend() == "cpu" and backends.has_triton()):
        pytest.skip("Triton is interpreted on the CPU, where jax-triton is installed")
    with interpreted() if device == "cpu" else contextlib.nullcontext():
        stats = compare_with_float32("triton", [40], 6, page_size=8, num_pages=32, **options)
    assert stats.generated_tokens == 12


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [None, "fp8"])
def test_rocketkv_on_the_gpu(dtype):
    """Rounding can tip a selection, so it is most of the logprobs that must agree with XLA's."""
    shape = {"hidden_size": 128, "head_dim": 128, "max_position_embeddings": 512}
    params = models.tiny(0, "float16", **shape)
    policy = jaxllm.RocketKV(
        prompt_budget=100, kernel_size=5, topk=12, topr=64, kt_cache_dtype=dtype
    )
    (prompt,) = models.prompts(300)
    options = {"sparse": policy, "kv_cache_dtype": dtype, "max_num_tokens": 128, "logprobs": True}
    done, _ = jaxllm.generate(params, [prompt, [1]], max_new_tokens=40, backend="mosaic", **options)

    def errors(sparse):
        cache = jaxllm.KVCache.create(params, 1, 512, dtype=dtype, sparse=sparse, backend="xla")
        logits, cache = jaxllm.prefill(params, cache, [prompt], [300])
        for token, logprob in zip(done.token_ids, done.logprobs, strict=True):
            yield abs(jax.nn.log_softmax(logits)[0, token] - logprob)
            logits, cache = jaxllm.decode_step(params, cache, [token])

    found, dense = (np.median(list(errors(sparse))) for sparse in (policy, None))
    print(f"median logprob error: {found:.4f}, and {dense:.4f} from dense attention")
    assert found < 0.03 and dense > 5 * found


@pytest.mark.gpu
@pytest.mark.parametrize("draft", [None, jaxllm.NGram(2)])
def test_evict_every_on_the_gpu(draft):
    """What StreamingLLM keeps does not depend on rounding, so every logprob must agree."""
    params = models.tiny(0, "float16", hidden_size=128, head_dim=128, max_position_embeddings=512)
    policy = jaxllm.StreamingLLM(prompt_budget=(40, 100), evict_every=24)
    options = {"sparse": policy, "draft": draft, "max_num_tokens": 128, "page_size": 16}
    asked = {"max_new_tokens": 150, "logprobs": True, "backend": "mosaic"}
    done = jaxllm.generate(params, models.prompts(300, 5), **asked, **options)
    tokens = np.array([(d.prompt_token_ids + d.token_ids + [0] * 450)[:450] for d in done])
    scored = {"prompt_lengths": np.array([300, 5]), "sparse": policy, "backend": "xla"}
    expected = jaxllm.score(params, tokens, np.array([450, 155]), **scored)
    np.testing.assert_allclose(done[0].logprobs, expected[0, 299:], atol=0.05)
    np.testing.assert_allclose(done[1].logprobs, expected[1, 4:154], atol=0.05)


def by_head_and_position(prompt):
    """No rounding can change these scores. The second head keeps most."""
    return (prompt.positions * 37 % 101) * (1 + 2 * prompt.head) + 0 * prompt.scores


@pytest.mark.parametrize(
    "backend", [models.exhaustive("interpret"), pytest.param("mosaic", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize("scored_by", ["accumulate", "reconstruction"])
def test_adaptive_heads_on_the_kernels(backend, scored_by):
    if backend == "interpret" and (
        jax.__version_info__ < (0, 12, 1) or jax.default_backend() != "cpu"
    ):
        pytest.skip("kernels are interpreted on the CPU, with JAX 0.12.1 or later")
    params = models.tiny(0, "float16", hidden_size=128, head_dim=64, num_hidden_layers=1)
    how = {"accumulate": "sum", "reconstruction": jaxllm.Reconstruction()}[scored_by]
    policy = jaxllm.SparsePolicy(
        by_head_and_position,
        prompt_budget=20,
        window_size=2,
        adaptive_heads=True,
        **{scored_by: how},
    )
    context, *questions = models.prompts(50, 3, 5)
    asked = {
        "max_new_tokens": 3 if backend == "interpret" else 150,
        "evict_at": 50,
        "logprobs": True,
    }
    options = {"sparse": policy, "page_size": 16, "num_pages": 32, "max_num_tokens": 64, "top_k": 1}
    found, expected = (
        jaxllm.generate(params, [context + q for q in questions], backend=own, **asked, **options)
        for own in (backend, "xla")
    )
    for a, b in zip(found, expected, strict=True):
        alike = np.cumprod(np.equal(a.token_ids, b.token_ids)).sum()
        assert alike >= 3
        np.testing.assert_allclose(a.logprobs[:alike], b.logprobs[:alike], atol=0.05)


@pytest.mark.gpu
def test_branches_of_one_cache_under_vmap():
    """A kernel writes the pools in place, which must reach neither a sibling nor the original."""
    params = models.tiny(0, "float16", hidden_size=128, head_dim=128)
    cache = jaxllm.KVCache.create(params, 1, 64, backend="mosaic")
    _, cache = jaxllm.prefill(params, cache, models.prompts(9), [9])
    before, tokens = np.array(cache.pools[0].k), np.array([[40], [41], [42]])
    step = functools.partial(jaxllm.decode_step, params, cache)
    expected = [step(token)[0] for token in tokens]
    np.testing.assert_allclose(jax.vmap(step)(tokens)[0], np.stack(expected), atol=0.03)
    np.testing.assert_array_equal(cache.pools[0].k, before)


@pytest.mark.gpu
def test_filters_keep_the_same_tokens_on_a_kernel():
    params = models.tiny(0, "float16", hidden_size=128, head_dim=128)
    asked = {"temperature": 2, "top_k": 9, "top_p": 0.7, "seed": 0, "n": 64, "max_new_tokens": 1}
    prompts = models.prompts(9)
    drawn = {done.token_ids[0] for done in jaxllm.generate(params, prompts, **asked)}
    logits = np.asarray(jaxllm.forward(params, prompts, backend="xla")[0, -1]) / 2
    order = np.argsort(-logits)[:9]
    count = np.searchsorted(np.cumsum(jax.nn.softmax(logits[order])), 0.7) + 1
    assert count > 1 and drawn == set(order[:count])


@pytest.mark.gpu
def test_a_warm_engine_mixes_long_and_short_requests(compilations):
    """Its table is wide, so decode cuts the batch into uneven splits."""
    sizes = {"hidden_size": 128, "head_dim": 128, "num_attention_heads": 16}
    params = models.tiny(0, "float16", num_key_value_heads=16, num_hidden_layers=1, **sizes)
    engine = jaxllm.Engine(params, max_batch_size=4, max_seq_len=8192, max_num_tokens=64)
    engine.warmup()
    compilations.clear()
    prompts = models.prompts(5, 700, 70, 1)
    asked = {"max_new_tokens": 30, "temperature": 1, "top_p": 0.9, "logprobs": True, "seed": 0}
    results = engine.generate(prompts, ignore_eos=True, **asked)
    assert compilations == []
    for done in results[1:3]:
        tokens = np.array([done.prompt_token_ids + done.token_ids])
        expected = jaxllm.score(params, tokens, np.array([tokens.size]), backend="xla")[0, -30:]
        np.testing.assert_allclose(done.logprobs, expected, atol=0.05)


@pytest.mark.gpu
def test_core_inside_jit_and_scan():
    params = models.tiny(0, "float16", hidden_size=128, head_dim=128)
    tokens = np.array(models.prompts(40, 40))

    @jax.jit
    def run(params):
        cache = jaxllm.KVCache.create(params, 2, 64, backend="mosaic")
        _, cache = jaxllm.prefill(params, cache, tokens, np.array([30, 30]))
        step = lambda cache, column: jaxllm.decode_step(params, cache, column)[::-1]  # noqa: E731
        return jax.lax.scan(step, cache, tokens.T[30:])[1].swapaxes(0, 1)

    expected = jaxllm.forward(params, tokens, dtype="float32", backend="xla")
    np.testing.assert_allclose(run(params), expected[:, 30:], atol=0.03)


@pytest.mark.gpu
@pytest.mark.parametrize("on_mesh", [False, True])
def test_rollout_and_score_with_master_weights(on_mesh):
    """A mesh of one GPU runs the kernels under `shard_map`."""
    plain = models.tiny(hidden_size=128, head_dim=128)
    mesh = jax.make_mesh((1, 1), ("data", "model"), devices=jax.devices()[:1])
    params = plain.replace(mesh=mesh if on_mesh else None)
    tokens, lengths = np.array(models.prompts(150, 150)), np.array([150, 64])

    def scores(params, out, **options):
        ends, starts = out.prompt_lengths + out.lengths, out.prompt_lengths
        found = jaxllm.score(params, out.sequences, ends, prompt_lengths=starts, **options)
        return found.sum(), found

    @jax.jit
    def run(params):
        options = {"max_new_tokens": 80, "n": 3, "stop_token_ids": [40], "backend": "mosaic"}
        out = jaxllm.rollout(params, tokens, lengths, jax.random.key(0), dtype="float16", **options)
        return out, jax.grad(scores, has_aux=True)(params, out, dtype="float16", backend="cudnn")

    out, (gradient, found) = jax.device_get(run(params))
    with jax.default_matmul_precision("highest"):
        exact_gradient, exact = jax.grad(scores, has_aux=True)(plain, out, backend="xla")
    assert out.stopped.any() and out.lengths.max() > 64
    np.testing.assert_allclose(found, exact, atol=0.03)
    np.testing.assert_allclose(out.logprobs[out.logprobs != 0], exact[exact != 0], atol=0.03)
    for a, b in zip(*map(jax.tree.leaves, (gradient, exact_gradient)), strict=True):
        assert np.linalg.norm(a - b) < 0.02 * np.linalg.norm(b)


@pytest.mark.parametrize("quantize", [None, "int4", *map(models.exhaustive, ("fp8", "w8a8"))])
@pytest.mark.slow
def test_a_step_of_64_rows_lowers_with_the_matmul_kernels(quantize):
    config = jaxllm.Config.named("llama-3.1-8b")
    params = jax.eval_shape(lambda: jaxllm.init(config, KEY, dtype="bfloat16", quantize=quantize))
    found = kernels_in(*abstract_step(config, 256, 64, None, params=params))
    expected = {None: {"matmul"}, "w8a8": {"w8a8_matmul", "quantized_matmul"}}
    expected["int4"] = {"quantized_matmul", "matmul"}  # its LM head is not quantised
    assert {name for name in found if "matmul" in name} == expected.get(
        quantize, {"quantized_matmul"}
    )


def two_layers_of_8b(**options):
    config = jaxllm.Config.named("llama-3.1-8b")
    config = dataclasses.replace(config, num_hidden_layers=2, vocab_size=2048)
    return jaxllm.init(config, KEY, dtype="bfloat16", **options)


FOUR_TOKENS = np.random.default_rng(0).integers(2048, size=(16, 4))


def decoded(params, backend, tokens=FOUR_TOKENS):
    """The logits after a prefill of three tokens and a decode step."""
    cache = jaxllm.KVCache.create(params, len(tokens), 64, backend=backend)
    _, cache = jaxllm.prefill(params, cache, tokens[:, :3], np.full(len(tokens), 3))
    return jaxllm.decode_step(params, cache, tokens[:, 3])[0]


def assert_as_near_as_xla(params, exact, tokens=FOUR_TOKENS):
    mosaic, xla = (np.linalg.norm(decoded(params, b, tokens) - exact) for b in ("mosaic", "xla"))
    assert mosaic < 1.2 * xla < 0.05 * np.linalg.norm(exact)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("quantize", "sharded"), [(None, False), ("fp8", False), ("fp8", True), ("int4", True)]
)
def test_the_matmul_kernels_in_the_model(quantize, sharded):
    """They lie as near to float32 as XLA's matmuls do."""
    mesh = jax.make_mesh((1,), ("model",), devices=jax.devices()[:1]) if sharded else None
    params = two_layers_of_8b(quantize=quantize, mesh=mesh)
    with jax.default_matmul_precision("highest"):
        exact = jaxllm.forward(params, FOUR_TOKENS, dtype="float32", backend="xla")[:, 3]
    assert_as_near_as_xla(params, exact)


@pytest.mark.gpu
def test_an_adapter_on_the_matmul_kernels():
    params = two_layers_of_8b()
    a_and_b = jaxllm.lora.init(params, KEY, rank=16)
    params = params.with_adapter(
        jax.tree.map(lambda x: jax.random.normal(KEY, x.shape) / 50, a_and_b)
    )
    with jax.default_matmul_precision("highest"):
        exact = jaxllm.forward(params, FOUR_TOKENS, dtype="float32", backend="xla")[:, 3]
    assert_as_near_as_xla(params, exact)


@pytest.mark.gpu
def test_the_w8a8_kernels_in_the_model(monkeypatch):
    """The float32 reference rounds its activations too. It also checks each matmul by itself."""
    params, errors, matmul = two_layers_of_8b(quantize="w8a8"), [], linear.matmul

    def compared(x, weight, *, backend, only_if_faster, norm=None, **after):
        found = matmul(x, weight, norm=norm, backend=backend, only_if_faster=True, **after)
        if len(x) <= UNROUNDED_ROWS:
            return found
        rounded, scales = round_rows((norm(x) if norm else x).astype(jnp.bfloat16))
        wide = rounded.astype(jnp.float32) * scales[:, None], weight.dequantize(jnp.float32)
        with jax.default_matmul_precision("highest"):
            exact = matmul(*wide, backend="xla", **after)
        if backend == "mosaic":
            error = jnp.linalg.norm(found - exact) / jnp.linalg.norm(exact)
            jax.debug.callback(errors.append, error)
        return exact if x.dtype == jnp.float32 else found

    monkeypatch.setattr(linear, "matmul", compared)
    tokens = FOUR_TOKENS[:UNROUNDED_ROWS]  # so that the prefill rounds, and the decode does not
    with jax.default_matmul_precision("highest"):
        exact = decoded(cast(params, jnp.dtype("float32")), "xla", tokens)
    assert_as_near_as_xla(params, exact, tokens)
    jax.effects_barrier()
    assert len(errors) == 2 * 4 and max(errors) < 0.01


@pytest.mark.gpu
def test_speculation_under_shard_map():
    mesh = jax.make_mesh((1,), ("model",), devices=jax.devices()[:1])
    stats = compare_with_float32("mosaic", [70], 40, tree=(2, 1), mesh=mesh, head_dim=128)
    assert 0 < stats.accepted_tokens < stats.drafted_tokens


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [None, "fp8"])
def test_decode_temporaries_at_batch_64(dtype):
    def temporaries(pages):
        args = abstract_step(jaxllm.Config.named("llama-3.1-8b"), pages, 64, None, dtype)
        options = devices.compiler_options(jax.devices()[0], 64)
        compiled = traced(args, options).lower().compile()
        return compiled.memory_analysis().temp_size_in_bytes

    small, large = temporaries(256), temporaries(4096)
    print(f"temporaries: {small / 2**20:.1f} and {large / 2**20:.1f} MiB")
    assert small == large < 256 * 2**20


@pytest.mark.gpu
def test_a_large_step_widens_one_layer_at_a_time():
    config = dataclasses.replace(jaxllm.Config.named("llama-3.1-8b"), num_hidden_layers=8)
    params = jax.eval_shape(lambda: jaxllm.init(config, KEY, dtype="bfloat16", quantize="int4"))
    compiled = (
        traced(abstract_step(config, 256, 8, 1024, params=params), devices.CUBLAS).lower().compile()
    )
    one_layer = 416 * 2**20
    assert compiled.memory_analysis().temp_size_in_bytes < one_layer


@pytest.mark.parametrize(
    "device", [models.exhaustive("any"), pytest.param("gpu", marks=pytest.mark.gpu)]
)
def test_a_step_that_evicts_copies_no_pool(params, device):
    policy = jaxllm.SnapKV(prompt_budget=64, evict_every=16, kernel_size=3)
    own = jaxllm.Engine(params, sparse=policy, max_batch_size=2, num_pages=2**12)._loop.runner
    memory = own.programs.model(Bucket(2, None)).result().memory_analysis()
    assert memory.temp_size_in_bytes < own._caches[0].pools[0].stored_k.nbytes // 4


@pytest.mark.parametrize("device", ["any", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_eviction_copies_no_pool(params, device):
    policy = jaxllm.RocketKV(prompt_budget=64)
    spec = CacheSpec.create(params, policy=policy).resolve(64, "auto")
    pools = jax.eval_shape(lambda: allocate(spec, [2**14], 1)).pools[0]
    moves = Moves(np.arange(8)[None], *np.array([[500], [500], [0]]), np.arange(1)[None])
    lowered = evict_layer.jitted.lower(
        pools, 0, moves, None, spec=spec, group=spec.groups[0], ranked=False, new_pools=False
    )
    memory = lowered.compile().memory_analysis()
    assert memory.temp_size_in_bytes < pools.stored_k.size // 4
