"""Times the attention kernels beside cuDNN, with Llama-3.1-8B's heads. Needs a Hopper GPU.

python benchmarks/attention.py [--page-size 64] [--only decode|prefill]
"""

import argparse
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.cudnn.fused_attention_stablehlo import MaskType, paged_attention
from jaxtyping import Array, Float, Int

import pallas_kernels
from jaxllm.evaluation import ceilings
from jaxllm.evaluation.profile import seconds_by_kind

Q_HEADS, KV_HEADS, D = 32, 8, 128
DECODE = [(64, 4096), (256, 1024), (1, 32768)]
PREFILL = [(4, 2048), (1, 8192), (1, 32768)]
CALLS = 20
TOLERANCE = 0.01  # relative, against float32

decode = functools.partial(pallas_kernels.paged_decode, backend="mosaic")
prefill = functools.partial(pallas_kernels.paged_prefill, backend="mosaic")


def normal(seed: int, *shape: int) -> Float[Array, "..."]:
    return jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16)


def cache(batch: int, length: int, page_size: int) -> tuple[Array, Array, Array, Array]:
    """Full pools in shuffled pages, the page table and the lengths."""
    pages = batch * length // page_size
    table = np.random.default_rng(0).permutation(pages).reshape(batch, -1)
    k, v = (normal(seed, pages, KV_HEADS, page_size, D) for seed in (1, 2))
    return k, v, jnp.asarray(table, jnp.int32), jnp.full(batch, length, jnp.int32)


def unpaged(
    pool: Float[Array, "pages heads page_size d"], table: Int[Array, "batch width"]
) -> Float[Array, "batch length heads d"]:
    return pool[table].swapaxes(2, 3).reshape(len(table), -1, KV_HEADS, D)


def reference(
    q: Float[Array, "rows heads d"], k: Array, v: Array, table: Array, slots: np.ndarray
) -> Float[np.ndarray, "rows heads d"]:
    """Plain attention on the host, for queries at `slots` of the last sequence."""
    keys, values = (np.asarray(unpaged(pool, table[-1:])[0], np.float32) for pool in (k, v))
    grouped = np.asarray(q, np.float32).reshape(len(q), KV_HEADS, -1, D)
    scores = grouped @ keys.transpose(1, 2, 0) / np.sqrt(D)
    scores = np.where(np.arange(len(keys)) <= slots[:, None, None, None], scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return (weights @ values.swapaxes(0, 1) / weights.sum(-1, keepdims=True)).reshape(q.shape)


def check(out: Any, rows: Any, expected: np.ndarray) -> None:
    found = np.asarray(out.reshape(-1, *expected.shape[1:])[np.asarray(rows)], np.float32)
    error = np.linalg.norm(found - expected, axis=-1) / np.linalg.norm(expected, axis=-1)
    if not error.max() < TOLERANCE:
        raise ArithmeticError(f"the result is off by {error.max():.2g}")


def seconds(
    run: Callable[..., Array], args: tuple[Any, ...], rows: Any, expected: np.ndarray
) -> float:
    """Checks the given rows of the result, then takes the mean time for which a kernel runs.

    Kernels start before those ahead of them end, so the sum of their times would be too long.
    """
    run = jax.jit(run)
    check(run(*args), rows, expected)
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for _ in range(CALLS):
                jax.block_until_ready(run(*args))
        (file,) = Path(folder).rglob("*.xplane.pb")
        kinds = seconds_by_kind(jax.profiler.ProfileData.from_file(str(file)))
    return (sum(kinds.values()) - kinds["gaps"]) / CALLS


def cudnn_decode(q: Array, k: Array, v: Array, table: Array, lens: Array) -> Array:
    table = table[:, None, :, None]
    return paged_attention(
        q, k, v, jnp.ones_like(lens), lens, table, table, scale=D**-0.5, mask_type=MaskType.PADDING
    )


def time_decode(batch: int, length: int, page_size: int, ceiling: float) -> None:
    q, (k, v, table, lens) = normal(0, batch, 1, Q_HEADS, D), cache(batch, length, page_size)
    rows, slots = np.array([-1]), np.array([length - 1])
    expected = reference(q[-1], k, v, table, slots)
    ours = seconds(decode, (q, k, v, table, lens), rows, expected)
    peer = seconds(
        cudnn_decode, (q, k.swapaxes(1, 2), v.swapaxes(1, 2), table, lens), rows, expected
    )
    size = 2 * k.nbytes
    k, v = k.astype(jnp.float8_e4m3fn), v.astype(jnp.float8_e4m3fn)
    fp8 = seconds(decode, (q, k, v, table, lens), rows, reference(q[-1], k, v, table, slots))
    print(
        f"decode  {batch:3} x {length:5}: {size / ours / 1e12:.2f} TB/s, "
        f"{size / ours / ceiling:.0%} of the ceiling; cuDNN paged {size / peer / 1e12:.2f}, "
        f"ratio {peer / ours:.2f}; fp8 pools {ours / fp8:.2f} times as fast",
        flush=True,
    )


def time_prefill(batch: int, length: int, page_size: int, ceiling: float) -> None:
    q, (k, v, table, lens) = normal(0, batch * length, Q_HEADS, D), cache(batch, length, page_size)
    starts = jnp.arange(batch + 1) * length
    slots = np.linspace(0, length - 1, 12, dtype=int)
    rows = slots - length
    expected = reference(q[rows], k, v, table, slots)
    ours = seconds(prefill, (q, k, v, table, lens, starts), rows, expected)
    cudnn = functools.partial(jax.nn.dot_product_attention, is_causal=True, implementation="cudnn")
    whole = (q.reshape(batch, length, Q_HEADS, D), unpaged(k, table), unpaged(v, table))
    peer = seconds(cudnn, whole, rows, expected)
    k, v = k.astype(jnp.float8_e4m3fn), v.astype(jnp.float8_e4m3fn)
    fp8 = seconds(
        prefill, (q, k, v, table, lens, starts), rows, reference(q[rows], k, v, table, slots)
    )
    flops = 2 * batch * length**2 * Q_HEADS * D
    print(
        f"prefill {batch:3} x {length:5}: {flops / ours / 1e12:.0f} TFLOP/s, "
        f"{flops / ours / ceiling:.0%} of the ceiling; cuDNN unpaged {flops / peer / 1e12:.0f}, "
        f"ratio {peer / ours:.2f}; fp8 pools {flops / fp8 / 1e12:.0f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--page-size", type=int, default=64)
    parser.add_argument("--only", choices=["decode", "prefill"])
    args = parser.parse_args()
    if jax.default_backend() != "gpu":
        parser.exit(2, "This benchmark needs a Hopper GPU.\n")
    bandwidth, flops = ceilings.read_bytes_per_second(), ceilings.flops_per_second(jnp.bfloat16)
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, pages of {args.page_size}")
    print(f"ceilings: reading {bandwidth / 1e12:.2f} TB/s, matmuls {flops / 1e12:.0f} TFLOP/s")
    for batch, length in DECODE if args.only != "prefill" else []:
        time_decode(batch, length, args.page_size, bandwidth)
    for batch, length in PREFILL if args.only != "decode" else []:
        time_prefill(batch, length, args.page_size, flops)


if __name__ == "__main__":
    main()
