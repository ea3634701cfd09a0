"""Prefill of ragged chunks over paged keys. Unpaged keys are one page that all sequences share.

Grid: one persistent thread block per multiprocessor. A job of `schedule.py` is a tile of 128
queries for one query head.

A thread block has three warpgroups. The producer fetches each tile's queries, and its keys and
values into rings of `STAGES` buffers, widening them if they are fp8. Two consumers take 64 queries
each. A consumer issues the scores of one block of keys together with the weighted values of the
block before, and computes the softmax while the latter still run.

Barriers:
- Each buffer has a `ready` barrier, completed by its copies, and a `free` barrier, on which both
  consumers arrive once their wgmma has read it. The producer waits on `free` before it refills the
  buffer, so neither barrier completes twice unobserved.
- fp8 lands in a buffer of the producer's own, which it refills only after it has widened it. It
  then arrives on `ready` itself.
- The consumers pass a `turn` back and forth and issue matmuls only while they hold it, so one's
  softmax overlaps the other's matmuls. Consumer 0 goes first, so the rows of values that it clears
  outside the sequence are clear for consumer 1 too.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels.attention.mosaic import schedule
from pallas_kernels.attention.mosaic.schedule import Job, Schedule
from pallas_kernels.attention.mosaic.score_mod import for_kernel
from pallas_kernels.attention.mosaic.widen import with_widened_pages
from pallas_kernels.attention.operands import Attended, AttentionConfig, PagedKV, as_operand
from pallas_kernels.attention.tiles import plan_tiles
from pallas_kernels.masks import first_visible
from pallas_kernels.mosaic import softmax
from pallas_kernels.mosaic.launch import make_kernel
from pallas_kernels.mosaic.pages import (
    TILE_ROWS,
    Blocks,
    Ref,
    Scalar,
    clear_head,
    clear_tail,
    div,
    is_fp8,
    operand,
    unpack,
)
from pallas_kernels.mosaic.ring import Ring
from pallas_kernels.mosaic.softmax import ROWS, Softmax

CONSUMERS = 2
TILE = CONSUMERS * ROWS
BLOCK = 128
STAGES = 2


class _PrefillBuffers(NamedTuple):
    q: Ring
    k: Ring
    v: Ring
    turn: Ref
    out: list[Ref]
    landing: tuple[list[Ref], Ref] | None  # where fp8 keys and values arrive, and their barriers


type _State = tuple[Softmax, Float[Array, "rows block"], Float[Array, "rows d"]]


@jax.jit(static_argnames="interpret")
def paged_prefill(
    q: Float[Array, "tokens q_heads d"],
    keys: PagedKV,
    q_starts: Int[Array, " batch+1"],
    config: AttentionConfig,
    *,
    interpret: bool,
) -> Attended:
    launch = functools.partial(_launch, q, q_starts, for_kernel(config, q.shape[1]), interpret)
    return with_widened_pages(launch, q, keys.as_pools(), q_starts)


def _launch(
    q: Float[Array, "tokens q_heads d"],
    q_starts: Int[Array, " batch+1"],
    config: AttentionConfig,
    interpret: bool,
    keys: PagedKV,
) -> Attended:
    tokens, q_heads, d = q.shape
    blocks = Blocks(BLOCK if d <= 128 else BLOCK // 2, keys.page_size, keys.pages, keys.layout)
    q = schedule.padded_rows(as_operand(q, keys.k), TILE)

    tiles, count = plan_tiles(q_starts, keys.lens, tokens, TILE, align=TILE_ROWS)
    first_query, stop = (tiles.slot + row - tiles.row for row in (tiles.start, tiles.stop))
    first_key = first_visible(first_query, config.window_left)
    if keys.firsts is not None:
        first_key = jnp.maximum(first_key, keys.firsts[tiles.sequence])
    first_key = blocks.align(first_key)
    # A tile without keys takes one step, all of it masked, and so writes its zeros.
    steps = jnp.maximum(blocks.count(first_key, stop if config.causal else tiles.kv_len), 1)
    jobs, places = Schedule.longest_first(tiles, count, first_key, steps)

    out_shape = len(q), q_heads, schedule.stored_size(keys.value_size)
    out_type = [jax.ShapeDtypeStruct(out_shape, config.out_dtype)]
    if config.return_lse:
        out_type.append(jax.ShapeDtypeStruct((len(steps), q_heads, CONSUMERS, ROWS), jnp.float32))
    grid = jobs.thread_blocks(q_heads, interpret)
    out, *lse = make_kernel(
        functools.partial(_kernel, blocks, grid),
        out_type=out_type,
        scratch_types={"shared": _shared(blocks, q, keys, config)},
        grid=(grid,),
        grid_names=("block",),
        num_threads=CONSUMERS + 1,
        thread_name="warpgroup",
        name="paged_prefill",
        interpret=interpret,
    )(q, keys, config, jobs)
    out = out[:tokens, :, : keys.value_size]
    return out, schedule.by_token(lse[0], tiles, count, places, tokens) if lse else None


def _shared(blocks: Blocks, q: Array, keys: PagedKV, config: AttentionConfig) -> _PrefillBuffers:
    """Heads above 128 and fp8 each leave room for fewer stages."""
    d, value_d, fp8 = q.shape[2], keys.value_size, is_fp8(keys.k)

    def ring(stages: int, rows: int, width: int, copied: bool) -> Ring:
        ready = blocks.barriers(stages) if copied else plgpu.Barrier(num_barriers=stages)
        free = plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=stages)
        return Ring(operand((stages, rows, width), q.dtype), ready, free)

    landing = [operand((blocks.size, width), keys.k.dtype) for width in (d, value_d)]
    return _PrefillBuffers(
        q=ring(1 if fp8 or d > 128 else STAGES, TILE, d, copied=False),
        k=ring(1 if fp8 and d > 192 else STAGES, blocks.size, d, copied=not fp8),
        v=ring(STAGES, blocks.size, value_d, copied=not fp8),
        turn=plgpu.Barrier(num_barriers=CONSUMERS),
        out=schedule.staging(CONSUMERS, value_d, config.out_dtype),
        landing=(landing, blocks.barriers(2)) if fp8 else None,
    )


def _kernel(
    blocks: Blocks,
    grid: int,
    q_ref: Ref,
    keys: PagedKV,
    config: AttentionConfig,
    jobs: Schedule,
    out_ref: Ref,
    lse_ref: Ref = None,
    *,
    shared: _PrefillBuffers,
) -> None:
    warpgroup, q_heads = lax.axis_index("warpgroup"), q_ref.shape[1]

    def load(job: Job) -> None:
        rows = pl.ds(pl.multiple_of(job.tile.row, TILE_ROWS), TILE)
        plgpu.copy_gmem_to_smem(q_ref.at[rows, job.head], *shared.q.claim(job.lap))
        _load_blocks(shared, blocks, keys, div(job.head, q_heads // keys.heads), job)

    def work(job: Job) -> None:
        running, out = _attend(shared, warpgroup, job, keys, config)
        out = running.normalise(out, config.scales()[1])
        if lse_ref is not None:
            lse_ref[job.place, job.head, warpgroup] = running.lse()
        schedule.store(shared.out, job, out, out_ref)

    @pl.when(warpgroup == CONSUMERS)
    def _producer() -> None:
        plgpu.set_max_registers(40, action="decrease")
        laps, fills = jobs.for_each_job(q_heads, grid, load)
        shared.q.drain(laps)
        shared.k.drain(fills)
        shared.v.drain(fills)

    @pl.when(warpgroup < CONSUMERS)
    def _consumer() -> None:
        plgpu.set_max_registers(232, action="increase")
        pl.when(warpgroup == 1)(lambda: plgpu.barrier_arrive(shared.turn.at[0]))
        jobs.for_each_job(q_heads, grid, work)
        plgpu.wait_smem_to_gmem(0)
        pl.when(warpgroup == 0)(lambda: plgpu.barrier_wait(shared.turn.at[0]))


def _load_blocks(
    shared: _PrefillBuffers,
    blocks: Blocks,
    keys: PagedKV,
    head: Scalar,
    job: Job,
) -> None:
    """The producer's part of a job: its keys and values, into the rings."""
    rings, pools = (shared.k, shared.v), (keys.k, keys.v)
    table_ref: Ref = keys.table

    def locate(step: Scalar | int) -> list[tuple[Scalar, Scalar]]:
        table = table_ref.at[job.tile.sequence]
        return blocks.locate(table, job.first + step * blocks.size, job.tile.kv_len)

    def direct(step: Scalar) -> None:
        runs = locate(step)
        for pool, ring in zip(pools, rings, strict=True):
            blocks.fetch(pool, head, runs, *ring.claim(job.fills + step))

    if shared.landing is None:
        pl.loop(0, job.steps)(direct)
        return
    landing, landed = shared.landing

    def land(which: int, step: Scalar | int) -> None:
        blocks.fetch(pools[which], head, locate(step), landing[which], landed.at[which])

    land(0, 0)
    land(1, 0)

    @pl.loop(0, job.steps)
    def _widened(step: Scalar) -> None:
        for which, ring in enumerate(rings):
            buffer, ready = ring.claim(job.fills + step)
            plgpu.barrier_wait(landed.at[which])
            unpack(landing[which], buffer)
            plgpu.barrier_arrive(ready)
            pl.when(step + 1 < job.steps)(functools.partial(land, which, step + 1))


