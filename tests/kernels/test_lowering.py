"""Every variant of the Mosaic kernels lowers for CUDA without an error, and Triton's compiles.

That is all that these tests claim. Lowering infers every layout and checks that the buffers fit in
shared memory, and needs no GPU. The contract tests check the results.
"""

import functools
import importlib.metadata
import json
import math
import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

import pallas_kernels
from pallas_kernels import backends
from pallas_kernels.kv_cache import rope_and_append
from pallas_kernels.mosaic.launch import make_kernel
from tests.models import exhaustive, slow


def assert_lowers(traced):
    """It raises if a kernel cannot be lowered, and fails if there was none to lower."""
    assert "@mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


def lower_paged(op, q_shape, dtype="bfloat16", page_size=64, batch=4, stored=None, **options):
    def ints(*shape):
        return jax.ShapeDtypeStruct(shape, jnp.int32)

    pool = jax.ShapeDtypeStruct((512, 8, page_size, q_shape[-1]), stored or dtype)
    args = [jax.ShapeDtypeStruct(q_shape, dtype), pool, pool, ints(batch, 64), ints(batch)]
    if op is pallas_kernels.paged_prefill:
        args.append(ints(batch + 1))
    traced = jax.jit(functools.partial(op, backend="mosaic", **options)).trace(*args)
    assert_lowers(traced)


@pytest.mark.parametrize(
    ("dtype", "d", "page_size"),
    [
        ("bfloat16", 128, 64),
        slow("float16", 64, 16),
        slow("bfloat16", 96, 64),
        slow("bfloat16", 512, 64),
        exhaustive("float16", 128, 32),
        exhaustive("bfloat16", 64, 128),
    ],
)
def test_types_and_pages(dtype, d, page_size):
    for batch in (1, 64):  # split and whole
        lower_paged(pallas_kernels.paged_decode, (batch, 1, 32, d), dtype, page_size, batch)
    lower_paged(pallas_kernels.paged_prefill, (300, 32, d), dtype, page_size)


@pytest.mark.parametrize(("q_len", "q_heads"), [(1, 8), (1, 24), (5, 56), (20, 64)])
def test_decode_rows(q_len, q_heads):
    lower_paged(pallas_kernels.paged_decode, (4, q_len, q_heads, 128))


@pytest.mark.parametrize(
    ("stored", "d", "page_size"),
    [
        slow("float8_e5m2", 64, 16),
        exhaustive("float8_e4m3fn", 64, 128),
        exhaustive("float8_e5m2", 128, 16),
        exhaustive("float8_e4m3fn", 96, 64),
        ("float8_e4m3fn", 128, 4096),
        slow("float8_e4m3fn", 512, 16),
    ],
)
def test_fp8_pools(stored, d, page_size):
    options = {"stored": stored, "page_size": page_size}
    lower_paged(pallas_kernels.paged_decode, (4, 1, 32, d), **options)
    lower_paged(pallas_kernels.paged_prefill, (300, 32, d), **options)


@pytest.mark.slow
def test_fp8_pools_under_many_queries():
    lower_paged(pallas_kernels.paged_prefill, (2048, 32, 128), stored="float8_e4m3fn")


@pytest.mark.parametrize("stored", [slow("bfloat16"), exhaustive("float8_e4m3fn")])
def test_drafts_and_cascades_with_heads_of_512(stored):
    options = {"stored": stored, "mask": jnp.ones((4, 9, 9), bool)}
    lower_paged(pallas_kernels.paged_decode, (4, 9, 128, 512), **options)
    lower_paged(pallas_kernels.cascade_decode, (4, 1, 32, 512), stored=stored)


def test_window():
    lower_paged(pallas_kernels.paged_decode, (4, 1, 32, 128), window_left=99)
    lower_paged(pallas_kernels.paged_prefill, (5, 32, 128), window_left=99)


