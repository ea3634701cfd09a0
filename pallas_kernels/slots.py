"""Where a sequence's slots lie in a paged pool.

A slot is an index within one sequence. A slot mapping has, as in vLLM, each token's index in the
whole pool: `page * page_size + row`.
"""

from typing import Literal

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

Layout = Literal["HND", "NHD"]
type Pool = Shaped[Array, "pages _ _ d"]  # the axes between are in the order of its `Layout`


def int32(*arrays: Int[Array, "..."]) -> list[Int[Array, "..."]]:
    """Arithmetic on slots would wrap in a narrower or an unsigned type."""
    return [jnp.asarray(array).astype(jnp.int32) for array in arrays]


def usable_lens(
    kv_lens: Int[Array, " batch"], page_table: Int[Array, "batch width"], page_size: int
) -> Int[Array, " batch"]:
    """Lengths cut to what the table can address, so that no lookup leaves it."""
    return jnp.clip(kv_lens.astype(jnp.int32), 0, page_table.shape[1] * page_size)


def sequence_of_rows(starts: Int[Array, " batch+1"], rows: int) -> Int[Array, " rows"]:
    """Which sequence each packed row belongs to. Padding counts as the nearest sequence's."""
    return jnp.sum(jnp.arange(rows, dtype=jnp.int32)[:, None] >= starts[1:-1], 1, dtype=jnp.int32)


def pool_rows(
    shape: tuple[int, ...], slot_mapping: Int[Array, " tokens"], layout: Layout = "HND"
) -> Int[Array, "tokens kv_heads"]:
    """Where each token's heads lie in a pool that is reshaped to `[-1, d]`."""
    heads, page_size = (shape[layout.index(axis) + 1] for axis in "HN")
    if layout == "NHD":
        return slot_mapping[:, None] * heads + jnp.arange(heads)[None]
    page, row = jnp.divmod(slot_mapping[:, None], page_size)
    return (page * heads + jnp.arange(heads)[None]) * page_size + row


def write_slots(
    pool: Shaped[Array, "pages _ _ d"],
    new: Shaped[Array, "tokens kv_heads d"],
    slot_mapping: Int[Array, " tokens"],
    layout: Layout = "HND",
) -> Shaped[Array, "pages _ _ d"]:
    """Stores the bytes of each token at `page * page_size + row`. A token at -1 is skipped.

    No two tokens may share a slot, or its bytes are undefined. XLA is told so, since it would
    otherwise use slow atomic writes. As rows of a matrix, it makes the update in place everywhere.
    """
    flat = pool.reshape(-1, pool.shape[3])
    rows = pool_rows(pool.shape, slot_mapping, layout)
    rows = jnp.where(slot_mapping[:, None] >= 0, rows, len(flat)).ravel()
    flat = flat.at[rows].set(
        new.view(pool.dtype).reshape(len(rows), -1), mode="drop", unique_indices=True
    )
    return flat.reshape(pool.shape)


def gather_pages(
    pool: Float[Array, "pages heads rows d"], page_table: Int[Array, "batch width"]
) -> Float[Array, "batch heads width*rows d"]:
    """XLA would widen a whole fp8 pool to gather from it on the CPU, so fp8 moves as bytes."""
    held = pool.view(jnp.uint8) if pool.dtype.itemsize == 1 else pool
    found = held.at[page_table].get(mode="clip").view(pool.dtype).swapaxes(1, 2)
    return found.reshape(*found.shape[:2], -1, pool.shape[3])
