"""The gradient of the experts' matrices: for each, the sum of `left.T @ right` over its tiles.

Grid: (expert, tile of the left's columns, tile of the right's), one warpgroup each. A block goes
through its expert's rows in order, so every run gives the same bits.

The warpgroup keeps several stages in flight. It waits on a stage's barrier before reading the
stage, and refills it only after the wgmma that read it has finished. Two blocks share a
multiprocessor, so one multiplies as the other stores.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.mosaic.launch import make_kernel
from pallas_kernels.mosaic.pages import Ref, Scalar, div, operand, rem
from pallas_kernels.mosaic.softmax import ROWS

STAGES = 3


@jax.jit(static_argnames=("count", "interpret"))
def grouped_outer(
    left: Float[Array, "tiles height outputs"],
    right: Float[Array, "tiles height inputs"],
    experts: Int[Array, " tiles"],
    count: int,
    *,
    interpret: bool,
) -> Float[Array, "count outputs inputs"]:
    padding = (0, 0), (0, max(ROWS - left.shape[1], 0)), (0, 0)
    left, right = jnp.pad(left, padding), jnp.pad(right, padding)
    shape = count, left.shape[2], right.shape[2]
    tile = tuple(math.gcd(size, 2 * ROWS) for size in shape[1:])
    bounds = (experts < jnp.arange(count + 1)[:, None]).sum(axis=1, dtype=jnp.int32)
    return make_kernel(
        functools.partial(_kernel, tile),
        out_type=jax.ShapeDtypeStruct(shape, left.dtype),
        grid=(math.prod(shape) // math.prod(tile),),
        grid_names=("block",),
        name="grouped_outer",
        interpret=interpret,
    )(left, right, jnp.argsort(experts).astype(jnp.int32), bounds)


def _kernel(
    tile: tuple[int, ...], left: Ref, right: Ref, order: Ref, bounds: Ref, out: Ref
) -> None:
    """Expert e has the tiles `order[bounds[e] : bounds[e + 1]]`."""
    down, across = (size // own for size, own in zip(out.shape[1:], tile, strict=True))
    block = lax.axis_index("block")
    expert, row = div(block, down * across), rem(div(block, across), down) * tile[0]
    columns, parts = pl.ds(rem(block, across) * tile[1], tile[1]), tile[0] // ROWS
    first, per_tile = bounds[expert], left.shape[1] // ROWS
    steps = (bounds[expert + 1] - first) * per_tile

    def add_up(
        accs: list[Ref], lefts: Ref, rights: Ref, ready: Ref
    ) -> list[Float32[Array, "64 n"]]:
        def fetch(step: Scalar) -> None:
            where = order[first + div(step, per_tile)], pl.ds(rem(step, per_tile) * ROWS, ROWS)
            stage = rem(step, STAGES)
            copy = functools.partial(plgpu.copy_gmem_to_smem, barrier=ready.at[stage])
            copy(right.at[*where, columns], rights.at[stage])
            for part in range(parts):
                copy(left.at[*where, pl.ds(row + part * ROWS, ROWS)], lefts.at[stage, part])

        pl.loop(jnp.int32(0), jnp.minimum(steps, STAGES - 1))(fetch)

        @pl.loop(jnp.int32(0), steps)
        def _(step: Scalar) -> None:
            stage, ahead = rem(step, STAGES), step + STAGES - 1
            plgpu.barrier_wait(ready.at[stage])
            for part, acc in enumerate(accs):
                plgpu.wgmma(acc, lefts.at[stage, part].transpose((1, 0)), rights.at[stage])
            plgpu.wgmma_wait(parts)  # for the step before
            pl.when(ahead < steps)(functools.partial(fetch, ahead))

        return [acc[...] for acc in accs]

    def with_accumulators(*buffers: Ref) -> list[Array]:
        accs = [plgpu.ACC((ROWS, tile[1]), jnp.float32)] * parts
        return pl.run_scoped(lambda accs: add_up(accs, *buffers), accs)

    sums = pl.run_scoped(
        with_accumulators,
        operand((STAGES, parts, ROWS, ROWS), left.dtype),
        operand((STAGES, ROWS, tile[1]), left.dtype),
        plgpu.Barrier(num_arrivals=1 + parts, num_barriers=STAGES),
    )

    def store(staging: Ref) -> None:
        for part, total in enumerate(sums):
            staging[part] = total.astype(out.dtype)
            plgpu.commit_smem()
            target = out.at[expert, pl.ds(row + part * ROWS, ROWS), columns]
            plgpu.copy_smem_to_gmem(staging.at[part], target)
        plgpu.wait_smem_to_gmem(0)

    pl.run_scoped(store, operand((parts, ROWS, tile[1]), out.dtype))
