"""What the decode kernels share: their grid, their rows, and the merging of their splits.

The grid is (sequence, split, KV head, row tile). The rows are the queries that share a KV head,
`q_len * group` of them, so every key is read once for 64 rows. They fill the top of a wgmma; the
rows below hold leftovers that no result depends on. A split takes an equal part of the
sequence's real blocks, and the splits are then merged by their softmax denominators.

If the table has room for long sequences and the batch leaves each few splits, the grid's first
axis runs over the splits of `uneven_splits.py` instead. So it does in a cascade, where the rows of
a split may be those of several sequences, one below the other.
"""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels.attention.merge import merge
from pallas_kernels.attention.mosaic import prefixes, uneven_splits
from pallas_kernels.attention.mosaic.merge import (
    can_merge,
    merge_splits,
    merge_uneven_splits,
    mergeable_height,
)
from pallas_kernels.attention.mosaic.score_mod import for_kernel
from pallas_kernels.attention.mosaic.uneven_splits import Span, UnevenSplits
from pallas_kernels.attention.operands import Attended, AttentionConfig, PagedKV, as_operand
from pallas_kernels.masks import Tree, first_visible
from pallas_kernels.mosaic import softmax
from pallas_kernels.mosaic.launch import split_count
from pallas_kernels.mosaic.pages import (
    TILE_ROWS,
    Blocks,
    Ref,
    Scalar,
    rem,
    row_tiles,
    split_range,
    top_rows,
)
from pallas_kernels.mosaic.softmax import ROWS, Softmax
from pallas_kernels.slots import usable_lens

BLOCK = 64
FEWEST_BLOCKS = 2  # that a split of the longest possible sequence takes
LONG = 4096  # up to this many slots, waiting for a sequence costs little more than a merge
ENOUGH_SPLITS = 8  # of each sequence, with which a long one holds nothing up
MOST_SEQUENCES = 2**15  # of one launch, since CUDA limits that axis of the grid to 65,535
MOST_IN_A_CASCADE = 2048  # since its plan compares all pairs
AXES = ("sequence", "split", "head", "tile")


class Work(NamedTuple):
    """A kernel's operands. `tree`, and the config's sinks and slopes, have a value for each row."""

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

    @property
    def height(self) -> int:
        return min(self.q_len * self.group, ROWS)

    def out_types(
        self, height: int, value_size: int, uneven: UnevenSplits | None
    ) -> list[jax.ShapeDtypeStruct]:
        outs = lses = (len(uneven.spans), *self.grid[2:]) if uneven else self.grid
        if uneven and not self.whole_tiles:
            outs = (uneven.most_partials, *self.grid[2:])
        out = jax.ShapeDtypeStruct((*outs, height, value_size), self.out_dtype)
        return [out] + [jax.ShapeDtypeStruct((*lses, ROWS), jnp.float32)] * self.writes_lse


