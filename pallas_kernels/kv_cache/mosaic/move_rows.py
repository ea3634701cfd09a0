"""The rewind's scatter, in place.

Grid: (sequence, pool, group of KV heads), one warpgroup each; one launch serves `POOLS` pools.
A warpgroup copies its source rows into shared memory, waiting for each, and only then copies
them to their targets. No other warpgroup touches those rows, so overlapping ranges are safe.
A row that is too long for one copy's last axis moves as several shorter ones.
"""

import functools
import math

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int, Shaped

from pallas_kernels.kv_cache.support import rewind_heads
from pallas_kernels.mosaic.launch import as_one_op, make_kernel
from pallas_kernels.mosaic.pages import LONGEST_COPY, Ref, Scalar, div, rem

POOLS = 16  # each takes a copy descriptor among the launch's parameters


def move_rows(
    pools: list[Shaped[Array, "pages kv_heads page_size d"]],
    sources: Int[Array, "batch moves"],
    targets: Int[Array, "batch moves"],
    *,
    interpret: bool,
) -> list[Shaped[Array, "pages kv_heads page_size d"]]:
    """An entry is `page * page_size + row`, or -1 for no move."""
    groups = [pools[first : first + POOLS] for first in range(0, len(pools), POOLS)]
    return [pool for group in groups for pool in _launch(group, sources, targets, interpret)]


@jax.jit(static_argnames="interpret")
def _launch(
    pools: list[Shaped[Array, "pages kv_heads page_size d"]],
    sources: Int[Array, "batch moves"],
    targets: Int[Array, "batch moves"],
    interpret: bool,
) -> list[Shaped[Array, "pages kv_heads page_size d"]]:
    (batch, moves), shape, dtype = sources.shape, pools[0].shape, pools[0].dtype
    pages, kv_heads, _, d = shape
    heads = rewind_heads(kv_heads, d, dtype, moves)
    row, width = d * dtype.itemsize, min(d, LONGEST_COPY)
    # A copy starts at a multiple of 128 bytes.
    held = (moves, math.lcm(heads * row, 128) // row, d // width, width)
    kernel = make_kernel(
        functools.partial(_kernel, heads),
        out_type=(),
        scratch_types=[plgpu.SMEM(held, dtype), plgpu.Barrier()],
        grid=(batch, len(pools), kv_heads // heads),
        grid_names=("sequence", "pool", "heads"),
        name="move_rows",
        interpret=interpret,
    )

    @as_one_op
    def run(pools: list[Array], *moves: Array) -> list[Array]:
        refs = [jax.new_ref(pool.reshape(pages, kv_heads, -1, width)) for pool in pools]
        kernel(refs, *moves)
        return [jax.freeze(ref).reshape(shape) for ref in refs]

    return run(pools, sources, targets)


def _kernel(
    heads: int, pool_refs: list[Ref], sources_ref: Ref, targets_ref: Ref, held: Ref, arrived: Ref
) -> None:
    sequence, which, group = map(lax.axis_index, ("sequence", "pool", "heads"))
    (moves, _, pieces, _), held = held.shape, held.at[:, pl.ds(0, heads)]

    def move(pool: Ref) -> None:
        def rows(entry: Scalar) -> Ref:
            first = entry if pieces == 1 else entry * pieces
            page, row = div(first, pool.shape[2]), rem(first, pool.shape[2])
            return pool.at[page, pl.ds(group * heads, heads), pl.ds(row, pieces)]

        @pl.loop(0, moves)
        def _read(index: Scalar) -> None:
            source = sources_ref[sequence, index]

            @pl.when(source >= 0)
            def _() -> None:
                plgpu.copy_gmem_to_smem(rows(source), held.at[index], arrived)
                plgpu.barrier_wait(arrived)

        plgpu.commit_smem()

        @pl.loop(0, moves)
        def _write(index: Scalar) -> None:
            target = targets_ref[sequence, index]
            pl.when(target >= 0)(lambda: plgpu.copy_smem_to_gmem(held.at[index], rows(target)))

        plgpu.wait_smem_to_gmem(0)

    for index, pool in enumerate(pool_refs):
        pl.when(which == index)(functools.partial(move, pool))
