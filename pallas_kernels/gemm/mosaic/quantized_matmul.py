"""A matmul of a few 16-bit rows with fp8 or int4 weights.

Grid: (tile of rows, tile of outputs, split of the inputs), one warpgroup each. The weights are the
wgmma's left operand, which alone can come from registers, where they are dequantised. So the sums
come out transposed. Dequantising hides behind reading only if several blocks share a
multiprocessor, which is what the splits are for.

XLA adds the splits up, and applies the fused steps and any scales that hold for a whole row.
A norm's division comes after the matmul too: while their first stages arrive, some blocks each
find the factor for a row.

The warpgroup keeps its stages in flight as that of `matmul.py` does. A stage has the scales and
the zero points of its groups, behind the same barrier as its values.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32

from pallas_kernels.gemm.fused import Fused
from pallas_kernels.gemm.mosaic.dequantize import dequantize, in_unpacked_order
from pallas_kernels.gemm.mosaic.matmul import matmul
from pallas_kernels.gemm.support import widens_for_gate
from pallas_kernels.gemm.weight import CODES_PER_WORD, QuantizedWeight
from pallas_kernels.mosaic.launch import make_kernel, split_count
from pallas_kernels.mosaic.pages import TILE_ROWS, Ref, Scalar, copied_rows, div, operand, rem
from pallas_kernels.mosaic.softmax import ROWS

FEWEST_INPUTS = 512  # in a split
AXES = ("rows", "outputs", "split")


class Tiling(NamedTuple):
    width: int  # a stage's outputs
    block: int  # a stage's inputs
    stages: int
    resident: int  # the blocks that share a multiprocessor


@jax.jit(static_argnames=("out_dtype", "interpret"))
def quantized_matmul(
    x: Float[Array, "rows inputs"],
    weight: QuantizedWeight,
    fused: Fused,
    out_dtype: np.dtype,
    *,
    interpret: bool,
) -> Float[Array, "rows results"]:
    if out_dtype == x.dtype and widens_for_gate(x, weight, fused):
        x, weight = lax.optimization_barrier((x, weight))  # or all layers might be widened at once
        return _widened(x, lax.stop_gradient(weight), fused, interpret)
    scales: Any = weight.scales if weight.group_size is None else 1.0
    if (norm := fused.norm) and x.dtype == jnp.bfloat16:  # float16 could overflow
        # Without the division, the norm can join the kernel that makes x.
        scaled = x * norm.gain.astype(x.dtype)
        sums, factors = _sums(scaled, weight, x, float(norm.epsilon), interpret)
        scales = scales * factors[:, None]
    else:
        sums, _ = _sums(fused.prologue(x), weight, None, 0, interpret)
    return fused.epilogue((sums * scales).astype(out_dtype))


@functools.partial(jax.checkpoint, static_argnums=3)  # a backward pass widens it again
def _widened(x: Array, weight: QuantizedWeight, fused: Fused, interpret: bool) -> Array:
    return matmul(x, weight.dequantize(x.dtype), fused, x.dtype, interpret=interpret)


def _sums(
    x: Float[Array, "rows inputs"],
    weight: QuantizedWeight,
    plain: Float[Array, "rows inputs"] | None,
    epsilon: float,
    interpret: bool,
) -> tuple[Float32[Array, "rows outputs"], Float32[Array, " rows"]]:
    """The products, and the factors by which a norm multiplies the rows of `plain`, if given."""
    rows, (outputs, inputs) = len(x), weight.shape
    height = min(ROWS, copied_rows(rows))
    x = in_unpacked_order(x) if weight.is_int4 else x
    x = jnp.pad(x, ((0, -rows % height if rows > TILE_ROWS else 0), (0, 0)))
    width, block, stages, resident = _tiling(rows, weight)
    tiles, blocks = (pl.cdiv(rows, height), outputs // width), inputs // block
    most = split_count(math.prod(tiles), inputs // FEWEST_INPUTS, resident)
    splits = max(count for count in range(1, most + 1) if blocks % count == 0)

    size = weight.group_size
    by_group = (weight.scales, weight.zeros) if size else (None, None)
    groups = pl.cdiv(block, size) if size else 0  # in a stage
    padded = groups + groups % 2  # so that each stage starts at a multiple of 128 bytes
    words = block // CODES_PER_WORD if weight.is_int4 else block
    sums, factors = make_kernel(
        functools.partial(_kernel, blocks // splits, groups, epsilon, interpret),
        out_type=[
            jax.ShapeDtypeStruct(shape, jnp.float32)
            for shape in ((splits, tiles[0], outputs, height), (rows,))
        ],
        scratch_types=[
            operand((stages, height, block), x.dtype),
            operand((stages, width, words), weight.values.dtype),
            jax.tree.map(lambda y: plgpu.SMEM((stages, padded, width), y.dtype), by_group),
            plgpu.Barrier(num_arrivals=2 + len(jax.tree.leaves(by_group)), num_barriers=stages),
        ],
        grid=(*tiles, splits),
        grid_names=AXES,
        name="quantized_matmul",
        interpret=interpret,
        reduces_across_warps=plain is not None,
    )(x, weight.values, by_group, plain)
    # As plain additions, they join the kernel that XLA makes of the steps after them.
    total = functools.reduce(jnp.add, jnp.unstack(sums))
    return total.swapaxes(1, 2).reshape(-1, outputs)[:rows], factors


def _tiling(rows: int, weight: QuantizedWeight) -> Tiling:
    outputs, inputs = weight.shape
    if rows <= 32 and weight.is_int4 and inputs % 256 == 0:  # some unpack while others multiply
        return Tiling(ROWS, 256, 2, 6 if rows <= 16 else 4)
    if rows <= 16 and inputs % 512 == 0:  # long runs of a weight's row are the fastest to read
        return Tiling(ROWS, 512, 2, 2)
    if rows > 16 and outputs % 128 == 0:  # a wider tile reads x less often
        return Tiling(128, 128, 3, 2)
    return Tiling(ROWS, 128, 3, 4)


def _kernel(
    steps: int,
    groups: int,
    epsilon: float,
    interpret: bool,
    x_ref: Ref,
    values_ref: Ref,
    by_group_refs: tuple[Ref, Ref],
    plain_ref: Ref,
    out_ref: Ref,
    factors_ref: Ref,
    xs: Ref,
    values: Ref,
    by_group: tuple[Ref, Ref],
    ready: Ref,
) -> None:
    """`by_group` has the scales and the zero points, or `None` in place of either."""
    row_tile, tile, split = map(lax.axis_index, AXES)
    (stages, height, block), (width, words) = xs.shape, values.shape[1:]
    rows, outputs = pl.ds(row_tile * height, height), pl.ds(tile * width, width)

    def fetch(step: Scalar | int, stage: Scalar | int) -> None:
        index = split * steps + step
        copy = functools.partial(plgpu.copy_gmem_to_smem, barrier=ready.at[stage])
        copy(values_ref.at[outputs, pl.ds(index * words, words)], values.at[stage])
        copy(x_ref.at[rows, pl.ds(index * block, block)], xs.at[stage])
        for source, target in zip(by_group_refs, by_group, strict=True):
            if source is not None:
                first = div(index * block, x_ref.shape[1] // source.shape[0])
                copy(source.at[pl.ds(first, groups), outputs], target.at[stage, pl.ds(0, groups)])

    def multiply(acc: Ref) -> Float32[Array, "width height"]:
        @pl.loop(jnp.int32(0), jnp.int32(steps))
        def _(step: Scalar) -> None:
            stage = rem(step, stages)
            plgpu.barrier_wait(ready.at[stage])
            scales, zeros = (ref if ref is None else ref.at[stage] for ref in by_group)
            left = dequantize(values.at[stage], scales, zeros, groups, xs.dtype, interpret)
            plgpu.wgmma(acc, left, xs.at[stage].transpose((1, 0)))
            plgpu.commit_smem()
            plgpu.wgmma_wait(0)
            pl.when(step + stages < steps)(functools.partial(fetch, step + stages, stage))

        return acc[...]

    for stage in range(min(stages, steps)):
        fetch(stage, stage)
    if plain_ref is not None:
        count, inputs = plain_ref.shape
        first = jnp.where(row_tile + split == 0, tile, count)

        @pl.loop(first, count, step=values_ref.shape[0] // width)
        def _norm(row: Scalar) -> None:
            squares = jnp.square(plain_ref[row].astype(jnp.float32)).sum()
            factors_ref[row] = lax.rsqrt(squares / inputs + epsilon)

    sums = pl.run_scoped(multiply, plgpu.ACC((width, height), jnp.float32))
    out_ref[split, row_tile, outputs] = sums
