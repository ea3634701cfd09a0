"""The matmul under batch invariance, for any number of rows.

A wgmma adds a row's products in the order of the inputs, whatever its tile. So the kernels of
`matmul.py` and `tiled.py`, which never split the inputs, give the same sums. Both apply the norm
and the steps after the sums with the functions of `steps.py`.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32

from pallas_kernels.backends import multiprocessors
from pallas_kernels.gemm import xla
from pallas_kernels.gemm.fused import Fused, Norm
from pallas_kernels.gemm.mosaic import steps
from pallas_kernels.gemm.mosaic.matmul import in_row_tiles
from pallas_kernels.gemm.mosaic.tiled import Columns, Tile, tiled_matmul
from pallas_kernels.gemm.support import GATED_WIDTHS, TILED_ROWS, gated_width
from pallas_kernels.invariance import batch_invariant, with_tangent_of
from pallas_kernels.mosaic import softmax
from pallas_kernels.mosaic.launch import make_kernel
from pallas_kernels.mosaic.pages import Ref, Scalar, operand, rem
from pallas_kernels.mosaic.softmax import ROWS
from pallas_kernels.promotion import standard_promotion

FILLED = 2 / 3  # of the multiprocessors, from which the larger tiles pay
STAGES = 4

type _Results = Float[Array, "rows results"]
type _Sums = Float[Array, "rows outputs"]


def invariant_matmul(
    x: Float[Array, "*rows inputs"],
    weight: Float[Array, "outputs inputs"],
    fused: Fused,
    out_dtype: np.dtype,
    *,
    interpret: bool,
) -> Float[Array, "*rows results"]:
    """It pads what the kernels' tiles do not divide, such as a router's or an adapter's matrix."""
    *rows, inputs = x.shape
    halves = 1 + fused.gated
    results = len(weight) // halves
    if x.dtype == jnp.float16 or inputs % 64:  # x times the scale could overflow; or a wrong mean
        x, fused = fused.with_norm_applied(x)

    def padded(y: Array) -> Array:
        y = _padded(y.reshape(halves, results, *y.shape[1:]), 1, 16, 64)
        return y.reshape(-1, *y.shape[2:])

    residual = jax.tree.map(lambda y: _padded(y.reshape(-1, results), 1, 16), fused.residual)
    fused = dataclasses.replace(fused, bias=jax.tree.map(padded, fused.bias), residual=residual)
    y = _matmul(_padded(x.reshape(-1, inputs), 1, 64), padded(weight), fused, out_dtype, interpret)
    return y[:, :results].reshape(*rows, results)


def _padded(x: Array, *multiples: int) -> Array:
    """Along its first axes."""
    missing = [-size % step for size, step in zip(x.shape, (*multiples, 1, 1), strict=False)]
    return jnp.pad(x, [(0, count) for count in missing])


@functools.partial(jax.custom_jvp, nondiff_argnums=(3, 4))
def _matmul(x: Array, weight: Array, fused: Fused, dtype: np.dtype, interpret: bool) -> _Results:
    return _launch(x, weight, fused, dtype, False, interpret)[0]


@_matmul.defjvp
@standard_promotion()
def _derivative(dtype: np.dtype, interpret: bool, primals: Any, tangents: Any) -> tuple[Any, Any]:
    """That of XLA's matmul. A gate's needs the sums, which the kernel can leave beside it."""
    y, sums = _launch(*primals, dtype, primals[2].gated, interpret)

    def in_xla(x: Array, weight: Array, fused: Fused) -> _Results:
        found = xla.matmul(x, weight, Fused(fused.norm), dtype)
        return fused.epilogue(found if sums is None else with_tangent_of(found, sums))

    with batch_invariant(False):
        return y, jax.jvp(in_xla, primals, tangents)[1]


@jax.jit(static_argnums=(3, 4, 5))
def _launch(
    x: Array, weight: Array, fused: Fused, dtype: np.dtype, keeps_sums: bool, interpret: bool
) -> tuple[_Results, _Sums | None]:
    rows, half = len(x), len(weight) // 2
    whole = pl.cdiv(rows, TILED_ROWS) * TILED_ROWS
    width = gated_width(whole, half, (*GATED_WIDTHS, 64))
    tiled = (
        rows > ROWS and width and whole // TILED_ROWS * half >= FILLED * multiprocessors() * width
    )
    multiple = TILED_ROWS if tiled else ROWS if rows > ROWS else 8 if rows > 8 else 1
    x, residual = jax.tree.map(lambda y: _padded(y, multiple), (x, fused.residual))
    fused = dataclasses.replace(fused, residual=residual)
    if tiled:
        found = _tiled(x, weight, fused, dtype, width, keeps_sums, interpret)
    else:
        found = in_row_tiles(x, weight, fused, dtype, None, interpret), None
    return jax.tree.map(lambda y: y[:rows], found)