def decode_in_splits(
    launch: Callable[[Plan, Work], list[Array]],
    q: Float[Array, "batch q_len q_heads d"],
    keys: PagedKV,
    tree: Tree | None,
    config: AttentionConfig,
    resident: int,
    splits: int | None,
    interpret: bool,
) -> Attended:
    """`launch` runs a kernel of which `resident` thread blocks fit in a multiprocessor."""
    if len(q) > MOST_SEQUENCES:
        halves = []
        for half in (slice(len(q) // 2), slice(len(q) // 2, None)):
            inputs = q[half], keys.of(half), jax.tree.map(operator.itemgetter(half), tree)
            halves.append(decode_in_splits(launch, *inputs, config, resident, splits, interpret))
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), *halves)
    lens, keys = keys.lens.astype(jnp.int32), keys.as_pools()
    (batch, q_len, q_heads, _), kv_heads, rows = q.shape, keys.heads, _rows(q, keys)
    group, tiles = q_heads // kv_heads, rows.shape[2]
    if keys.splits and (len(keys.splits.parts), keys.splits.capacity) != (
        batch,
        ROWS // member_rows(rows),
    ):
        raise ValueError(f"the plan was made for queries of another shape than {q.shape}")
    splits, uneven = (splits, None) if splits else _splits(keys, q_len, tiles, config, resident)
    merges, whole_tiles = splits > 1 or uneven is not None, keys.v is None
    places = (
        batch if uneven is None else len(uneven.spans) if whole_tiles else batch + uneven.at_once
    )
    plan = Plan(
        grid=(places, splits, kv_heads, tiles),
        q_len=q_len,
        group=group,
        blocks=_blocks(keys),
        out_dtype=jnp.float32 if merges else config.out_dtype,
        writes_lse=merges or config.return_lse,
        whole_tiles=whole_tiles,
    )

    def by_row(of_heads: Array) -> Array:
        return _columns(jnp.tile(of_heads.reshape(kv_heads, group), q_len))

    sinks, slopes = jax.tree.map(by_row, (config.sinks, config.alibi_slopes))
    config = for_kernel(config, q_heads, by_row)
    work = Work(
        rows,
        # `Split` bounds the lengths, which saves XLA a kernel.
        dataclasses.replace(keys, lens=lens, splits=uneven),
        [] if tree is None else _tree_columns(tree, group),
        dataclasses.replace(config, sinks=None if uneven else sinks, alibi_slopes=slopes),
    )
    out, *lse = launch(plan, work)

    height, size, dtype = plan.height, keys.value_size, config.out_dtype
    if uneven:
        sizes, wanted = (
            (mergeable_height(height, size), member_rows(rows)),
            (dtype, config.return_lse),
        )
        merged = merge_uneven_splits(
            out, lse[0], uneven, sinks, *sizes, whole_tiles, *wanted, interpret
        )
        out, *lse = (x[:, :, :, :height] for x in merged)
    elif merges and not config.return_lse and can_merge(splits, height, size):
        out = merge_splits(out, lse[0], height, dtype, interpret)
    else:
        out, *lse = (x[:, :, :, :, :height] for x in (out, *lse))
        if merges:
            out, lse[0] = merge(out, lse[0], axis=1)

    def like_q(x: Array, *size: int) -> Array:
        x = x.reshape(batch, kv_heads, tiles * height, *size)[:, :, : q_len * group]
        x = x.reshape(batch, kv_heads, q_len, group, *size).swapaxes(1, 2)
        return x.reshape(batch, q_len, q_heads, *size)

    return like_q(out.astype(dtype), size), like_q(lse[0]) if config.return_lse else None


def cascade_splits(
    q: Float[Array, "batch q_len q_heads d"], keys: PagedKV, resident: int
) -> UnevenSplits | None:
    """None if no two sequences can share a split."""
    keys = keys.as_pools()
    (batch, q_len), capacity = q.shape[:2], ROWS // member_rows(_rows(q, keys))
    copies_align = keys.v is not None or member_rows(_rows(q, keys)) % TILE_ROWS == 0
    if capacity < 2 or not copies_align or not 2 <= batch <= MOST_IN_A_CASCADE:
        return None
    slots = keys.table.shape[1] * keys.page_size
    before_queries = jnp.where(keys.lens > 0, jnp.maximum(keys.lens - q_len, 0), slots)
    common = prefixes.common_slots(keys.table, before_queries, keys.page_size) // BLOCK
    segments = prefixes.segments(pl.cdiv(keys.lens, jnp.int32(BLOCK)), common, capacity)
    at_once = split_count(keys.heads, batch * uneven_splits.MOST, resident)
    return uneven_splits.cut(segments, keys.lens, at_once, capacity)


