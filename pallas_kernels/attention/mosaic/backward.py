"""The backward pass of ragged attention, as one kernel that is launched for each side.

For the queries' gradient, a job of `schedule.py` holds a tile of queries and of `d_out`, and the
keys and values stream past it in blocks. For the gradients of the keys and values it holds a tile
of those, and the queries and `d_out` of each head in the group stream past; its scores are then
transposed. So the scores are computed twice, but no two jobs add to the same output, and every run
gives the same bits.

A thread block has a producer, which fills the rings, and two consumers with 64 rows each. Heads of
256 leave room for one. A step has two matmuls for the scores and their gradient, and one for each
output. The outputs' matmuls are not awaited until the next step's scores have been issued.

Barriers: the rings' are those of `prefill.py`, and so is the `turn`. A consumer holds it from one
step's outputs to the next step's scores. Consumer 0 goes first, so the rows that it clears outside
the sequence are clear before consumer 1 reads the block.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.attention.mosaic import schedule
from pallas_kernels.attention.mosaic.schedule import Job, Schedule
from pallas_kernels.attention.mosaic.score_mod import KernelScoreMod, for_kernel
from pallas_kernels.attention.operands import AttentionConfig, Cotangents, Gradients, PagedKV
from pallas_kernels.attention.tiles import plan_tiles
from pallas_kernels.mosaic import softmax
from pallas_kernels.mosaic.launch import make_kernel
from pallas_kernels.mosaic.pages import (
    TILE_ROWS,
    Ref,
    Scalar,
    clear_head,
    clear_tail,
    div,
    operand,
    rem,
)
from pallas_kernels.mosaic.ring import Ring
from pallas_kernels.mosaic.softmax import LOG2_E, ROWS

BLOCK = 64  # streamed rows in a step
UNBOUNDED = 2**30

type _Pair = tuple[Ref, Ref]  # q and d_out, or k and v
type _Tile = Float32[Array, "rows block"]


class _Pass(NamedTuple):
    """A held row sees the streamed ones from `behind` before its own place to `ahead` after."""

    holds_keys: bool
    wanted: tuple[int, ...]  # of the held pair's gradients
    consumers: int
    group: int
    behind: int
    ahead: int


class _Operands(NamedTuple):
    held: _Pair
    streamed: _Pair
    stats: Ref  # [q_heads, 2, tokens]: the LSE in base 2, and delta
    begins: Int[Array, " batch"]  # each sequence's first streamed row
    # What a `score_mod` subtracts from a row to get its slot: of the queries, and of the keys.
    origins: tuple[Int[Array, " batch"], Int[Array, " batch"]]
    config: AttentionConfig


class _Buffers(NamedTuple):
    held: tuple[Ring, Ring]
    streamed: tuple[Ring, ...]  # and the stats, if the queries stream
    turn: Ref
    out: list[Ref]


@jax.jit(static_argnames="interpret")
def ragged_backward(
    q: Float[Array, "tokens q_heads d"],
    keys: PagedKV,
    q_starts: Int[Array, " batch+1"],
    config: AttentionConfig,
    given: Cotangents,
    *,
    interpret: bool,
) -> Gradients:
    assert keys.v is not None and keys.firsts is not None and keys.origins is not None
    (tokens, q_heads, d), traced = q.shape, config.score_mod
    q_starts = jnp.clip(q_starts.astype(jnp.int32), 0, tokens)
    kv_starts = jnp.append(keys.firsts, keys.lens[-1])
    origins = keys.origins[0] + q_starts[1:] - keys.lens, keys.origins[1]
    stats = jnp.stack([given.lse.T * LOG2_E, given.delta.T], axis=1)
    stats = jnp.pad(stats, ((0, 0), (0, 0), (0, -tokens % TILE_ROWS + 2 * ROWS)))
    config = dataclasses.replace(for_kernel(config, q_heads), sinks=None)
    if traced:
        config = dataclasses.replace(config, score_mod=config.score_mod.with_derivatives())

    earlier = config.window_left if config.window_left >= 0 else UNBOUNDED
    later, consumers = 0 if config.causal else UNBOUNDED, 2 if d <= 192 else 1
    queries, keys_and_values = (q, given.d_out), (keys.k, keys.v)
    of_queries = _Pass(False, (0,), consumers, 1, earlier, later)
    operands = _Operands(queries, keys_and_values, stats, kv_starts[:-1], origins, config)
    dq, *d_tables = _launch(of_queries, operands, q_starts, kv_starts[1:], interpret)

    operands = _Operands(keys_and_values, queries, stats, q_starts[:-1], origins, config)
    d_keys = []
    for wanted in [(0, 1)] if d <= 128 else [(0,), (1,)]:  # as many as the registers hold
        of_keys = _Pass(True, wanted, consumers, q_heads // keys.heads, later, earlier)
        d_keys += _launch(of_keys, operands, kv_starts, q_starts[1:], interpret)

    def through_tables(traced: Any) -> Float32[Array, ""]:
        tables = KernelScoreMod.of(traced, q_heads).float_tables
        return sum(map(jnp.vdot, tables, (x.sum(axis=0) for x in d_tables)), jnp.float32(0))

    return dq, d_keys[0], d_keys[1], traced and jax.grad(through_tables, allow_int=True)(traced)


def _launch(
    of: _Pass,
    operands: _Operands,
    starts: Int[Array, " batch+1"],
    stops: Int[Array, " batch"],
    interpret: bool,
) -> list[Array]:
    """`starts` are of the held rows, and `stops` of the streamed. It returns the wanted gradients,
    and after that of the queries each query's part in those of the `score_mod`'s tables."""
    (rows, heads, _), height = operands.held[0].shape, of.consumers * ROWS
    tiles, count = plan_tiles(starts, stops, rows, height, align=TILE_ROWS)
    top, bottom = (tiles.slot + row - tiles.row for row in (tiles.start, tiles.stop))
    first = jnp.maximum(top - of.behind, operands.begins[tiles.sequence]) // TILE_ROWS * TILE_ROWS
    blocks = -((first - jnp.minimum(bottom + of.ahead, tiles.kv_len)) // BLOCK)
    # A tile that sees nothing takes one block, all of it masked, and so writes its zeros.
    first, blocks = jnp.where(blocks > 0, first, 0), jnp.maximum(blocks, 1)
    jobs, places = Schedule.longest_first(tiles, count, first, blocks * of.group)

    held, streamed = jax.tree.map(
        lambda x: schedule.padded_rows(x, 2 * ROWS), (operands.held, operands.streamed)
    )
    sizes, dtype, mod = (
        [held[i].shape[2] for i in of.wanted],
        held[0].dtype,
        operands.config.score_mod,
    )
    out_type = [
        jax.ShapeDtypeStruct((len(held[0]), heads, schedule.stored_size(d)), dtype) for d in sizes
    ]
    by_row = jax.ShapeDtypeStruct((len(first), heads, of.consumers, ROWS), jnp.float32)
    tables = [by_row] * len(mod.float_tables if mod and not of.holds_keys else ())
    grid = jobs.thread_blocks(heads, interpret)
    found, d_tables = make_kernel(
        functools.partial(_kernel, of, grid),
        out_type=(out_type, tables),
        scratch_types={"shared": _shared(of, held)},
        grid=(grid,),
        grid_names=("block",),
        num_threads=of.consumers + 1,
        thread_name="warpgroup",
        name="keys_gradient" if of.holds_keys else "queries_gradient",
        interpret=interpret,
    )(operands._replace(held=held, streamed=streamed), jobs)
    return [x[:rows, :, :d] for x, d in zip(found, sizes, strict=True)] + [
        schedule.by_token(x, tiles, count, places, rows) for x in d_tables
    ]


def _shared(of: _Pass, held: _Pair) -> _Buffers:
    def ring(buffers: Any) -> Ring:
        stages = buffers.shape[0]
        free = plgpu.Barrier(num_arrivals=of.consumers, num_barriers=stages)
        return Ring(buffers, plgpu.Barrier(num_barriers=stages), free)

    def pair(stages: int, rows: int) -> Any:
        return tuple(ring(operand((stages, rows, x.shape[2]), x.dtype)) for x in held)

    d, dtype = held[0].shape[2], held[0].dtype
    stages = 3 if d <= 128 else 2
    stats = [ring(plgpu.SMEM((stages, 2, BLOCK), jnp.float32))] * of.holds_keys
    return _Buffers(
        held=pair(1, of.consumers * ROWS),
        streamed=(*pair(stages, BLOCK), *stats),
        turn=plgpu.Barrier(num_barriers=of.consumers),
        out=schedule.staging(of.consumers, d, dtype),
    )


def _kernel(
    of: _Pass,
    grid: int,
    refs: _Operands,
    jobs: Schedule,
    out_refs: list[Ref],
    table_refs: list[Ref],
    *,
    shared: _Buffers,
) -> None:
    warpgroup, heads = lax.axis_index("warpgroup"), refs.held[0].shape[1]

    def load(job: Job) -> None:
        rows = pl.ds(pl.multiple_of(job.tile.row, TILE_ROWS), of.consumers * ROWS)
        for source, ring in zip(refs.held, shared.held, strict=True):
            plgpu.copy_gmem_to_smem(source.at[rows, job.head], *ring.claim(job.lap))

        @pl.loop(0, job.steps)
        def _(step: Scalar) -> None:
            head, first = _streamed(of, refs, job, step)
            block = pl.ds(pl.multiple_of(first, TILE_ROWS), BLOCK)
            for source, ring in zip(refs.streamed, shared.streamed, strict=False):
                plgpu.copy_gmem_to_smem(source.at[block, head], *ring.claim(job.fills + step))
            if of.holds_keys:
                target = shared.streamed[2].claim(job.fills + step)
                plgpu.commit_smem()  # the consumers' plain reads come before the copy
                plgpu.copy_gmem_to_smem(refs.stats.at[head, :, block], *target)

    def work(job: Job) -> None:
        sizes = [refs.held[i].shape[2] for i in of.wanted]
        sums, d_tables = pl.run_scoped(
            functools.partial(_accumulate, of, refs, shared, job, len(table_refs)),
            [plgpu.ACC((ROWS, d), jnp.float32) for d in sizes],
        )
        for ref, d_table in zip(table_refs, d_tables, strict=True):
            ref[job.place, job.head, warpgroup] = d_table
        for which, total, ref in zip(of.wanted, sums, out_refs, strict=True):
            schedule.store(
                shared.out, job, total if which else total * refs.config.scales()[0], ref
            )

    @pl.when(warpgroup == of.consumers)
    def _producer() -> None:
        if of.consumers > 1:
            plgpu.set_max_registers(24, action="decrease")
        laps, fills = jobs.for_each_job(heads, grid, load)
        for ring in shared.held:
            ring.drain(laps)
        for ring in shared.streamed:
            ring.drain(fills)

    @pl.when(warpgroup < of.consumers)
    def _consumer() -> None:
        if of.consumers > 1:
            plgpu.set_max_registers(240, action="increase")
        pl.when(warpgroup == of.consumers - 1)(lambda: plgpu.barrier_arrive(shared.turn.at[0]))
        jobs.for_each_job(heads, grid, work)
        plgpu.wait_smem_to_gmem(0)
        pl.when(warpgroup == 0)(lambda: plgpu.barrier_wait(shared.turn.at[0]))


def _streamed(of: _Pass, refs: _Operands, job: Job, step: Scalar) -> tuple[Scalar, Scalar]:
    """The head and the first row of a step's block."""
    if of.holds_keys:
        return job.head * of.group + rem(step, of.group), job.first + div(step, of.group) * BLOCK
    group = refs.held[0].shape[1] // refs.streamed[0].shape[1]
    return div(job.head, group), job.first + step * BLOCK


