"""The backward pass of ragged attention in XLA: a loop over tiles of queries, and in it one over
the blocks of keys that a tile sees. It holds the scores of one such pair at a time."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.attention.operands import AttentionConfig, Cotangents, Gradients, PagedKV
from pallas_kernels.attention.tiles import Tiles, plan_tiles
from pallas_kernels.masks import first_visible, visible

TILE = 256


@jax.jit
def ragged_backward(
    q: Float[Array, "tokens q_heads d"],
    keys: PagedKV,
    q_starts: Int[Array, " batch+1"],
    config: AttentionConfig,
    given: Cotangents,
) -> Gradients:
    assert keys.firsts is not None
    size, firsts = min(TILE, max(len(q), len(keys.k))), keys.firsts
    tiles, count = plan_tiles(q_starts, keys.lens, len(q), size)
    q, k, v, given = jax.tree.map(
        lambda x: jnp.pad(x, [(0, size)] + [(0, 0)] * (x.ndim - 1)), (q, keys.k, keys.v, given)
    )

    def add_block(tile: Tiles, first: Int[Array, ""], sums: Any) -> Any:
        rows, columns = (start + jnp.arange(size, dtype=jnp.int32) for start in (tile.row, first))
        owned, live, queries = rows < tile.stop, columns < tile.kv_len, rows - tile.row + tile.slot
        seen = visible(queries[:, None], columns, config.window_left) | (not config.causal)
        seen &= owned[:, None] & live
        origins = keys.origins_of(tile.sequence)
        slots = queries[:, None] - origins[0], columns - origins[1]
        own_q, own = _part((q, given), tile.row, owned)
        inputs = own_q, *_part((k, v), first, live), config.score_mod
        gradients = jax.grad(_linearised, allow_int=True)(inputs, own, seen, slots, config)
        parts = zip(sums, gradients, (tile.row, first, first), (owned, live, live), strict=False)
        return *(_add(*part) for part in parts), jax.tree.map(_add_floats, sums[3], gradients[3])

    def add_tile(index: Int[Array, ""], sums: Any) -> Any:
        tile = Tiles(*(field[index] for field in tiles))
        first = jnp.maximum(first_visible(tile.slot, config.window_left), firsts[tile.sequence])
        stop = jnp.minimum(tile.slot + size, tile.kv_len) if config.causal else tile.kv_len
        blocks = -((first - stop) // size)
        return lax.fori_loop(0, blocks, lambda i, x: add_block(tile, first + i * size, x), sums)

    zeros = jax.tree.map(lambda x: jnp.zeros_like(x, jnp.float32), (q, k, v, config.score_mod))
    dq, dk, dv, d_score_mod = lax.fori_loop(0, count, add_tile, zeros)
    dq, dk, dv = (x[:-size].astype(q.dtype) for x in (dq, dk, dv))
    return dq, dk, dv, jax.tree.map(_as_gradient_of, config.score_mod, d_score_mod)


def _linearised(
    inputs: Any, given: Cotangents, seen: Array, slots: tuple[Array, Array], config: AttentionConfig
) -> Float32[Array, ""]:
    """A sum that has the gradient of attention, for these pairs of a query and a key."""
    q, k, v, score_mod = inputs

    def products(rows: Float[Array, "rows q_heads d"], columns: Array) -> Array:
        rows = rows.reshape(len(rows), columns.shape[1], -1, rows.shape[2])
        found = jnp.einsum("rhgd,khd->hgrk", rows, columns, precision="highest")
        return found.reshape(-1, *seen.shape)

    scores = products(q, k) * config.scales()[0]
    if score_mod:  # the slots of a hidden pair might give NaN, which a weight of 0 lets through
        heads = jnp.arange(len(scores), dtype=jnp.int32)[:, None, None]
        scores = score_mod(scores, heads, *(jnp.where(seen, slot, 0) for slot in slots))
    weights = jnp.exp(jnp.where(seen, scores - given.lse.T[..., None], -jnp.inf))
    return jnp.sum(weights * (products(given.d_out, v) - given.delta.T[..., None]))


def _part(arrays: Any, start: Int[Array, ""], kept: Array) -> Any:
    """In float32, with zeros for the rows of other sequences, which may hold NaN."""

    def cut(x: Array) -> Array:
        rows = lax.dynamic_slice_in_dim(x, start, len(kept)).astype(jnp.float32)
        return jnp.where(kept.reshape(-1, *[1] * (x.ndim - 1)), rows, 0)

    return jax.tree.map(cut, arrays)


def _add(whole: Array, part: Array, start: Int[Array, ""], kept: Array) -> Array:
    part = jnp.where(kept[:, None, None], part, 0) + lax.dynamic_slice_in_dim(
        whole, start, len(part)
    )
    return lax.dynamic_update_slice_in_dim(whole, part, start, axis=0)


def _add_floats(total: Array, part: Array) -> Array:
    return total if part.dtype == jax.dtypes.float0 else total + part.astype(total.dtype)


def _as_gradient_of(array: Array, total: Array) -> Array | None:
    return total.astype(array.dtype) if jnp.issubdtype(array.dtype, jnp.floating) else None
