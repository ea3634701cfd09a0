"""What the decode kernels share: their grid, their rows, and the merging of their splits.

The grid is (sequence, split, KV head, row tile). The rows are the queries that share a KV head,
`q_len * group` of them, so every key is read once for 64 rows. They fill the top of a wgmma; the
rows below hold leftovers that no result depends on. A split takes an equal part of the
sequence's real blocks, and the splits are then merged by their softmax denominators.

If the table has room for long sequences and the batch leaves each few splits, the grid's first
axis runs over the splits of `uneven_splits.py` instead.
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
from pallas_kernels.attention.mosaic import uneven_splits
from pallas_kernels.attention.mosaic.merge import can_merge, merge_splits
from pallas_kernels.attention.operands import Attended, AttentionConfig, PagedKV, as_operand
from pallas_kernels.masks import Tree, first_visible
from pallas_kernels.mosaic import softmax
from pallas_kernels.mosaic.launch import split_count
from pallas_kernels.mosaic.pages import Blocks, Ref, Scalar, row_tiles, split_range, top_rows
from pallas_kernels.mosaic.softmax import ROWS, Softmax
from pallas_kernels.slots import usable_lens

BLOCK = 64
FEWEST_BLOCKS = 2  # that a split of the longest possible sequence takes
LONG = 4096  # up to this many slots, waiting for a sequence costs little more than a merge
MOST_SEQUENCES = 2**15  # of one launch, since CUDA limits that axis of the grid to 65,535
AXES = ("sequence", "split", "head", "tile")


class Work(NamedTuple):
    """A kernel's operands. `tree`, and the config's sinks and slopes, have a value for each row."""

    q: Float[Array, "batch kv_heads tiles height d"]
    keys: PagedKV
    tree: list[Int[Array, "batch tiles rows"]]
    config: AttentionConfig
    spans: Int[Array, "splits 3"] | None


class Plan(NamedTuple):
    grid: tuple[int, int, int, int]
    q_len: int
    group: int
    blocks: Blocks
    out_dtype: Any
    writes_lse: bool

    @property
    def height(self) -> int:
        return min(self.q_len * self.group, ROWS)

    def out_types(self, height: int, value_size: int) -> list[jax.ShapeDtypeStruct]:
        out = jax.ShapeDtypeStruct((*self.grid, height, value_size), self.out_dtype)
        return [out] + [jax.ShapeDtypeStruct((*self.grid, ROWS), jnp.float32)] * self.writes_lse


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
    (batch, q_len, q_heads, d), kv_heads = q.shape, keys.heads
    group = q_heads // kv_heads
    tiles = pl.cdiv(q_len * group, ROWS)
    # Shorter copies read less past a sequence's ends. They pay where reading alone sets the pace.
    run = BLOCK // 2 if keys.v is not None and keys.k.dtype.itemsize == 2 else BLOCK
    blocks, spans, places = Blocks(BLOCK, keys.page_size, keys.pages, keys.layout, run), None, None
    if splits is None:
        slots = keys.table.shape[1] * keys.page_size
        # Tiny pages need many copies for each block, so even one block is worth a split.
        fewest = FEWEST_BLOCKS if blocks.tiled else 1
        splits = split_count(batch * kv_heads * tiles, slots // (fewest * BLOCK), resident)
        at_once = split_count(kv_heads * tiles, batch * uneven_splits.MOST, resident)
        may_be_long = slots > LONG and not 0 <= config.window_left < LONG
        if may_be_long and splits < min(at_once, uneven_splits.MOST):
            origins = blocks.align(first_visible(keys.lens - q_len, config.window_left))
            (spans, places), splits = (
                uneven_splits.cut(blocks.count(origins, keys.lens), at_once),
                1,
            )
    merges = splits > 1 or places is not None

    rows = as_operand(q, keys.k).reshape(batch, q_len, kv_heads, group, d).swapaxes(1, 2)
    rows = row_tiles(rows.reshape(batch, kv_heads, q_len * group, d))
    sinks, slopes = jax.tree.map(
        lambda x: _columns(jnp.tile(x.reshape(kv_heads, group), q_len)),
        (config.sinks, config.alibi_slopes),
    )
    config = dataclasses.replace(config, sinks=sinks, alibi_slopes=slopes)
    plan = Plan(
        grid=(batch if spans is None else len(spans), splits, kv_heads, tiles),
        q_len=q_len,
        group=group,
        blocks=blocks,
        out_dtype=jnp.float32 if merges else config.out_dtype,
        writes_lse=merges or config.return_lse,
    )
    keys = dataclasses.replace(keys, lens=lens)  # `Split` bounds them, which saves XLA a kernel
    work = Work(rows, keys, [] if tree is None else _tree_columns(tree, group), config, spans)
    out, *lse = launch(plan, work)
    if splits > 1 and not config.return_lse and can_merge(splits, plan.height, keys.value_size):
        out = merge_splits(out, lse[0], plan.height, config.out_dtype, interpret)
    else:
        out, *lse = (x[:, :, :, :, : plan.height] for x in (out, *lse))
        if places is not None:
            out, lse[0] = (x.at[places, 0].get(mode="promise_in_bounds") for x in (out, lse[0]))
        if merges:
            out, lse[0] = merge(out, lse[0], axis=1)

    def like_q(x: Array, *size: int) -> Array:
        x = x.reshape(batch, kv_heads, tiles * plan.height, *size)[:, :, : q_len * group]
        x = x.reshape(batch, kv_heads, q_len, group, *size).swapaxes(1, 2)
        return x.reshape(batch, q_len, q_heads, *size)

    out = like_q(out.astype(config.out_dtype), keys.value_size)
    return out, like_q(lse[0]) if config.return_lse else None


def _columns(values: Array) -> Array:
    """`[n, rows]` as `[n, tiles, 64]`."""
    return jnp.pad(values, ((0, 0), (0, -values.shape[1] % ROWS))).reshape(len(values), -1, ROWS)


def _tree_columns(tree: Tree, group: int) -> list[Int[Array, "batch tiles rows"]]:
    """For each row, its token's depth, and then its line of the mask in words of 32 bits."""
    batch, q_len = tree.depths.shape
    bits = jnp.pad(tree.mask, ((0, 0), (0, 0), (0, -q_len % 32))).reshape(batch, q_len, -1, 32)
    words = (bits.astype(jnp.int32) << jnp.arange(32, dtype=jnp.int32)).sum(3, jnp.int32)
    return [_columns(x.repeat(group, axis=1)) for x in (tree.depths, *jnp.unstack(words, axis=2))]


