"""Turns the scoring kernel's logits into scores in one kernel, where XLA would take two.

Grid: (sequence, KV head, block of summaries), one warpgroup each. Every one merges the splits'
softmax denominators for itself.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32, Int

from pallas_kernels.mosaic.launch import make_kernel
from pallas_kernels.mosaic.pages import Ref
from pallas_kernels.mosaic.softmax import ROWS, iota

MOST_SPLITS = 32  # each thread keeps every split's denominators in registers


def normalise(
    logits: Float32[Array, "batch kv_heads blocks 64 columns"],
    log_totals: Float32[Array, "batch splits kv_heads 64 columns"],
    counts: Int[Array, " batch"],
    halves: int,
    group: int,
    interpret: bool,
) -> Float32[Array, "batch kv_heads blocks*halves*64"]:
    """Each query head's softmax, summed over the `group` heads of a KV head.

    Args:
        logits: Those from `counts` on may never have been written, and score 0.
        log_totals: The log of each column's softmax denominator, repeated in every row.
        halves: 1 or 2, the sets of 64 summaries that lie side by side in a block. Each has an equal
            share of the columns, which holds `group` heads and then padding.
    """
    grid = logits.shape[:3]
    scores = make_kernel(
        functools.partial(_kernel, group),
        out_type=jax.ShapeDtypeStruct((*grid, halves, ROWS), jnp.float32),
        grid=grid,
        grid_names=("sequence", "head", "block"),
        name="score_summaries_normalise",
        interpret=interpret,
    )(logits, log_totals.reshape(*log_totals.shape[:3], -1), counts)
    return scores.reshape(*grid[:2], -1)


def _kernel(
    group: int, logits_ref: Ref, log_totals_ref: Ref, counts_ref: Ref, out_ref: Ref
) -> None:
    sequence, head, block = map(lax.axis_index, ("sequence", "head", "block"))
    shape, halves, splits = logits_ref.shape[3:], out_ref.shape[3], log_totals_ref.shape[1]
    share, layout = shape[1] // halves, plgpu.Layout.WGMMA

    def log_totals(split: int, swapped: int) -> Float32[Array, " columns"]:
        """With the halves swapped, each column gets its head's value from the other half.

        All rows are equal, so a read that starts half a row in does that swap.
        """
        row = log_totals_ref.at[sequence, split, head, pl.ds(swapped * share, shape[1])]
        return plgpu.load(row, layout=layout.reduce(0), optimized=False)

    logits = plgpu.load(logits_ref.at[sequence, head, block], layout=layout, optimized=False)
    left = counts_ref[sequence] - block * halves * ROWS
    parts = [[log_totals(split, swap) for swap in range(halves)] for split in range(splits)]
    peak = functools.reduce(jnp.maximum, jax.tree.leaves(parts))
    # A split's halves are added first, so both get the same total and equal summaries tie.
    total = sum(sum(jnp.exp(part - peak) for part in both) for both in parts)
    weights = jnp.exp(logits - lax.broadcast_in_dim(peak + jnp.log(total), shape, [1]))
    rows, columns = iota(shape, 0), iota(shape, 1)
    for half in range(halves):
        heads = (columns >= half * share) & (columns < half * share + group)
        wanted = heads & (rows < left - half * ROWS)
        out_ref[sequence, head, block, half] = jnp.where(wanted, weights, 0).sum(axis=1)
