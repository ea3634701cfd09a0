"""Split-KV decode over one latent row per token, on the grid in `grid.py`.

A thread block has three warpgroups. The producer fetches the queries, and the rows into a ring. An
output of 512 channels is too wide for one warpgroup's registers, so two consumers take half each.
Both compute all the scores, which costs less than the wait for memory and spares them any exchange.

Barriers:
- The ring's are those of `prefill.py`.
- The last block lands on a barrier of the producer's own. The producer clears its rows past
  `kv_len`, and only then arrives on `ready` in place of the copies. So the consumers never write to
  the ring.
- fp8 lands in two buffers of the producer's own, which leave room for a ring of one. The producer
  widens each block into that, clears it if it is the last, and then arrives on `ready`. It refills
  a landing buffer only after it has widened it.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float

from pallas_kernels.attention.mosaic.grid import AXES, BLOCK, Plan, Split, Work
from pallas_kernels.attention.mosaic.splits import decode_in_splits
from pallas_kernels.attention.operands import Attended, AttentionConfig, PagedKV
from pallas_kernels.masks import Tree
from pallas_kernels.mosaic import softmax
from pallas_kernels.mosaic.launch import make_kernel
from pallas_kernels.mosaic.pages import Ref, Scalar, clear_tail, is_fp8, operand, rem, unpack
from pallas_kernels.mosaic.ring import Ring
from pallas_kernels.mosaic.softmax import ROWS, Softmax

CONSUMERS = 2
STAGES = 2
STRIP = 64  # the channels that the producer's few registers can clear at once

type _State = tuple[Softmax, Float[Array, "rows half"]]


class _LatentBuffers(NamedTuple):
    q: Ref
    q_ready: Ref
    rows: Ring
    landed: Ref
    landing: Ref | None


@jax.jit(static_argnames="interpret")
def mla_decode(
    q: Float[Array, "batch q_len q_heads d"],
    keys: PagedKV,
    tree: Tree | None,
    config: AttentionConfig,
    *,
    interpret: bool,
) -> Attended:
    def launch(plan: Plan, work: Work) -> list[Array]:
        blocks, (_, _, _, d), fp8 = plan.blocks, q.shape, is_fp8(keys.k)
        stages, arrivals = (
            (1, plgpu.Barrier(num_barriers=1)) if fp8 else (STAGES, blocks.barriers(STAGES))
        )
        shared = _LatentBuffers(
            q=operand((ROWS, d), work.q.dtype),
            q_ready=plgpu.Barrier(
                num_arrivals=work.keys.splits.capacity if work.keys.splits else 1
            ),
            rows=Ring(
                operand((stages, BLOCK, d), work.q.dtype),
                arrivals,
                plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=stages),
            ),
            landed=blocks.barriers(STAGES if fp8 else 1),
            landing=blocks.ring(STAGES, work.keys.k) if fp8 else None,
        )
        return make_kernel(
            functools.partial(_kernel, plan),
            # No room is left to stage the output, and only 32-bit values leave registers well.
            out_type=plan._replace(out_dtype=jnp.float32).out_types(
                ROWS, keys.value_size, work.keys.splits
            ),
            scratch_types={"shared": shared},
            grid=plan.grid,
            grid_names=AXES,
            num_threads=CONSUMERS + 1,
            thread_name="warpgroup",
            name="mla_decode",
            interpret=interpret,
        )(work)

    return decode_in_splits(
        launch, q, keys, tree, config, resident=1, splits=None, interpret=interpret
    )


def _kernel(
    plan: Plan, work: Work, out_ref: Ref, lse_ref: Ref = None, *, shared: _LatentBuffers
) -> None:
    warpgroup, span = lax.axis_index("warpgroup"), Split(plan, work).span
    needed = span is None or span.members > 0

    @pl.when(needed & (warpgroup == CONSUMERS))
    def _producer() -> None:
        plgpu.set_max_registers(56, action="decrease")
        split, load = Split(plan, work), _load if shared.landing is None else _load_and_widen
        _fetch_queries(split, shared)
        load(split, shared, out_ref.shape[-1])
        shared.rows.drain(split.steps)

    @pl.when(needed & (warpgroup < CONSUMERS))
    def _consumer() -> None:
        plgpu.set_max_registers(224, action="increase")
        split, half = Split(plan, work), out_ref.shape[-1] // CONSUMERS
        own = pl.ds(pl.multiple_of(warpgroup * half, half), half)
        plgpu.barrier_wait(shared.q_ready)

        def fold(step: Scalar, state: _State) -> _State:
            running, out = state
            rows = shared.rows.acquire(step)
            scores = softmax.scores_of(shared.q, rows)
            scores = split.masked(split.modified(scores, step), step)
            running, weights, rescale = running.add(scores, split.softmax_scale)
            out = softmax.accumulate_values(out, rescale, weights, rows.at[:, own])
            shared.rows.release(step)
            return running, out

        running, out = lax.fori_loop(0, split.steps, fold, (split.begin(), softmax.zeros(half)))
        out_ref[*split.here, :, own] = running.normalise(out, split.out_scale)
        if lse_ref is not None:

            @pl.when(warpgroup == 0)
            def _() -> None:
                lse_ref[split.here] = running.lse()


def _fetch_queries(split: Split, shared: _LatentBuffers) -> None:
    """Each member's go below those before. The producer arrives in place of an absent one's."""
    split.fetch_queries(shared.q, shared.q_ready)
    for member in range(1, split.capacity):
        assert split.span
        fetch = functools.partial(split.fetch_queries, shared.q, shared.q_ready, member)
        lax.cond(member < split.span.members, fetch, lambda: plgpu.barrier_arrive(shared.q_ready))


def _load(split: Split, shared: _LatentBuffers, value_size: int) -> None:
    blocks, pool, last = split.plan.blocks, split.work.keys.k, split.steps - 1

    @pl.loop(0, jnp.maximum(last, 0))
    def _whole(step: Scalar) -> None:
        runs = split.locate(step)
        blocks.fetch(pool, split.head, runs, *shared.rows.claim(step))

    @pl.when(last >= 0)
    def _last() -> None:
        runs = split.locate(last)
        buffer, ready = shared.rows.claim(last)
        blocks.fetch(pool, split.head, runs, buffer, shared.landed.at[0])
        plgpu.barrier_wait(shared.landed.at[0])
        for first in range(0, value_size, STRIP):
            clear_tail(buffer.at[:, pl.ds(first, STRIP)], split.live(last))
        for _ in runs:
            plgpu.barrier_arrive(ready)


def _load_and_widen(split: Split, shared: _LatentBuffers, value_size: int) -> None:
    blocks, pool = split.plan.blocks, split.work.keys.k
    landing: Ref = shared.landing

    def land(step: Scalar | int, stage: Scalar | int) -> None:
        blocks.fetch(
            pool, split.head, split.locate(step), landing.at[stage], shared.landed.at[stage]
        )

    for stage in range(STAGES):
        pl.when(stage < split.steps)(functools.partial(land, stage, stage))

    @pl.loop(0, split.steps)
    def _(step: Scalar) -> None:
        stage, (buffer, ready) = rem(step, STAGES), shared.rows.claim(step)
        plgpu.barrier_wait(shared.landed.at[stage])
        for first in range(0, buffer.shape[1], STRIP):
            strip = pl.ds(first, STRIP)
            unpack(landing.at[stage, :, strip], buffer.at[:, strip])
            if first < value_size:
                clear_tail(buffer.at[:, strip], split.live(step))
        plgpu.barrier_arrive(ready)
        pl.when(step + STAGES < split.steps)(functools.partial(land, step + STAGES, stage))
