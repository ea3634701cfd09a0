"""The tokens of one step, packed end to end, and where each belongs in the cache."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import flax.struct
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxllm.kv_cache.groups import GroupTable
from jaxllm.sparse.policy import Policy
from pallas_kernels.kv_cache import sequence_of_rows


@flax.struct.dataclass
class SparseStep:
    """What a sparse policy does in one step.

    Attributes:
        decodes: How many leading sequences decode one token each, and so select what they
            read. None if the step is all dense.
        width: The entries of the page table that those sequences can use.
        buffer_index: The query buffer in which each sequence leaves its last queries, or -1.
        skipped: How far each sequence's positions have run ahead of its count of tokens.
    """

    policy: Policy = flax.struct.field(pytree_node=False)
    decodes: Int[Array, ""] | None = None
    width: int | None = flax.struct.field(pytree_node=False, default=None)
    buffer_index: Int[Array, " batch"] | None = None
    skipped: Int[Array, " batch"] | int = 0


@flax.struct.dataclass
class Batch:
    """Rows `q_starts[b]:q_starts[b + 1]` are the newest tokens of sequence `b`.

    A step has one for each cache group, and they differ in `kv_lens` and `page_table` alone.

    RoPE follows a token's position, and its slot is its place in the cache. The two
    counts are kept apart, since a cache need not hold every token that it has seen.
    """

    tokens: Int[Array, " tokens"] | Float[Array, "tokens hidden"]  # or their embeddings
    q_starts: Int[Array, " batch+1"]
    kv_lens: Int[Array, " batch"]  # slots in use after this step
    next_positions: Int[Array, " batch"]  # the position that follows this step
    prompt_lens: Int[Array, " batch"]  # for the kinds of RoPE that follow a length
    page_table: Int[Array, "batch width"]
    decode_only: bool = flax.struct.field(pytree_node=False)  # each has the same few rows
    sparse: SparseStep | None = None
    tree: Bool[Array, "nodes nodes"] | None = None  # what those rows see, if they are no chain
    given_positions: Int[Array, " tokens"] | None = None  # by the caller

    @property
    def nodes(self) -> int:
        """The rows of each sequence, in a batch that only decodes."""
        return len(self.tokens) // len(self.kv_lens) if self.decode_only else 1

    @property
    def sequences(self) -> Int[Array, " tokens"]:
        """Each row's sequence. Padding counts as the last one's."""
        if self.decode_only:
            return self._rows // self.nodes
        return sequence_of_rows(self.q_starts, len(self.tokens))

    @property
    def last_rows(self) -> Int[Array, " batch"]:
        """A sequence without tokens gets the last row of the one before it."""
        return self._rows if self.decode_only else jnp.maximum(self.q_starts[1:] - 1, 0)

    @property
    def positions(self) -> Int[Array, " tokens"]:
        if self.given_positions is not None:
            return self.given_positions
        if self.tree is not None:
            return ((self.next_positions - self.nodes - 1)[:, None] + self.tree.sum(axis=1)).ravel()
        return self._counting_back_from(self.next_positions)

    def slot_mapping(self, page_size: int) -> Int[Array, " tokens"]:
        """Each token's place in the pools, as `page * page_size + row`. Padding gets -1."""
        slots = self._counting_back_from(self.kv_lens)
        pages = self.page_table[self.sequences, slots // page_size]
        return jnp.where(self._real, pages * page_size + slots % page_size, -1)

    def query_buffer_mapping(self, size: int) -> Int[Array, " tokens"]:
        """Each token's place in query buffers of this size, as `buffer * size + row`, or -1."""
        assert self.sparse and self.sparse.buffer_index is not None
        ends = self.next_positions - self.sparse.skipped
        indices, buffers = self._counting_back_from(ends), self.sparse.buffer_index[self.sequences]
        kept = self._real & (buffers >= 0) & (indices >= ends[self.sequences] - size)
        return jnp.where(kept, buffers * size + indices % size, -1)

    def for_groups(self, tables: Sequence[GroupTable]) -> tuple[Self, ...]:
        return tuple(dataclasses.replace(self, **table._asdict()) for table in tables)

    @property
    def _rows(self) -> Int[Array, " tokens"]:
        return jnp.arange(len(self.tokens), dtype=jnp.int32)

    @property
    def _real(self) -> Bool[Array, " tokens"]:
        """Which rows are written anywhere. The others are padding: those past the last sequence,
        and those of a sequence without keys, such as one that ended after it was scheduled."""
        has_keys = self.kv_lens > 0
        if self.decode_only:
            return has_keys.repeat(self.nodes)
        return has_keys[self.sequences] & (self._rows < self.q_starts[-1])

    def _counting_back_from(self, ends: Int[Array, " batch"]) -> Int[Array, " tokens"]:
        if self.decode_only:
            return (ends[:, None] + np.arange(-self.nodes, 0, dtype=np.int32)).ravel()
        return (ends - self.q_starts[1:])[self.sequences] + self._rows


class NextSlots(NamedTuple):
    """Where each sequence's next token goes: after the slots in use, in every cache group."""

    positions: Int[Array, " batch"]
    tables: tuple[GroupTable, ...]
    active: Bool[Array, " batch"]  # the other sequences take no token, and read nothing
    sparse: SparseStep | None

    def after(self, count: Int[Array, ""]) -> Self:
        tables = tuple(table._replace(kv_lens=table.kv_lens + count) for table in self.tables)
        return self._replace(positions=self.positions + count, tables=tables)

    def extended(self, nodes: int) -> list[GroupTable]:
        """The tables once each active sequence has taken this many tokens."""
        return [
            t._replace(kv_lens=jnp.where(self.active, t.kv_lens + nodes, 0)) for t in self.tables
        ]

    def batches(
        self,
        tokens: Int[Array, "batch nodes"],
        parents: Int[Array | np.ndarray, " nodes"] | None = None,
    ) -> tuple[Batch, ...]:
        """The step that appends a chain, or a tree, to every sequence."""
        batch, nodes = tokens.shape
        tables = self.extended(nodes)
        return Batch(
            tokens=tokens.ravel(),
            q_starts=jnp.arange(batch + 1, dtype=jnp.int32) * nodes,
            next_positions=self.positions + nodes,
            prompt_lens=self.positions,
            decode_only=True,
            sparse=self.sparse,
            tree=None if parents is None else ancestry(parents),
            **tables[0]._asdict(),
        ).for_groups(tables)


def ancestry(parents: Int[Array | np.ndarray, " nodes"]) -> Bool[Array, "nodes nodes"]:
    """Whether node j lies on the path to node i. Each round doubles the distance covered."""
    nodes = jnp.arange(len(parents))
    found = (nodes == nodes[:, None]) | (nodes == parents[:, None])
    for _ in range(len(parents).bit_length()):
        found = (found[:, :, None] & found).any(axis=1)
    return found
