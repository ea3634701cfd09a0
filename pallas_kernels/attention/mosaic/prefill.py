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

Heads of 512 are wide: their output does not fit in a warpgroup's registers. A tile then has 64
queries, both consumers compute all its scores, and each weighs half of the values' channels. Keys
and values alternate in one ring, so one arrives while the other is read. There is no `turn`, since
each consumer clears only the channels that it reads itself.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels.attention.mosaic import fixed_splits, schedule
from pallas_kernels.attention.mosaic.schedule import Job, Schedule
from pallas_kernels.attention.mosaic.score_mod import for_kernel
from pallas_kernels.attention.mosaic.widen import with_widened_pages
from pallas_kernels.attention.operands import (
    INVARIANT_BLOCK,
    Attended,
    AttentionConfig,
    PagedKV,
    as_operand,
)
from pallas_kernels.attention.tiles import plan_tiles
from pallas_kernels.masks import first_visible, visible
from pallas_kernels.mosaic import softmax
from pallas_kernels.mosaic.launch import make_kernel
from pallas_kernels.mosaic.pages import (
    TILE_ROWS,
    Blocks,
    Ref,
    Scalar,
    channels,
    clear_head,
    clear_tail,
    div,
    is_fp8,
    operand,
    unpack,
)
from pallas_kernels.mosaic.ring import Ring
from pallas_kernels.mosaic.softmax import ROWS, WIDEST, Softmax

CONSUMERS = 2
BLOCK = 128
STAGES = 2
CLEARED = 64  # the channels of wide values that a consumer has the registers to clear at once


class _PrefillBuffers(NamedTuple):
    q: Ring
    kv: tuple[Ring, ...]  # one for the keys and one for the values, or one for both
    turn: Ref
    out: list[Ref]
    landing: tuple[list[Ref], Ref] | None  # where fp8 keys and values arrive, and their barriers

    def fill(self, which: int, block: Scalar) -> tuple[Ring, Scalar]:
        """Where a block's keys (0) or values (1) go."""
        return (self.kv[which], block) if len(self.kv) == 2 else (self.kv[0], 2 * block + which)


type _Block = Float[Array, "rows block"]
type _State = tuple[Softmax, _Block, Float[Array, "rows d"]]
type _Result = tuple[Softmax, Float[Array, "rows d"]]


def _tile_height(d: int) -> int:
    return ROWS if d > WIDEST else CONSUMERS * ROWS


@jax.jit(static_argnames="interpret")
def paged_prefill(
    q: Float[Array, "tokens q_heads d"],
    keys: PagedKV,
    q_starts: Int[Array, " batch+1"],
    config: AttentionConfig,
    *,
    interpret: bool,
) -> Attended:
    keys, config = keys.as_pools(), for_kernel(config, q.shape[1])
    in_splits = config.batch_invariant and fixed_splits.most_splits(keys, config) > 1
    launch = functools.partial(_in_splits if in_splits else _launch, q, q_starts, config, interpret)
    return with_widened_pages(launch, q, keys, q_starts)


def _in_splits(
    q: Array, q_starts: Array, config: AttentionConfig, interpret: bool, keys: PagedKV
) -> Attended:
    """One launch for each of the fixed splits. The first takes the sinks."""

    @jax.jit
    def split(n: Scalar) -> Attended:
        sinks = jax.tree.map(lambda x: jnp.where(n == 0, x, -jnp.inf), config.sinks)
        own = dataclasses.replace(config, out_dtype=jnp.dtype("f4"), return_lse=True, sinks=sinks)
        return _launch(q, q_starts, own, interpret, keys, n)

    return fixed_splits.in_order(split, keys, config)


