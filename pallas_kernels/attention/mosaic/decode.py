"""Split-KV paged decode, with one warpgroup for each thread block of the grid in `splits.py`.

The warpgroup keeps `STAGES` blocks in flight. It waits on a stage's barrier before reading the
stage, and refills the stage only after the wgmma that read it has finished, so no barrier is
needed in the other direction. A block of fp8, or of pages too short for the layout that wgmma
reads, is first unpacked into a buffer of its own. That happens while the other matmul runs: a
block's values during its scores, and the next block's keys during its weighing.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.attention.mosaic.splits import AXES, BLOCK, Plan, Split, Work, decode_in_splits
from pallas_kernels.attention.operands import Attended, AttentionConfig, PagedKV
from pallas_kernels.masks import Tree
from pallas_kernels.mosaic import softmax
from pallas_kernels.mosaic.launch import RESIDENT, launch_options
from pallas_kernels.mosaic.pages import (
    Ref,
    Scalar,
    clear_tail,
    operand,
    rem,
    strips,
    unpack,
)
from pallas_kernels.mosaic.softmax import ROWS, Softmax

STAGES = 2

type _State = tuple[Softmax, Float[Array, "rows d"]]


@jax.jit(static_argnames=("interpret", "splits"))
def paged_decode(
    q: Float[Array, "batch q_len q_heads d"],
    keys: PagedKV,
    tree: Tree | None,
    config: AttentionConfig,
    *,
    interpret: bool,
    splits: int | None = None,
) -> Attended:
    def launch(plan: Plan, work: Work) -> list[Array]:
        return plgpu.kernel(
            functools.partial(_kernel, plan),
            out_type=plan.out_types(plan.height, keys.value_size),
            grid=plan.grid,
            grid_names=AXES,
            **launch_options("paged_decode", interpret),
        )(work)

    resident = RESIDENT if q.shape[3] <= 128 else 1
    return decode_in_splits(launch, q, keys, tree, config, resident, splits, interpret)


def _kernel(plan: Plan, work: Work, out_ref: Ref, lse_ref: Ref = None) -> None:
    split, blocks, k_ref, v_ref = Split(plan, work), plan.blocks, work.keys.k, work.keys.v
    d, steps = out_ref.shape[-1], split.steps

    def attend(
        q: Ref, k: Ref, v: Ref, q_ready: Ref, k_ready: Ref, v_ready: Ref, *unpacked: Ref
    ) -> _State:
        def acquire(ring: Ref, ready: Ref, stage: Scalar, into: Ref) -> None:
            plgpu.barrier_wait(ready.at[stage])
            if unpacked:
                unpack(ring.at[stage], into, blocks.tiled)

        def fetch(runs: list[tuple[Scalar, Scalar]], stage: Scalar | int) -> None:
            blocks.fetch(k_ref, split.head, runs, k.at[stage], k_ready.at[stage])
            blocks.fetch(v_ref, split.head, runs, v.at[stage], v_ready.at[stage])

        split.fetch_queries(q, q_ready)
        for stage, runs in enumerate([split.locate(step) for step in range(STAGES)]):
            pl.when(stage < steps)(functools.partial(fetch, runs, stage))
        plgpu.barrier_wait(q_ready)

        def unpack_keys(step: Scalar) -> None:
            pl.when(step < steps)(lambda: acquire(k, k_ready, rem(step, STAGES), unpacked[0]))

        def fold(step: Scalar, state: _State) -> _State:
            running, out = state
            stage = rem(step, STAGES)
            upcoming = split.locate(step + STAGES)  # early, so that the wait hides the lookup
            keys, values = unpacked or (k.at[stage], v.at[stage])
            if not unpacked:
                plgpu.barrier_wait(k_ready.at[stage])

            def score(acc: Ref) -> Float[Array, "rows block"]:
                plgpu.wgmma(acc, q, keys.transpose((1, 0)))
                acquire(v, v_ready, stage, values)  # while the matmul runs
                clear_tail(values, split.live(step))
                return acc[...]

            def refill() -> None:
                pl.when(step + STAGES < steps)(functools.partial(fetch, upcoming, stage))

            def look_ahead() -> None:
                refill()
                unpack_keys(step + 1)

            scores = pl.run_scoped(score, plgpu.ACC((ROWS, BLOCK), jnp.float32))
            scores = _masked(split, split.biased(scores, step), step)
            running, weights, rescale = running.add(scores, split.scale)
            if unpacked:
                return running, softmax.accumulate_values(
                    out, rescale, weights, values, meanwhile=look_ahead
                )
            out = softmax.accumulate_values(out, rescale, weights, values)
            refill()
            return running, out

        if unpacked:
            unpack_keys(jnp.int32(0))
        return lax.fori_loop(0, steps, fold, (split.begin(), softmax.zeros(d)))

    running, out = pl.run_scoped(
        attend,
        operand((ROWS, d), work.q.dtype),
        blocks.ring(STAGES, k_ref),
        blocks.ring(STAGES, v_ref),
        plgpu.Barrier(),
        blocks.barriers(STAGES),
        blocks.barriers(STAGES),
        *[operand((BLOCK, d), work.q.dtype)] * (2 if blocks.needs_unpacking(k_ref) else 0),
    )

    out = running.normalise(out, split.out_scale).astype(out_ref.dtype)
    parts = strips(out, out_ref.at[split.here])

    def store(*buffers: Ref) -> None:
        for staging, (strip, target) in zip(buffers, parts, strict=True):
            staging[...] = strip
            plgpu.commit_smem()
            plgpu.copy_smem_to_gmem(staging.at[pl.ds(0, plan.height)], target)
        if lse_ref is not None:
            lse_ref[split.here] = running.lse()
        plgpu.wait_smem_to_gmem(0)

    pl.run_scoped(store, *(plgpu.SMEM(strip.shape, strip.dtype) for strip, _ in parts))


def _masked(
    split: Split, scores: Float[Array, "rows block"], step: Scalar
) -> Float[Array, "rows block"]:
    """Without a window, every row sees all of a block that ends before the first query."""
    mask = functools.partial(split.masked, step=step)
    if split.work.config.window_left >= 0:
        return mask(scores)
    return lax.cond(split.live(step) - split.plan.q_len < BLOCK, mask, lambda x: x, scores)