def _tiled(
    x: Array,
    weight: Array,
    fused: Fused,
    dtype: np.dtype,
    width: int,
    keeps_sums: bool,
    interpret: bool,
) -> tuple[_Results, _Sums | None]:
    """A tile has `width` outputs from each half of the matrix, with or without a gate."""
    x, factors = _normed(x, fused.norm, interpret) if fused.norm else (x, None)
    half = len(weight) // 2

    def finish(tile: Tile, refs: tuple[Fused, Ref], out_refs: tuple[Ref, Ref]) -> None:
        (fused, factors_ref), (out_ref, sums_ref) = refs, out_refs
        sums, rows = tile.sums, pl.ds(tile.row, ROWS)
        if factors_ref is not None:
            sums = softmax.scale_rows(sums, softmax.load_column(factors_ref.at[rows]))
        halves = [sums[:, :width], sums[:, width:]]
        spans = [pl.ds(tile.number * width + first, width) for first in (0, half)]
        for own in [slice(2)] if fused.gated else [slice(1), slice(1, 2)]:
            y, span = steps.gated(halves[own], fused, spans[own]), spans[own][0]
            if (residual_ref := fused.residual) is not None:
                y += steps.load(residual_ref.at[rows, span])
            if dtype == x.dtype:
                tile.store(y, out_ref, span.start)
            else:  # shared memory has no room to stage float32
                out_ref[rows, span] = y.astype(dtype)
        for y, span in zip(halves, spans, strict=True) if keeps_sums else ():
            tile.store(y, sums_ref, span.start)

    results = jax.ShapeDtypeStruct((len(x), half if fused.gated else 2 * half), dtype)
    sums = jax.ShapeDtypeStruct((len(x), 2 * half), x.dtype) if keeps_sums else None
    return tiled_matmul(
        finish,
        x,
        weight,
        (dataclasses.replace(fused, norm=None), factors),
        Columns(half // width, width, step=width, gap=half),
        out_type=(results, sums),
        name="invariant_matmul",
        interpret=interpret,
    )


def _normed(
    x: Float[Array, "rows inputs"], norm: Norm, interpret: bool
) -> tuple[Float[Array, "rows inputs"], Float32[Array, " rows"]]:
    """The norm's two parts, as `matmul.py` computes them: x times its gain, and each row's factor.

    Grid: one warpgroup for each 64 rows. It waits on a stage's barrier before reading the stage,
    and refills it after a fence. A strip leaves through a buffer that the one before has left.
    """
    inputs, width = x.shape[1], steps.strip(x.shape[1])
    count, stages = inputs // width, min(STAGES, inputs // width)

    def kernel(x_ref: Ref, norm: Norm, out_ref: Ref, factors_ref: Ref, *buffers: Ref) -> None:
        (xs, ready, staging), rows = buffers, pl.ds(lax.axis_index("tile") * ROWS, ROWS)
        scale_ref: Ref = norm.scale

        def fetch(step: Scalar | int, stage: Scalar | int) -> None:
            source = x_ref.at[rows, pl.ds(step * width, width)]
            plgpu.copy_gmem_to_smem(source, xs.at[stage], ready.at[stage])

        def fold(step: Scalar, squares: Array) -> Array:
            stage, span = rem(step, stages), pl.ds(step * width, width)
            plgpu.barrier_wait(ready.at[stage])
            x = plgpu.load(xs.at[stage], layout=plgpu.Layout.WGMMA)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            staging[...] = steps.times_gain(x, scale_ref.at[span], norm)
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(staging, out_ref.at[rows, span])
            pl.when(step + stages < count)(functools.partial(fetch, step + stages, stage))
            return steps.add_squares(squares, x)

        for stage in range(stages):
            fetch(stage, stage)
        squares = lax.fori_loop(jnp.int32(0), jnp.int32(count), fold, softmax.column(0.0))
        factors_ref[rows] = steps.factors(squares, inputs, norm)
        plgpu.wait_smem_to_gmem(0)

    return make_kernel(
        kernel,
        out_type=(jax.ShapeDtypeStruct(x.shape, x.dtype), jax.ShapeDtypeStruct((len(x),), "f4")),
        scratch_types=[
            operand((stages, ROWS, width), x.dtype),
            plgpu.Barrier(num_barriers=stages),
            operand((ROWS, width), x.dtype),
        ],
        grid=(len(x) // ROWS,),
        grid_names=("tile",),
        name="invariant_norm",
        interpret=interpret,
    )(x, norm)
