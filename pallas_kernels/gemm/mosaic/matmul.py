"""A matmul of up to 64 rows, with the norm, bias, gating and residual in the same kernel.

Grid: one warpgroup for each tile of outputs, as narrow as gives every multiprocessor one. The
inputs are not split, so a block has whole sums and can finish them. The rows fill the top of a
wgmma; the rows below hold leftovers that no result depends on. If the width does not divide the
outputs, the last tile is moved back to end with them, and stores only the columns that are its own.

The warpgroup keeps several stages of x and of the weights in flight. It waits on a stage's barrier
before reading the stage, and refills the stage only after the wgmma that read it has finished, and
after a fence behind any reads into registers.

The norm's scale multiplies x on its way to the wgmma, and the root mean square divides the sums.
If x and the weights are in fp8, their scales multiply the sums.

Above 64 rows `matmul` serves only gated calls, and `gated_matmul.py` does those. For batch
invariance, `in_row_tiles` takes any multiple of 64 rows, with a block for each 64 and each tile.
"""

import functools
import math
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32

from pallas_kernels.gemm import xla
from pallas_kernels.gemm.fused import Fused
from pallas_kernels.gemm.mosaic import steps
from pallas_kernels.gemm.mosaic.gated_matmul import gated_matmul
from pallas_kernels.gemm.support import WIDTH_STEP, matmul_tiles
from pallas_kernels.mosaic import softmax
from pallas_kernels.mosaic.launch import make_kernel
from pallas_kernels.mosaic.pages import Ref, Scalar, div, operand, rem, top_rows
from pallas_kernels.mosaic.softmax import ROWS
from pallas_kernels.promotion import standard_promotion

STAGES = 4
SHARED_BYTES = 224 * 1024  # for the stages and the residual
# What a block prefetches, as measured: small matrices lose by more, and large ones by less.
SMALL_SIDE, SMALL_PREFETCH_BYTES, PREFETCH_BYTES = 2048, 32 * 1024, 128 * 1024
WIDEST_COPY = 256  # values

type _Sums = tuple[Float32[Array, "64 columns"], Float32[Array, " 64"]]


class Scales(NamedTuple):
    rows: Float32[Array, " 64"]
    outputs: Float32[Array, " outputs"]


class LowRank(NamedTuple):
    """The sums start as the product of these, where `shrunk` comes in parts that add up to it."""

    shrunk: Float32[Array, "parts 64 rank"]
    b: Float[Array, "outputs rank"]


@functools.partial(jax.custom_jvp, nondiff_argnums=(3, 4))
def _matmul(
    x: Float[Array, "rows inputs"],
    weight: Float[Array, "outputs inputs"],
    fused: Fused,
    out_dtype: np.dtype,
    interpret: bool,
) -> Float[Array, "rows results"]:
    if len(x) > ROWS:
        y = gated_matmul(fused.prologue(x), weight, fused.activation, interpret)
        return y if fused.residual is None else fused.residual + y
    if x.dtype == jnp.float16:  # x times the scale could overflow
        x, fused = fused.with_norm_applied(x)
    return in_row_tiles(x, weight, fused, out_dtype, None, interpret)


