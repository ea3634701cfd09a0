"""The decode kernels' grid, and the split that a thread block finds at its place there.

The grid is (sequence, split, KV head, row tile). The rows are the queries that share a KV head,
`q_len * group` of them, so every key is read once for 64 rows. They fill the top of a wgmma; the
rows below hold leftovers that no result depends on. A split takes an equal part of the
sequence's real blocks, and the splits are then merged by their softmax denominators.

If the table has room for long sequences and the batch leaves each few splits, the grid's first
axis runs over the splits of `uneven_splits.py` instead. So it does in a cascade, where the rows of
a split may be those of several sequences, one below the other.

Under batch invariance, a sequence's thread blocks take the splits of `fixed_splits.py` in turn.

Values that are too wide for a warpgroup's registers are cut into parts. The last axis then has a
place for each part of each tile, so the thread blocks that read the same keys start together.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels.attention.mosaic.fixed_splits import SPLIT
from pallas_kernels.attention.mosaic.uneven_splits import Span, UnevenSplits
from pallas_kernels.attention.operands import AttentionConfig, PagedKV
from pallas_kernels.masks import first_visible
from pallas_kernels.mosaic import softmax
from pallas_kernels.mosaic.pages import (
    Blocks,
    Ref,
    Scalar,
    div,
    rem,
    split_range,
    top_rows,
)
from pallas_kernels.mosaic.softmax import ROWS, WIDEST, Softmax
from pallas_kernels.slots import usable_lens

BLOCK = 64
AXES = ("sequence", "split", "head", "tile")


class Work(NamedTuple):
    """A kernel's operands. `tree`, and the config's sinks and tables, have a value for each row."""

    q: Float[Array, "batch kv_heads tiles height d"]
    keys: PagedKV
    tree: list[Int[Array, "batch tiles rows"]]
    config: AttentionConfig


class Plan(NamedTuple):
    grid: tuple[int, int, int, int]
    q_len: int
    group: int
    blocks: Blocks
    out_dtype: Any
    writes_lse: bool
    whole_tiles: bool  # a split stores all its 64 rows as one output, and takes a place of its own
    value_parts: int
    fixed_splits: int = 0  # the most that a sequence can have, if it can have several
    alone: bool = False  # each thread block has a multiprocessor to itself, and much to do

    @property
    def launch_grid(self) -> tuple[int, ...]:
        return *self.grid[:3], self.grid[3] * self.value_parts

    @property
    def height(self) -> int:
        return min(self.q_len * self.group, ROWS)

    def out_types(
        self, height: int, value_size: int, uneven: UnevenSplits | None
    ) -> list[jax.ShapeDtypeStruct]:
        even = self.grid[0], self.fixed_splits or self.grid[1]
        outs = lses = *((len(uneven.spans),) if uneven else even), *self.grid[2:]
        if uneven and not self.whole_tiles:
            outs = (uneven.most_partials, *self.grid[2:])
        out = jax.ShapeDtypeStruct((*outs, height, value_size), self.out_dtype)
        return [out] + [jax.ShapeDtypeStruct((*lses, ROWS), jnp.float32)] * self.writes_lse


def value_parts(keys: PagedKV) -> int:
    """The latent kernel parts its values within a thread block."""
    return 1 if keys.v is None else pl.cdiv(keys.value_size, WIDEST)


def member_rows(q: Float[Array, "batch kv_heads tiles height d"]) -> int:
    """The rows of a wgmma that each member takes. A copy must start at a multiple of 128 bytes."""
    height, d = q.shape[3:]
    return height + bool(height * d * q.dtype.itemsize % 128)


def for_each_split(plan: Plan, work: Work, body: Callable[["Split"], None]) -> None:
    """Inside a kernel: runs this thread block's splits. A cascade may have more splits than the
    grid has places, and then they are dealt out in serpentine order."""
    if plan.fixed_splits:
        return _for_each_fixed_split(plan, work, body)
    if work.keys.splits is None:
        return body(Split(plan, work))
    spans, place, places = work.keys.splits.spans, lax.axis_index(AXES[0]), plan.grid[0]

    def span_of(lap: Scalar) -> tuple[Scalar, Scalar, Span]:
        index = lap * places + jnp.where(rem(lap, 2) == 0, place, places - 1 - place)
        return lap, index, _span(spans, index)

    def run(now: tuple[Scalar, Scalar, Span]) -> tuple[Scalar, Scalar, Span]:
        lap, index, span = now
        following = span_of(lap + 1)  # early, so that the split hides the lookup
        body(Split(plan, work, (index, span)))
        return following

    lax.while_loop(
        lambda now: (now[1] < spans.shape[0]) & (now[2].blocks > 0), run, span_of(jnp.int32(0))
    )


def _for_each_fixed_split(plan: Plan, work: Work, body: Callable[["Split"], None]) -> None:
    """An empty sequence has one too, which writes its zeros."""
    place, first, step = *map(lax.axis_index, AXES[:2]), plan.grid[1]
    kv_len = usable_lens(work.keys.lens[place], work.keys.table, plan.blocks.page_size)
    count = div(jnp.maximum(kv_len, 1) + (SPLIT - 1), SPLIT)

    @pl.loop(jnp.int32(0), div(count - first + (step - 1), step))
    def _(lap: Scalar) -> None:
        body(Split(plan, work, nth=first + lap * step))


def _span(spans: Ref, index: Scalar) -> Span:
    return Span(*(spans[jnp.minimum(index, spans.shape[0] - 1), i] for i in range(spans.shape[1])))


class Split:
    """Inside a kernel: `steps` blocks of keys, and the softmax of its members over them.

    Attributes:
        here: Where its LSE goes.
        value_part: Which part of the values' channels it takes.
    """

    def __init__(
        self,
        plan: Plan,
        work: Work,
        own: tuple[Scalar, Span] | None = None,
        nth: Scalar | None = None,
    ) -> None:
        self.plan, self.work, blocks, keys = plan, work, plan.blocks, work.keys
        place, even, self.head, self.tile = map(lax.axis_index, AXES)
        self.nth = even if nth is None else nth
        self.value_part: Scalar | int = 0
        if (parts := plan.value_parts) > 1:
            self.tile, self.value_part = div(self.tile, parts), rem(self.tile, parts)
        self.here: tuple[Scalar, ...] = place, self.nth, self.head, self.tile
        self.sequence, self.span, self.capacity = place, None, 1
        if keys.splits is not None:
            place, self.span = own or (place, _span(keys.splits.spans, place))
            self.sequence, self.capacity = self.span.lead, keys.splits.capacity
            self.here = place, self.head, self.tile
        kv_len = self.span.kv_len if self.span else keys.lens[self.sequence]
        self.kv_len = usable_lens(kv_len, keys.table, blocks.page_size)
        origin = blocks.align(first_visible(self.kv_len - plan.q_len, work.config.window_left))
        if work.config.batch_invariant:
            origin = div(origin, BLOCK) * BLOCK
        if plan.fixed_splits:
            first_block = self.nth * (SPLIT // BLOCK)
            self.steps = jnp.minimum(blocks.count(self.nth * SPLIT, self.kv_len), SPLIT // BLOCK)
        elif self.span is None:
            count = blocks.count(origin, self.kv_len)
            first_block, self.steps = split_range(count, self.nth, plan.grid[1])
        else:
            first_block, self.steps = self.span.first_block, self.span.blocks
        self.start = origin + first_block * BLOCK
        self.tree = [
            softmax.load_column(self._view(x, self.sequence, self.tile)) for x in work.tree
        ]
        self.scale, self.softmax_scale = work.config.score_scales()
        self.out_scale = work.config.scales()[1]

    def output(self, member: Scalar | int = 0) -> tuple[Scalar, ...]:
        """Where a member's output goes."""
        return (self.span.partial + member, self.head, self.tile) if self.span else self.here

    def fetch_queries(self, into: Ref, barrier: Ref, member: int = 0) -> None:
        """Any member but the first needs a height that is a multiple of 8."""
        top, sequence = top_rows(self.work.q.shape[3], self.tile), self.sequence
        if member:
            sequence += member
        queries = self._view(self.work.q, sequence, self.head, self.tile, top)
        plgpu.copy_gmem_to_smem(queries, into.at[pl.ds(member * top.size, top.size)], barrier)

    def locate(self, step: Scalar | int) -> list[tuple[Scalar, Scalar]]:
        table = self._view(self.work.keys.table, self.sequence)
        return self.plan.blocks.locate(table, self.start + step * BLOCK, self.kv_len)

    def live(self, step: Scalar) -> Scalar:
        """How many slots the sequence has from this block's first on."""
        return self.kv_len - (self.start + step * BLOCK)

    def begin(self) -> Softmax:
        """The first split takes the sinks."""
        if (sinks := self.work.config.sinks) is None:
            return Softmax.empty()
        absent = jnp.where(self.nth == 0, jnp.float32(0), jnp.float32(-jnp.inf))
        return Softmax.of_sinks(
            softmax.load_column(self._view(sinks, self.head, self.tile)) + absent
        )

    def modified(
        self, scores: Float[Array, "rows block"], step: Scalar
    ) -> Float[Array, "rows block"]:
        if (score_mod := self.work.config.score_mod) is None:
            return scores
        lead, first = self.live(step) - self.plan.q_len, self.start + step * BLOCK
        query, key = softmax.slots_of(scores, lead, self.plan.group, self.tile * ROWS)
        if self.tree:
            query = lax.broadcast_in_dim(self.tree[0], scores.shape, [0]) + lead
            key = self._at_depths(key, lead)
        query, key, entry = query + first, key + first, self.head
        if selection := self.work.keys.selection:
            own, last = self._view(selection.slots, self.sequence), self.kv_len - 1
            query = jnp.full(scores.shape, own[div(last, BLOCK), rem(last, BLOCK)])
            key = softmax.load_row(own.at[div(first, BLOCK)], scores.shape)
            entry = self.sequence

        def read(table: Ref) -> Array:
            column = softmax.load_column(self._view(table, entry, self.tile))
            return lax.broadcast_in_dim(column, scores.shape, [0])

        return score_mod(scores, self.scale, query, key, read)[0]

    def _at_depths(self, key: Int[Array, "rows block"], lead: Scalar) -> Int[Array, "rows block"]:
        """Moves each of a tree's tokens in this block to its depth."""

        def move(token: Scalar, moved: Array) -> Array:
            row = token * self.plan.group
            depth = self.work.tree[0][self.sequence, div(row, ROWS), rem(row, ROWS)]
            return jnp.where(key == lead + token, lead + depth, moved)

        return lax.fori_loop(jnp.int32(0), jnp.minimum(BLOCK - lead, self.plan.q_len), move, key)

    def masked(
        self, scores: Float[Array, "rows block"], step: Scalar
    ) -> Float[Array, "rows block"]:
        config, lead = self.work.config, self.live(step) - self.plan.q_len
        if self.tree:
            return softmax.mask_tree(scores, lead, config.window_left, *self.tree)
        if not config.causal:
            return softmax.mask_from(scores, self.live(step))
        return softmax.mask(scores, lead, config.window_left, self.plan.group, self.tile * ROWS)

    @staticmethod
    def _view(ref: Ref, *index: Scalar | pl.Slice) -> Ref:
        return ref.at[index]
