"""The cache write and the rewind in XLA."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Float32, Int, Shaped

from pallas_kernels.gemm import Norm
from pallas_kernels.kv_cache.rope import split_and_rotate
from pallas_kernels.quantize import saturate
from pallas_kernels.slots import Pool, pool_rows, write_slots


def rope_and_append(
    qkv: Float[Array, "tokens kv_heads group+2 d"],
    norms: tuple[Norm, ...] | None,
    cos: Float32[Array, "tokens pairs"],
    sin: Float32[Array, "tokens pairs"],
    k_pages: Pool,
    v_pages: Pool,
    slot_mapping: Int[Array, " tokens"],
    dtype: np.dtype,
    scales: Float32[Array, " 2"] | None,
) -> tuple[Float[Array, "tokens q_heads d"], Pool, Pool]:
    q, k, v = split_and_rotate(qkv, norms, cos, sin)
    if scales is not None:
        k, v = k.astype(jnp.float32) / scales[0], v.astype(jnp.float32) / scales[1]
    k_pages = write_slots(k_pages, saturate(k, dtype), slot_mapping)
    return q, k_pages, write_slots(v_pages, saturate(v, dtype), slot_mapping)


def write_pages(
    pools: list[Shaped[Array, "pages ..."]],
    new: list[Shaped[Array, "n ..."]],
    pages: Int[Array, " n"],
) -> list[Shaped[Array, "pages ..."]]:
    targets = jnp.where(pages < 0, len(pools[0]), pages)
    pairs = zip(pools, new, strict=True)
    return [pool.at[targets].set(x, mode="drop", unique_indices=True) for pool, x in pairs]


@jax.jit
def move_rows(
    pools: list[Pool],
    sources: Int[Array, "batch moves"],
    targets: Int[Array, "batch moves"],
) -> list[Pool]:
    """An entry is `page * page_size + row`, or -1 for no move."""
    pages, _, page_size, d = pools[0].shape

    def flat_rows(entries: Int[Array, "batch moves"]) -> Int[Array, " rows"]:
        skipped = pages * page_size  # past the end, where a write is dropped
        return pool_rows(pools[0].shape, jnp.where(entries < 0, skipped, entries).ravel()).ravel()

    def move(pool: Array) -> Array:
        # As integers, because the CPU widens narrow floats, which could change a NaN's bits.
        size = pool.dtype.itemsize
        flat = (pool.view(f"uint{8 * size}") if size < 4 else pool).reshape(-1, d)
        # If XLA fused this read into the write, it would copy the whole pool.
        rows = lax.optimization_barrier(flat.at[flat_rows(sources)].get(mode="clip"))
        return (
            flat.at[flat_rows(targets)].set(rows, mode="drop").reshape(pool.shape).view(pool.dtype)
        )

    return list(map(move, pools))
