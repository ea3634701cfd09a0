"""A matmul of many rows, whose caller finishes each tile of sums while it is still in registers.

Grid: one persistent thread block per multiprocessor, which takes tiles of 128 rows in turn. The
tiles go through the outputs for a band of rows at a time, so that those rows stay in L2.

A thread block has three warpgroups. The producer fetches slices of x and of the weights into a
ring, and runs ahead into the next tile. Two consumers take 64 rows each. A stage has a `ready`
barrier, completed by its copies, and a `free` barrier, on which each consumer arrives once its
wgmma has read the stage. Each consumer stores through a buffer of its own.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32

from pallas_kernels.backends import multiprocessors
from pallas_kernels.gemm.support import TILED_ROWS
from pallas_kernels.mosaic.launch import make_kernel
from pallas_kernels.mosaic.pages import Ref, Scalar, div, operand, rem
from pallas_kernels.mosaic.ring import Ring
from pallas_kernels.mosaic.softmax import ROWS

CONSUMERS = TILED_ROWS // ROWS
STAGE_INPUTS = 64
STAGES = 4
BAND = 16  # tiles of rows, at most


class Columns(NamedTuple):
    """Tile n has two halves of `width` outputs, from `n * step` and from `gap` further on."""

    tiles: int
    width: int
    step: int
    gap: int


class Tile(NamedTuple):
    """One consumer's part."""

    sums: Float32[Array, "64 2*width"]
    row: Scalar
    number: Scalar  # along the outputs
    staging: Ref

    def store(self, values: Float[Array, "64 width"], ref: Ref, column: Scalar | int) -> None:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # the values before may still be leaving
        self.staging[...] = values.astype(ref.dtype)
        plgpu.commit_smem()
        target = ref.at[pl.ds(self.row, ROWS), pl.ds(column, values.shape[1])]
        plgpu.copy_smem_to_gmem(self.staging, target)


def tiled_matmul(
    finish: Callable[[Tile, Any, Any], None],
    x: Float[Array, "rows inputs"],
    weight: Float[Array, "outputs inputs"],
    others: Any,
    columns: Columns,
    *,
    out_type: Any,
    name: str,
    interpret: bool,
) -> Any:
    """`finish` gets each tile, and references to `others` and to the results."""
    # The interpreter mistakes the register references of two blocks for one, and reports a race.
    grid = 1 if interpret else min(multiprocessors(), len(x) // TILED_ROWS * columns.tiles)
    ready = plgpu.Barrier(num_arrivals=3, num_barriers=STAGES)
    free = plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=STAGES)
    return make_kernel(
        functools.partial(_kernel, grid, columns, finish),
        out_type=(out_type,),
        scratch_types=[
            Ring(operand((STAGES, TILED_ROWS, STAGE_INPUTS), x.dtype), ready, free),
            operand((STAGES, 2 * columns.width, STAGE_INPUTS), x.dtype),
            operand((CONSUMERS, ROWS, columns.width), x.dtype),
        ],
        grid=(grid,),
        grid_names=("block",),
        num_threads=CONSUMERS + 1,
        thread_name="warpgroup",
        name=name,
        interpret=interpret,
    )(x, weight, others)[0]


def _kernel(
    grid: int,
    columns: Columns,
    finish: Callable[[Tile, Any, Any], None],
    x_ref: Ref,
    weight_ref: Ref,
    other_refs: Any,
    out_refs: Any,
    xs: Ring,
    weights: Ref,
    staging: Ref,
) -> None:
    """A stage of `weights` goes with the same stage of `xs`, and shares its barriers."""
    block, warpgroup = lax.axis_index("block"), lax.axis_index("warpgroup")
    down, steps = x_ref.shape[0] // TILED_ROWS, x_ref.shape[1] // STAGE_INPUTS
    across, width = columns.tiles, columns.width
    band = max(count for count in range(1, BAND + 1) if down % count == 0)
    laps = div(down * across - block + grid - 1, grid)

    def corner(lap: Scalar) -> tuple[Scalar, Scalar]:
        """The first row of the block's tile, and its number along the outputs."""
        tile = lap * grid + block
        row = div(tile, band * across) * band + rem(tile, band)
        return row * TILED_ROWS, rem(div(tile, band), across)

    def load(lap: Scalar) -> None:
        row, number = corner(lap)

        @pl.loop(jnp.int32(0), jnp.int32(steps))
        def _(step: Scalar) -> None:
            fill, span = lap * steps + step, pl.ds(step * STAGE_INPUTS, STAGE_INPUTS)
            buffer, ready = xs.claim(fill)
            plgpu.copy_gmem_to_smem(x_ref.at[pl.ds(row, TILED_ROWS), span], buffer, ready)
            for half in range(2):
                outputs = pl.ds(number * columns.step + half * columns.gap, width)
                target = weights.at[xs.stage(fill), pl.ds(half * width, width)]
                plgpu.copy_gmem_to_smem(weight_ref.at[outputs, span], target, ready)

    def multiply(lap: Scalar, acc: Ref) -> Float32[Array, "rows 2*width"]:
        own = pl.ds(pl.multiple_of(warpgroup * ROWS, ROWS), ROWS)

        @pl.loop(jnp.int32(0), jnp.int32(steps))
        def _(step: Scalar) -> None:
            fill = lap * steps + step
            left = xs.acquire(fill).at[own]
            plgpu.wgmma(acc, left, weights.at[xs.stage(fill)].transpose((1, 0)))
            plgpu.wgmma_wait(1)  # for the one before
            pl.when(step > 0)(lambda: xs.release(fill - 1))

        sums = acc[...]
        xs.release((lap + 1) * steps - 1)
        return sums

    def work(lap: Scalar) -> None:
        acc = plgpu.ACC((ROWS, 2 * width), jnp.float32)
        sums, (row, number) = pl.run_scoped(functools.partial(multiply, lap), acc), corner(lap)
        row = pl.multiple_of(row + warpgroup * ROWS, ROWS)
        finish(Tile(sums, row, number, staging.at[warpgroup]), other_refs, out_refs)

    @pl.when(warpgroup == CONSUMERS)
    def _producer() -> None:
        plgpu.set_max_registers(40, action="decrease")
        pl.loop(jnp.int32(0), laps)(load)
        xs.drain(laps * steps)

    @pl.when(warpgroup < CONSUMERS)
    def _consumer() -> None:
        plgpu.set_max_registers(232, action="increase")
        pl.loop(jnp.int32(0), laps)(work)
        plgpu.wait_smem_to_gmem(0)
