"""Scores paged summaries.

Grid: (sequence, split, KV head), one warpgroup each. A split takes an equal part of the
sequence's real blocks. The summaries are the rows of a wgmma whose few columns are the query
heads, so fp8 widens in registers and little work is spent on padding. A split writes its logits
and their softmax denominators. `normalise.py` makes the scores from those.

A wgmma has at least eight columns. Four heads or fewer fill them twice, and a block is then two
halves of 64 summaries, whose logits lie side by side.

As in decode, the warpgroup waits on a stage's barrier before it reads the stage, and refills
the stage only after that read has finished.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.attention.operands import as_operand
from pallas_kernels.mosaic.launch import RESIDENT, make_kernel, split_count
from pallas_kernels.mosaic.pages import (
    TILE_ROWS,
    Blocks,
    Ref,
    Scalar,
    operand,
    rem,
    split_range,
)
from pallas_kernels.mosaic.softmax import LOWEST_MAX, ROWS, iota, zeros
from pallas_kernels.sparse.mosaic.normalise import MOST_SPLITS, normalise

RING_BYTES = 96 * 1024  # so that two blocks fit in a multiprocessor

type _Sums = tuple[Float32[Array, "rows heads"], Float32[Array, "rows heads"]]


@jax.jit(static_argnames="interpret")
def score_summaries(
    weights: Float[Array, "batch kv_heads group 2*d"],
    scales: Float32[Array, "batch kv_heads group"],
    summary_pages: Float[Array, "pages kv_heads rows 2*d"],
    page_table: Int[Array, "batch width"],
    counts: Int[Array, " batch"],
    *,
    interpret: bool,
) -> Float32[Array, "batch kv_heads width*rows"]:
    batch, kv_heads, group, channels = weights.shape
    pages, _, rows, _ = summary_pages.shape
    summaries = page_table.shape[1] * rows
    halves = 2 if group <= TILE_ROWS // 2 and channels <= 256 else 1  # wider ones would not fit
    blocks = Blocks(halves * ROWS, rows, pages)

    def columns(x: Float[Array, "batch kv_heads group ..."]) -> Float[Array, "..."]:
        padding = [
            (0, -group % (TILE_ROWS // halves) if axis == 2 else 0) for axis in range(x.ndim)
        ]
        return jnp.concatenate([jnp.pad(x, padding)] * halves, axis=2)

    weights, count = columns(as_operand(weights, summary_pages)), pl.cdiv(summaries, blocks.size)
    block_bytes = blocks.size * channels * summary_pages.dtype.itemsize
    stages = 3 if channels <= 256 else 2  # a third would leave too little room for the weights
    resident = RESIDENT if stages * block_bytes <= RING_BYTES else 1
    grid = (batch, split_count(batch * kv_heads, min(count, MOST_SPLITS), resident), kv_heads)
    shapes = [(*axes, ROWS, weights.shape[2]) for axes in ((batch, kv_heads, count), grid)]
    logits, log_totals = make_kernel(
        functools.partial(_kernel, blocks, stages),
        out_type=[jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes],
        grid=grid,
        grid_names=("sequence", "split", "head"),
        name="score_summaries",
        interpret=interpret,
        reduces_across_warps=True,
    )(weights, columns(scales), summary_pages, page_table.astype(jnp.int32), counts)
    return normalise(logits, log_totals, counts, halves, group, interpret)[:, :, :summaries]


def _kernel(
    blocks: Blocks,
    stages: int,
    weights_ref: Ref,
    scales_ref: Ref,
    pool_ref: Ref,
    table_ref: Ref,
    counts_ref: Ref,
    logits_ref: Ref,
    log_total_ref: Ref,
) -> None:
    sequence, split, head = map(lax.axis_index, ("sequence", "split", "head"))
    count, shape = counts_ref[sequence], (ROWS, weights_ref.shape[2])
    first_block, steps = split_range(
        blocks.count(jnp.int32(0), count), split, log_total_ref.shape[1]
    )

    def each_row(x: Float32[Array, " heads"]) -> Float32[Array, "rows heads"]:
        return lax.broadcast_in_dim(x, shape, [1])

    def multiply(ring: Ref, ready: Ref, weights: Ref, weights_ready: Ref) -> None:
        def locate(step: Scalar | int) -> list[tuple[Scalar, Scalar]]:
            return blocks.locate(table_ref.at[sequence], (first_block + step) * blocks.size, count)

        def fetch(runs: list[tuple[Scalar, Scalar]], stage: Scalar | int) -> None:
            blocks.fetch(pool_ref, head, runs, ring.at[stage], ready.at[stage])

        plgpu.copy_gmem_to_smem(weights_ref.at[sequence, head], weights, weights_ready)
        for stage, runs in enumerate([locate(step) for step in range(stages)]):
            pl.when(stage < steps)(functools.partial(fetch, runs, stage))
        row = plgpu.Layout.WGMMA.reduce(0)
        scales = each_row(plgpu.load(scales_ref.at[sequence, head], layout=row, optimized=False))
        plgpu.barrier_wait(weights_ready)

        def fold(step: Scalar, sums: _Sums) -> _Sums:
            """Every entry keeps its own peak and total, so that no warp waits for another's."""
            stage, upcoming = rem(step, stages), locate(step + stages)
            plgpu.barrier_wait(ready.at[stage])

            def matmul(acc: Ref) -> Float32[Array, "block heads"]:
                summaries = ring.at[stage]
                if blocks.needs_unpacking(pool_ref):
                    summaries = plgpu.load(
                        summaries, layout=plgpu.Layout.WGMMA, optimized=False
                    ).astype(weights.dtype)
                plgpu.wgmma(acc, summaries, weights.transpose((1, 0)))
                return acc[...]

            matmuls = pl.run_scoped(matmul, plgpu.ACC((blocks.size, shape[1]), jnp.float32))
            pl.when(step + stages < steps)(functools.partial(fetch, upcoming, stage))
            offsets = iota(shape, 0)
            if blocks.size > ROWS:
                first_half = iota(shape, 1) < shape[1] // 2
                matmuls = jnp.where(first_half, matmuls[:ROWS], matmuls[ROWS:])
                offsets = jnp.where(first_half, offsets, offsets + ROWS)
            live = offsets < count - (first_block + step) * blocks.size
            logits = jnp.where(live, matmuls * scales, -jnp.inf)
            logits_ref[sequence, head, first_block + step] = logits
            peaks = jnp.maximum(sums[0], logits)
            return peaks, sums[1] * jnp.exp(sums[0] - peaks) + jnp.exp(logits - peaks)

        peaks, totals = lax.fori_loop(
            0, steps, fold, (zeros(shape[1]) + LOWEST_MAX, zeros(shape[1]))
        )
        peak = peaks.max(axis=0)
        total = (totals * jnp.exp(peaks - each_row(peak))).sum(axis=0)
        log_total_ref[sequence, split, head] = each_row(peak + jnp.log(jnp.maximum(total, 1e-20)))

    pl.run_scoped(
        multiply,
        blocks.ring(stages, pool_ref),
        blocks.barriers(stages),
        operand(weights_ref.shape[2:], weights_ref.dtype),
        plgpu.Barrier(),
    )
