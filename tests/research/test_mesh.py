"""Several devices give what one does."""

import contextlib
import functools
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxllm
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.sizing import choose_limits
from jaxllm.models.sharding import bytes_per_device
from tests import models
from tests.models import exhaustive, tokens_of

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices"),
]

TOKENS, LENGTHS = np.array(models.prompts(20, 20, 20, 20)), np.array([20, 7, 13, 1])
PROMPTS = [row[:n].tolist() for row, n in zip(TOKENS, LENGTHS, strict=True)]
ROCKET = jaxllm.RocketKV(prompt_budget=9, window_size=4, kernel_size=3, topk=2)
RANDOM = jaxllm.RandomEviction(prompt_budget=9, window_size=2, evict_every=3)
KVZIP = jaxllm.KVzip(prompt_budget=0.4)
LEARNED = jaxllm.SparsePolicy(
    lambda prompt: prompt.scores,
    score_hidden=jax.tree_util.Partial(
        lambda w, x, layer: x @ w, np.eye(32, 4, dtype="f") * [1, 2, 3, 9]
    ),
    accumulate="sum",
    prompt_budget=9,
    window_size=1,
    evict_every=3,
    adaptive_heads=True,
)
GREEDY = jaxllm.SparsePolicy(
    lambda prompt: prompt.slots * 0 + prompt.head,
    prompt_budget=5,
    window_size=0,
    adaptive_heads=True,
)
SAMPLED = {"temperature": 0.8, "seed": 0, "n": 2, "page_size": 8}
FP8 = {"kv_cache_dtype": "fp8", "kv_scales": (0.1, 0.2)}
KEY = jax.random.key(1)


def mesh_of(kind="Explicit", **axes):
    types = (AxisType[kind],) * len(axes)
    devices = jax.devices()[: np.prod(list(axes.values()))]
    return jax.make_mesh(tuple(axes.values()), tuple(axes), types, devices=devices)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """Its vocabulary divides by 2 and not by 4, so its head is split on one mesh only."""
    flags = dict.fromkeys(("qkv_bias", "out_bias", "mlp_bias", "qk_norm"), True)
    params = models.similar(models.tiny(num_attention_heads=8, num_key_value_heads=4, **flags))
    noise = np.random.default_rng(0).standard_normal
    params = jax.tree.map(lambda w: w if w.any() else np.float32(noise(w.shape) / 9), params)
    jaxllm.save(params, folder := tmp_path_factory.mktemp("wide"))
    return folder


def both(folder, mesh):
    return jaxllm.load(folder), jaxllm.load(folder, mesh=mesh)


def assert_trees_close(found, expected, atol=1e-4):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, atol=atol, rtol=1e-4)


@pytest.mark.parametrize(
    ("kind", "axes", "options"),
    [
        ("Explicit", {"model": 4}, SAMPLED | {"sparse": ROCKET, "draft": jaxllm.NGram(2)}),
        models.exhaustive("Auto", {"data": 2, "model": 2}, FP8 | {"sparse": RANDOM}),
        models.exhaustive("Explicit", {"model": 2}, SAMPLED | {"sparse": KVZIP}),
        models.exhaustive("Explicit", {"model": 4}, SAMPLED | {"sparse": LEARNED}),
    ],
    ids=["sampled, with RocketKV and drafts", "fp8, with random eviction", "KVzip", "learned"],
)
def test_generate(wide, kind, axes, options, compilations):
    one, several = both(wide, mesh_of(kind, **axes))
    run = functools.partial(jaxllm.generate, prompts=PROMPTS, max_new_tokens=8, **options)
    found = tokens_of(run(several))
    compilations.clear()
    assert tokens_of(run(several)) == found and not compilations
    assert tokens_of(run(one)) == found


