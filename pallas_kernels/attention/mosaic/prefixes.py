"""Finds, from the page table alone, which neighbours in a batch can read pages together.

The prefixes of a batch form a tree. Each sequence joins the node that saves the most reading, and
then, among the nodes below that one, the best again. So a system prompt and the groups of samples
under it are both read once.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

LEVELS = 2
OVERHEAD = 4  # what starting a thread block and merging its result cost, in blocks of keys


class Segments(NamedTuple):
    """Runs of blocks, which the `members` sequences from `lead` on read together.

    They come a level after the other, with each sequence's at that level. The last level has what
    a sequence reads alone, and stops at 0 if the sequence is empty.
    """

    lead: Int[Array, "*levels batch"]
    members: Int[Array, "*levels batch"]
    start: Int[Array, "*levels batch"]
    stop: Int[Array, "*levels batch"]


def common_slots(
    table: Int[Array, "batch width"], shareable: Int[Array, " batch"], page_size: int
) -> Int[Array, " batch"]:
    """How many first slots each sequence shares with the one before it, of those `shareable`."""
    width = table.shape[1]
    differ = table != jnp.roll(table, 1, axis=0)
    pages = jnp.where(differ, jnp.arange(width, dtype=jnp.int32), width).min(axis=1)
    common = jnp.minimum(pages * page_size, jnp.minimum(shareable, jnp.roll(shareable, 1)))
    return jnp.where(jnp.arange(len(table)) > 0, common, 0)


def segments(
    blocks: Int[Array, " batch"], common: Int[Array, " batch"] | None, capacity: int
) -> Segments:
    """Of sequences that have so many `blocks`, the first `common` of them like the one before.

    At most `capacity` read together. An empty sequence with their pages does not part a group.
    """
    rows, levels = jnp.arange(len(blocks), dtype=jnp.int32), []
    start = jnp.zeros_like(rows)
    for _ in range(0 if common is None else LEVELS):
        assert common is not None
        node, depth = _best_nodes(common, blocks > 0, capacity)
        first, stop = _run_around(node != node[:, None])
        lead = rows - (rows - first - 1) % capacity
        levels.append(Segments(lead, jnp.minimum(stop - lead, capacity), start, start + depth))
        common, start = jnp.where(rows > first + 1, common - depth, 0), start + depth
    levels.append(Segments(rows, jnp.ones_like(rows), start, blocks))
    return jax.tree.map(lambda *fields: jnp.stack(fields), *levels)


def _best_nodes(
    common: Int[Array, " batch"], live: Bool[Array, " batch"], capacity: int
) -> tuple[Int[Array, " batch"], Int[Array, " batch"]]:
    """Each sequence's node and its depth. One that is best alone gets a node of its own.

    Node n holds the sequences around n that share at least what n shares with the one before it.
    """
    rows = jnp.arange(len(common), dtype=jnp.int32)
    first, stop = _run_around(common < common[:, None])
    holds = (first[:, None] <= rows) & (rows < stop[:, None])
    reads = (stop - first + capacity - 1) // capacity
    saved = ((holds & live).sum(axis=1, dtype=jnp.int32) - reads) * common - OVERHEAD * reads
    saved = jnp.where(holds, saved[:, None], 0)
    best, pays = saved.argmax(axis=0).astype(jnp.int32), saved.max(axis=0) > 0
    return jnp.where(pays, best, -1 - rows), jnp.where(pays, common[best], 0)


def _run_around(ends: Bool[Array, "batch batch"]) -> tuple[Int[Array, " batch"], ...]:
    """In each row, the nearest end before the diagonal or -1, and that after it or the length."""
    rows = jnp.arange(len(ends), dtype=jnp.int32)
    before = jnp.where(ends & (rows < rows[:, None]), rows, -1).max(axis=1)
    return before, jnp.where(ends & (rows > rows[:, None]), rows, len(ends)).min(axis=1)
