"""Packs rows of unequal lengths into bins of equal size. All of it is traced.

A bin is what one device runs in one pass. A row lies whole in one bin, so no gradient crosses from
one pass to another. The first row of a group in a bin is its leader. The others leave out the
prefix that they share with it, and attend to the leader's keys there.
"""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxllm.core.uncached import Rows
from jaxllm.layers.uncached_attention import Segments
from pallas_kernels.kv_cache import sequence_of_rows

KEYS_PER_TOKEN = 8  # at most, in a bin. Attention copies a shared key for each row that reads it.

type _ByRow = Int[Array, " batch"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packing:
    """
    Attributes:
        order: The rows, as they follow one another in their bins.
        shared: How many of a row's tokens its leader holds for it.
        starts: Where a row's own tokens begin in its bin, and `leader_starts` its leader's.
        size: Of a bin, in tokens, and `keys` in the keys that its rows see together.
    """

    order: _ByRow
    lengths: _ByRow
    bins: _ByRow
    shared: _ByRow
    starts: _ByRow
    leader_starts: _ByRow
    size: int = dataclasses.field(metadata={"static": True})
    keys: int = dataclasses.field(metadata={"static": True})

    @classmethod
    def plan(cls, lengths: _ByRow, common: _ByRow, n: int, size: int, longest: int) -> Self:
        """The largest group goes first, into the first bin that has room for all of it.

        Args:
            common: How many leading tokens of a row are those of the first of its `n`.
            longest: What no length exceeds, and no more than `size`.
        """
        batch, keys = len(lengths), min(min(n, KEYS_PER_TOKEN) * size, len(lengths) * longest)
        room = jnp.array([size, max(keys, size)], jnp.int32)
        costs = jnp.stack([lengths - common, lengths], axis=1).reshape(-1, n, 2)
        later = (lax.cumsum(costs, axis=1, reverse=True) - costs).reshape(-1, 2)
        wanted = jnp.minimum(lengths[:, None] + later, room)  # by a leader, for all that follow
        groups = jnp.argsort(-wanted[::n, 0]).astype(jnp.int32)
        order = (groups[:, None] * n + jnp.arange(n, dtype=jnp.int32)).ravel()

        def place(state: Any, row: Int[Array, ""]) -> tuple[Any, Any]:
            used, bin_, leader, leader_start = state
            shared = jnp.minimum(common[row], common[leader])
            fits = (used[bin_] + jnp.array([lengths[row] - shared, lengths[row]]) <= room).all()
            follows, free = fits & (row % n > 0), (used + wanted[row] <= room).all(axis=1)
            bin_ = jnp.where(follows, bin_, free.argmax().astype(jnp.int32))
            shared, start = jnp.where(follows, shared, 0), used[bin_, 0]
            leader = jnp.where(follows, leader, row)
            leader_start = jnp.where(follows, leader_start, start)
            used = used.at[bin_].add(jnp.array([lengths[row] - shared, lengths[row]]))
            return (used, bin_, leader, leader_start), (bin_, shared, start, leader_start)

        empty = jnp.zeros((batch, 2), jnp.int32), *[jnp.int32(0)] * 3
        bins, shared, starts, leaders = (
            x[jnp.argsort(order)] for x in lax.scan(place, empty, order)[1]
        )
        return cls(order, lengths, bins, shared, starts, leaders, size, keys if n > 1 else 0)

    def places(self, rows: Int[Array, "*#n"], columns: Int[Array, "*#n"]) -> Int[Array, "*n"]:
        """Where these tokens lie, each in its row's bin."""
        own = self.starts[rows] + columns - self.shared[rows]
        return jnp.where(columns < self.shared[rows], self.leader_starts[rows] + columns, own)

    def packed(
        self, rows: Rows, targets: Int[Array, "batch length"], bin_: Int[Array, ""]
    ) -> tuple[Rows, Int[Array, " size"], Segments]:
        """A bin's tokens and their targets, as one row that ends in zeros."""
        q_starts, owners, columns, real = self._end_to_end(bin_, self.shared, self.size)

        def taken(x: Array) -> Array:
            own = jnp.broadcast_to(x, targets.shape)[owners, columns]
            return jnp.where(real, own, x.dtype.type(0))

        rows, segments = jax.tree.map(taken, rows), Segments(q_starts, q_starts)
        if rows.firsts is not None:
            segments = Segments.beginning_at(rows.firsts | (jnp.arange(self.size) == q_starts[-1]))
        elif self.keys:
            kv_starts, *where, used = self._end_to_end(bin_, 0 * self.shared, self.keys)
            segments = Segments(
                q_starts, kv_starts, jnp.where(used, self.places(*where), self.size)
            )
        return rows, taken(targets), segments

    def _end_to_end(
        self, bin_: Int[Array, ""], skipped: _ByRow, size: int
    ) -> tuple[Int[Array, " batch+1"], Array, Array, Bool[Array, " size"]]:
        """Where the bin's rows begin, and each entry's row, its column and whether it is used."""
        counts = jnp.where(self.bins == bin_, self.lengths - skipped, 0)[self.order]
        starts = jnp.pad(jnp.cumsum(counts, dtype=jnp.int32), (1, 0))
        ranks, entries = sequence_of_rows(starts, size), jnp.arange(size, dtype=jnp.int32)
        rows = self.order[ranks]
        return starts, rows, entries - starts[ranks] + skipped[rows], entries < starts[-1]