@pytest.mark.parametrize(("kind", "split_draft"), [("Explicit", False), ("Auto", True)])
@pytest.mark.exhaustive
def test_a_draft_model_whole_or_split(wide, kind, split_draft):
    one, several = both(wide, mesh := mesh_of(kind, model=2))
    small = models.similar(one).replace(mesh=mesh if split_draft else None)
    with jax.set_mesh(mesh):
        engine = jaxllm.Engine(
            several, draft=jaxllm.DraftModel(small, tree=(2, 1)), max_batch_size=4
        )
        results = engine.generate(PROMPTS, max_new_tokens=10, repetition_penalty=1.0, logprobs=True)
    models.assert_greedy(one, results)
    assert 0 < engine.stats.accepted_tokens < engine.stats.drafted_tokens


@pytest.mark.exhaustive
@pytest.mark.parametrize("policy", [KVZIP, LEARNED, GREEDY], ids=["KVzip", "learned", "one head"])
def test_heads_share_a_budget_across_devices(wide, policy):
    def run(params):
        options = {"sparse": policy, "page_size": 4}
        out = jaxllm.rollout(params, TOKENS, LENGTHS, KEY, n=2, max_new_tokens=9, **options)
        cache = jaxllm.KVCache.create(params, 4, 24, max_prompt_len=20, **options)
        cache = jaxllm.prefill(params, cache, TOKENS, LENGTHS)[1].fork(1, max_new_tokens=5)
        for column in TOKENS.T[:5]:
            logits, cache = jaxllm.decode_step(params, cache, column)
        return out.logprobs, logits

    assert_trees_close(*map(run, both(wide, mesh_of(data=2, model=2))))


@pytest.mark.parametrize("kind", ["Explicit", "Auto"])
@pytest.mark.exhaustive
def test_the_core(wide, kind):
    @jax.jit
    def run(params, tokens):
        policy = jaxllm.SnapKV(prompt_budget=9, window_size=4, kernel_size=3)
        cache = jaxllm.KVCache.create(params, 4, 32, page_size=4, sparse=policy)
        _, cache = jaxllm.prefill(params, cache, tokens, LENGTHS)
        cache = cache.fork(tokens[:, 0] % 4).fork(1, max_new_tokens=6)
        tree, cache = jaxllm.verify(params, cache, tokens[:, :3], np.array([-1, 0, 0]))
        cache = jaxllm.rewind(cache, 3, np.array([[0, 2]] * 4), tokens[:, 0] % 2 + 1)
        step = lambda cache, column: jaxllm.decode_step(params, cache, column)[::-1]  # noqa: E731
        cache, logits = jax.lax.scan(step, cache, tokens.T[:2])
        return tree, logits, cache.pools[1].v

    one, several = both(wide, mesh := mesh_of(kind, data=2, model=2))
    found = run(several, jax.device_put(TOKENS, NamedSharding(mesh, P("data"))))
    assert_trees_close(found, run(one, TOKENS))
    assert found[2].addressable_shards[0].data.shape[1] == 2


@pytest.mark.parametrize(
    ("kind", "axes", "batch"),
    [
        ("Explicit", {"data": 2, "model": 2}, 4),
        exhaustive("Auto", {"model": 4}, 4),
        exhaustive("Explicit", {"model": 1, "data": 4}, 3),
    ],
)
def test_rollout_score_and_gradient(wide, kind, axes, batch):
    @jax.jit
    def update(params):
        options = {"n": 2, "stop_token_ids": range(20), "sparse": ROCKET, "max_new_tokens": 6}
        out = jaxllm.rollout(params, TOKENS[:batch], LENGTHS[:batch], KEY, **options)
        ends = out.prompt_lengths + out.lengths
        loss = lambda p: jaxllm.score(p, out.sequences, ends, remat=True).sum()  # noqa: E731
        return out, jax.value_and_grad(loss)(params), jaxllm.forward(params, TOKENS[:batch])

    one, several = both(wide, mesh_of(kind, **axes))
    out, (_, gradient), _ = found = update(several)
    assert_trees_close(found, update(one), atol=1e-3)
    rows = out.tokens.addressable_shards[0].data.shape[0]
    assert rows == (4 if axes.get("data") == 2 else 2 * batch)
    for g, w in zip(*map(jax.tree.leaves, (gradient, several)), strict=True):
        assert g.sharding.is_equivalent_to(w.sharding, w.ndim)


