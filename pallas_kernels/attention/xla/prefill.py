"""Paged prefill in XLA: a loop over tiles of queries, each reading only the keys it sees."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels import invariance
from pallas_kernels.attention.operands import Attended, AttentionConfig, PagedKV
from pallas_kernels.attention.tiles import Tiles, plan_tiles
from pallas_kernels.attention.xla.blocks import attend

TILE = 64


@jax.jit
def paged_prefill(
    q: Float[Array, "tokens q_heads d"],
    keys: PagedKV,
    q_starts: Int[Array, " batch+1"],
    config: AttentionConfig,
) -> Attended:
    tokens, keys = len(q), keys.as_pools()
    height = invariance.TILE if config.batch_invariant else min(TILE, tokens)
    tiles, count = plan_tiles(q_starts, keys.lens, tokens, height)
    plan = jnp.stack(tiles, axis=1)
    padded = jnp.pad(q, ((0, height), (0, 0), (0, 0)))
    run = functools.partial(invariance.alone, attend) if config.batch_invariant else attend

    def write_tile(index: Int[Array, ""], results: Attended) -> Attended:
        tile = Tiles(*plan[index])
        rows = lax.dynamic_slice_in_dim(padded, tile.row, height)
        stop = jnp.minimum(tile.slot + height, tile.kv_len) if config.causal else tile.kv_len
        seen = dataclasses.replace(keys.of(tile.sequence[None]), lens=stop[None])
        # Tiles come in row order, so a later one overwrites the rows that this one does not own.
        return jax.tree.map(
            lambda whole, part: lax.dynamic_update_slice_in_dim(whole, part[0], tile.row, axis=0),
            results,
            run(rows[None], seen, tile.slot[None], config),
        )

    out = jnp.zeros((*padded.shape[:2], keys.value_size), config.out_dtype)
    lse = jnp.zeros(padded.shape[:2], jnp.float32) if config.return_lse else None
    return jax.tree.map(lambda x: x[:tokens], lax.fori_loop(0, count, write_tile, (out, lse)))
