"""Attention over a paged pool, a block of slots at a time, with an online softmax."""

import math

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.slots import Tree, first_visible, visible

BLOCK = 128

type _State = tuple[Array, Array, Array]


def attend(
    q: Float[Array, "batch q_len q_heads d"],
    k_pages: Float[Array, "pages kv_heads page_size d"],
    v_pages: Float[Array, "pages kv_heads page_size d"],
    page_table: Int[Array, "batch width"],
    first_slots: Int[Array, " batch"],
    stop_slots: Int[Array, " batch"],
    scale: float,
    window_left: int,
    tree: Tree | None = None,
) -> Float[Array, "batch q_len q_heads d"]:
    """Queries sit at consecutive slots from `first_slots`; keys count up to `stop_slots`.

    The loop's length follows the longest range of keys, and each turn gathers one block.
    """
    batch, q_len, q_heads, d = q.shape
    pages, kv_heads, page_size, _ = k_pages.shape
    group = q_heads // kv_heads
    # A run is gathered whole: a page, or a part of one that is longer than a block.
    run = page_size if page_size <= BLOCK else math.gcd(page_size, BLOCK)
    block = BLOCK // run * run

    stored = k_pages.dtype
    if stored.itemsize == 1:  # XLA would widen a whole fp8 pool to gather from it on the CPU
        k_pages, v_pages = k_pages.view(jnp.uint8), v_pages.view(jnp.uint8)

    rows = q.reshape(batch, q_len, kv_heads, group, d).swapaxes(1, 2)
    rows = rows.reshape(batch, kv_heads, q_len * group, d)
    query_slots = first_slots[:, None] + jnp.arange(q_len * group, dtype=jnp.int32) // group
    starts = first_visible(first_slots, window_left) // run * run

    def gather(pool: Array, slots: Int[Array, "batch block"]) -> Float[Array, "batch h block d"]:
        firsts = slots[:, ::run]
        page = jnp.take_along_axis(page_table, firsts // page_size, axis=1, mode="clip")
        runs = pool.reshape(pages, kv_heads, page_size // run, run, d)
        found = runs.at[page, :, firsts % page_size // run].get(mode="clip").view(stored)
        return found.swapaxes(1, 2).reshape(batch, kv_heads, block, d).astype(q.dtype)

    def product(spec: str, a: Array, b: Array) -> Array:
        return jnp.einsum(spec, a, b, precision="highest", preferred_element_type=jnp.float32)

    def sees(slots: Int[Array, "batch block"]) -> Bool[Array, "batch rows block"]:
        if tree is None:
            return visible(query_slots[:, :, None], slots[:, None], window_left)
        new = (slots - first_slots[:, None])[:, None]
        older = visible(tree.depths[:, :, None], new, window_left)
        listed = jnp.take_along_axis(tree.mask, new, axis=2, mode="clip")
        return jnp.where(new < 0, older, listed).repeat(group, axis=1)

    def fold(index: Int[Array, ""], state: _State) -> _State:
        peak, total, out = state
        slots = starts[:, None] + index * block + jnp.arange(block, dtype=jnp.int32)
        live = slots < stop_slots[:, None]
        seen = live[:, None] & sees(slots)
        scores = product("bhrd,bhkd->bhrk", rows, gather(k_pages, slots)) * scale
        scores = jnp.where(seen[:, None], scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(-1, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
        # A weight of zero does not remove a NaN.
        values = jnp.where(live[:, None, :, None], gather(v_pages, slots), 0)
        out = out * decay + product("bhrk,bhkd->bhrd", weights.astype(q.dtype), values)
        return new_peak, total * decay + weights.sum(-1, keepdims=True), out

    column = jnp.zeros((*rows.shape[:-1], 1), jnp.float32)
    initial = (column + jnp.finfo(jnp.float32).min, column, jnp.zeros(rows.shape, jnp.float32))
    _, total, out = lax.fori_loop(0, -(jnp.min(starts - stop_slots) // block), fold, initial)
    out = (out / jnp.where(total == 0, 1, total)).astype(q.dtype)
    return out.reshape(batch, kv_heads, q_len, group, d).swapaxes(1, 2).reshape(q.shape)
