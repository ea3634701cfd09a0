"""The search for thresholds, with all its passes in one kernel.

Grid: a thread block of `WORKERS` warpgroups for each row. In a pass, each sums its part of the row
above seven trials and leaves the sums in shared memory. Worker 0 adds them up and leaves the
answer so far there. All workers meet at a barrier after each of those two writes, so neither is
repeated before it has been read.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float32

from pallas_kernels.mosaic.launch import make_kernel
from pallas_kernels.mosaic.pages import Ref, Scalar

WORKERS = 8
VECTOR = 512  # values that a warpgroup reads with one instruction
VECTORS = 4  # that it has in flight
LAP = WORKERS * VECTORS * VECTOR
# A pass finds this many of the answer's 30 bits, so it must divide 30. With more, the sums would
# not fit in registers.
BITS = 3
TRIALS = range(1, 2**BITS)

type _Sums = list[Float32[Array, " vector"]]


@jax.jit(static_argnames="interpret")
def thresholds(
    values: Float32[Array, "rows n"],
    target: Float32[Array, " rows"],
    by_count: Bool[Array, ""],
    *,
    interpret: bool,
) -> Float32[Array, " rows"]:
    """Whole laps are read where they lie, if their rows start at multiples of 16 bytes."""
    rows, n = values.shape
    whole = 0 if n % 4 else n // LAP * LAP
    rest = jnp.pad(values[:, whole:], ((0, 0), (0, -n % LAP)))
    parts = [values] * (whole > 0) + [rest] * (whole < n)
    found = make_kernel(
        _kernel,
        out_type=jax.ShapeDtypeStruct((rows,), jnp.int32),
        scratch_types=[
            plgpu.SMEM((len(TRIALS), WORKERS, VECTOR), jnp.float32),
            plgpu.SMEM((1,), jnp.int32),
            plgpu.Barrier(num_arrivals=WORKERS, num_barriers=2),
        ],
        grid=(rows,),
        grid_names=("row",),
        num_threads=WORKERS,
        thread_name="worker",
        name="thresholds",
        interpret=interpret,
        reduces_across_warps=True,
    )(parts, target, by_count.astype(jnp.float32)[None])
    return lax.bitcast_convert_type(found, jnp.float32)


def _kernel(
    parts: list[Ref],
    target_ref: Ref,
    least_ref: Ref,
    out_ref: Ref,
    shares: Ref,
    answer: Ref,
    meetings: Ref,
) -> None:
    """No value weighs less than `least`, which is 1 to count them and 0 to sum them."""
    row, worker = lax.axis_index("row"), lax.axis_index("worker")
    target, least = target_ref[row], least_ref[0]
    layout = plgpu.Layout.WG_STRIDED((VECTOR,), vec_size=4)
    load = functools.partial(plgpu.load, layout=layout, optimized=False)

    def meet(index: int) -> None:
        plgpu.barrier_arrive(meetings.at[index])
        plgpu.barrier_wait(meetings.at[index])

    def try_bits(step: Scalar, found: Scalar) -> Scalar:
        unit = jnp.int32(1 << (30 - BITS)) >> BITS * step

        def add(part: Ref, lap: Scalar, sums: _Sums) -> _Sums:
            first = lap * LAP + worker * (VECTORS * VECTOR)
            for values in [
                load(part.at[row, pl.ds(first + i * VECTOR, VECTOR)]) for i in range(VECTORS)
            ]:
                bits, weights = (
                    lax.bitcast_convert_type(values, jnp.int32),
                    jnp.maximum(values, least),
                )
                sums = [
                    jnp.where(bits >= found + n * unit, total + weights, total)
                    for n, total in zip(TRIALS, sums, strict=True)
                ]
            return sums

        sums = [plgpu.layout_cast(jnp.zeros(VECTOR, jnp.float32), layout)] * len(TRIALS)
        for part in parts:
            laps = jnp.int32(part.shape[1] // LAP)
            sums = lax.fori_loop(jnp.int32(0), laps, functools.partial(add, part), sums)
        for index, total in enumerate(sums):
            shares[index, worker] = total
        meet(0)

        @pl.when(worker == 0)
        def _decide() -> None:
            totals = (shares[index].sum() for index in range(len(TRIALS)))
            answer[0] = found + unit * sum((total >= target).astype(jnp.int32) for total in totals)

        meet(1)
        return answer[0]

    passes = jnp.where(target < jnp.float32(jnp.inf), jnp.int32(30 // BITS), jnp.int32(0))
    found = lax.fori_loop(jnp.int32(0), passes, try_bits, jnp.int32(0))

    @pl.when(worker == 0)
    def _store() -> None:
        out_ref[row] = found
