"""The tokens of one step, packed end to end, and where each belongs in the cache."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self

import flax.struct
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels.kv_cache import sequence_of_rows


class GroupTable(NamedTuple):
    """Where the layers of one cache group hold each sequence."""

    page_table: Int[Array, "batch width"]
    kv_lens: Int[Array, " batch"]


@flax.struct.dataclass
class Sequences:
    """Where each sequence of a batch stands in the cache.

    RoPE follows a token's position, and its slot is its place in the cache. The two counts are
    kept apart, since a cache need not hold every token that it has seen.

    Attributes:
        tables: One for each cache group.
        positions: That of the next token.
        num_tokens: How many it has seen. That is its position, unless a caller gave others.
        active: The others read nothing and write nowhere.
        query_buffer: In which it leaves its last queries for an eviction, or -1. None if none does.
        decode_width: The entries of the page tables that a policy's layers need to decode.
        decode_slots: The most that a sequence which decodes has, if that is known.
        cascade: Whether neighbours may share pages.
    """

    tables: tuple[GroupTable, ...]
    positions: Int[Array, " batch"]
    num_tokens: Int[Array, " batch"]
    active: Bool[Array, " batch"]
    query_buffer: Int[Array, " batch"] | None
    decode_width: int | None = flax.struct.field(pytree_node=False, default=None)
    decode_slots: int | None = flax.struct.field(pytree_node=False, default=None)
    cascade: bool = flax.struct.field(pytree_node=False, default=False)

    def advanced(self, counts: Int[Array, "*#batch"] | int) -> Self:
        """After this many more tokens. An inactive sequence is then left without keys."""
        tables = (
            table._replace(kv_lens=jnp.where(self.active, table.kv_lens + counts, 0))
            for table in self.tables
        )
        return dataclasses.replace(
            self,
            tables=tuple(tables),
            positions=self.positions + counts,
            num_tokens=self.num_tokens + counts,
        )


@flax.struct.dataclass
class Batch:
    """Rows `q_starts[b]:q_starts[b + 1]` are the newest tokens of sequence `b`.

    Attributes:
        sequences: As they stand after this step.
        prompt_lens: For the kinds of RoPE that follow a length.
        decode_only: Whether every sequence has the same few rows.
        tree: What those rows see of each other, if they are no chain.
        decodes: In a batch with prompts, the sequences that decode one token, if any can.
        has_drafts: Whether some of these rows may be taken back.
        snapshots: For each sequence a slot, or -1, that gets a copy of its recurrent states, and
            after how many of these rows.
    """

    tokens: Int[Array, " tokens"] | Float[Array, "tokens hidden"]  # or their embeddings
    positions: Int[Array, " tokens"]
    q_starts: Int[Array, " batch+1"]
    sequences: Sequences
    prompt_lens: Int[Array, " batch"]
    decode_only: bool = flax.struct.field(pytree_node=False)
    tree: Bool[Array, "nodes nodes"] | None = None
    decodes: Bool[Array, " batch"] | None = None
    has_drafts: bool = flax.struct.field(pytree_node=False, default=False)
    snapshots: Int[Array | np.ndarray, "2 batch"] | None = None

    @classmethod
    def decode(
        cls,
        sequences: Sequences,
        tokens: Int[Array, "batch nodes"],
        parents: Int[Array | np.ndarray, " nodes"] | None = None,
    ) -> Self:
        """Appends a chain, or a tree, to every sequence."""
        count, nodes = tokens.shape
        tree = None if parents is None else ancestry(parents)
        depths = np.arange(nodes, dtype=np.int32) if tree is None else tree.sum(axis=1) - 1
        return cls(
            tokens=tokens.ravel(),
            positions=(sequences.positions[:, None] + depths).ravel(),
            q_starts=jnp.arange(count + 1, dtype=jnp.int32) * nodes,
            sequences=sequences.advanced(nodes),
            prompt_lens=sequences.positions,
            decode_only=True,
            tree=tree,
            has_drafts=nodes > 1,
        )

    @classmethod
    def prefill(
        cls,
        sequences: Sequences,
        counts: Int[Array, " batch"],
        size: int,
        read: Callable[[Int[Array, " tokens"], Int[Array, " tokens"]], Array],
        prompt_lens: Int[Array, " batch"],
    ) -> Self:
        """Packs the next `counts` tokens of each sequence into `size` rows.

        `read(b, i)` gives the i-th of sequence b's. It is asked for padding too, out of its range.
        """
        q_starts = jnp.pad(jnp.cumsum(counts, dtype=jnp.int32), (1, 0))
        owners = sequence_of_rows(q_starts, size)
        offsets = jnp.arange(size, dtype=jnp.int32) - q_starts[owners]
        tokens = read(owners, offsets)
        padding = jnp.expand_dims(offsets >= counts[owners], range(1, tokens.ndim))
        return cls(
            tokens=jnp.where(padding, 0, tokens),
            positions=sequences.positions[owners] + offsets,
            q_starts=q_starts,
            sequences=sequences.advanced(counts),
            prompt_lens=prompt_lens,
            decode_only=False,
        )

    def of_group(self, index: int) -> Self:
        """The batch as the layers of one cache group see it."""
        tables = self.sequences.tables[index : index + 1]
        return dataclasses.replace(
            self, sequences=dataclasses.replace(self.sequences, tables=tables)
        )

    @property
    def table(self) -> GroupTable:
        return self.sequences.tables[0]

    def decode_table(self, page_size: int) -> Int[Array, "batch width"]:
        """A narrow table tells the decode kernel that it need not look out for long sequences."""
        slots = self.sequences.decode_slots
        return self.table.page_table[:, : slots and -(-slots // page_size)]

    @property
    def nodes(self) -> int:
        """The rows of each sequence, in a batch that only decodes."""
        return len(self.tokens) // len(self.prompt_lens) if self.decode_only else 1

    @property
    def owners(self) -> Int[Array, " tokens"]:
        """Each row's sequence. Padding counts as the last one's."""
        if self.decode_only:
            return self._rows // self.nodes
        return sequence_of_rows(self.q_starts, len(self.tokens))

    @property
    def last_rows(self) -> Int[Array, " batch"]:
        """A sequence without tokens gets the last row of the one before it."""
        return jnp.maximum(self.q_starts[1:] - 1, 0)

    def slot_mapping(self, page_size: int) -> Int[Array, " tokens"]:
        """Each token's place in the pools, as `page * page_size + row`, or -1."""
        slots = self.counting_back_from(self.table.kv_lens)
        pages = self.table.page_table[self.owners, slots // page_size]
        return jnp.where(self._real, pages * page_size + slots % page_size, -1)

    def query_buffer_mapping(self, size: int) -> Int[Array, " tokens"]:
        """Each token's place in query buffers of this size, as `buffer * size + row`, or -1."""
        assert self.sequences.query_buffer is not None
        ends, buffers = self.sequences.num_tokens, self.sequences.query_buffer[self.owners]
        indices = self.counting_back_from(ends)
        kept = self._real & (buffers >= 0) & (indices >= ends[self.owners] - size)
        return jnp.where(kept, buffers * size + indices % size, -1)

    def counting_back_from(self, ends: Int[Array, " batch"]) -> Int[Array, " tokens"]:
        """Numbers each sequence's rows so that the next one would be `ends[b]`."""
        if self.decode_only:
            return (ends[:, None] + np.arange(-self.nodes, 0, dtype=np.int32)).ravel()
        return (ends - self.q_starts[1:])[self.owners] + self._rows

    @property
    def _rows(self) -> Int[Array, " tokens"]:
        return jnp.arange(len(self.tokens), dtype=jnp.int32)

    @property
    def _real(self) -> Bool[Array, " tokens"]:
        """Which rows are written anywhere. The others lie past the last sequence, or belong to an
        inactive one, such as a request that ended after it was scheduled."""
        if self.decode_only:
            return self.sequences.active.repeat(self.nodes)
        return self.sequences.active[self.owners] & (self._rows < self.q_starts[-1])


def ancestry(parents: Int[Array | np.ndarray, " nodes"]) -> Bool[Array, "nodes nodes"]:
    """Whether node j lies on the path to node i. Each round doubles the distance covered."""
    nodes = jnp.arange(len(parents))
    found = (nodes == nodes[:, None]) | (nodes == parents[:, None])
    for _ in range(len(parents).bit_length()):
        found = (found[:, :, None] & found).any(axis=1)
    return found