def test_a_rollout_on_auto_axes_with_one_kv_head_for_each_device(wide):
    """Such a shard cannot be divided again, so nothing inside it may try to."""
    one, several = both(wide, mesh_of("Auto", model=4))
    out = jaxllm.rollout(several, TOKENS, LENGTHS, KEY, max_new_tokens=3, temperature=0)
    logits = np.asarray(jaxllm.forward(one, np.asarray(out.sequences)))
    logits = logits[np.arange(4)[:, None], LENGTHS[:, None] - 1 + np.arange(3)]
    assert out.tokens.tolist() == logits.argmax(axis=2).tolist()
    assert_trees_close(out.logprobs, jax.nn.log_softmax(logits).max(axis=2))


@pytest.mark.parametrize("types", [("Explicit", "Auto"), ("Explicit", "Explicit")], ids=str)
@pytest.mark.exhaustive
def test_vmap_of_a_rollout_without_end_tokens_and_of_a_gradient(wide, types):
    def run(params, key, row):
        out = jaxllm.rollout(params, TOKENS, LENGTHS, key, max_new_tokens=2)
        gradient = jax.grad(lambda p: jaxllm.score(p, row[None], LENGTHS[:1]).sum())(params)
        return out.tokens, gradient

    mesh = jax.make_mesh((2, 2), ("data", "model"), tuple(AxisType[name] for name in types))
    mapped = jax.jit(jax.vmap(run, (None, 0, 0)))
    one, several = (mapped(p, jax.random.split(KEY, 3), TOKENS[:3]) for p in both(wide, mesh))
    assert_trees_close(several, one, atol=1e-3)


@pytest.mark.parametrize(("kind", "size"), [("Explicit", 2), ("Auto", 4)])
def test_a_decode_step_has_two_all_reduces_per_layer(wide, kind, size):
    params = jaxllm.load(wide, mesh=mesh_of(kind, model=size))
    args = (params, jaxllm.KVCache.create(params, 4, 64), TOKENS[:, 0])
    text = jax.jit(jaxllm.decode_step).lower(*args).compile().as_text()
    found = re.findall(r"= (\S+?)\{\S* (all-[\w-]+|collective-[\w-]+|reduce-scatter)\(", text)
    logits = [("f32[4,258]", "all-gather")] if size == 2 else []
    assert found == [("f32[4,32]", "all-reduce")] * 4 + logits


def test_each_device_holds_its_share(wide, tmp_path, monkeypatch):
    one, several = both(wide, mesh := mesh_of(model=2))
    held = sum(w.addressable_shards[0].data.nbytes for w in jax.tree.leaves(several))
    assert several.mesh == mesh and held == bytes_per_device(several) < 0.7 * bytes_per_device(one)
    jaxllm.save(several, tmp_path, format="jaxllm")
    assert_trees_close(jaxllm.load(tmp_path), one, atol=0)
    made = [
        jaxllm.init(one.config, jax.device_put(KEY, jax.devices()[0]), mesh=m) for m in (mesh, None)
    ]
    assert_trees_close(*made, atol=0)
    assert sum(w.addressable_shards[1].data.nbytes for w in jax.tree.leaves(made[0])) == held
    monkeypatch.setattr(jaxllm.memory, "memory_bytes", lambda: 2**24)
    pages = [choose_limits(p, EngineOptions()).num_pages for p in (one, several)]
    assert pages[1] >= 2 * pages[0]


