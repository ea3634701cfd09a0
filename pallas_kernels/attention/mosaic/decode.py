"""Split-KV paged decode, with one warpgroup for each thread block of the grid in `grid.py`.

The warpgroup keeps one or two blocks in flight. Keys and values have their own stages and barriers.
The warpgroup waits on a barrier before reading its stage, and refills the stage only after the
wgmma that read it has finished, so no barrier is needed in the other direction.

A block of fp8, or of pages too short for the layout that wgmma reads, is first unpacked into a
buffer of its own. That happens while the other matmul runs: a block's values during its scores, and
the next block's keys during its weighing.

A thread block that has a multiprocessor to itself hides its waits and its copies under the matmuls
in that way too. Its values are then still being read, so it refills the stage of the block before.

A split of several sequences needs their queries one below the other. No copy can lay them out so
for wgmma, so they land in a plain buffer first, and pass through the registers.

For heads of 512, and where most multiprocessors would be idle, two thread blocks compute the same
scores, and each weighs half of the values.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.attention.mosaic.grid import (
    AXES,
    BLOCK,
    Plan,
    Split,
    Work,
    for_each_split,
    member_rows,
)
from pallas_kernels.attention.mosaic.merge import mergeable_height
from pallas_kernels.attention.mosaic.splits import cascade_splits, decode_in_splits
from pallas_kernels.attention.mosaic.uneven_splits import UnevenSplits
from pallas_kernels.attention.operands import Attended, AttentionConfig, PagedKV
from pallas_kernels.masks import Tree
from pallas_kernels.mosaic import softmax
from pallas_kernels.mosaic.launch import RESIDENT, make_kernel
from pallas_kernels.mosaic.pages import (
    LONGEST_COPY,
    Blocks,
    Ref,
    Scalar,
    channels,
    clear_tail,
    operand,
    rem,
    strips,
    unpack,
)
from pallas_kernels.mosaic.softmax import ROWS, WIDEST, Softmax

type _State = tuple[Softmax, Float[Array, "rows d"]]
type _Source = tuple[Ref, Ref, Ref]  # a pool, the stages that it fills, and their barriers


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
        uneven = work.keys.splits
        height = mergeable_height(plan.height, keys.value_size) if uneven else plan.height
        return make_kernel(
            functools.partial(_kernel, plan, stages + plan.alone),
            out_type=plan.out_types(height, keys.value_size, uneven),
            grid=plan.launch_grid,
            grid_names=AXES,
            name="paged_decode",
            interpret=interpret,
        )(work)

    stages, resident = _stages_and_resident(keys)
    return decode_in_splits(launch, q, keys, tree, config, resident, splits, interpret)


@jax.jit
def plan_cascade(q: Float[Array, "batch q_len q_heads d"], keys: PagedKV) -> UnevenSplits | None:
    return cascade_splits(q, keys, 1 if keys.v is None else _stages_and_resident(keys)[1])


def _stages_and_resident(keys: PagedKV) -> tuple[int, int]:
    if keys.k.shape[3] <= 128:
        return 2, RESIDENT
    if keys.k.shape[3] > WIDEST:
        return 1, 1
    if Blocks(BLOCK, keys.page_size, keys.pages).needs_unpacking(keys.k):
        return 2, 1  # the buffers to unpack into leave no room for another thread block
    return 1, RESIDENT  # a second thread block hides more than a second stage


def _kernel(plan: Plan, stages: int, work: Work, out_ref: Ref, lse_ref: Ref = None) -> None:
    def run(split: Split) -> None:
        running, out = _attend(split, stages, out_ref.shape[-1] // plan.value_parts)
        _store(split, running, out, out_ref, lse_ref)

    for_each_split(plan, work, run)


def _attend(split: Split, stages: int, value_d: int) -> _State:
    work, blocks, steps = split.work, split.plan.blocks, split.steps
    k_ref, v_ref = work.keys.k, channels(work.keys.v, split.value_part, value_d)
    d, ahead = k_ref.shape[3], stages - split.plan.alone

    def attend(
        q: Ref, q_ready: Ref, k: Ref, v: Ref, k_ready: Ref, v_ready: Ref, *unpacked: Ref
    ) -> _State:
        def acquire(ring: Ref, ready: Ref, stage: Scalar, into: Ref) -> None:
            plgpu.barrier_wait(ready.at[stage])
            if unpacked:
                unpack(ring.at[stage], into, blocks.tiled)

        def fetch(step: Scalar | int, runs: list[tuple[Scalar, Scalar]], *sources: _Source) -> None:
            @pl.when(step < steps)
            def _() -> None:
                stage = rem(jnp.int32(step), stages)
                for pool, ring, ready in sources:
                    blocks.fetch(pool, split.head, runs, ring.at[stage], ready.at[stage])

        of_keys, of_values = (k_ref, k, k_ready), (v_ref, v, v_ready)
        for step, runs in enumerate([split.locate(step) for step in range(ahead)]):
            fetch(step, runs, of_keys, of_values)
        plgpu.barrier_wait(q_ready)

        def take_keys(step: Scalar) -> None:
            into = unpacked[0] if unpacked else None
            pl.when(step < steps)(lambda: acquire(k, k_ready, rem(step, stages), into))

        def fold(step: Scalar, state: _State) -> _State:
            running, out = state
            stage = rem(step, stages)
            upcoming = split.locate(step + ahead)  # early, so that the wait hides the lookup
            refill = functools.partial(fetch, step + ahead, upcoming)
            keys, values = unpacked or (k.at[stage], v.at[stage])

            def take_values() -> None:
                acquire(v, v_ready, stage, values)
                clear_tail(values, split.live(step))

            def look_ahead() -> None:
                refill(of_keys, of_values)
                take_keys(step + 1)

            def add(scores: Float[Array, "rows block"]) -> tuple[Softmax, Array, Array]:
                return running.add(
                    _masked(split, split.modified(scores, step), step), split.softmax_scale
                )

            if unpacked or split.plan.alone:
                running, weights, rescale = add(softmax.scores_of(q, keys, take_values))
                return running, softmax.accumulate_values(out, rescale, weights, values, look_ahead)
            plgpu.barrier_wait(k_ready.at[stage])
            scores = softmax.scores_of(q, keys)
            refill(of_keys)
            running, weights, rescale = add(scores)
            take_values()
            out = softmax.accumulate_values(out, rescale, weights, values)
            refill(of_values)
            return running, out

        if unpacked or split.plan.alone:
            take_keys(jnp.int32(0))
        return lax.fori_loop(0, steps, fold, (split.begin(), softmax.zeros(value_d)))

    def with_queries(q: Ref, q_ready: Ref) -> _State:
        fetch = functools.partial(split.fetch_queries, q, q_ready)
        if split.span and split.capacity > 1:
            lax.cond(split.span.members > 1, lambda: _stack_queries(split, q, q_ready), fetch)
        else:
            fetch()
        unpacked = (d, value_d) if blocks.needs_unpacking(k_ref) else ()
        return pl.run_scoped(
            functools.partial(attend, q, q_ready),
            blocks.ring(stages, k_ref),
            blocks.ring(stages, v_ref),
            blocks.barriers(stages),
            blocks.barriers(stages),
            *(operand((BLOCK, width), work.q.dtype) for width in unpacked),
        )

    return pl.run_scoped(with_queries, operand((ROWS, d), work.q.dtype), plgpu.Barrier())


def _stack_queries(split: Split, into: Ref, ready: Ref) -> None:
    """The rings take the landing buffer's place next, so `unpack` ends with a fence."""
    q_ref: Ref = split.work.q
    (height, d), capacity = q_ref.shape[3:], split.capacity
    width = min(d, LONGEST_COPY)

    def through(landing: Ref, landed: Ref) -> None:
        for part in range(d // width):
            stack(channels(q_ref, part, width), channels(into, part, width), landing, landed)
        plgpu.barrier_arrive(ready)

    def stack(source: Ref, target: Ref, landing: Ref, landed: Ref) -> None:
        @pl.loop(0, capacity)
        def _(member: Scalar) -> None:
            sequence = jnp.minimum(split.sequence + member, q_ref.shape[0] - 1)
            rows = landing.at[pl.ds(member * member_rows(q_ref), height)]
            plgpu.copy_gmem_to_smem(source.at[sequence, split.head, 0], rows, landed)

        plgpu.barrier_wait(landed)
        unpack(landing, target, tiled=False)

    landing = plgpu.SMEM((ROWS, width), q_ref.dtype)
    pl.run_scoped(through, landing, plgpu.Barrier(num_arrivals=capacity))


def _store(
    split: Split, running: Softmax, out: Float[Array, "rows d"], out_ref: Ref, lse_ref: Ref
) -> None:
    out, height = running.normalise(out, split.out_scale).astype(out_ref.dtype), split.plan.height
    out_ref = channels(out_ref, split.value_part, out.shape[1])

    def through(*buffers: Ref) -> None:
        for staging, (strip, _) in zip(buffers, strips(out, out_ref), strict=True):
            staging[...] = strip
        plgpu.commit_smem()

        def send(member: Scalar | int) -> None:
            rows = pl.ds(member * member_rows(split.work.q), height)
            targets = strips(out, out_ref.at[*split.output(member), pl.ds(0, height)])
            for staging, (_, target) in zip(buffers, targets, strict=True):
                plgpu.copy_smem_to_gmem(staging.at[rows], target)

        if split.span and split.capacity > 1:
            pl.loop(0, split.span.members)(send)
        else:
            send(0)
        if lse_ref is not None:

            @pl.when(split.value_part == 0)
            def _() -> None:
                lse_ref[split.here] = running.lse()

        plgpu.wait_smem_to_gmem(0)

    pl.run_scoped(through, *(plgpu.SMEM(x.shape, x.dtype) for x, _ in strips(out, out_ref)))


def _masked(
    split: Split, scores: Float[Array, "rows block"], step: Scalar
) -> Float[Array, "rows block"]:
    """Without a window, every row sees all of a block that ends before the first query."""
    mask = functools.partial(split.masked, step=step)
    if split.work.config.window_left >= 0:
        return mask(scores)
    return lax.cond(split.live(step) - split.plan.q_len < BLOCK, mask, lambda x: x, scores)
