"""Causal prefill of ragged chunks over a paged prefix.

Grid: one persistent block per multiprocessor. The work is every pair of a 128-query tile and a
query head. XLA lists the tiles, longest first, and the blocks take the pairs in serpentine
order, which evens out their loads.

A block has three warpgroups. The loader fetches each tile's queries, and its keys and values
into rings of `STAGES` buffers, widening them if they are fp8. Two workers take 64 queries each. A
worker issues the scores of one block of keys together with the weighted values of the block
before, and computes the softmax while the latter still run.

Barriers:
- Each buffer has a `ready` barrier, completed by its copies, and a `free` barrier, on which both
  workers arrive once their wgmma has read it. The loader waits on `free` before it refills the
  buffer, so neither barrier completes twice unobserved.
- fp8 lands in a buffer of the loader's own, which it refills only after it has widened it. It
  then arrives on `ready` itself.
- The workers pass a `turn` back and forth and issue products only while they hold it, so one's
  softmax overlaps the other's products. Worker 0 goes first, so the rows of values that it clears
  past `kv_len` are clear for worker 1 too.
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

from pallas_kernels.mosaic import softmax
from pallas_kernels.mosaic.launch import launch_options, multiprocessors
from pallas_kernels.mosaic.pages import (
    TILE_ROWS,
    Blocks,
    Ref,
    Scalar,
    as_operand,
    clear_tail,
    div,
    is_fp8,
    operand,
    rem,
    unpack,
)
from pallas_kernels.mosaic.softmax import ROWS, Softmax
from pallas_kernels.slots import first_visible, usable_lens
from pallas_kernels.tiles import Tiles, plan_tiles

WORKERS = 2
TILE = WORKERS * ROWS
BLOCK = 128
STAGES = 2


class _Job(NamedTuple):
    """One tile for one query head, and the blocks of keys that it reads."""

    head: Scalar
    first_key: Scalar
    steps: Scalar
    tile: Tiles


class _Ring(NamedTuple):
    """Buffers used in rotation. Fill number n goes to buffer n % stages."""

    buffers: Ref
    ready: Ref
    free: Ref

    def stage(self, fill: Scalar) -> Scalar:
        return rem(fill, self.buffers.shape[0])

    def claim(self, fill: Scalar) -> tuple[Ref, Ref]:
        """The loader's side: waits until the buffer is free, and returns it with its barrier."""
        stage = self.stage(fill)
        pl.when(fill >= self.buffers.shape[0])(lambda: plgpu.barrier_wait(self.free.at[stage]))
        return self.buffers.at[stage], self.ready.at[stage]

    def drain(self, fills: Scalar) -> None:
        """Observes the last releases: a barrier may not end with a completion unobserved."""
        for extra in range(self.buffers.shape[0]):
            self.claim(fills + extra)

    def buffer(self, fill: Scalar) -> Ref:
        return self.buffers.at[self.stage(fill)]

    def acquire(self, fill: Scalar) -> Ref:
        plgpu.barrier_wait(self.ready.at[self.stage(fill)])
        return self.buffer(fill)

    def release(self, fill: Scalar) -> None:
        plgpu.barrier_arrive(self.free.at[self.stage(fill)])


class _Shared(NamedTuple):
    q: _Ring
    k: _Ring
    v: _Ring
    turn: Ref
    out_rows: Ref  # output in plain rows, which can leave one by one
    out_tiles: Ref | None  # faster to write; fp8's landing buffer takes its room
    landing: tuple[Ref, Ref] | None  # where fp8 keys and values arrive, and their barriers


type _State = tuple[Softmax, Float[Array, "rows block"], Float[Array, "rows d"]]


