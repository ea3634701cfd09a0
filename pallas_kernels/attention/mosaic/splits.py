"""Chooses how a decode is split over the grid of `grid.py`, launches it, and merges the splits."""

import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Int

from pallas_kernels.attention.merge import merge
from pallas_kernels.attention.mosaic import fixed_splits, prefixes, uneven_splits
from pallas_kernels.attention.mosaic.grid import BLOCK, Plan, Work, member_rows, value_parts
from pallas_kernels.attention.mosaic.merge import (
    can_merge,
    merge_splits,
    merge_uneven_splits,
    mergeable_height,
)
from pallas_kernels.attention.mosaic.score_mod import for_kernel
from pallas_kernels.attention.mosaic.uneven_splits import UnevenSplits
from pallas_kernels.attention.operands import Attended, AttentionConfig, PagedKV, as_operand
from pallas_kernels.backends import multiprocessors
from pallas_kernels.masks import Tree, first_visible
from pallas_kernels.mosaic.launch import split_count
from pallas_kernels.mosaic.pages import (
    TILE_ROWS,
    Blocks,
    row_tiles,
)
from pallas_kernels.mosaic.softmax import ROWS

FEWEST_BLOCKS = 2  # that a split of the longest possible sequence takes
LONG = 4096  # up to this many slots, waiting for a sequence costs little more than a merge
ENOUGH_SPLITS = 8  # of each sequence, with which a long one holds nothing up
MOST_SEQUENCES = 2**15  # of one launch, since CUDA limits that axis of the grid to 65,535
MOST_IN_A_CASCADE = 2048  # since its plan compares all pairs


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
    fixed = fixed_splits.most_splits(keys, config) if config.batch_invariant else 1
    merges, whole_tiles = max(splits, fixed) > 1 or uneven is not None, keys.v is None
    places = (
        batch if uneven is None else len(uneven.spans) if whole_tiles else batch + uneven.at_once
    )
    # Without invariance, splits fill the GPU.
    alone = config.batch_invariant and _leaves_half_idle(keys, batch * splits * kv_heads * tiles)
    plan = Plan(
        grid=(places, splits, kv_heads, tiles),
        q_len=q_len,
        group=group,
        blocks=_blocks(keys, alone),
        out_dtype=jnp.float32 if merges else config.out_dtype,
        writes_lse=merges or config.return_lse,
        whole_tiles=whole_tiles,
        value_parts=2 if alone else value_parts(keys),
        alone=alone,
        fixed_splits=fixed if fixed > 1 else 0,
    )

    def for_each_row(of_heads: Array) -> Array:
        return _columns(jnp.tile(of_heads.reshape(-1, group), q_len))

    sinks = jax.tree.map(for_each_row, config.sinks)
    heads: int | Array = q_heads
    if keys.selection:  # the tables get an entry for each sequence, and the slots whole blocks
        heads, slots = keys.selection.heads.ravel(), _columns(keys.selection.slots)
        keys = dataclasses.replace(keys, selection=keys.selection._replace(slots=slots))
    config = for_kernel(config, heads, for_each_row)
    work = Work(
        rows,
        # `Split` bounds the lengths, which saves XLA a kernel.
        dataclasses.replace(keys, lens=lens, splits=uneven),
        [] if tree is None else _tree_columns(tree, group),
        dataclasses.replace(config, sinks=None if uneven else sinks),
    )
    out, *lse = launch(plan, work)

    height, size, dtype = plan.height, keys.value_size, config.out_dtype
    if plan.fixed_splits:
        out, *lse = _in_order(out[..., :height, :], lse[0][..., :height], keys, config)
    elif uneven:
        sizes, wanted = (
            (mergeable_height(height, size), member_rows(rows)),
            (dtype, config.return_lse),
        )
        merged = merge_uneven_splits(
            out, lse[0], uneven, sinks, *sizes, whole_tiles, *wanted, interpret
        )
        out, *lse = (x[:, :, :, :height] for x in merged)
    elif merges and not config.return_lse and can_merge(splits, height, size):
        out = merge_splits(out, lse[0], height, q_len, dtype, interpret)
    else:
        out, *lse = (x[:, :, :, :, :height] for x in (out, *lse))
        if merges:
            out, lse[0] = merge(out, lse[0], axis=1)

    def like_q(x: Array, *size: int) -> Array:
        x = x.reshape(batch, kv_heads, tiles * height, *size)[:, :, : q_len * group]
        x = x.reshape(batch, kv_heads, q_len, group, *size).swapaxes(1, 2)
        return x.reshape(batch, q_len, q_heads, *size)

    return like_q(out.astype(dtype), size), like_q(lse[0]) if config.return_lse else None