@_matmul.defjvp
@standard_promotion()
def _in_xla(out_dtype: np.dtype, interpret: bool, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """A derivative needs the sums before the gate, which the kernels do not keep."""
    return jax.jvp(functools.partial(xla.matmul, out_dtype=out_dtype), primals, tangents)


@jax.jit(static_argnames=("out_dtype", "interpret"))
def matmul(
    x: Array, weight: Array, fused: Fused, out_dtype: np.dtype, *, interpret: bool
) -> Float[Array, "rows results"]:
    return _matmul(x, weight, fused, out_dtype, interpret)


def in_row_tiles(
    x: Float[Array, "rows inputs"],
    weight: Float[Array, "outputs inputs"],
    fused: Fused,
    out_dtype: np.dtype,
    scales: Scales | None,
    interpret: bool,
    low_rank: LowRank | None = None,
) -> Float[Array, "rows results"]:
    results, row_tiles = len(weight) // (1 + fused.gated), pl.cdiv(len(x), ROWS)
    blocks, width = matmul_tiles(len(weight), fused.gated, row_tiles)
    landing: Any = []
    if fused.residual is not None:
        landing = [plgpu.SMEM((ROWS, width), fused.residual.dtype), plgpu.Barrier()]
    return make_kernel(
        functools.partial(multiply_tile, width),
        out_type=jax.ShapeDtypeStruct((len(x), results), out_dtype),
        scratch_types=landing,
        grid=(blocks * row_tiles,),
        grid_names=("block",),
        prefetch=functools.partial(prefetch_tile, width),
        name="matmul",
        interpret=interpret,
    )(x, weight, fused, scales, low_rank)


def _place(x_ref: Ref) -> tuple[Scalar, pl.Slice | None]:
    """The block's tile of outputs, and its rows if it has not all of them."""
    block, count = lax.axis_index("block"), x_ref.shape[0] // ROWS
    return (
        (div(block, count), pl.ds(rem(block, count) * ROWS, ROWS)) if count > 1 else (block, None)
    )


def _tiles(number: Scalar, width: int, weight_ref: Ref, gated: bool) -> list[pl.Slice]:
    """A tile's rows of the weights."""
    results, first = weight_ref.shape[0] // (1 + gated), number * width
    if results % width:
        first = pl.multiple_of(jnp.minimum(first, results - width), WIDTH_STEP)
    return [pl.ds(first + half * results, width) for half in range(1 + gated)]


def prefetch_tile(
    width: int, x_ref: Ref, weight_ref: Ref, fused: Fused, _: Any, low_rank: Ref, *_others: Ref
) -> None:
    """Brings the block's first weights into L2."""
    tiles, inputs = _tiles(_place(x_ref)[0], width, weight_ref, fused.gated), weight_ref.shape[1]
    budget = PREFETCH_BYTES if min(weight_ref.shape) > SMALL_SIDE else SMALL_PREFETCH_BYTES
    block = math.gcd(inputs, WIDEST_COPY)
    count = budget // (len(tiles) * width * block * weight_ref.dtype.itemsize)
    for tile in tiles if low_rank else ():
        plgpu.async_prefetch(low_rank.b.at[tile])
    for first in range(0, min(count * block, inputs), block):
        for tile in tiles:
            plgpu.async_prefetch(weight_ref.at[tile, pl.ds(first, block)])


def multiply_tile(
    width: int,
    x_ref: Ref,
    weight_ref: Ref,
    fused: Fused,
    scales: Scales | None,
    low_rank: LowRank | None,
    out_ref: Ref,
    residual: Ref = None,
    landed: Ref = None,
) -> None:
    number, own = _place(x_ref)
    residual_ref: Ref = fused.residual
    if own is not None:
        x_ref, out_ref = x_ref.at[own], out_ref.at[own]
        residual_ref = None if residual is None else residual_ref.at[own]
    rows, results = out_ref.shape
    tiles = _tiles(number, width, weight_ref, fused.gated)
    if residual is not None:
        plgpu.copy_gmem_to_smem(residual_ref.at[:, tiles[0]], residual.at[pl.ds(0, rows)], landed)
    sums, squares = tile_sums(x_ref, weight_ref, fused, tiles, low_rank)
    if fused.norm:
        sums = softmax.scale_rows(sums, steps.factors(squares, x_ref.shape[1], fused.norm))
    halves = [sums[:, half * width : (half + 1) * width] for half in range(len(tiles))]
    if scales:
        of_rows, of_outputs = softmax.load_column(scales.rows), scales.outputs
        halves = [
            softmax.scale_rows(y, of_rows) * softmax.load_row(of_outputs.at[t], y.shape)
            for y, t in zip(halves, tiles, strict=True)
        ]
    y = steps.gated(halves, fused, tiles)
    if residual is not None:
        plgpu.barrier_wait(landed)
        y += steps.load(residual)

    # Mosaic finds no layout for some other cuts of a tile, and then searches for many minutes.
    strip = WIDTH_STEP if results % width else width

    def store(*staging: Ref) -> None:
        for first, buffer in zip(range(0, width, strip), staging, strict=True):
            buffer[...] = y[:, first : first + strip].astype(buffer.dtype)
        plgpu.commit_smem()
        for first, buffer in zip(range(0, width, strip), staging, strict=True):
            target = out_ref.at[:, pl.ds(tiles[0].start + first, strip)]
            send = functools.partial(plgpu.copy_smem_to_gmem, buffer.at[pl.ds(0, rows)], target)
            pl.when(first >= -results % width or (number + 1) * width <= results)(send)
        plgpu.wait_smem_to_gmem(0)

    pl.run_scoped(store, *[plgpu.SMEM((ROWS, strip), out_ref.dtype)] * (width // strip))


def tile_sums(
    x_ref: Ref, weight_ref: Ref, fused: Fused, tiles: list[pl.Slice], low_rank: LowRank | None
) -> _Sums:
    """The rows, times any norm's gain, times the weights' `tiles`, side by side. With a norm, it
    also sums each row's squares."""
    top = top_rows(x_ref.shape[0], lax.axis_index("block"))
    inputs, norm, width = x_ref.shape[1], fused.norm, int(tiles[0].size)
    scale_ref: Ref = norm and norm.scale
    columns = width * len(tiles)
    size = x_ref.dtype.itemsize
    block = math.gcd(inputs, (512 if columns <= 48 else 256) // size)
    count = inputs // block
    room = SHARED_BYTES - (0 if fused.residual is None else ROWS * width * 2)
    stages = min(STAGES, count, room // ((ROWS + columns) * block * size))

    def multiply(acc: Ref, xs: Ref, weights: Ref, scales: Ref, ready: Ref) -> _Sums:
        def fetch(step: Scalar | int, stage: Scalar | int) -> None:
            span = pl.ds(step * block, block)
            copy = functools.partial(plgpu.copy_gmem_to_smem, barrier=ready.at[stage])
            for half, tile in enumerate(tiles):
                copy(weight_ref.at[tile, span], weights.at[stage, pl.ds(half * width, width)])
            copy(x_ref.at[top, span], xs.at[stage, pl.ds(0, top.size)])
            if norm:
                copy(scale_ref.at[span], scales.at[stage])

        def fold(step: Scalar, squares: Float[Array, " rows"]) -> Float[Array, " rows"]:
            stage = rem(step, stages)
            plgpu.barrier_wait(ready.at[stage])
            right = weights.at[stage].transpose((1, 0))
            if norm:
                x = plgpu.load(xs.at[stage], layout=plgpu.Layout.WGMMA)
                plgpu.wgmma(acc, steps.times_gain(x, scales.at[stage], norm), right)
                squares = steps.add_squares(squares, x)
                plgpu.commit_smem()
            else:
                plgpu.wgmma(acc, xs.at[stage], right)
            plgpu.wgmma_wait(0)
            pl.when(step + stages < count)(functools.partial(fetch, step + stages, stage))
            return squares

        for stage in range(stages):
            fetch(stage, stage)
        squares = lax.fori_loop(jnp.int32(0), jnp.int32(count), fold, softmax.column(0.0))
        return acc[...], squares

    def with_accumulator(acc: Ref) -> _Sums:
        if low_rank:
            _add_low_rank(acc, low_rank, tiles)
        return pl.run_scoped(
            functools.partial(multiply, acc),
            operand((stages, ROWS, block), x_ref.dtype),
            operand((stages, columns, block), x_ref.dtype),
            plgpu.SMEM((stages, block), x_ref.dtype),
            plgpu.Barrier(num_arrivals=len(tiles) + 1 + bool(norm), num_barriers=stages),
        )

    return pl.run_scoped(with_accumulator, plgpu.ACC((ROWS, columns), jnp.float32))


def _add_low_rank(acc: Ref, low_rank: LowRank, tiles: list[pl.Slice]) -> None:
    """It comes before the stages, which then take the place of its buffer."""
    shrunk_ref, b_ref = cast(tuple[Ref, Ref], low_rank)

    def through(b: Ref, ready: Ref) -> None:
        for half, tile in enumerate(tiles):
            plgpu.copy_gmem_to_smem(b_ref.at[tile], b.at[pl.ds(half * tile.size, tile.size)], ready)
        parts = (steps.load(shrunk_ref.at[part]) for part in range(shrunk_ref.shape[0]))
        shrunk = functools.reduce(jnp.add, parts).astype(b.dtype)
        plgpu.barrier_wait(ready)
        plgpu.wgmma(acc, shrunk, b.transpose((1, 0)))
        plgpu.wgmma_wait(0)

    b = operand((acc.shape[1], b_ref.shape[1]), b_ref.dtype)
    pl.run_scoped(through, b, plgpu.Barrier(num_arrivals=len(tiles)))