def _accumulate(
    of: _Pass, refs: _Operands, shared: _Buffers, job: Job, tables: int, accs: list[Ref]
) -> tuple[list[Float32[Array, "rows d"]], list[Float32[Array, " rows"]]]:
    """One consumer's part of a job."""
    consumer, shape = lax.axis_index("warpgroup"), (ROWS, BLOCK)
    offset = pl.multiple_of(consumer * ROWS, ROWS)
    row, place, begin = (
        job.tile.row + offset,
        job.tile.slot + offset,
        refs.begins[job.tile.sequence],
    )
    if not of.holds_keys:
        own = [softmax.load_column(refs.stats.at[job.head, i, pl.ds(row, ROWS)]) for i in (0, 1)]
    held = [ring.acquire(job.lap).at[pl.ds(offset, ROWS)] for ring in shared.held]

    def take_turn() -> None:
        plgpu.barrier_wait(shared.turn.at[consumer])

    def pass_turn() -> None:
        plgpu.barrier_arrive(shared.turn.at[of.consumers - 1 - consumer])

    def release(rings: tuple[Ring, ...], fill: Scalar) -> None:
        for ring in rings:
            ring.release(fill)

    def accumulate(factors: list[Array], step: Scalar) -> None:
        for which, acc, factor in zip(of.wanted, accs, factors, strict=True):
            plgpu.wgmma(acc, factor, shared.streamed[which].buffer(job.fills + step))

    def add(step: Scalar, state: Any) -> Any:
        factors, d_tables = state
        fill, (head, first) = job.fills + step, _streamed(of, refs, job, step)
        (*blocks,) = (ring.acquire(fill) for ring in shared.streamed)
        start, stop, lead = begin - first, job.tile.kv_len - first, place - first
        outside = (start > 0) | (stop < BLOCK)

        @pl.when(outside & (consumer == 0))
        def _clear() -> None:
            for block in blocks[:2]:
                clear_head(block, start)
                clear_tail(block, stop)

        def first_product(acc: Ref) -> tuple[_Tile, _Tile]:
            take_turn()
            accumulate(factors, jnp.maximum(step - 1, 0))
            plgpu.wgmma(acc, held[0], blocks[0].transpose((1, 0)))
            plgpu.wgmma_wait(1)
            d_weights = pl.run_scoped(second_product, plgpu.ACC(shape, jnp.float32))
            return plgpu.wgmma_accumulator_load(acc, wait_n=None), d_weights

        def second_product(acc: Ref) -> _Tile:
            if 0 in of.wanted:
                plgpu.wgmma(acc, held[1], blocks[1].transpose((1, 0)))
            pass_turn()
            pl.when(step > 0)(lambda: release(shared.streamed, fill - 1))
            return acc[...]

        scores, d_weights = pl.run_scoped(first_product, plgpu.ACC(shape, jnp.float32))
        pl.when(step == job.steps - 1)(lambda: release(shared.held, job.lap))
        if of.holds_keys:
            stats = [
                plgpu.load(blocks[2].at[i], layout=plgpu.Layout.WGMMA.reduce(0)) for i in (0, 1)
            ]
        lse, delta = (
            lax.broadcast_in_dim(x, shape, [int(of.holds_keys)])
            for x in (stats if of.holds_keys else own)
        )
        scale, softmax_scale = refs.config.score_scales()
        derivatives = []
        if mod := refs.config.score_mod:
            rows = softmax.indices(row, first, BLOCK)
            rows, q_head = (rows[::-1], head) if of.holds_keys else (rows, job.head)
            slots = (x - o[job.tile.sequence] for x, o in zip(rows, refs.origins, strict=True))
            scores, *derivatives = mod(scores, scale, *slots, lambda x: jnp.full(shape, x[q_head]))
        weights = jnp.exp2(scores * (softmax_scale * LOG2_E) - lse)
        d_scores = weights * (d_weights - delta)
        d_scores, *parts = [d_scores * x for x in derivatives[: 1 + tables]] or [d_scores]

        def hide(tiles: list[_Tile]) -> list[_Tile]:
            places, columns = softmax.indices(place, first, BLOCK)
            low = jnp.maximum(places - of.behind, begin)
            seen = (columns >= low) & (
                columns <= jnp.minimum(places + of.ahead, job.tile.kv_len - 1)
            )
            return [jnp.where(seen, tile, 0.0) for tile in tiles]

        tiles = [(d_scores, weights)[i] for i in of.wanted] + parts
        edge = outside | (lead + ROWS - 1 > of.behind) | (BLOCK - 1 - lead > of.ahead)
        tiles = lax.cond(edge, hide, lambda tiles: tiles, tiles)
        factors = [tile.astype(blocks[0].dtype) for tile in tiles[: len(accs)]]
        d_tables = [
            x + part.sum(axis=1) for x, part in zip(d_tables, tiles[len(accs) :], strict=True)
        ]
        return factors, d_tables

    zeros = [softmax.zeros(BLOCK).astype(refs.held[0].dtype)] * len(accs)
    factors, d_tables = lax.fori_loop(
        jnp.int32(0), job.steps, add, (zeros, [softmax.column(0.0)] * tables)
    )
    take_turn()
    accumulate(factors, job.steps - 1)
    pass_turn()
    sums = [acc[...] for acc in accs]
    release(shared.streamed, job.fills + job.steps - 1)
    return sums, d_tables