def _splits(
    keys: PagedKV, q_len: int, tiles: int, config: AttentionConfig, resident: int
) -> tuple[int, UnevenSplits | None]:
    """The number of even splits of each sequence, or else the uneven ones."""
    # A window, a slope or a score_mod would treat the same key differently for each member.
    if keys.splits and config.window_left < 0 and not config.follows_slots:
        return 1, keys.splits
    batch, slots, blocks = len(keys.lens), keys.table.shape[1] * keys.page_size, _blocks(keys)
    # Tiny pages need many copies for each block, so even one block is worth a split.
    fewest = FEWEST_BLOCKS if blocks.tiled else 1
    splits = split_count(batch * keys.heads * tiles, slots // (fewest * BLOCK), resident)
    at_once = split_count(keys.heads * tiles, batch * uneven_splits.MOST, resident)
    may_be_long = slots > LONG and not 0 <= config.window_left < LONG
    if not may_be_long or splits >= min(at_once, ENOUGH_SPLITS):
        return splits, None
    origins = blocks.align(first_visible(keys.lens - q_len, config.window_left))
    segments = prefixes.segments(blocks.count(origins, keys.lens), None, capacity=1)
    return 1, uneven_splits.cut(segments, keys.lens, at_once, capacity=1)


def _blocks(keys: PagedKV) -> Blocks:
    """Shorter copies read less past a sequence's ends. They pay where reading sets the pace."""
    run = BLOCK // 2 if keys.v is not None and keys.k.dtype.itemsize == 2 else BLOCK
    return Blocks(BLOCK, keys.page_size, keys.pages, keys.layout, run)


def _rows(
    q: Float[Array, "batch q_len q_heads d"], keys: PagedKV
) -> Float[Array, "batch kv_heads tiles height d"]:
    batch, q_len, _, d = q.shape
    rows = as_operand(q, keys.k).reshape(batch, q_len, keys.heads, -1, d).swapaxes(1, 2)
    return row_tiles(rows.reshape(batch, keys.heads, -1, d))


def member_rows(q: Float[Array, "batch kv_heads tiles height d"]) -> int:
    """The rows of a wgmma that each member takes. A copy must start at a multiple of 128 bytes."""
    height, d = q.shape[3:]
    return height + bool(height * d * q.dtype.itemsize % 128)


def _columns(values: Array) -> Array:
    """`[n, rows]` as `[n, tiles, 64]`."""
    return jnp.pad(values, ((0, 0), (0, -values.shape[1] % ROWS))).reshape(len(values), -1, ROWS)


def _tree_columns(tree: Tree, group: int) -> list[Int[Array, "batch tiles rows"]]:
    """For each row, its token's depth, and then its line of the mask in words of 32 bits."""
    batch, q_len = tree.depths.shape
    bits = jnp.pad(tree.mask, ((0, 0), (0, 0), (0, -q_len % 32))).reshape(batch, q_len, -1, 32)
    words = (bits.astype(jnp.int32) << jnp.arange(32, dtype=jnp.int32)).sum(3, jnp.int32)
    return [_columns(x.repeat(group, axis=1)) for x in (tree.depths, *jnp.unstack(words, axis=2))]


def for_each_split(plan: Plan, work: Work, body: Callable[["Split"], None]) -> None:
    """Inside a kernel: runs this thread block's splits. A cascade may have more splits than the
    grid has places, and then they are dealt out in serpentine order."""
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


def _span(spans: Ref, index: Scalar) -> Span:
    return Span(*(spans[jnp.minimum(index, spans.shape[0] - 1), i] for i in range(spans.shape[1])))


class Split:
    """Inside a kernel: `steps` blocks of keys, and the softmax of its members over them.

    Attributes:
        here: Where its LSE goes.
    """

    def __init__(self, plan: Plan, work: Work, own: tuple[Scalar, Span] | None = None) -> None:
        self.plan, self.work, blocks, keys = plan, work, plan.blocks, work.keys
        self.here = place, self.nth, self.head, self.tile = tuple(map(lax.axis_index, AXES))
        self.sequence, self.span, self.capacity = place, None, 1
        if keys.splits is not None:
            place, self.span = own or (place, _span(keys.splits.spans, place))
            self.sequence, self.capacity = self.span.lead, keys.splits.capacity
            self.here = place, self.head, self.tile
        kv_len = self.span.kv_len if self.span else keys.lens[self.sequence]
        self.kv_len = usable_lens(kv_len, keys.table, blocks.page_size)
        origin = blocks.align(first_visible(self.kv_len - plan.q_len, work.config.window_left))
        if self.span is None:
            count = blocks.count(origin, self.kv_len)
            first_block, self.steps = split_range(count, self.nth, plan.grid[1])
        else:
            first_block, self.steps = self.span.first_block, self.span.blocks
        self.start = origin + first_block * BLOCK
        self.tree = [
            softmax.load_column(self._view(x, self.sequence, self.tile)) for x in work.tree
        ]
        self.scale, self.out_scale = work.config.scales()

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

    def biased(
        self, scores: Float[Array, "rows block"], step: Scalar
    ) -> Float[Array, "rows block"]:
        """The scores are not yet scaled, so the slopes are divided by the scale."""
        config, lead = self.work.config, self.live(step) - self.plan.q_len
        rows = self.plan.group, self.tile * ROWS

        def column(table: Ref) -> Array:
            return softmax.load_column(self._view(table, self.head, self.tile))

        scores = softmax.soft_capped(scores, config.logits_soft_cap, self.scale)
        if config.alibi_slopes is not None:
            slopes = column(config.alibi_slopes) / self.scale
            scores = softmax.with_alibi(scores, slopes, lead, *rows)
        if config.score_mod is not None:
            slots = (x + self.start + step * BLOCK for x in softmax.slots_of(scores, lead, *rows))
            shape = scores.shape
            scores = config.score_mod(
                scores, self.scale, slots, lambda x: lax.broadcast_in_dim(column(x), shape, [0])
            )
        return scores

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
