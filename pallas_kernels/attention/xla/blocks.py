"""Attention over a paged pool, a block of slots at a time, with an online softmax."""

import functools
import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.attention.operands import Attended, AttentionConfig, PagedKV
from pallas_kernels.masks import Tree, first_visible, visible

BLOCK = 128

type _State = tuple[Array, Array, Array]


def attend(
    q: Float[Array, "batch q_len q_heads d"],
    keys: PagedKV,
    first_slots: Int[Array, " batch"],
    config: AttentionConfig,
    tree: Tree | None = None,
) -> Attended:
    """Queries sit at consecutive slots from `first_slots`.

    The loop's length follows the longest range of keys, and each iteration gathers one block.
    """
    batch, q_len, q_heads, d = q.shape
    kv_heads, page_size, window_left = keys.heads, keys.page_size, config.window_left
    group, (scale, out_scale) = q_heads // kv_heads, config.scales()
    # A run is gathered whole: a page, or a part of one that is longer than a block.
    whole_pages = page_size <= BLOCK and not config.batch_invariant
    run = page_size if whole_pages else math.gcd(page_size, BLOCK)
    block = BLOCK // run * run

    stored, pools = keys.k.dtype, [keys.k] if keys.v is None else [keys.k, keys.v]
    if stored.itemsize == 1:  # XLA would widen a whole fp8 pool to gather from it on the CPU
        pools = [pool.view(jnp.uint8) for pool in pools]

    rows = q.reshape(batch, q_len, kv_heads, group, d).swapaxes(1, 2)
    rows = rows.reshape(batch, kv_heads, q_len * group, d)
    query_slots = first_slots[:, None] + jnp.arange(q_len * group, dtype=jnp.int32) // group
    firsts = jnp.zeros_like(first_slots) if keys.firsts is None else keys.firsts
    firsts = jnp.maximum(first_visible(first_slots, window_left), firsts)
    starts = firsts - firsts % (block if config.batch_invariant else run)

    def gather(pool: Array, slots: Int[Array, "batch block"]) -> Float[Array, "batch h block d"]:
        origins = slots[:, ::run]
        page = jnp.take_along_axis(keys.table, origins // page_size, axis=1, mode="clip")
        index = origins % page_size // run
        if keys.layout == "HND":
            runs = pool.reshape(keys.pages, kv_heads, page_size // run, run, -1)
            found = runs.at[page, :, index].get(mode="clip").swapaxes(1, 2)
        else:
            runs = pool.reshape(keys.pages, page_size // run, run, kv_heads, -1)
            found = jnp.moveaxis(runs.at[page, index].get(mode="clip"), 3, 1)
        return found.view(stored).reshape(batch, kv_heads, block, -1).astype(q.dtype)

    def matmul(spec: str, a: Array, b: Array) -> Array:
        return jnp.einsum(spec, a, b, precision="highest", preferred_element_type=jnp.float32)

    def sees(slots: Int[Array, "batch block"]) -> Bool[Array, "batch rows block"]:
        if tree is None:
            return visible(query_slots[:, :, None], slots[:, None], window_left) | (
                not config.causal
            )
        new = (slots - first_slots[:, None])[:, None]
        older = visible(tree.depths[:, :, None], new, window_left)
        listed = jnp.take_along_axis(tree.mask, new, axis=2, mode="clip")
        return jnp.where(new < 0, older, listed).repeat(group, axis=1)

    def places(slots: Int[Array, "batch block"]) -> tuple[Array, Array]:
        """Of the queries and the keys, in their sequence. A new token of a tree has its depth."""
        queries = query_slots
        if tree is not None:
            new = slots - first_slots[:, None]
            depths = jnp.take_along_axis(tree.depths, new, axis=1, mode="clip")
            slots = jnp.where(new < 0, slots, first_slots[:, None] + depths)
            queries = first_slots[:, None] + tree.depths.repeat(group, axis=1)
        if keys.origins:
            queries, slots = queries - keys.origins[0][:, None], slots - keys.origins[1][:, None]
        if keys.selection:
            true = functools.partial(jnp.take_along_axis, keys.selection.slots, axis=1, mode="clip")
            queries, slots = true(queries), true(slots)
        return queries[:, None, :, None], slots[:, None, None]

    def per_row(values: Float[Array, " q_heads"]) -> Float[Array, "batch h rows 1"]:
        return jnp.tile(values.reshape(1, kv_heads, group, 1), (batch, 1, q_len, 1))

    def fold(index: Int[Array, ""], state: _State) -> _State:
        row_max, row_sum, out = state
        slots = starts[:, None] + index * block + jnp.arange(block, dtype=jnp.int32)
        live = (slots >= firsts[:, None]) & (slots < keys.lens[:, None])
        seen = live[:, None] & sees(slots)
        found = [gather(pool, slots) for pool in pools]
        scores = matmul("bhrd,bhkd->bhrk", rows, found[0]) * scale
        if config.score_mod:
            heads = per_row(jnp.arange(q_heads, dtype=jnp.int32))
            heads = keys.selection.heads[:, None, :, None] if keys.selection else heads
            scores = config.score_mod(scores, heads, *places(slots))
        scores = jnp.where(seen[:, None], scores, -jnp.inf)
        new_max = jnp.maximum(row_max, scores.max(-1, keepdims=True))
        weights, rescale = jnp.exp(scores - new_max), jnp.exp(row_max - new_max)
        # A weight of zero does not remove a NaN.
        values = jnp.where(live[:, None, :, None], found[-1][..., : keys.value_size], 0)
        out = out * rescale + matmul("bhrk,bhkd->bhrd", weights.astype(q.dtype), values)
        return new_max, row_sum * rescale + weights.sum(-1, keepdims=True), out

    sinks = jnp.full(q_heads, -jnp.inf, jnp.float32) if config.sinks is None else config.sinks
    sinks = per_row(sinks)
    row_max = jnp.maximum(sinks, jnp.finfo(jnp.float32).min)
    out = jnp.zeros((*rows.shape[:3], keys.value_size), jnp.float32)
    steps = -(jnp.min(starts - keys.lens) // block)
    row_max, row_sum, out = lax.fori_loop(0, steps, fold, (row_max, jnp.exp(sinks - row_max), out))

    def like_q(x: Array) -> Array:
        return x.reshape(batch, kv_heads, q_len, group, -1).swapaxes(1, 2).reshape(*q.shape[:3], -1)

    out = like_q(out / jnp.where(row_sum == 0, 1, row_sum) * out_scale).astype(config.out_dtype)
    return out, like_q(row_max + jnp.log(row_sum))[..., 0] if config.return_lse else None
