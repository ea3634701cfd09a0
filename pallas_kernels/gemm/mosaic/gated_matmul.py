"""A gated matmul of many rows. The gate comes before the store, which saves a pass over the sums.

Grid: one persistent thread block per multiprocessor, which takes tiles of 128 rows in turn. The
tiles go through the outputs for a band of rows at a time, so that those rows stay in L2.

A thread block has three warpgroups. The producer fetches slices of x, of the gate's weights and of
the up projection's into a ring, and runs ahead into the next tile. Two consumers take 64 rows each.
A stage has a `ready` barrier, completed by its copies, and a `free` barrier, on which each consumer
arrives once its wgmma has read the stage. Each consumer stores through a buffer of its own.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32

from pallas_kernels.backends import multiprocessors
from pallas_kernels.gemm import xla
from pallas_kernels.gemm.fused import Activation, Fused, sigmoid_input
from pallas_kernels.gemm.support import GATED_ROWS, gated_width
from pallas_kernels.mosaic.launch import make_kernel
from pallas_kernels.mosaic.pages import Ref, Scalar, div, operand, rem
from pallas_kernels.mosaic.ring import Ring
from pallas_kernels.mosaic.softmax import ROWS

CONSUMERS = GATED_ROWS // ROWS
STAGE_INPUTS = 64
STAGES = 4
BAND = 16  # tiles of rows, at most


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def gated_matmul(
    x: Float[Array, "rows inputs"],
    weight: Float[Array, "2*results inputs"],
    activation: Activation,
    interpret: bool,
) -> Float[Array, "rows results"]:
    rows, results = len(x), len(weight) // 2
    width = gated_width(rows, results)
    # The interpreter mistakes the register references of two blocks for one, and reports a race.
    grid = 1 if interpret else min(multiprocessors(), rows // GATED_ROWS * results // width)
    ready = plgpu.Barrier(num_arrivals=3, num_barriers=STAGES)
    free = plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=STAGES)
    return make_kernel(
        functools.partial(_kernel, grid, activation),
        out_type=jax.ShapeDtypeStruct((rows, results), x.dtype),
        scratch_types=[
            Ring(operand((STAGES, GATED_ROWS, STAGE_INPUTS), x.dtype), ready, free),
            operand((STAGES, 2 * width, STAGE_INPUTS), x.dtype),
            operand((CONSUMERS, ROWS, width), x.dtype),
        ],
        grid=(grid,),
        grid_names=("block",),
        num_threads=CONSUMERS + 1,
        thread_name="warpgroup",
        name="gated_matmul",
        interpret=interpret,
    )(x, weight)


@gated_matmul.defjvp
def _in_xla(
    activation: Activation, interpret: bool, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    """Calls of this size are the ones that training makes, and a derivative needs the sums."""
    fused = Fused(gated=True, activation=activation)
    return jax.jvp(lambda x, weight: xla.matmul(x, weight, fused, x.dtype), primals, tangents)


def _kernel(
    grid: int,
    activation: Activation,
    x_ref: Ref,
    weight_ref: Ref,
    out_ref: Ref,
    xs: Ring,
    weights: Ref,
    staging: Ref,
) -> None:
    """A stage of `weights` goes with the same stage of `xs`, and shares its barriers."""
    block, warpgroup = lax.axis_index("block"), lax.axis_index("warpgroup")
    (rows, results), width, steps = out_ref.shape, staging.shape[2], x_ref.shape[1] // STAGE_INPUTS
    down, across = rows // GATED_ROWS, results // width
    band = max(count for count in range(1, BAND + 1) if down % count == 0)
    laps = div(down * across - block + grid - 1, grid)

    def corner(lap: Scalar) -> tuple[Scalar, Scalar]:
        """The first row and the first result of the block's tile."""
        tile = lap * grid + block
        row = div(tile, band * across) * band + rem(tile, band)
        return row * GATED_ROWS, rem(div(tile, band), across) * width

    def load(lap: Scalar) -> None:
        row, column = corner(lap)

        @pl.loop(jnp.int32(0), jnp.int32(steps))
        def _(step: Scalar) -> None:
            fill, span = lap * steps + step, pl.ds(step * STAGE_INPUTS, STAGE_INPUTS)
            buffer, ready = xs.claim(fill)
            plgpu.copy_gmem_to_smem(x_ref.at[pl.ds(row, GATED_ROWS), span], buffer, ready)
            for half in range(2):
                source = weight_ref.at[pl.ds(half * results + column, width), span]
                target = weights.at[xs.stage(fill), pl.ds(half * width, width)]
                plgpu.copy_gmem_to_smem(source, target, ready)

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
        sums, (row, column) = pl.run_scoped(functools.partial(multiply, lap), acc), corner(lap)
        gate, up = sums[:, :width], sums[:, width:]
        y = gate / (1 + jnp.exp(-sigmoid_input(gate, activation))) * up
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # the tile before may still be leaving
        staging[warpgroup] = y.astype(staging.dtype)
        plgpu.commit_smem()
        target = out_ref.at[pl.ds(row + warpgroup * ROWS, ROWS), pl.ds(column, width)]
        plgpu.copy_smem_to_gmem(staging.at[warpgroup], target)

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
