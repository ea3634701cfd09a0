"""The ops that write new keys and values to the pools.

A slot mapping gives each token its place as `page * page_size + row`, or -1 for none.
No two tokens of a call may have the same place.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int, Shaped

from pallas_kernels import checks
from pallas_kernels.backends import MOSAIC, Backend, Unsupported
from pallas_kernels.checks import Scale
from pallas_kernels.dispatch import implementation
from pallas_kernels.gemm import Norm
from pallas_kernels.kv_cache import xla
from pallas_kernels.kv_cache.checks import check_new_rows, check_pools
from pallas_kernels.kv_cache.support import copies_pages, fuses_rope
from pallas_kernels.promotion import standard_promotion
from pallas_kernels.quantize import saturate
from pallas_kernels.slots import Layout, Pool, int32, sequence_of_rows, write_slots


@standard_promotion()
def paged_append(
    k: Float[Array, "tokens kv_heads d"],
    v: Float[Array, "tokens kv_heads d"],
    k_pages: Pool,
    v_pages: Pool,
    page_table: Int[Array, "batch width"],
    kv_lens: Int[Array, " batch"],
    kv_starts: Int[Array, " batch+1"],
    *,
    k_scale: Scale = 1.0,
    v_scale: Scale = 1.0,
    layout: Layout = "HND",
) -> tuple[Pool, Pool]:
    """Writes rows `kv_starts[b]:kv_starts[b + 1]` to the last slots of sequence `b`.

    `kv_lens` counts them already. A value is stored divided by its scale, and saturates. A row
    without a sequence, a slot or a page in the pool is not written. The pools change in place
    when a jitted caller donates them.
    """
    check_pools(k_pages, v_pages, page_table, kv_lens, layout)
    check_new_rows(k, v, k_pages.shape[layout.index("H") + 1], k_pages)
    checks.check_starts("kv_starts", kv_starts, len(kv_lens), "one more entry than kv_lens")
    scales = checks.factor("k_scale", k_scale), checks.factor("v_scale", v_scale)
    if k.size == 0 or len(kv_lens) == 0:
        return jnp.asarray(k_pages), jnp.asarray(v_pages)
    return _append((k, v), scales, (k_pages, v_pages), page_table, kv_lens, kv_starts, layout)


@jax.jit(static_argnames="layout")
@jax.named_scope("cache_write")
def _append(
    new: tuple[Array, Array],
    scales: tuple[Scale, Scale],
    pools: tuple[Pool, Pool],
    table: Int[Array, "batch width"],
    lens: Int[Array, " batch"],
    starts: Int[Array, " batch+1"],
    layout: Layout,
) -> tuple[Pool, Pool]:
    tokens, page_size = jnp.arange(len(new[0])), pools[0].shape[layout.index("N") + 1]
    table, lens, starts = int32(table, lens, starts)
    sequences = sequence_of_rows(starts, len(tokens))
    slots = (lens - starts[1:])[sequences] + tokens
    pages = table.at[sequences, slots // page_size].get(mode="fill", fill_value=-1)
    wanted = (tokens >= starts[0]) & (tokens < starts[-1]) & (slots >= 0)
    wanted &= (pages >= 0) & (pages < len(pools[0]))
    slot_mapping = jnp.where(wanted, pages * page_size + slots % page_size, -1)

    def write(pool: Pool, values: Array, scale: Scale) -> Pool:
        stored = saturate(values.astype(jnp.float32) / scale, pool.dtype)
        return write_slots(pool, stored, slot_mapping, layout)

    return write(pools[0], new[0], scales[0]), write(pools[1], new[1], scales[1])


def rope_and_append(
    qkv: Float[Array, "tokens kv_heads group+2 d"],
    cos: Float32[Array, "tokens pairs"],
    sin: Float32[Array, "tokens pairs"],
    k_pages: Pool,
    v_pages: Pool,
    slot_mapping: Int[Array, " tokens"],
    *,
    dtype: np.dtype,
    norms: tuple[Norm, ...] | None = None,
    scales: Float32[Array, " 2"] | None = None,
    q_len: int = 1,
    backend: Backend,
) -> tuple[Float[Array, "tokens q_heads d"], Pool, Pool]:
    """Applies RoPE, writes the keys and values, and returns the queries and the pools.

    Args:
        qkv: For each KV head, its group's queries, then its key, then its value.
        dtype: The type of the stored values. A pool may hold them as integers of the same size.
        norms: Those of each query and of each key, which come before RoPE, and any of each value.
        scales: What the keys and the values are divided by before they are stored.
        q_len: That of the decode that reads the queries. It changes only the speed.
        backend: That of the model's attention. Mosaic does all of this in one kernel where the
            shapes allow it, and otherwise XLA does it.
    """
    arrays = qkv, norms, cos, sin, k_pages, v_pages, slot_mapping
    plain = scales is None and dtype == qkv.dtype
    if backend in MOSAIC and plain and fuses_rope(qkv.shape[3], cos.shape[1]):
        run = implementation("kv_cache.rope_and_append", backend, Unsupported(None), qkv)
        return run(*arrays, q_len=q_len)
    return xla.rope_and_append(*arrays, dtype, scales)


def write_pages(
    pools: list[Shaped[Array, "pages ..."]],
    new: list[Shaped[Array, "n ..."]],
    pages: Int[Array, " n"],
    *,
    backend: Backend,
) -> list[Shaped[Array, "pages ..."]]:
    """Replaces the same pages in each of these equally shaped pools. A page of -1 is skipped.

    Args:
        backend: That of the model's attention. Mosaic writes all the pools in one kernel where the
            shapes allow it, and otherwise XLA does it.
    """
    arrays = pools, new, pages
    if backend in MOSAIC and copies_pages(pools[0].shape):
        return implementation("kv_cache.write_pages", backend, Unsupported(None), *pools)(*arrays)
    return xla.write_pages(*arrays)
