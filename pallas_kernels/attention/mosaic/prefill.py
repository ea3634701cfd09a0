"""Prefill of ragged chunks over paged keys. Unpaged keys are one page that all sequences share.

Grid: one persistent thread block per multiprocessor. The work is every pair of a 128-query tile and
a query head. XLA lists the tiles, longest first, and the blocks take the pairs in serpentine order,
which evens out their loads.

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
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels.attention.mosaic.score_mod import for_kernel
from pallas_kernels.attention.mosaic.widen import with_widened_pages
from pallas_kernels.attention.operands import Attended, AttentionConfig, PagedKV, as_operand
from pallas_kernels.attention.tiles import Tiles, plan_tiles
from pallas_kernels.backends import multiprocessors
from pallas_kernels.masks import first_visible
from pallas_kernels.mosaic import softmax
from pallas_kernels.mosaic.launch import make_kernel
from pallas_kernels.mosaic.pages import (
    STRIP,
    TILE_ROWS,
    Blocks,
    Ref,
    Scalar,
    clear_head,
    clear_tail,
    div,
    is_fp8,
    operand,
    rem,
    strips,
    unpack,
)
from pallas_kernels.mosaic.ring import Ring
from pallas_kernels.mosaic.softmax import ROWS, Softmax

RefUnion = getattr(pl, "RefUnion", None) or plgpu.RefUnion  # JAX 0.12.2 moved it

CONSUMERS = 2
TILE = CONSUMERS * ROWS
BLOCK = 128
STAGES = 2


class _Job(NamedTuple):
    """One tile for one query head, and the blocks of keys that it reads."""

    head: Scalar
    first_key: Scalar
    steps: Scalar
    tile: Tiles


class _PrefillBuffers(NamedTuple):
    q: Ring
    k: Ring
    v: Ring
    turn: Ref
    # Each consumer's output. The same memory serves as plain rows, which can leave one by one, and
    # as tiles, which are faster to write.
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
    padding = max(-tokens % TILE_ROWS, TILE - tokens)
    q = jnp.pad(as_operand(q, keys.k), ((0, padding), (0, 0), (0, 0)))

    tiles, count = plan_tiles(q_starts, keys.lens, tokens, TILE, align=TILE_ROWS)
    first_query, stop = (tiles.slot + row - tiles.row for row in (tiles.start, tiles.stop))
    first_key = first_visible(first_query, config.window_left)
    if keys.firsts is not None:
        first_key = jnp.maximum(first_key, keys.firsts[tiles.sequence])
    first_key = blocks.align(first_key)
    # A tile without keys takes one step, all of it masked, and so writes its zeros.
    steps = jnp.maximum(blocks.count(first_key, stop if config.causal else tiles.kv_len), 1)
    real = jnp.arange(len(steps)) < count
    places = _places(jnp.where(real, steps, 0))
    order = (places == jnp.arange(len(places))[:, None]).argmax(axis=1)  # the tile in each place
    plan = jnp.stack([first_key, steps, *tiles], axis=1)[order]

    out_type = [jax.ShapeDtypeStruct((len(q), q_heads, _stored_size(keys)), config.out_dtype)]
    if config.return_lse:
        out_type.append(jax.ShapeDtypeStruct((len(plan), q_heads, CONSUMERS, ROWS), jnp.float32))
    # The interpreter mistakes the register references of two blocks for one, and reports a race.
    grid = 1 if interpret else min(multiprocessors(), len(plan) * q_heads)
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
    )(q, keys, config, plan, count[None])
    out = out[:tokens, :, : keys.value_size]
    if not lse:
        return out, None
    rows = jnp.arange(tokens)
    owner = jnp.searchsorted(jnp.where(real, tiles.stop, tokens), rows, side="right")
    by_tile = lse[0].reshape(len(plan), q_heads, TILE)
    return out, by_tile[places[owner], :, rows - tiles.row[owner]]


def _places(steps: Int[Array, " tiles"]) -> Int[Array, " tiles"]:
    """Each tile's place, longest first. For so few, comparing all pairs is quicker than a sort."""
    tile = jnp.arange(len(steps))
    ahead = (steps > steps[:, None]) | ((steps == steps[:, None]) & (tile < tile[:, None]))
    return ahead.sum(axis=1, dtype=jnp.int32)


def _stored_size(keys: PagedKV) -> int:
    """An output row's width, padded because a copy must start at a multiple of 128 bytes."""
    return pl.cdiv(keys.value_size, 64) * 64


