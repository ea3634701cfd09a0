"""Packed prompts. `systems.py` solves all chunks at once, and this takes the state through them.

Grid: (sequence, value head, 64 of its channels), one warpgroup each, which keeps its tile of the
state in registers. It stores each chunk's outputs into 64 rows of their own, for XLA to gather.

The warpgroup keeps `STAGES` chunks in flight. It waits on a stage's barrier before reading the
stage, and refills it after the last matmul and a fence. Every matmul and copy is awaited before the
buffers that it reads are written again.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from pallas_kernels.mosaic.pages import TILE_ROWS, Ref, Scalar, operand, rem
from pallas_kernels.mosaic.softmax import ROWS, load_column, scale_rows
from pallas_kernels.recurrent.mosaic.state_tile import StateTile, over_tiles
from pallas_kernels.recurrent.mosaic.systems import (
    Factors,
    Span,
    Tile,
    matmul,
    solved,
    stored,
)
from pallas_kernels.recurrent.operands import CHUNK, States, Tokens, most_chunks
from pallas_kernels.recurrent.states import StateSlots
from pallas_kernels.slots import sequence_of_rows

STAGES = 2


class _Stage(NamedTuple):
    q: Ref
    k: Ref
    v: Ref
    inverse: Ref
    attention: Ref
    factors: Ref


class _Buffers(NamedTuple):
    stages: _Stage
    ready: Ref
    state: Ref
    values: list[Ref]  # the errors, the corrections, and those at the chunk's end
    out: Ref


@jax.jit(static_argnames="interpret")
def gated_delta_rule(
    tokens: Tokens,
    starts: Int[Array, " batch+1"],
    states: States,
    slots: StateSlots,
    *,
    interpret: bool,
) -> tuple[Float[Array, "tokens heads d"], States]:
    """A sequence has two parts, before and after its snapshot."""
    assert slots.snapshot is not None and slots.snapshot_lens is not None
    (count, _, d), dtype, batch = tokens.q.shape, tokens.q.dtype, len(slots.write)
    lengths = jnp.where(slots.write < 0, 0, jnp.diff(starts))
    before = jnp.where(slots.snapshot < 0, 0, jnp.minimum(slots.snapshot_lens, lengths))
    firsts = (starts[:-1, None] + jnp.stack([0 * before, before], axis=1)).ravel()
    stops = (starts[:-1, None] + jnp.stack([before, lengths], axis=1)).ravel()
    origins = firsts - firsts % TILE_ROWS
    chunks = jnp.where(stops > firsts, pl.cdiv(stops - origins, jnp.int32(CHUNK)), 0)
    bounds = jnp.pad(chunks.cumsum(dtype=jnp.int32), (1, 0))
    most = most_chunks(count, batch)
    part = sequence_of_rows(bounds, most)
    row = origins[part] + (jnp.arange(most, dtype=jnp.int32) - bounds[part]) * CHUNK
    spans = Span(row, firsts[part] - row, stops[part] - row)

    # A copy that passes the last row brings zeros, but the gates are loaded without one.
    packed = jnp.pad(tokens.packed(), ((0, max(-count % TILE_ROWS, CHUNK - count)), (0, 0), (0, 0)))
    gates = [jnp.pad(x.T, ((0, 0), (0, CHUNK))) for x in (tokens.log_decay, tokens.beta)]
    systems = solved(packed, gates, spans, d, interpret)
    rings = [operand((STAGES, CHUNK, width), dtype) for width in (d, d, ROWS, CHUNK, CHUNK)]
    stages = _Stage._make([*rings, plgpu.SMEM((STAGES, *systems.factors.shape[2:]), jnp.float32)])
    shared = _Buffers(
        stages=stages,
        ready=plgpu.Barrier(num_arrivals=len(stages), num_barriers=STAGES),
        state=operand((ROWS, d), dtype),
        values=[operand((CHUNK, ROWS), dtype)] * 3,
        out=operand((CHUNK, ROWS), dtype),
    )
    out, states = over_tiles(
        _kernel,
        batch,
        (packed, systems, spans, bounds, slots),
        states,
        out_type=jax.ShapeDtypeStruct((most * CHUNK, *tokens.v.shape[1:]), dtype),
        scratch_types={"shared": shared},
        name="gated_delta_rule",
        interpret=interpret,
    )
    rows, owners = jnp.arange(count, dtype=jnp.int32), sequence_of_rows(starts, count)
    part = 2 * owners + (rows >= firsts[2 * owners + 1])
    real = (rows >= firsts[part]) & (rows < stops[part])
    where = jnp.where(real, bounds[part] * CHUNK + rows - origins[part], len(out))
    return out.at[where].get(mode="fill", fill_value=0), states


def _kernel(
    sequence: Scalar, tile: StateTile, operands: tuple[Ref, ...], out_ref: Ref, *, shared: _Buffers
) -> None:
    packed_ref, systems, spans, bounds, slots = operands
    first, stop = bounds[2 * sequence], bounds[2 * sequence + 2]
    d, (key_head, values) = tile.pool.shape[3], tile.in_packed(packed_ref.shape[1])

    def span_of(chunk: Scalar) -> Span:
        return Span(*(x[jnp.minimum(chunk, x.shape[0] - 1)] for x in spans))

    def fetch(chunk: Scalar, rows: pl.Slice) -> None:
        qkv = (packed_ref.at[rows, key_head, own] for own in (pl.ds(0, d), pl.ds(d, d), values))
        stage, sources = rem(chunk, STAGES), [*qkv, *(ref.at[chunk, tile.head] for ref in systems)]

        @pl.when(chunk < stop)
        def _() -> None:
            for source, ring in zip(sources, shared.stages, strict=True):
                plgpu.copy_gmem_to_smem(source, ring.at[stage], shared.ready.at[stage])

    def one_chunk(chunk: Scalar, state: Tile) -> Tile:
        stage, span, upcoming = rem(chunk, STAGES), span_of(chunk), span_of(chunk + STAGES)
        plgpu.barrier_wait(shared.ready.at[stage])
        own = _Stage(*(ring.at[stage] for ring in shared.stages))
        state, out = _advanced(state, own, span, shared)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        target = out_ref.at[pl.ds(chunk * CHUNK, CHUNK), tile.head, tile.rows]
        plgpu.copy_smem_to_gmem(stored(shared.out, out), target)
        fetch(chunk + STAGES, upcoming.rows)
        return state

    def one_part(part: Scalar, state: Tile) -> Tile:
        state = lax.fori_loop(
            bounds[2 * sequence + part], bounds[2 * sequence + part + 1], one_chunk, state
        )
        tile.write(jnp.where(part == 0, slots.snapshot[sequence], slots.write[sequence]), state)
        return state

    @pl.when(slots.write[sequence] >= 0)
    def _() -> None:
        for ahead in range(STAGES):
            fetch(first + ahead, span_of(first + ahead).rows)
        lax.fori_loop(0, 2, one_part, tile.read(slots.read[sequence]))
        plgpu.wait_smem_to_gmem(0)


def _advanced(state: Tile, chunk: _Stage, span: Span, shared: _Buffers) -> tuple[Tile, Tile]:
    """The state after a chunk, and its outputs. Another row's query spoils only that row."""
    span.clear(chunk.k)
    span.clear(chunk.v)
    old = stored(shared.state, state).transpose((1, 0))
    factors = Factors(*(load_column(chunk.factors.at[i]) for i in range(len(Factors._fields))))
    v = plgpu.load(chunk.v, layout=plgpu.Layout.WGMMA).astype(jnp.float32)
    errors = scale_rows(v - scale_rows(matmul(chunk.k, old), factors.keys), factors.beta)
    corrections = matmul(chunk.inverse, stored(shared.values[0], errors))
    out = scale_rows(matmul(chunk.q, old), factors.queries)
    out = matmul(chunk.attention, stored(shared.values[1], corrections), out)
    at_the_end = stored(shared.values[2], scale_rows(corrections, factors.last_keys))
    return matmul(at_the_end.transpose((1, 0)), chunk.k, scale_rows(state, factors.decay)), out