@pytest.mark.parametrize(
    ("kv_heads", "d", "pairs"),
    [
        (8, 64, 32),
        slow(1, 128, 64),
        slow(2, 256, 128),
        slow(4, 256, 32),
        slow(1, 512, 256),
        exhaustive(3, 64, 32),
    ],
)
def test_rope_and_append(kv_heads, d, pairs):
    def run():
        zeros, angles = functools.partial(jnp.zeros, dtype="bfloat16"), jnp.zeros((2, 5, pairs))
        pools, norms = zeros((2, 9, kv_heads, 64, d)), (pallas_kernels.Norm(zeros(d), 1e-6),) * 2
        args = zeros((5, kv_heads, 4, d)), *angles, *pools, jnp.arange(5)
        return rope_and_append(*args, dtype=pools.dtype, norms=norms, backend="mosaic")

    assert_lowers(jax.jit(run).trace())


def test_a_kernel_waits_before_it_reads_or_writes():
    def copy(x_ref, out_ref):
        out_ref[...] = x_ref[...]

    x = jnp.zeros(128)
    text = str(jax.make_jaxpr(make_kernel(copy, name="copy", interpret=False, out_type=x))(x))
    assert 0 < text.index("griddepcontrol_wait") < text.index("<-")


def lower(op, *shapes, **options):
    args = [jax.ShapeDtypeStruct(*shape) for shape in shapes]
    traced = jax.jit(functools.partial(op, backend="mosaic", **options)).trace(*args)
    assert_lowers(traced)


