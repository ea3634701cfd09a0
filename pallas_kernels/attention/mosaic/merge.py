"""Merges the splits of a decode in one kernel, where XLA would take three.

Grid: one warpgroup for each run of rows that has a multiple of 128 values. Every thread works out
the weights of those rows for itself, so the threads share nothing.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32

from pallas_kernels.mosaic.launch import make_kernel
from pallas_kernels.mosaic.pages import Ref, Scalar, div, rem

THREADS = 128
MOST_SPLITS = 72  # a thread holds a value of each


def can_merge(splits: int, height: int, d: int) -> bool:
    return splits <= MOST_SPLITS and height * d % THREADS == 0


def merge_splits(
    outs: Float32[Array, "batch splits heads tiles padded d"],
    lses: Float32[Array, "batch splits heads tiles 64"],
    height: int,
    dtype: np.dtype,
    interpret: bool,
) -> Float[Array, "batch heads tiles height d"]:
    batch, splits, heads, tiles, _, d = outs.shape
    kernel = make_kernel(
        functools.partial(_kernel, d),
        out_type=jax.ShapeDtypeStruct((batch, heads * tiles, height * d), dtype),
        grid=(batch, heads * tiles * height * d // math.lcm(d, THREADS)),
        grid_names=("sequence", "run"),
        name="paged_decode_merge",
        interpret=interpret,
    )
    merged = kernel(*(x.reshape(batch, splits, heads * tiles, -1) for x in (outs, lses)))
    return merged.reshape(batch, heads, tiles, height, d)


def _kernel(d: int, outs_ref: Ref, lses_ref: Ref, merged_ref: Ref) -> None:
    width, splits, sequence = math.lcm(d, THREADS), outs_ref.shape[1], lax.axis_index("sequence")
    tile, run = (f(lax.axis_index("run"), merged_ref.shape[2] // width) for f in (div, rem))
    layout = plgpu.Layout.WG_STRIDED((width,), vec_size=math.gcd(width // THREADS, 4))
    channels = plgpu.broadcasted_iota(jnp.int32, (width,), 0, layout=layout)
    rows, span = width // d, pl.ds(run * width, width)

    def lse_of_each_value(split: int) -> Float32[Array, " width"] | Scalar:
        found, *others = (lses_ref[sequence, split, tile, run * rows + i] for i in range(rows))
        for row, other in enumerate(others, 1):
            found = jnp.where(channels < row * d, found, other)
        return found

    lses = [lse_of_each_value(split) for split in range(splits)]
    outs = [
        plgpu.load(outs_ref.at[sequence, split, tile, span], layout=layout, optimized=False)
        for split in range(splits)
    ]
    peak = jnp.maximum(functools.reduce(jnp.maximum, lses), jnp.finfo(jnp.float32).min)
    weights = [jnp.exp(lse - peak) for lse in lses]
    total = jnp.maximum(sum(weights), 1)  # it is less only if no split saw a key
    merged = sum(weight * out for weight, out in zip(weights, outs, strict=True)) / total
    merged_ref[sequence, tile, span] = merged.astype(merged_ref.dtype)