def _shared(blocks: Blocks, q: Array, keys: PagedKV, config: AttentionConfig) -> _PrefillBuffers:
    """Heads above 128 and fp8 each leave room for fewer stages."""
    d, value_d, fp8 = q.shape[2], keys.value_size, is_fp8(keys.k)

    def ring(stages: int, rows: int, width: int, copied: bool) -> Ring:
        ready = blocks.barriers(stages) if copied else plgpu.Barrier(num_barriers=stages)
        free = plgpu.Barrier(num_arrivals=CONSUMERS, num_barriers=stages)
        return Ring(operand((stages, rows, width), q.dtype), ready, free)

    strip = (ROWS, min(_stored_size(keys), STRIP)), config.out_dtype
    landing = [operand((blocks.size, width), keys.k.dtype) for width in (d, value_d)]
    return _PrefillBuffers(
        q=ring(1 if fp8 or d > 128 else STAGES, TILE, d, copied=False),
        k=ring(1 if fp8 and d > 192 else STAGES, blocks.size, d, copied=not fp8),
        v=ring(STAGES, blocks.size, value_d, copied=not fp8),
        turn=plgpu.Barrier(num_barriers=CONSUMERS),
        out=[RefUnion(plgpu.SMEM(*strip), operand(*strip)) for _ in range(CONSUMERS)],
        landing=(landing, blocks.barriers(2)) if fp8 else None,
    )