class Split:
    """Inside a kernel: this block's `steps` blocks of keys, and the softmax over them."""

    def __init__(self, plan: Plan, work: Work) -> None:
        self.plan, self.work, blocks = plan, work, plan.blocks
        self.here = self.sequence, index, self.head, self.tile = tuple(map(lax.axis_index, AXES))
        if work.spans is not None:
            self.sequence, first_block, self.steps = (work.spans[self.here[0], i] for i in range(3))
        self.kv_len = usable_lens(work.keys.lens[self.sequence], work.keys.table, blocks.page_size)
        self.first_query = self.kv_len - plan.q_len
        origin = blocks.align(first_visible(self.first_query, work.config.window_left))
        if work.spans is None:
            first_block, self.steps = split_range(
                blocks.count(origin, self.kv_len), index, plan.grid[1]
            )
        self.leads = (index if work.spans is None else first_block) == 0
        self.start = origin + first_block * BLOCK
        self.tree = [
            softmax.load_column(self._view(x, self.sequence, self.tile)) for x in work.tree
        ]
        self.scale, self.out_scale = work.config.scales()

    def fetch_queries(self, into: Ref, barrier: Ref) -> None:
        top = top_rows(self.work.q.shape[3], self.tile)
        queries = self._view(self.work.q, self.sequence, self.head, self.tile, top)
        plgpu.copy_gmem_to_smem(queries, into.at[pl.ds(0, top.size)], barrier)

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
        absent = jnp.where(self.leads, jnp.float32(0), jnp.float32(-jnp.inf))
        return Softmax.of_sinks(
            softmax.load_column(self._view(sinks, self.head, self.tile)) + absent
        )

    def biased(
        self, scores: Float[Array, "rows block"], step: Scalar
    ) -> Float[Array, "rows block"]:
        """The scores are not yet scaled, so the slopes are divided by the scale."""
        scores = softmax.soft_capped(scores, self.work.config.logits_soft_cap, self.scale)
        if (slopes := self.work.config.alibi_slopes) is None:
            return scores
        slopes = softmax.load_column(self._view(slopes, self.head, self.tile)) / self.scale
        lead = self.live(step) - self.plan.q_len
        return softmax.with_alibi(scores, slopes, lead, self.plan.group, self.tile * ROWS)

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
