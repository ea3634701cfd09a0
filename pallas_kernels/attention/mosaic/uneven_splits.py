"""Cuts a batch by its real lengths, so that no long sequence keeps the GPU waiting for it.

A split leaves a partial result for each of its members, and `merge.py` joins those of a sequence.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from pallas_kernels.attention.mosaic.prefixes import Segments

MOST = 32  # splits of one segment
FEWEST_BLOCKS = 4  # in any split but a segment's last


class Span(NamedTuple):
    """A split. Member m leaves its output at `partial + m`."""

    lead: Int[Array, "*splits"]
    members: Int[Array, "*splits"]
    first_block: Int[Array, "*splits"]
    blocks: Int[Array, "*splits"]
    partial: Int[Array, "*splits"]
    kv_len: Int[Array, "*splits"]  # beyond any table if it is shared, since the lead may be empty


class Part(NamedTuple):
    """Where one of a sequence's partial results lies: its output, and its LSE."""

    partial: Int[Array, "*parts"]
    split: Int[Array, "*parts"]
    member: Int[Array, "*parts"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class UnevenSplits:
    """The `spans` come longest first, and those that are not needed are all zeros."""

    spans: Int[Array, "splits 6"]
    parts: Int[Array, "batch most 3"]
    num_parts: Int[Array, " batch"]
    at_once: int = dataclasses.field(metadata={"static": True})
    capacity: int = dataclasses.field(metadata={"static": True})  # the most members of a split

    @property
    def most_partials(self) -> int:
        return len(self.spans) + self.at_once * (self.capacity - 1)


def cut(
    segments: Segments, kv_lens: Int[Array, " batch"], at_once: int, capacity: int
) -> UnevenSplits:
    """For a GPU that runs `at_once` splits at a time. Every layer of a step shares the result."""
    (levels, batch), (lead, members, start, stop) = segments.lead.shape, map(jnp.ravel, segments)
    index, count = jnp.arange(levels * batch, dtype=jnp.int32), levels * batch + at_once
    blocks = jnp.where(lead == index % batch, jnp.maximum(stop - start, 0), 0)
    # Of this size, fewer than `at_once` are whole.
    size = jnp.maximum(blocks.sum(dtype=jnp.int32) // at_once + 1, -(-blocks.max() // MOST))
    size = jnp.maximum(size, FEWEST_BLOCKS)
    whole = jnp.maximum(blocks - 1, 0) // size
    rest, splits = blocks - whole * size, whole + (blocks > 0)

    def total(of: Array) -> Int[Array, "segments 1"]:
        return of.sum(axis=1, keepdims=True, dtype=jnp.int32)

    # For so few values, comparing all pairs takes less time than a scan and a sort.
    earlier = index < index[:, None]
    ahead = (rest > rest[:, None]) | ((rest == rest[:, None]) & earlier)
    first_whole, last = total(earlier * whole), total(whole + ahead)
    first_partial = total(earlier * (splits * members))

    def nth_split(own: Array, nth: Array) -> tuple[Array, Array]:
        """Its place among the spans, and its first partial result."""
        place = jnp.where(nth < whole[own], first_whole[own, 0] + nth, last[own, 0])
        return place, first_partial[own, 0] + nth * members[own]

    own, nth = index[:, None], jnp.arange(min(MOST, at_once), dtype=jnp.int32)
    places, partials = nth_split(own, nth)
    lengths = jnp.where(nth < whole[own], size, rest[own])
    lens = jnp.where(members > 1, 2**30, jnp.tile(kv_lens, levels))
    spans = Span(lead[own], members[own], start[own] + nth * size, lengths, partials, lens[own])
    table = jnp.zeros((count, len(spans)), jnp.int32)
    table = table.at[jnp.where(nth < splits[own], places, count)].set(
        _stacked(spans), mode="drop", unique_indices=True
    )

    # A sequence's parts are the splits of its segments, a level after the other.
    of_levels = segments.lead.T + jnp.arange(levels, dtype=jnp.int32) * batch
    nth = jnp.arange(min(levels * MOST, at_once + levels), dtype=jnp.int32)
    own, num_parts = of_levels[:, :1], jnp.zeros((batch, 1), jnp.int32)
    within = nth
    for level in jnp.unstack(of_levels[:, :, None], axis=1):
        reached = (nth >= num_parts) & (splits[level] > 0)
        own, within = jnp.where(reached, level, own), jnp.where(reached, nth - num_parts, within)
        num_parts += splits[level]
    places, partials = nth_split(own, within)
    member = index[:batch, None] - lead[own]
    parts = _stacked(Part(partials + member, places, member))
    num_parts = jnp.where(segments.stop[-1] > 0, num_parts[:, 0], 0)
    return UnevenSplits(table, parts, num_parts, at_once, capacity)


def _stacked(fields: tuple[Array, ...]) -> Array:
    return jnp.stack(jnp.broadcast_arrays(*fields), axis=-1)