@jax.jit(static_argnames=("scale", "window_left", "interpret"))
def paged_prefill(
    q: Float[Array, "tokens q_heads d"],
    k_pages: Float[Array, "pages kv_heads page_size d"],
    v_pages: Float[Array, "pages kv_heads page_size d"],
    page_table: Int[Array, "batch width"],
    kv_lens: Int[Array, " batch"],
    q_starts: Int[Array, " batch+1"],
    *,
    scale: float,
    window_left: int,
    interpret: bool,
) -> Float[Array, "tokens q_heads d"]:
    tokens, q_heads, d = q.shape
    pages, _, page_size, _ = k_pages.shape
    blocks = Blocks(BLOCK, page_size, pages)
    dtype, fp8 = q.dtype, is_fp8(k_pages)
    q = jnp.pad(
        as_operand(q, k_pages), ((0, max(-tokens % TILE_ROWS, TILE - tokens)), (0, 0), (0, 0))
    )

    kv_lens = usable_lens(kv_lens, page_table, page_size)
    tiles, count = plan_tiles(q_starts, kv_lens, tokens, TILE, align=TILE_ROWS)
    first_query, stop = (tiles.slot + row - tiles.row for row in (tiles.start, tiles.stop))
    first_key = blocks.align(first_visible(first_query, window_left))
    # A tile without keys takes one step, all of it masked, and so writes its zeros.
    steps = jnp.maximum(blocks.count(first_key, stop), 1)
    order = jnp.argsort(jnp.where(jnp.arange(len(steps)) < count, -steps, 0))
    plan = jnp.stack([first_key, steps, *tiles], axis=1)[order]

    def ring(stages: int, rows: int, ready: plgpu.Barrier) -> _Ring:
        free = plgpu.Barrier(num_arrivals=WORKERS, num_barriers=stages)
        return _Ring(operand((stages, rows, d), q.dtype), ready, free)

    ready = plgpu.Barrier(num_barriers=STAGES) if fp8 else blocks.barriers(STAGES)
    shared = _Shared(
        q=ring(1, TILE, plgpu.Barrier(num_barriers=1)),
        k=ring(STAGES, BLOCK, ready),
        v=ring(STAGES, BLOCK, ready),
        turn=plgpu.Barrier(num_barriers=WORKERS),
        out_rows=plgpu.SMEM((WORKERS, ROWS, d), dtype),
        out_tiles=None if fp8 else operand((WORKERS, ROWS, d), dtype),
        landing=(operand((2, BLOCK, d), k_pages.dtype), blocks.barriers(2)) if fp8 else None,
    )
    # The interpreter mistakes the register references of two blocks for one, and reports a race.
    grid = 1 if interpret else min(multiprocessors(), len(plan) * q_heads)
    out = plgpu.kernel(
        functools.partial(_kernel, blocks, grid, scale, window_left),
        out_type=jax.ShapeDtypeStruct(q.shape, dtype),
        scratch_types=[shared],
        grid=(grid,),
        grid_names=("block",),
        num_threads=WORKERS + 1,
        thread_name="warpgroup",
        **launch_options("paged_prefill", interpret),
    )(q, k_pages, v_pages, page_table.astype(jnp.int32), plan, count[None])
    return out[:tokens]


def _kernel(
    blocks: Blocks,
    grid: int,
    scale: float,
    window_left: int,
    q_ref: Ref,
    k_ref: Ref,
    v_ref: Ref,
    table_ref: Ref,
    plan_ref: Ref,
    count_ref: Ref,
    out_ref: Ref,
    shared: _Shared,
) -> None:
    block, warpgroup = lax.axis_index("block"), lax.axis_index("warpgroup")
    q_heads = q_ref.shape[1]
    group = q_heads // k_ref.shape[1]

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
        _load_blocks(shared, blocks, (k_ref, v_ref), table_ref, div(job.head, group), job, fills)

    def work(job: _Job, lap: Scalar, fills: Scalar) -> None:
        out = _attend(shared, warpgroup, job, lap, fills, scale, window_left)
        _store(out.astype(out_ref.dtype), out_ref, shared, warpgroup, job)

    @pl.when(warpgroup == WORKERS)
    def _loader() -> None:
        plgpu.set_max_registers(40, action="decrease")
        fills = for_each_job(load)
        shared.q.drain(laps)
        shared.k.drain(fills)
        shared.v.drain(fills)

    @pl.when(warpgroup < WORKERS)
    def _worker() -> None:
        plgpu.set_max_registers(232, action="increase")
        pl.when(warpgroup == 1)(lambda: plgpu.barrier_arrive(shared.turn.at[0]))
        for_each_job(work)
        plgpu.wait_smem_to_gmem(0)
        pl.when(warpgroup == 0)(lambda: plgpu.barrier_wait(shared.turn.at[0]))


def _load_blocks(
    shared: _Shared,
    blocks: Blocks,
    pools: tuple[Ref, Ref],
    table_ref: Ref,
    head: Scalar,
    job: _Job,
    fills: Scalar,
) -> None:
    """The loader's part of a job: its keys and values, into the rings."""
    rings = (shared.k, shared.v)

    def locate(step: Scalar | int) -> list[tuple[Scalar, Scalar]]:
        table = table_ref.at[job.tile.sequence]
        return blocks.locate(table, job.first_key + step * BLOCK, job.tile.kv_len)

    def direct(step: Scalar) -> None:
        runs = locate(step)
        for pool, ring in zip(pools, rings, strict=True):
            blocks.fetch(pool, head, runs, *ring.claim(fills + step))

    if shared.landing is None:
        pl.loop(0, job.steps)(direct)
        return
    landing, landed = shared.landing

    def land(which: int, step: Scalar | int) -> None:
        blocks.fetch(pools[which], head, locate(step), landing.at[which], landed.at[which])

    land(0, 0)
    land(1, 0)

    @pl.loop(0, job.steps)
    def _widened(step: Scalar) -> None:
        for which, ring in enumerate(rings):
            buffer, ready = ring.claim(fills + step)
            plgpu.barrier_wait(landed.at[which])
            unpack(landing.at[which], buffer)
            plgpu.barrier_arrive(ready)
            pl.when(step + 1 < job.steps)(functools.partial(land, which, step + 1))


