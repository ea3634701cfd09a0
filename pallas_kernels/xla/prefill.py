"""Paged prefill in XLA: a loop over tiles of queries, each reading only the keys it sees."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.slots import usable_lens
from pallas_kernels.tiles import Tiles, plan_tiles
from pallas_kernels.xla.blocks import attend

TILE = 64


@jax.jit(static_argnames=("scale", "window_left"))
def paged_prefill(
    q: Float[Array, "tokens q_heads d"],
    k_pages: Float[Array, "pages kv_heads page_size d"],
    v_pages: Float[Array, "pages kv_heads page_size d"],
    page_table: Int[Array, "batch width"],
    kv_lens: Int[Array, " batch"],
    q_starts: Int[Array, " batch+1"],
    *,
    scale: float,
    window_left: int,
) -> Float[Array, "tokens q_heads d"]:
    tokens = len(q)
    height = min(TILE, tokens)
    kv_lens = usable_lens(kv_lens, page_table, k_pages.shape[2])
    tiles, count = plan_tiles(q_starts, kv_lens, tokens, height)
    plan = jnp.stack(tiles, axis=1)
    padded = jnp.pad(q, ((0, height), (0, 0), (0, 0)))

    def write_tile(index: Int[Array, ""], out: Array) -> Array:
        tile = Tiles(*plan[index])
        rows = lax.dynamic_slice_in_dim(padded, tile.row, height)
        stop = jnp.minimum(tile.slot + height, tile.kv_len)
        table = page_table[tile.sequence, None]
        result = attend(
            rows[None], k_pages, v_pages, table, tile.slot[None], stop[None], scale, window_left
        )
        # Tiles come in row order, so a later one overwrites the rows that this one does not own.
        return lax.dynamic_update_slice_in_dim(out, result[0], tile.row, axis=0)

    return lax.fori_loop(0, count, write_tile, jnp.zeros_like(padded))[:tokens]
