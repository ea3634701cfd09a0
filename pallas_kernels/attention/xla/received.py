"""The attention that keys receive, in XLA: a block of keys meets its queries a tile at a time."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.attention.operands import AttentionConfig, PagedKV
from pallas_kernels.slots import gather_pages

KEYS, QUERIES = 512, 128  # at a time

type _Pool = Float32[Array, "pages kv_heads page_size"]


@jax.jit(static_argnames="reduce")
def received_attention(
    q: Float[Array, "tokens q_heads d"],
    keys: PagedKV,
    q_starts: Int[Array, " batch+1"],
    lse: Float32[Array, "tokens q_heads"],
    config: AttentionConfig,
    *,
    reduce: str,
) -> _Pool:
    keys, height = keys.as_pools(), min(QUERIES, len(q))
    pages = min(max(KEYS // keys.page_size, 1), keys.table.shape[1])
    size, combine = pages * keys.page_size, jnp.add if reduce == "sum" else jnp.maximum
    blocks = jnp.where(jnp.diff(q_starts) > 0, -(-keys.lens // size), 0)
    ends = blocks.cumsum(dtype=jnp.int32)

    def one_block(job: Int[Array, ""], pool: _Pool) -> _Pool:
        sequence = (job >= ends).sum()
        block, kv_len = job - (ends - blocks)[sequence], keys.lens[sequence]
        entries, slots = block * pages + jnp.arange(pages), block * size + jnp.arange(size)
        table = keys.table[sequence].take(entries, mode="clip")
        k, stop = gather_pages(keys.k, table[None])[0].astype(q.dtype), q_starts[sequence + 1]
        first = jnp.maximum(q_starts[sequence], (stop - kv_len + slots[0]) * config.causal)

        def one_tile(tile: Int[Array, ""], total: Float32[Array, "h k"]) -> Float32[Array, "h k"]:
            rows = first + tile * height + jnp.arange(height)
            own, logs = (x.take(rows, axis=0, mode="clip") for x in (q, lse))
            own, logs = (
                own.reshape(height, len(k), -1, q.shape[2]),
                logs.reshape(height, len(k), -1),
            )
            scores = jnp.einsum(
                "qhgd,hkd->qhgk", own, k, precision="highest", preferred_element_type=jnp.float32
            )
            last = (kv_len - 1 - (stop - 1 - rows) * config.causal)[:, None]
            seen = ((rows < stop)[:, None] & (slots <= last))[:, None, None]
            weights = jnp.where(seen, jnp.exp(scores * config.scales()[0] - logs[..., None]), 0)
            return combine(total, getattr(weights, reduce)(axis=(0, 2)))

        total = lax.fori_loop(
            0, -((first - stop) // height), one_tile, jnp.zeros(k.shape[:2], "f4")
        )
        table = jnp.where(entries * keys.page_size < kv_len, table, len(pool))
        return pool.at[table].set(total.reshape(len(k), pages, -1).swapaxes(0, 1), mode="drop")

    return lax.fori_loop(0, ends[-1], one_block, jnp.zeros(keys.k.shape[:3], jnp.float32))