def _in_order(outs: Array, lses: Array, keys: PagedKV, config: AttentionConfig) -> Any:
    """The kernel has left unwritten the splits that a sequence does not have."""

    def split(n: Int[Array, ""]) -> fixed_splits.Partial:
        written = (n == 0) | (n * fixed_splits.SPLIT < keys.lens)
        return outs[:, n], jnp.where(written[:, None, None, None], lses[:, n], -jnp.inf)

    return fixed_splits.in_order(split, keys, config)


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
    at_once = split_count(keys.heads * value_parts(keys), batch * uneven_splits.MOST, resident)
    return uneven_splits.cut(segments, keys.lens, at_once, capacity)


def _splits(
    keys: PagedKV, q_len: int, tiles: int, config: AttentionConfig, resident: int
) -> tuple[int, UnevenSplits | None]:
    """The number of even splits of each sequence, or else the uneven ones."""
    batch, slots, blocks = len(keys.lens), keys.table.shape[1] * keys.page_size, _blocks(keys)
    each = keys.heads * tiles * value_parts(keys)  # the thread blocks of a split
    if config.batch_invariant:
        return split_count(batch * each, fixed_splits.most_splits(keys, config), resident), None
    # A window, a slot or a head would make the same key differ from one member to the next.
    alike = not config.score_mod or config.score_mod.reads_only_the_score
    if keys.splits and config.window_left < 0 and alike:
        return 1, keys.splits
    # Tiny pages need many copies for each block, so even one block is worth a split.
    fewest = FEWEST_BLOCKS if blocks.tiled else 1
    splits = split_count(batch * each, slots // (fewest * BLOCK), resident)
    at_once = split_count(each, batch * uneven_splits.MOST, resident)
    may_be_long = slots > LONG and not 0 <= config.window_left < LONG
    if not may_be_long or splits >= min(at_once, ENOUGH_SPLITS):
        return splits, None
    origins = blocks.align(first_visible(keys.lens - q_len, config.window_left))
    segments = prefixes.segments(blocks.count(origins, keys.lens), None, capacity=1)
    return 1, uneven_splits.cut(segments, keys.lens, at_once, capacity=1)


def _leaves_half_idle(keys: PagedKV, thread_blocks: int) -> bool:
    """And whether the heads are of the kind whose decode can make up for that."""
    plain = keys.v is not None and not _blocks(keys).needs_unpacking(keys.k)
    return (
        plain
        and keys.value_size == keys.k.shape[3] == 128
        and 2 * thread_blocks <= multiprocessors()
    )


def _blocks(keys: PagedKV, alone: bool = False) -> Blocks:
    """Shorter copies read less past a sequence's ends. They pay where reading sets the pace."""
    run = BLOCK // 2 if keys.v is not None and keys.k.dtype.itemsize == 2 and not alone else BLOCK
    return Blocks(BLOCK, keys.page_size, keys.pages, keys.layout, run)


def _rows(
    q: Float[Array, "batch q_len q_heads d"], keys: PagedKV
) -> Float[Array, "batch kv_heads tiles height d"]:
    batch, q_len, _, d = q.shape
    rows = as_operand(q, keys.k).reshape(batch, q_len, keys.heads, -1, d).swapaxes(1, 2)
    return row_tiles(rows.reshape(batch, keys.heads, -1, d))


def _columns(values: Array) -> Array:
    """`[n, rows]` as `[n, tiles, 64]`."""
    return jnp.pad(values, ((0, 0), (0, -values.shape[1] % ROWS))).reshape(len(values), -1, ROWS)


def _tree_columns(tree: Tree, group: int) -> list[Int[Array, "batch tiles rows"]]:
    """For each row, its token's depth, and then its line of the mask in words of 32 bits."""
    batch, q_len = tree.depths.shape
    bits = jnp.pad(tree.mask, ((0, 0), (0, 0), (0, -q_len % 32))).reshape(batch, q_len, -1, 32)
    words = (bits.astype(jnp.int32) << jnp.arange(32, dtype=jnp.int32)).sum(3, jnp.int32)
    return [_columns(x.repeat(group, axis=1)) for x in (tree.depths, *jnp.unstack(words, axis=2))]
