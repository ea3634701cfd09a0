"""Times RocketKV's second stage beside dense decode, with Llama-3.1-8B's heads, on a Hopper GPU.

python benchmarks/sparse_kernels.py
"""

import concurrent.futures
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from attention import KV_HEADS, Q_HEADS, D, cache, normal
from jaxtyping import Array, Float

import pallas_kernels

SHAPES = [(16, 32768), (16, 2048), (1, 32768), (1, 12288), (1, 8192)]
SIZE, TOPK, PAGE_SIZE = 4, 64, 64
LAYERS = 32  # calls in a row, each on the output before it, so that the gaps between kernels count

type Queries = Float[Array, "batch heads d"]


def dense(q: Queries, k: Array, v: Array, table: Array, lens: Array, _: Array) -> Queries:
    return pallas_kernels.paged_decode(q[:, None], k, v, table, lens, backend="mosaic")[:, 0]


def sparse(
    q: Queries, k: Array, v: Array, table: Array, lens: Array, rows: Array, backend: Any = "mosaic"
) -> Queries:
    counts = (lens - 1) // SIZE
    scores = pallas_kernels.score_summaries(q, rows, table, counts, backend=backend)
    selected = pallas_kernels.top_k(scores, counts, TOPK - 1, backend=backend)
    return pallas_kernels.sparse_decode(
        q, k, v, table, lens, selected, summary_size=SIZE, backend=backend
    )


@jax.jit(static_argnums=0)
def layers(attend: Callable[..., Queries], q: Queries, *cached: Array) -> tuple[Queries, Queries]:
    first = out = attend(q, *cached)
    for _ in range(LAYERS - 1):
        q = q + out
        out = attend(q, *cached)
    return first, out


@jax.jit(static_argnums=1)
def summaries(k: Array, dtype: str) -> Array:
    runs = k.reshape(len(k), KV_HEADS, -1, SIZE, D)
    return jnp.concatenate([runs.min(axis=3), runs.max(axis=3)], axis=3).astype(dtype)


def prepared(shape: tuple[int, int], dtype: str | None) -> Callable[[], Any]:
    """Compiles one variant. A sparse one must agree with its XLA twin, but for near ties."""
    k, *rest = cache(*shape, PAGE_SIZE)
    args = (normal(0, shape[0], Q_HEADS, D), k, *rest, summaries(k, dtype or "bfloat16"))
    run = functools.partial(layers, sparse if dtype else dense, *args)
    found = np.asarray(run()[0], np.float32)
    if dtype:
        expected = np.asarray(jax.jit(sparse, static_argnums=6)(*args, "xla"), np.float32)
        errors = np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
        if not np.quantile(errors, 0.85) < 0.01:
            raise ArithmeticError(f"at {shape}, the result is off by {np.median(errors):.2g}")
    return run


def microseconds(run: Callable[[], Any], calls: int = 8) -> float:
    def once() -> float:
        start = time.perf_counter()
        for _ in range(calls - 1):
            run()
        jax.block_until_ready(run())
        return (time.perf_counter() - start) / calls / LAYERS * 1e6

    return statistics.median(once() for _ in range(5))


def prepare_all() -> dict[tuple[int, int], list[Callable[[], Any]]]:
    with concurrent.futures.ThreadPoolExecutor() as pool:
        kinds = (None, "bfloat16", "float8_e4m3fn")
        jobs = {shape: [pool.submit(prepared, shape, kind) for kind in kinds] for shape in SHAPES}
    return {shape: [job.result() for job in row] for shape, row in jobs.items()}


def report(variants: dict[tuple[int, int], list[Callable[[], Any]]]) -> None:
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    for (batch, length), runs in variants.items():
        whole, wide, narrow = map(microseconds, runs)
        print(
            f"{batch:2} x {length:5}: dense {whole:.0f} us; bfloat16 summaries {wide:.0f} us "
            f"({whole / wide:.2f}x); fp8 summaries {narrow:.0f} us ({whole / narrow:.2f}x)"
        )


if __name__ == "__main__":
    report(prepare_all())