@pytest.mark.parametrize("context", [True, exhaustive(False)])
def test_70b_lowers_for_cuda_on_eight_devices(context):
    mesh = AbstractMesh((8,), ("model",), (AxisType.Explicit,))
    config = jaxllm.Config.named("llama-3.1-70b")

    def step(params, cache, tokens):
        if context:
            cache = jaxllm.prefill(params, cache, tokens, jnp.full(16, 5))[1]
            cache = jaxllm.rewind(cache, 3, tokens[:, :2], tokens[:, 0])
        return jaxllm.decode_step(params, cache, tokens[:, 0])

    with jax.sharding.use_abstract_mesh(mesh) if context else contextlib.nullcontext():
        params = jax.eval_shape(lambda: jaxllm.init(config, KEY, dtype="bfloat16", mesh=mesh))
        create = functools.partial(jaxllm.KVCache.create, batch_size=16, max_len=8192)
        cache = jax.eval_shape(functools.partial(create, backend="mosaic"), params)
        traced = jax.jit(step).trace(params, cache, np.ones((16, 8), np.int32))
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    modules = "".join(line for line in text.splitlines() if "custom_call @mosaic_gpu" in line)
    kernels = {"paged_decode", "rope_and_append", "matmul"}
    kernels |= {"paged_prefill", "move_rows"} if context else set()
    for name in ("paged_decode", "rope_and_append", "matmul", "paged_prefill", "move_rows"):
        assert (name in modules) == (name in kernels), name
    assert "mhlo.num_partitions = 8" in text and "tensor<2048x1x64x128xbf16>" in text
    assert round(bytes_per_device(params) / 1e9, 1) == 19.5


@pytest.mark.parametrize("axes", ["model,data", "data,model"])
@pytest.mark.exhaustive
def test_two_processes(wide, axes, tmp_path):
    """The first axis is the one that crosses between them."""
    np.savez(tmp_path / "prompts", tokens=TOKENS, lengths=LENGTHS)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [
        sys.executable,
        Path(__file__).with_name("process.py"),
        address,
        axes,
        wide,
        tmp_path,
    ]
    with contextlib.ExitStack() as stack:
        running = [stack.enter_context(subprocess.Popen([*command, rank])) for rank in "01"]
        for process in running:
            stack.callback(process.kill)
        assert [process.wait(timeout=300) for process in running] == [0, 0]
    params = jaxllm.load(wide)
    out = jaxllm.rollout(params, TOKENS, LENGTHS, KEY, max_new_tokens=6, n=2)
    scores = jaxllm.score(params, out.sequences, out.prompt_lengths + out.lengths)
    for rank in "01":
        found = np.load(tmp_path / f"{rank}.npz")
        assert_trees_close((found["tokens"], found["scores"]), (out.tokens, scores))
    assert_trees_close(jaxllm.load(tmp_path / "saved"), params, atol=0)


def test_bad_meshes(wide, folder):
    one, several = both(wide, mesh := mesh_of(model=2))
    other = jaxllm.DraftModel(jaxllm.load(wide, mesh=mesh_of(model=4)))
    cache = jaxllm.KVCache.create(one, 1, 8)
    for message, call in {
        r"num_key_value_heads \(2\) cannot be split evenly over the 4 devices.*are 1, 2$": lambda: (
            jaxllm.load(folder, mesh=mesh_of(model=4))
        ),
        "over the 3 devices": lambda: jaxllm.init(one.config, KEY, mesh=mesh_of(model=3)),
        "needs a 'model' axis": lambda: jaxllm.load(wide, mesh=mesh_of(x=2)),
        "mesh must be a jax.sharding.Mesh": lambda: jaxllm.load(wide, mesh=2),
        "the cache was made for the mesh None": lambda: jaxllm.decode_step(several, cache, [1]),
        "the draft model has the mesh": lambda: jaxllm.Engine(several, draft=other),
        "another mesh": lambda: jaxllm.Engine(one).update_params(one.replace(mesh=mesh)),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    with jax.set_mesh(mesh), pytest.raises(ValueError, match="params has no mesh"):
        jaxllm.generate(one, [[1]])