def _kernel(
    blocks: Blocks,
    grid: int,
    q_ref: Ref,
    keys: PagedKV,
    config: AttentionConfig,
    plan_ref: Ref,
    count_ref: Ref,
    out_ref: Ref,
    lse_ref: Ref = None,
    *,
    shared: _PrefillBuffers,
) -> None:
    block, warpgroup = lax.axis_index("block"), lax.axis_index("warpgroup")
    q_heads = q_ref.shape[1]

    def job_index(lap: Scalar) -> Scalar:
        return lap * grid + jnp.where(rem(lap, 2) == 0, block, grid - 1 - block)

    jobs = count_ref[0] * q_heads
    laps = div(jobs, grid) + (job_index(div(jobs, grid)) < jobs).astype(jnp.int32)

    def for_each_job(body: Callable[[_Job, Scalar, Scalar], None]) -> Scalar:
        """Calls `body(job, jobs before it, blocks before it)`, and returns the total of blocks."""

        def visit(lap: Scalar, fills: Scalar) -> Scalar:
            index = job_index(lap)
            entry = plan_ref.at[div(index, q_heads)]
            first_key, steps, *tile = (entry[field] for field in range(entry.shape[0]))
            body(_Job(rem(index, q_heads), first_key, steps, Tiles(*tile)), lap, fills)
            return fills + steps

        return lax.fori_loop(jnp.int32(0), laps, visit, jnp.int32(0))

    def load(job: _Job, lap: Scalar, fills: Scalar) -> None:
        rows = pl.ds(pl.multiple_of(job.tile.row, TILE_ROWS), TILE)
        plgpu.copy_gmem_to_smem(q_ref.at[rows, job.head], *shared.q.claim(lap))
        _load_blocks(shared, blocks, keys, div(job.head, q_heads // keys.heads), job, fills)

    def work(job: _Job, lap: Scalar, fills: Scalar) -> None:
        running, out = _attend(shared, warpgroup, job, lap, fills, keys, config)
        out = running.normalise(out, config.scales()[1]).astype(out_ref.dtype)
        if lse_ref is not None:
            lse_ref[div(job_index(lap), q_heads), job.head, warpgroup] = running.lse()
        if padding := out_ref.shape[2] - out.shape[1]:
            out = jnp.concatenate([out, softmax.zeros(padding).astype(out.dtype)], axis=1)
        for consumer, staging in enumerate(shared.out):
            store = functools.partial(_store, staging, job.tile, consumer)
            for strip, target in strips(out, out_ref.at[:, job.head]):
                pl.when(warpgroup == consumer)(functools.partial(store, strip, target))

    @pl.when(warpgroup == CONSUMERS)
    def _producer() -> None:
        plgpu.set_max_registers(40, action="decrease")
        fills = for_each_job(load)
        shared.q.drain(laps)
        shared.k.drain(fills)
        shared.v.drain(fills)

    @pl.when(warpgroup < CONSUMERS)
    def _consumer() -> None:
        plgpu.set_max_registers(232, action="increase")
        pl.when(warpgroup == 1)(lambda: plgpu.barrier_arrive(shared.turn.at[0]))
        for_each_job(work)
        plgpu.wait_smem_to_gmem(0)
        pl.when(warpgroup == 0)(lambda: plgpu.barrier_wait(shared.turn.at[0]))


def _load_blocks(
    shared: _PrefillBuffers,
    blocks: Blocks,
    keys: PagedKV,
    head: Scalar,
    job: _Job,
    fills: Scalar,
) -> None:
    """The producer's part of a job: its keys and values, into the rings."""
    rings, pools = (shared.k, shared.v), (keys.k, keys.v)
    table_ref: Ref = keys.table

    def locate(step: Scalar | int) -> list[tuple[Scalar, Scalar]]:
        table = table_ref.at[job.tile.sequence]
        return blocks.locate(table, job.first_key + step * blocks.size, job.tile.kv_len)

    def direct(step: Scalar) -> None:
        runs = locate(step)
        for pool, ring in zip(pools, rings, strict=True):
            blocks.fetch(pool, head, runs, *ring.claim(fills + step))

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
            buffer, ready = ring.claim(fills + step)
            plgpu.barrier_wait(landed.at[which])
            unpack(landing[which], buffer)
            plgpu.barrier_arrive(ready)
            pl.when(step + 1 < job.steps)(functools.partial(land, which, step + 1))


def _attend(
    shared: _PrefillBuffers,
    consumer: Scalar,
    job: _Job,
    lap: Scalar,
    fills: Scalar,
    keys: PagedKV,
    config: AttentionConfig,
) -> tuple[Softmax, Float[Array, "rows d"]]:
    """One consumer's half of a job."""
    q = shared.q.acquire(lap).at[pl.ds(pl.multiple_of(consumer * ROWS, ROWS), ROWS)]
    lead = job.tile.slot + consumer * ROWS - job.first_key
    _, size, value_d = shared.v.buffers.shape
    scores_type = plgpu.ACC((ROWS, size), jnp.float32)
    live, scale, window_left = (
        job.tile.kv_len - job.first_key,
        config.scales()[0],
        config.window_left,
    )

    def mask(scores: Float[Array, "rows block"], step: Scalar | int) -> Float[Array, "rows block"]:
        if config.causal:
            return softmax.mask(scores, lead - step * size, window_left)
        return softmax.mask_from(scores, live - step * size)

    def biased(
        scores: Float[Array, "rows block"], step: Scalar | int
    ) -> Float[Array, "rows block"]:
        scores = softmax.soft_capped(scores, config.logits_soft_cap, scale)
        if config.alibi_slopes is not None:
            slopes = softmax.column(
                config.alibi_slopes[job.head] / scale
            )  # as the scores, unscaled
            scores = softmax.with_alibi(scores, slopes, lead - step * size)
        if config.score_mod is not None:
            first = job.first_key + step * size
            first -= 0 if keys.firsts is None else keys.firsts[job.tile.sequence]
            slots = (x + first for x in softmax.slots_of(scores, lead - step * size, 1, 0))
            scores = config.score_mod(
                scores, scale, slots, lambda table: jnp.full((ROWS, size), table[job.head])
            )
        return scores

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
            scores = biased(scores, step)
            if masked:
                scores = mask(scores, step)
            values = lax.optimization_barrier(running.add(scores, scale))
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
    scores = biased(scores, 0)  # before any mask, since a cap would make -inf finite
    if keys.firsts is not None:  # the first block may begin with another sequence's keys
        start = keys.firsts[job.tile.sequence] - job.first_key
        scores = softmax.mask_before(scores, start)
    sinks = None if config.sinks is None else softmax.column(config.sinks[job.head])
    running = Softmax.empty() if sinks is None else Softmax.of_sinks(sinks)
    running, weights, _ = running.add(mask(scores, 0), scale)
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
    shared.q.release(lap)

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


def _store(
    staging: Ref, tile: Tiles, consumer: int, out: Float[Array, "rows d"], out_ref: Ref
) -> None:
    """Writes the rows that the tile owns: all at once, or one by one at a sequence's ends."""
    (in_rows, in_tiles), row = staging, pl.multiple_of(tile.row + consumer * ROWS, TILE_ROWS)
    start, stop = jnp.maximum(tile.start, row), jnp.minimum(tile.stop, row + ROWS)

    def stage(buffer: Ref) -> None:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # the job before may still be leaving
        buffer[...] = out
        plgpu.commit_smem()

    @pl.when(stop - start == ROWS)
    def _whole() -> None:
        stage(in_tiles)
        plgpu.copy_smem_to_gmem(in_tiles, out_ref.at[pl.ds(row, ROWS)])

    @pl.when((start < stop) & (stop - start < ROWS))
    def _part() -> None:
        stage(in_rows)

        @pl.loop(start, stop)
        def _(owned: Scalar) -> None:
            source = in_rows.at[pl.ds(owned - row, 1)]
            plgpu.copy_smem_to_gmem(source, out_ref.at[pl.ds(owned, 1)])