def _attend(
    shared: _Shared,
    worker: Scalar,
    job: _Job,
    lap: Scalar,
    fills: Scalar,
    scale: float,
    window_left: int,
) -> Float[Array, "rows d"]:
    """One worker's half of a job."""
    q = shared.q.acquire(lap).at[pl.ds(pl.multiple_of(worker * ROWS, ROWS), ROWS)]
    lead = job.tile.slot + worker * ROWS - job.first_key
    scores_type = plgpu.ACC((ROWS, BLOCK), jnp.float32)

    def take_turn() -> None:
        plgpu.barrier_wait(shared.turn.at[worker])

    def pass_turn() -> None:
        plgpu.barrier_arrive(shared.turn.at[1 - worker])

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
            if masked:
                scores = softmax.mask(scores, lead - step * BLOCK, window_left)
            values = lax.optimization_barrier(running.add(scores, scale))
            # ptxas would hoist that final wait above the softmax, but not across a barrier.
            shared.v.acquire(fills + step)
            for ref, value in zip(jax.tree.leaves(results), jax.tree.leaves(values), strict=True):
                ref[...] = value

        blank = (running, softmax.zeros(BLOCK), running.total)
        out, (updated, new_weights, decay) = pl.run_state(overlap)((plgpu.ACC.init(out), blank))
        shared.v.release(fills + step - 1)
        return updated, new_weights.astype(q.dtype), softmax.scale_rows(out, decay)

    scores = pl.run_scoped(first_scores, scores_type)
    shared.k.release(fills)
    running, weights, _ = Softmax.empty().add(softmax.mask(scores, lead, window_left), scale)
    state = (running, weights.astype(q.dtype), softmax.zeros(q.shape[1]))
    shared.v.acquire(fills)

    # Blocks need a mask at the window's edge and at the diagonal, and none in between.
    def clamp(step: Scalar, low: Scalar) -> Scalar:
        return jnp.minimum(jnp.maximum(step, low), job.steps)

    edge = jnp.int32(1)
    if window_left >= 0:
        edge = clamp(div(first_visible(lead + ROWS - 1, window_left) + BLOCK - 1, BLOCK), edge)
        state = lax.fori_loop(jnp.int32(1), edge, functools.partial(fold, masked=True), state)
    diagonal = clamp(div(jnp.maximum(lead + 1, 0), BLOCK), edge)
    state = lax.fori_loop(edge, diagonal, functools.partial(fold, masked=False), state)
    state = lax.fori_loop(diagonal, job.steps, functools.partial(fold, masked=True), state)
    running, weights, out = state
    shared.q.release(lap)

    last = job.steps - 1
    v = shared.v.buffer(fills + last)
    pl.when(worker == 0)(lambda: clear_tail(v, job.tile.kv_len - job.first_key - last * BLOCK))

    def last_values(acc: Ref) -> None:
        take_turn()
        plgpu.wgmma(acc, weights, v)
        pass_turn()

    out = pl.run_state(last_values)(plgpu.ACC.init(out))
    shared.v.release(fills + last)
    return running.normalise(out)


def _store(
    out: Float[Array, "rows d"], out_ref: Ref, shared: _Shared, worker: Scalar, job: _Job
) -> None:
    """Writes the rows that the tile owns: all at once, or one by one at a sequence's ends."""
    row = pl.multiple_of(job.tile.row + worker * ROWS, TILE_ROWS)
    start, stop = jnp.maximum(job.tile.start, row), jnp.minimum(job.tile.stop, row + ROWS)

    def stage(buffers: Ref) -> Ref:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # the job before may still be leaving
        buffers[worker] = out
        plgpu.commit_smem()
        return buffers.at[worker]

    @pl.when(stop - start == ROWS)
    def _whole() -> None:
        staged = stage(shared.out_rows if shared.out_tiles is None else shared.out_tiles)
        plgpu.copy_smem_to_gmem(staged, out_ref.at[pl.ds(row, ROWS), job.head])

    @pl.when((start < stop) & (stop - start < ROWS))
    def _part() -> None:
        staged = stage(shared.out_rows)

        @pl.loop(start, stop)
        def _(owned: Scalar) -> None:
            source = staged.at[pl.ds(owned - row, 1)]
            plgpu.copy_smem_to_gmem(source, out_ref.at[pl.ds(owned, 1), job.head])