@pytest.mark.parametrize(
    ("stored", "d", "size"),
    [
        ("bfloat16", 64, 16),
        slow("float8_e4m3fn", 128, 8),
        exhaustive("float8_e4m3fn", 64, 2),
        exhaustive("bfloat16", 128, 4),
        slow("bfloat16", 256, 4),
        exhaustive("float8_e4m3fn", 256, 4),
        exhaustive("bfloat16", 96, 4),
        exhaustive("float8_e4m3fn", 96, 4),
    ],
)
def test_sparse_decode(stored, d, size):
    q, table, lens = ((4, 32, d), "bfloat16"), ((4, 64), "int32"), ((4,), "int32")
    summaries, pool = ((512, 8, 64 // size, 2 * d), stored), ((512, 8, 64, d), stored)
    lower(pallas_kernels.score_summaries, q, summaries, table, lens, topr=64)
    selected = ((4, 8, 63), "int32")
    lower(pallas_kernels.sparse_decode, q, pool, pool, table, lens, selected, summary_size=size)


@pytest.mark.exhaustive
def test_sparse_decode_with_a_score_mod():
    q, table, lens = ((4, 32, 128), "bfloat16"), ((4, 64), "int32"), ((4,), "int32")
    pool, selected = ((512, 8, 64, 128), "bfloat16"), ((4, 8, 62), "int32")
    options = {"summary_size": 4, "score_mod": lambda score, head, q, k: score + (k - q) * head}
    lower(pallas_kernels.sparse_decode, q, pool, pool, table, lens, selected, **options)


def test_scoring_many_wide_heads_fits_in_shared_memory():
    q, summaries = ((4, 64, 256), "bfloat16"), ((512, 1, 16, 512), "bfloat16")
    lower(pallas_kernels.score_summaries, q, summaries, ((4, 64), "int32"), ((4,), "int32"))


@pytest.mark.parametrize(("n", "k"), [(5, 1), (8192, 63), (40000, 200)])
def test_top_k(n, k):
    lower(pallas_kernels.top_k, ((4, 8, n), "float32"), ((4,), "int32"), k=k)


@pytest.mark.parametrize(("q_len", "window_left"), [(11, -1), (40, 99)])
def test_trees(q_len, window_left):
    mask = jnp.ones((4, q_len, q_len), bool)
    options = {"mask": mask, "window_left": window_left}
    lower_paged(pallas_kernels.paged_decode, (4, q_len, 32, 128), **options)


@pytest.mark.parametrize(
    ("dtype", "heads", "d"),
    [("bfloat16", 8, 128), ("float8_e4m3fn", 3, 64), ("float32", 3, 64)],
)
def test_rewind(dtype, heads, d):
    pool = ((512, heads, 64, d), dtype)
    indices = [(shape, "int32") for shape in ((64, 32), (64,), (65,), (256,), (64,))]
    lower(pallas_kernels.rewind, pool, pool, *indices)


def test_rewind_of_heads_of_512():
    pool = ((512, 2, 64, 512), "bfloat16")
    indices = [(shape, "int32") for shape in ((64, 32), (64,), (65,), (256,))]
    lower(pallas_kernels.rewind, pool, pool, *indices, num_drafts=16)


EVERYTHING = {"return_lse": True, "sinks": jnp.zeros(32), "out_scale": jnp.float32(2)}
ALIBI = {"alibi_slopes": jnp.ones(32), "logits_soft_cap": 50.0}


@pytest.mark.parametrize(
    ("d", "stored", "options"),
    [
        slow(128, None, EVERYTHING | ALIBI | {"window_left": 99}),
        slow(64, "float8_e5m2", {"causal": False, "layout": "NHD", "out_dtype": "nvfp4"}),
        exhaustive(512, None, EVERYTHING | ALIBI | {"layout": "NHD", "window_left": 99}),
        exhaustive(256, None, EVERYTHING | {"layout": "NHD"}),
        exhaustive(256, "float8_e4m3fn", EVERYTHING | {"window_left": 99}),
    ],
)
def test_options(d, stored, options):
    pool = ((512, 16, 16, d), stored or "bfloat16")
    for batch in (1, 64):
        paged = (pool, pool, ((batch, 64), "int32"), ((batch,), "int32"))
        lower(pallas_kernels.paged_decode, ((batch, 1, 32, d), "bfloat16"), *paged, **options)
    q, starts = ((300, 32, d), "bfloat16"), ((65,), "int32")
    lower(pallas_kernels.paged_prefill, q, *paged, starts, **options)


@pytest.mark.parametrize(
    ("d", "value_d", "stored"),
    [
        (192, 128, "bfloat16"),
        slow(256, 256, "float8_e4m3fn"),
        exhaustive(128, 128, "bfloat16"),
        exhaustive(512, 512, "bfloat16"),
        exhaustive(192, 128, "float8_e4m3fn"),
    ],
)
def test_ragged(d, value_d, stored):
    q, starts = ((300, 32, d), "bfloat16"), ((5,), "int32")
    k, v = (((999, 8, size), stored) for size in (d, value_d))
    lower(pallas_kernels.ragged_attention, q, k, v, starts, starts, **EVERYTHING)


@pytest.mark.parametrize(
    ("shape", "page_size", "options"),
    [
        ((128, 1, 16), 64, {}),
        ((2, 1, 128), 16, {"causal": False, "alibi_slopes": jnp.ones(128)}),
        ((2, 3, 32), 128, EVERYTHING | {"mask": jnp.ones((2, 3, 3), bool), "window_left": 9}),
    ],
)
def test_mla(shape, page_size, options):
    q, pool = ((*shape, 576), "bfloat16"), ((512, page_size, 576), "bfloat16")
    table, lens = ((shape[0], 64), "int32"), (shape[:1], "int32")
    lower(pallas_kernels.mla_decode, q, pool, table, lens, scale=0.1, **options)


@pytest.mark.slow
def test_mla_on_fp8():
    q, pool = ((64, 1, 16, 576), "bfloat16"), ((512, 64, 576), "float8_e4m3fn")
    lower(pallas_kernels.mla_decode, q, pool, ((64, 64), "int32"), ((64,), "int32"), scale=0.1)


def test_no_grid_is_longer_than_cuda_allows():
    """Sparse decode has a sequence for each KV head, and they lie along the grid's last axis."""
    batch, pool = 9000, ((512, 8, 64, 64), "bfloat16")
    shapes = [((batch, 8, 64), "bfloat16"), pool, pool]
    shapes += [(shape, "int32") for shape in ((batch, 4), (batch,), (batch, 8, 3))]
    run = functools.partial(pallas_kernels.sparse_decode, summary_size=16, backend="mosaic")
    with mock.patch.object(plgpu, "kernel", wraps=plgpu.kernel) as kernel:
        jax.eval_shape(run, *(jax.ShapeDtypeStruct(*shape) for shape in shapes))
    lengths = [math.prod(call.kwargs["grid"][:2]) for call in kernel.call_args_list]
    assert max(lengths) <= 65_535 and sum(lengths) == batch * 8


@pytest.fixture(scope="module", params=[89, exhaustive(80)])
def triton_kernels(request, tmp_path_factory):
    """The capability, and each variant's shared memory and PTX."""
    if not backends.has_triton():
        pytest.skip("needs jax-triton")
    command = [sys.executable, Path(__file__).with_name("compile_triton.py"), str(request.param)]
    home = str(tmp_path_factory.mktemp("triton"))
    changes = {"TRITON_INTERPRET": "0", "TRITON_HOME": home, "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, env=os.environ | changes, stdout=subprocess.PIPE, check=True)
    return request.param, json.loads(done.stdout)


@pytest.mark.exhaustive
def test_triton_fits_older_cards_and_each_extra_assembles_it(triton_kernels, tmp_path):
    capability, variants = triton_kernels
    assert len(variants) == 6 and all(0 < size <= 99 * 1024 for size, _ in variants.values())
    for package in ("nvidia-cuda-nvcc-cu12", "nvidia-cuda-nvcc"):
        try:
            (ptxas,) = (f.locate() for f in importlib.metadata.files(package) if f.name == "ptxas")
        except importlib.metadata.PackageNotFoundError:
            pytest.skip("needs the dependency group ptxas")
        for name in ("tree", "prefill"):
            (tmp_path / "in.ptx").write_text(variants[name][1])
            subprocess.run([ptxas, f"-arch=sm_{capability}", "in.ptx"], cwd=tmp_path, check=True)


@pytest.mark.parametrize(
    ("d", "stored", "page_size", "reduce"),
    [
        slow(128, "bfloat16", 64, "sum"),
        slow(256, "float8_e4m3fn", 16, "max"),
        exhaustive(512, "float8_e4m3fn", 64, "sum"),
    ],
)
def test_received_attention(d, stored, page_size, reduce):
    shape = jax.ShapeDtypeStruct
    where = (shape(size, jnp.int32) for size in ((4, 64), (4,), (5,)))
    op = functools.partial(pallas_kernels.received_attention, reduce=reduce, backend="mosaic")
    inputs = shape((300, 32, d), "bfloat16"), shape((512, 8, page_size, d), stored), *where
    assert_lowers(jax.jit(op).trace(*inputs, lse=shape((300, 32), "float32")))


@pytest.mark.parametrize("d", [slow(128), exhaustive(64)])
def test_the_gated_delta_rule(d):
    shape, slots = jax.ShapeDtypeStruct, pallas_kernels.StateSlots(*[jnp.arange(4)] * 2)
    states = shape((9, 32, d, d), "float32")

    def tokens(*rows):
        heads = (shape((*rows, n, d), "bfloat16") for n in (16, 16, 32))
        return *heads, *[shape((*rows, 32), "float32")] * 2

    op = jax.jit(functools.partial(pallas_kernels.gated_delta_rule, backend="mosaic"))
    assert_lowers(op.trace(*tokens(300), jnp.arange(5), states=states, slots=slots))
    op = jax.jit(functools.partial(pallas_kernels.gated_delta_decode, backend="mosaic"))
    assert_lowers(op.trace(*tokens(4, 3), states, slots))
