"""Cuts a packed batch of queries into tiles of equal height, each within one sequence."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

FEW = 2048  # up to so many entries, comparing all pairs is quicker than a search or a sort


class Tiles(NamedTuple):
    """One entry per tile. A tile spans `height` rows from `row`, and owns `start:stop` of them."""

    sequence: Int[Array, "*tiles"]
    row: Int[Array, "*tiles"]
    start: Int[Array, "*tiles"]
    stop: Int[Array, "*tiles"]
    slot: Int[Array, "*tiles"]  # where a query of the sequence in `row` would sit
    kv_len: Int[Array, "*tiles"]


def plan_tiles(
    q_starts: Int[Array, " batch+1"],
    kv_lens: Int[Array, " batch"],
    tokens: int,
    height: int,
    align: int = 1,
) -> tuple[Tiles, Int[Array, ""]]:
    """Returns tiles that own every row exactly once, and how many of the entries are real.

    Every tile's `row` is a multiple of `align`. The rows before the first sequence and after
    the last count as two more sequences, which have no keys.
    """
    batch = len(kv_lens)
    bounds = jnp.pad(
        jnp.clip(q_starts.astype(jnp.int32), 0, tokens), 1, constant_values=(0, tokens)
    )
    starts, stops, kv_lens = bounds[:-1], bounds[1:], jnp.pad(kv_lens, 1)
    origins = starts // align * align
    counts = jnp.where(stops > starts, -((origins - stops) // height), 0)
    ends = jnp.cumsum(counts, dtype=jnp.int32)

    most = (tokens + min(batch + 2, tokens) * (align + height - 2)) // height
    tile = jnp.arange(most, dtype=jnp.int32)
    owner = count_up_to(ends[:-1], tile)
    row = origins[owner] + (tile - (ends - counts)[owner]) * height
    tiles = Tiles(
        sequence=jnp.clip(owner - 1, 0, batch - 1).astype(jnp.int32),
        row=row,
        start=jnp.maximum(row, starts[owner]),
        stop=jnp.minimum(row + height, stops[owner]),
        slot=(kv_lens - stops)[owner] + row,
        kv_len=kv_lens[owner],
    )
    return tiles, jnp.minimum(ends[-1], most)


def count_up_to(ascending: Int[Array, " entries"], values: Int[Array, " n"]) -> Int[Array, " n"]:
    method = "compare_all" if len(ascending) <= FEW else "scan_unrolled"
    return jnp.searchsorted(ascending, values, side="right", method=method)