def _launch(
    q: Float[Array, "tokens q_heads d"],
    q_starts: Int[Array, " batch+1"],
    config: AttentionConfig,
    interpret: bool,
    keys: PagedKV,
    split: Scalar | None = None,
) -> Attended:
    tokens, q_heads, d = q.shape
    size = INVARIANT_BLOCK if config.batch_invariant else BLOCK if d <= 128 else BLOCK // 2
    blocks = Blocks(size, keys.page_size, keys.pages, keys.layout)
    q = schedule.padded_rows(as_operand(q, keys.k), _tile_height(d))

    tiles, count = plan_tiles(q_starts, keys.lens, tokens, _tile_height(d), align=TILE_ROWS)
    first_query, stop = (tiles.slot + row - tiles.row for row in (tiles.start, tiles.stop))
    first_key = first_visible(first_query, config.window_left)
    if keys.firsts is not None:
        first_key = jnp.maximum(first_key, keys.firsts[tiles.sequence])
    first_key, stop = blocks.align(first_key), stop if config.causal else tiles.kv_len
    if split is not None:
        first_key += split * fixed_splits.SPLIT
        stop = jnp.minimum(stop, first_key + fixed_splits.SPLIT)
    # A tile without keys takes one step, all of it masked, and so writes its zeros.
    steps = jnp.maximum(blocks.count(first_key, stop), 1)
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
    k = ring(1 if fp8 and d > 192 else STAGES, blocks.size, d, copied=not fp8)
    return _PrefillBuffers(
        q=ring(1 if fp8 or d > 128 else STAGES, _tile_height(d), d, copied=False),
        kv=(k,) if d > WIDEST else (k, ring(STAGES, blocks.size, value_d, copied=not fp8)),
        turn=None if d > WIDEST else plgpu.Barrier(num_barriers=CONSUMERS),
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
    warpgroup, (_, q_heads, d) = lax.axis_index("warpgroup"), q_ref.shape
    wide = d > WIDEST

    def load(job: Job) -> None:
        rows = pl.ds(pl.multiple_of(job.tile.row, TILE_ROWS), _tile_height(d))
        plgpu.copy_gmem_to_smem(q_ref.at[rows, job.head], *shared.q.claim(job.lap))
        _load_blocks(shared, blocks, keys, div(job.head, q_heads // keys.heads), job)

    def work(job: Job) -> None:
        running, out = (_attend_wide if wide else _attend)(shared, warpgroup, job, keys, config)
        out = running.normalise(out, config.scales()[1])
        if lse_ref is not None:
            lse_ref[job.place, job.head, warpgroup] = running.lse()
        schedule.store(shared.out, job, out, out_ref, wide)

    @pl.when(warpgroup == CONSUMERS)
    def _producer() -> None:
        plgpu.set_max_registers(40, action="decrease")
        laps, fills = jobs.for_each_job(q_heads, grid, load)
        shared.q.drain(laps)
        for ring in shared.kv:
            ring.drain(2 * fills if wide else fills)

    @pl.when(warpgroup < CONSUMERS)
    def _consumer() -> None:
        plgpu.set_max_registers(232, action="increase")
        if not wide:
            pl.when(warpgroup == 1)(lambda: plgpu.barrier_arrive(shared.turn.at[0]))
        jobs.for_each_job(q_heads, grid, work)
        plgpu.wait_smem_to_gmem(0)
        if not wide:
            pl.when(warpgroup == 0)(lambda: plgpu.barrier_wait(shared.turn.at[0]))


def _load_blocks(
    shared: _PrefillBuffers,
    blocks: Blocks,
    keys: PagedKV,
    head: Scalar,
    job: Job,
) -> None:
    """The producer's part of a job: its keys and values, into the rings."""
    pools = keys.k, keys.v
    table_ref: Ref = keys.table

    def locate(step: Scalar | int) -> list[tuple[Scalar, Scalar]]:
        table = table_ref.at[job.tile.sequence]
        return blocks.locate(table, job.first + step * blocks.size, job.tile.kv_len)

    def claim(which: int, step: Scalar) -> tuple[Ref, Ref]:
        return Ring.claim(*shared.fill(which, job.fills + step))

    def direct(step: Scalar) -> None:
        runs = locate(step)
        for which, pool in enumerate(pools):
            blocks.fetch(pool, head, runs, *claim(which, step))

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
        for which in (0, 1):
            buffer, ready = claim(which, step)
            plgpu.barrier_wait(landed.at[which])
            unpack(landing[which], buffer)
            plgpu.barrier_arrive(ready)
            pl.when(step + 1 < job.steps)(functools.partial(land, which, step + 1))


class _Scores:
    """What becomes of the scores of a job's 64 queries from `offset` on, in blocks of `size`."""

    def __init__(
        self, job: Job, offset: Scalar | int, size: int, keys: PagedKV, config: AttentionConfig
    ) -> None:
        self.job, self.size, self.keys, self.config = job, size, keys, config
        self.lead, self.live = job.tile.slot + offset - job.first, job.tile.kv_len - job.first
        self.scale, self.softmax_scale = config.score_scales()

    def begin(self) -> Softmax:
        if (sinks := self.config.sinks) is None:
            return Softmax.empty()
        return Softmax.of_sinks(softmax.column(sinks[self.job.head]))

    def masked(self, scores: _Block, step: Scalar | int) -> _Block:
        if self.config.causal:
            return softmax.mask(scores, self.lead - step * self.size, self.config.window_left)
        return softmax.mask_from(scores, self.live - step * self.size)

    def modified(self, scores: _Block, step: Scalar | int) -> _Block:
        """It comes before any mask, since a cap would make -inf finite."""
        job, size = self.job, self.size
        if self.config.score_mod is None:
            return scores
        origins, first = self.keys.origins_of(job.tile.sequence), job.first + step * size
        query, key = softmax.indices(job.first + self.lead - origins[0], first - origins[1], size)
        return self.config.score_mod(
            scores, self.scale, query, key, lambda table: jnp.full((ROWS, size), table[job.head])
        )[0]


def _attend_wide(
    shared: _PrefillBuffers, consumer: Scalar, job: Job, keys: PagedKV, config: AttentionConfig
) -> _Result:
    """One consumer's half of a job's channels."""
    q, (ring,) = shared.q.acquire(job.lap), shared.kv
    _, size, d = ring.buffers.shape
    rows, half = _Scores(job, 0, size, keys, config), d // CONSUMERS
    start = None if keys.firsts is None else keys.firsts[job.tile.sequence] - job.first

    def masked(scores: _Block, step: Scalar) -> _Block:
        """Over narrow indices, since the registers have no room for those of `rows.masked`."""
        query, key = softmax.indices(rows.lead, step * size, size)
        seen = visible(query, key, config.window_left) if config.causal else key < rows.live
        return jnp.where(seen if start is None else seen & (key >= start), scores, -jnp.inf)

    def clear(v: Ref, step: Scalar) -> None:
        @pl.loop(0, half // CLEARED)
        def _(part: Scalar) -> None:
            strip = channels(v, part, CLEARED)
            if start is not None:
                clear_head(strip, start - step * size)
            clear_tail(strip, rows.live - step * size)

    def fold(step: Scalar, state: _Result) -> _Result:
        running, out = state
        of_keys, of_values = (shared.fill(which, job.fills + step)[1] for which in (0, 1))
        scores = softmax.scores_of(q, ring.acquire(of_keys))
        ring.release(of_keys)
        scores = masked(rows.modified(scores, step), step)
        running, weights, rescale = running.add(scores, rows.softmax_scale)
        v = channels(ring.acquire(of_values), consumer, half)
        pl.when((step == 0) | (step == job.steps - 1))(functools.partial(clear, v, step))
        out = softmax.accumulate_values(out, rescale, weights, v)
        ring.release(of_values)
        return running, out

    result = lax.fori_loop(jnp.int32(0), job.steps, fold, (rows.begin(), softmax.zeros(half)))
    shared.q.release(job.lap)
    return result


def _attend(
    shared: _PrefillBuffers, consumer: Scalar, job: Job, keys: PagedKV, config: AttentionConfig
) -> _Result:
    """One consumer's half of a job's rows."""
    fills, (k_ring, v_ring) = job.fills, shared.kv
    q = shared.q.acquire(job.lap).at[pl.ds(pl.multiple_of(consumer * ROWS, ROWS), ROWS)]
    _, size, value_d = v_ring.buffers.shape
    scores_type = plgpu.ACC((ROWS, size), jnp.float32)
    rows = _Scores(job, consumer * ROWS, size, keys, config)
    lead, live, window_left = rows.lead, rows.live, config.window_left

    def take_turn() -> None:
        plgpu.barrier_wait(shared.turn.at[consumer])

    def pass_turn() -> None:
        plgpu.barrier_arrive(shared.turn.at[1 - consumer])

    def first_scores(acc: Ref) -> _Block:
        k = k_ring.acquire(fills)
        take_turn()
        plgpu.wgmma(acc, q, k.transpose((1, 0)))
        pass_turn()
        return acc[...]

    def fold(step: Scalar, state: _State, masked: bool) -> _State:
        running, weights, out = state
        k, v = k_ring.acquire(fills + step), v_ring.buffer(fills + step - 1)

        def next_scores(out_acc: Ref, acc: Ref) -> _Block:
            take_turn()
            plgpu.wgmma(acc, q, k.transpose((1, 0)))
            plgpu.wgmma(out_acc, weights, v)
            pass_turn()
            return plgpu.wgmma_accumulator_load(acc, wait_n=1)

        # `run_state` awaits its accumulator on exit, so the softmax has to run inside it.
        def overlap(refs: tuple[Ref, Ref]) -> None:
            out_acc, results = refs
            scores = pl.run_scoped(functools.partial(next_scores, out_acc), scores_type)
            k_ring.release(fills + step)
            scores = rows.modified(scores, step)
            if masked:
                scores = rows.masked(scores, step)
            values = lax.optimization_barrier(running.add(scores, rows.softmax_scale))
            # ptxas would hoist that final wait above the softmax, but not across a barrier.
            v_ring.acquire(fills + step)
            for ref, value in zip(jax.tree.leaves(results), jax.tree.leaves(values), strict=True):
                ref[...] = value

        blank = (running, softmax.zeros(size), running.row_sum)
        out, (updated, new_weights, rescale) = pl.run_state(overlap)((plgpu.ACC.init(out), blank))
        v_ring.release(fills + step - 1)
        return updated, new_weights.astype(q.dtype), softmax.scale_rows(out, rescale)

    scores = pl.run_scoped(first_scores, scores_type)
    k_ring.release(fills)
    v = v_ring.buffer(fills)
    scores = rows.modified(scores, 0)
    if keys.firsts is not None:  # the first block may begin with another sequence's keys
        start = keys.firsts[job.tile.sequence] - job.first
        scores = softmax.mask_before(scores, start)
    running, weights, _ = rows.begin().add(rows.masked(scores, 0), rows.softmax_scale)
    state = (running, weights.astype(q.dtype), softmax.zeros(value_d))
    v_ring.acquire(fills)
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
    v = v_ring.buffer(fills + last)
    pl.when(consumer == 0)(lambda: clear_tail(v, live - last * size))

    def last_values(acc: Ref) -> None:
        take_turn()
        plgpu.wgmma(acc, weights, v)
        pass_turn()

    out = pl.run_state(last_values)(plgpu.ACC.init(out))
    v_ring.release(fills + last)
    return running, out
