"""Split-KV paged decode.

Grid: (sequence, split, KV head, row tile), one warpgroup each. The rows are the queries that
share a KV head, `q_len * group` of them, so every key is read once. They fill the top of a
64-row wgmma; the rows below hold leftovers that no result depends on. A split takes an equal
share of the sequence's real blocks, and XLA merges the splits by their softmax denominators.

The warpgroup keeps `STAGES` blocks in flight. It waits on a stage's barrier before reading the
stage, and refills the stage only after the wgmma that read it has finished, so no barrier is
needed in the other direction. A block of fp8, or of pages too short for the layout that wgmma
reads, is first unpacked into a buffer of its own.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels.mosaic import softmax
from pallas_kernels.mosaic.launch import launch_options, split_count
from pallas_kernels.mosaic.pages import (
    Blocks,
    Ref,
    Scalar,
    as_operand,
    clear_tail,
    is_fp8,
    operand,
    rem,
    row_tiles,
    share,
    unpack,
)
from pallas_kernels.mosaic.softmax import ROWS, Softmax
from pallas_kernels.slots import Tree, first_visible, usable_lens

BLOCK = 64
STAGES = 2
FP8_STAGES = 3

type _State = tuple[Softmax, Float[Array, "rows d"]]


@jax.jit(static_argnames=("scale", "window_left", "interpret", "splits"))
def paged_decode(
    q: Float[Array, "batch q_len q_heads d"],
    k_pages: Float[Array, "pages kv_heads page_size d"],
    v_pages: Float[Array, "pages kv_heads page_size d"],
    page_table: Int[Array, "batch width"],
    kv_lens: Int[Array, " batch"],
    tree: Tree | None = None,
    *,
    scale: float,
    window_left: int,
    interpret: bool,
    splits: int | None = None,
) -> Float[Array, "batch q_len q_heads d"]:
    batch, q_len, q_heads, d = q.shape
    pages, kv_heads, page_size, _ = k_pages.shape
    group = q_heads // kv_heads
    height = min(q_len * group, ROWS)
    tiles = pl.cdiv(q_len * group, ROWS)
    if splits is None:
        most = page_table.shape[1] * page_size // (STAGES * BLOCK)
        splits = split_count(batch * kv_heads * tiles, most)

    rows = as_operand(q, k_pages).reshape(batch, q_len, kv_heads, group, d).swapaxes(1, 2)
    rows = row_tiles(rows.reshape(batch, kv_heads, q_len * group, d))

    grid = (batch, splits, kv_heads, tiles)
    out_type = [jax.ShapeDtypeStruct((*grid, height, d), q.dtype if splits == 1 else jnp.float32)]
    if splits > 1:
        out_type.append(jax.ShapeDtypeStruct((*grid, ROWS), jnp.float32))
    blocks = Blocks(BLOCK, page_size, pages)
    out, *log2_totals = plgpu.kernel(
        functools.partial(_kernel, blocks, q_len, group, scale, window_left),
        out_type=out_type,
        grid=grid,
        grid_names=("sequence", "split", "head", "tile"),
        **launch_options("paged_decode", interpret),
    )(
        rows,
        k_pages,
        v_pages,
        page_table.astype(jnp.int32),
        usable_lens(kv_lens, page_table, page_size),
        [] if tree is None else _tree_columns(tree, group),
    )

    if log2_totals:
        logs = log2_totals[0][..., :height, None]
        shares = jnp.exp2(logs - logs.max(axis=1, keepdims=True))
        out = ((out * shares).sum(axis=1) / shares.sum(axis=1)).astype(q.dtype)
    out = out.reshape(batch, kv_heads, tiles * height, d)[:, :, : q_len * group]
    return out.reshape(batch, kv_heads, q_len, group, d).swapaxes(1, 2).reshape(q.shape)


def _tree_columns(tree: Tree, group: int) -> list[Int[Array, "batch tiles rows"]]:
    """For each row, its token's depth, and then its line of the mask in words of 32 bits."""
    batch, q_len = tree.depths.shape
    bits = jnp.pad(tree.mask, ((0, 0), (0, 0), (0, -q_len % 32))).reshape(batch, q_len, -1, 32)
    words = (bits.astype(jnp.int32) << jnp.arange(32, dtype=jnp.int32)).sum(3, jnp.int32)
    padding = ((0, 0), (0, -q_len * group % ROWS))
    return [
        jnp.pad(column.repeat(group, axis=1), padding).reshape(batch, -1, ROWS)
        for column in (tree.depths, *jnp.unstack(words, axis=2))
    ]