def _attend(
    shared: _PrefillBuffers,
    consumer: Scalar,
    job: Job,
    keys: PagedKV,
    config: AttentionConfig,
) -> tuple[Softmax, Float[Array, "rows d"]]:
    """One consumer's half of a job."""
    fills = job.fills
    q = shared.q.acquire(job.lap).at[pl.ds(pl.multiple_of(consumer * ROWS, ROWS), ROWS)]
    lead = job.tile.slot + consumer * ROWS - job.first
    _, size, value_d = shared.v.buffers.shape
    scores_type = plgpu.ACC((ROWS, size), jnp.float32)
    live, window_left = job.tile.kv_len - job.first, config.window_left
    scale, softmax_scale = config.score_scales()

    def mask(scores: Float[Array, "rows block"], step: Scalar | int) -> Float[Array, "rows block"]:
        if config.causal:
            return softmax.mask(scores, lead - step * size, window_left)
        return softmax.mask_from(scores, live - step * size)

    def modified(
        scores: Float[Array, "rows block"], step: Scalar | int
    ) -> Float[Array, "rows block"]:
        if config.score_mod is None:
            return scores
        origins, first = keys.origins_of(job.tile.sequence), job.first + step * size
        query, key = softmax.indices(job.first + lead - origins[0], first - origins[1], size)
        return config.score_mod(
            scores, scale, query, key, lambda table: jnp.full((ROWS, size), table[job.head])
        )[0]

    def take_turn() -> None:
        plgpu.barrier_wait(shared.turn.at[consumer])

    def pass_turn() -> None:
        plgpu.barrier_arrive(shared.turn.at[1 - consumer])

    def first_scores(acc: Ref) -> Float[Array, "rows block"]:
        k = shared.k.acquire(fills)
        take_turn()
        plgpu.wgmma(acc, q, k.transpose((1, 0)))
        pass_turn()
        return acc[...]

    def fold(step: Scalar, state: _State, masked: bool) -> _State:
        running, weights, out = state
        k, v = shared.k.acquire(fills + step), shared.v.buffer(fills + step - 1)

        def next_scores(out_acc: Ref, acc: Ref) -> Float[Array, "rows block"]:
            take_turn()
            plgpu.wgmma(acc, q, k.transpose((1, 0)))
            plgpu.wgmma(out_acc, weights, v)
            pass_turn()
            return plgpu.wgmma_accumulator_load(acc, wait_n=1)

        # `run_state` awaits its accumulator on exit, so the softmax has to run inside it.
        def overlap(refs: tuple[Ref, Ref]) -> None:
            out_acc, results = refs
            scores = pl.run_scoped(functools.partial(next_scores, out_acc), scores_type)
            shared.k.release(fills + step)
            scores = modified(scores, step)
            if masked:
                scores = mask(scores, step)
            values = lax.optimization_barrier(running.add(scores, softmax_scale))
            # ptxas would hoist that final wait above the softmax, but not across a barrier.
            shared.v.acquire(fills + step)
            for ref, value in zip(jax.tree.leaves(results), jax.tree.leaves(values), strict=True):
                ref[...] = value

        blank = (running, softmax.zeros(size), running.row_sum)
        out, (updated, new_weights, rescale) = pl.run_state(overlap)((plgpu.ACC.init(out), blank))
        shared.v.release(fills + step - 1)
        return updated, new_weights.astype(q.dtype), softmax.scale_rows(out, rescale)

    scores = pl.run_scoped(first_scores, scores_type)
    shared.k.release(fills)
    v = shared.v.buffer(fills)
    scores = modified(scores, 0)  # before any mask, since a cap would make -inf finite
    if keys.firsts is not None:  # the first block may begin with another sequence's keys
        start = keys.firsts[job.tile.sequence] - job.first
        scores = softmax.mask_before(scores, start)
    sinks = None if config.sinks is None else softmax.column(config.sinks[job.head])
    running = Softmax.empty() if sinks is None else Softmax.of_sinks(sinks)
    running, weights, _ = running.add(mask(scores, 0), softmax_scale)
    state = (running, weights.astype(q.dtype), softmax.zeros(value_d))
    shared.v.acquire(fills)
    if keys.firsts is not None:
        pl.when(consumer == 0)(functools.partial(clear_head, v, start))

    # Blocks need a mask at the window's edge and at the diagonal, and none in between.
    def clamp(step: Scalar, low: Scalar) -> Scalar:
        return jnp.minimum(jnp.maximum(step, low), job.steps)

    edge = jnp.int32(1)
    if window_left >= 0:
        edge = clamp(div(first_visible(lead + ROWS - 1, window_left) + size - 1, size), edge)
        state = lax.fori_loop(jnp.int32(1), edge, functools.partial(fold, masked=True), state)
    diagonal = clamp(div(jnp.maximum(lead + 1 if config.causal else live, 0), size), edge)
    state = lax.fori_loop(edge, diagonal, functools.partial(fold, masked=False), state)
    state = lax.fori_loop(diagonal, job.steps, functools.partial(fold, masked=True), state)
    running, weights, out = state
    shared.q.release(job.lap)

    last = job.steps - 1
    v = shared.v.buffer(fills + last)
    pl.when(consumer == 0)(lambda: clear_tail(v, live - last * size))

    def last_values(acc: Ref) -> None:
        take_turn()
        plgpu.wgmma(acc, weights, v)
        pass_turn()

    out = pl.run_state(last_values)(plgpu.ACC.init(out))
    shared.v.release(fills + last)
    return running, out