def _kernel(
    blocks: Blocks,
    q_len: int,
    group: int,
    scale: float,
    window_left: int,
    q_ref: Ref,
    k_ref: Ref,
    v_ref: Ref,
    table_ref: Ref,
    lens_ref: Ref,
    tree_refs: list[Ref],
    out_ref: Ref,
    log2_total_ref: Ref = None,
) -> None:
    here = tuple(lax.axis_index(axis) for axis in ("sequence", "split", "head", "tile"))
    sequence, split, head, tile = here
    _, splits, _, _, height, d = out_ref.shape

    kv_len = lens_ref[sequence]
    first_query = kv_len - q_len
    origin = blocks.align(first_visible(first_query, window_left))
    first_block, steps = share(blocks.count(origin, kv_len), split, splits)
    start = origin + first_block * BLOCK
    stages = FP8_STAGES if is_fp8(k_ref) else STAGES
    tree = [softmax.load_column(ref.at[sequence, tile]) for ref in tree_refs]

    def attend(
        q: Ref, k: Ref, v: Ref, q_ready: Ref, k_ready: Ref, v_ready: Ref, *unpacked: Ref
    ) -> _State:
        def acquire(ring: Ref, ready: Ref, stage: Scalar, into: Ref) -> None:
            plgpu.barrier_wait(ready.at[stage])
            if unpacked:
                unpack(ring.at[stage], into, blocks.tiled)

        def locate(step: Scalar | int) -> list[tuple[Scalar, Scalar]]:
            return blocks.locate(table_ref.at[sequence], start + step * BLOCK, kv_len)

        def fetch(runs: list[tuple[Scalar, Scalar]], stage: Scalar | int) -> None:
            blocks.fetch(k_ref, head, runs, k.at[stage], k_ready.at[stage])
            blocks.fetch(v_ref, head, runs, v.at[stage], v_ready.at[stage])

        top = q.at[pl.ds(0, q_ref.shape[-2])]
        plgpu.copy_gmem_to_smem(q_ref.at[sequence, head, tile], top, q_ready)
        for stage, runs in enumerate([locate(step) for step in range(stages)]):
            pl.when(stage < steps)(functools.partial(fetch, runs, stage))
        plgpu.barrier_wait(q_ready)

        def fold(step: Scalar, state: _State) -> _State:
            running, out = state
            stage, first_key = rem(step, stages), start + step * BLOCK
            upcoming = locate(step + stages)  # early, so that the wait hides the table's latency
            keys, values = unpacked or (k.at[stage], v.at[stage])
            acquire(k, k_ready, stage, keys)

            def score(acc: Ref) -> Float[Array, "rows block"]:
                plgpu.wgmma(acc, q, keys.transpose((1, 0)))
                acquire(v, v_ready, stage, values)  # while the product runs
                clear_tail(values, kv_len - first_key)
                return acc[...]

            scores = pl.run_scoped(score, plgpu.ACC((ROWS, BLOCK), jnp.float32))
            lead = first_query - first_key
            if tree:
                scores = softmax.mask_tree(scores, lead, window_left, *tree)
            else:
                scores = softmax.mask(scores, lead, window_left, group, tile * ROWS)
            running, weights, decay = running.add(scores, scale)

            def weigh(acc: Ref) -> None:
                plgpu.wgmma(acc, weights.astype(q.dtype), values)

            out = pl.run_state(weigh)(plgpu.ACC.init(softmax.scale_rows(out, decay)))
            pl.when(step + stages < steps)(functools.partial(fetch, upcoming, stage))
            return running, out

        return lax.fori_loop(0, steps, fold, (Softmax.empty(), softmax.zeros(d)))

    running, out = pl.run_scoped(
        attend,
        operand((ROWS, d), q_ref.dtype),
        blocks.ring(stages, k_ref),
        blocks.ring(stages, v_ref),
        plgpu.Barrier(),
        blocks.barriers(stages),
        blocks.barriers(stages),
        *[operand((BLOCK, d), q_ref.dtype)] * (2 if blocks.needs_unpacking(k_ref) else 0),
    )

    def store(staging: Ref) -> None:
        staging[...] = running.normalise(out).astype(staging.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staging.at[pl.ds(0, height)], out_ref.at[here])
        if log2_total_ref is not None:
            log2_total_ref[here] = running.log2_total()
        plgpu.wait_smem_to_gmem(0)

    pl.run_scoped(store, plgpu.SMEM((ROWS, d), out_ref.dtype))
