"""Packed prompts, a chunk after the other. `xla.py` has the mathematics.

Grid: (sequence, value head, 64 of its channels), one warpgroup each, which keeps its tile of the
state in registers. A chunk may begin at any row, so the warpgroup loads it through its registers,
zeroes the rows past its end, and stores the outputs into a chunk of their own for XLA to gather.

There is no barrier but the fence after each store to shared memory. Every matmul and copy is
awaited before the buffers that it reads are written again.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.mosaic.pages import Ref, Scalar, div, operand
from pallas_kernels.mosaic.softmax import ROWS, indices, iota, load_column, scale_rows
from pallas_kernels.recurrent.mosaic.state_tile import StateTile, over_tiles
from pallas_kernels.recurrent.operands import CHUNK, EPSILON, States, Tokens
from pallas_kernels.recurrent.states import StateSlots
from pallas_kernels.slots import sequence_of_rows

SQUARE = (CHUNK, CHUNK)

type _Tile = Float32[Array, "64 _"]


class _Buffers(NamedTuple):
    q: Ref
    k: Ref
    state: Ref
    values: list[Ref]  # the errors, the corrections, and those at the chunk's end
    inverse: list[Ref]  # in float16, which has the more bits
    gates: Ref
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
    before = jnp.where(slots.snapshot < 0, 0, slots.snapshot_lens).clip(0, lengths)
    firsts = jnp.stack([starts[:-1], starts[:-1] + before], axis=1)
    sizes = jnp.stack([before, lengths - before], axis=1)
    chunks = pl.cdiv(sizes, jnp.int32(CHUNK))
    places = (chunks.cumsum(dtype=jnp.int32) - chunks.ravel()).reshape(batch, 2) * CHUNK
    most = min(count // CHUNK + 2 * batch, count)

    q, k, v, *gates = (jnp.pad(x, [(0, CHUNK)] + [(0, 0)] * (x.ndim - 1)) for x in tokens)
    shared = _Buffers(
        q=operand((CHUNK, d), dtype),
        k=operand((CHUNK, d), dtype),
        state=operand((ROWS, d), dtype),
        values=[operand((CHUNK, ROWS), dtype)] * 3,
        inverse=[operand(SQUARE, jnp.float16)] * 2,
        gates=plgpu.SMEM((3, CHUNK), jnp.float32),
        out=operand((CHUNK, ROWS), dtype),
    )
    out, states = over_tiles(
        _kernel,
        batch,
        (Tokens(q, k, v, *(x.T for x in gates)), slots, firsts, sizes, places),
        states,
        out_type=jax.ShapeDtypeStruct((most * CHUNK, *v.shape[1:]), dtype),
        scratch_types={"shared": shared},
        name="gated_delta_rule",
        interpret=interpret,
    )
    rows, owners = jnp.arange(count, dtype=jnp.int32), sequence_of_rows(starts, count)
    part = owners, (rows >= firsts[owners, 1]).astype(jnp.int32)
    real = (rows >= firsts[part]) & (rows < firsts[part] + sizes[part])
    where = jnp.where(real, places[part] + rows - firsts[part], len(out))
    return out.at[where].get(mode="fill", fill_value=0), states


def _kernel(
    sequence: Scalar, tile: StateTile, operands: tuple[Ref, ...], out_ref: Ref, *, shared: _Buffers
) -> None:
    tokens, slots, firsts, sizes, places = operands

    def one_part(part: Scalar, state: _Tile) -> _Tile:
        first, size, place = (x[sequence, part] for x in (firsts, sizes, places))

        def one_chunk(index: Scalar, state: _Tile) -> _Tile:
            done = index * CHUNK
            state, out = _chunk(tokens, tile, shared, first + done, size - done, state)
            rows = pl.ds(pl.multiple_of(place + done, CHUNK), CHUNK)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            plgpu.copy_smem_to_gmem(
                _stored(shared.out, out), out_ref.at[rows, tile.head, tile.rows]
            )
            return state

        state = lax.fori_loop(0, div(size + (CHUNK - 1), CHUNK), one_chunk, state)
        tile.write(jnp.where(part == 0, slots.snapshot[sequence], slots.write[sequence]), state)
        return state

    @pl.when(slots.write[sequence] >= 0)
    def _() -> None:
        lax.fori_loop(0, 2, one_part, tile.read(slots.read[sequence]))
        plgpu.wait_smem_to_gmem(0)


def _chunk(
    refs: Tokens, tile: StateTile, shared: _Buffers, first: Scalar, live: Scalar, state: _Tile
) -> tuple[_Tile, _Tile]:
    """Returns the state after the `live` tokens from row `first` on, and their outputs."""
    rows, key_head = pl.ds(first, CHUNK), div(tile.head, refs.v.shape[1] // refs.q.shape[1])
    row, column = indices(0, 0, CHUNK)

    def loaded(ref: Ref) -> _Tile:
        x = plgpu.load(ref, layout=plgpu.Layout.WGMMA, optimized=False).astype(jnp.float32)
        return jnp.where(iota((CHUNK, x.shape[1]), 0) < live, x, 0.0)

    def with_scale(ref: Ref, buffer: Ref) -> tuple[Ref, Float32[Array, " chunk"]]:
        """The factors that give unit length are applied after each matmul, to save a rounding."""
        x = loaded(ref.at[rows, key_head])
        return _stored(buffer, x), lax.rsqrt((x * x).sum(axis=1) + EPSILON)

    def in_rows(x: Float32[Array, " chunk"]) -> _Tile:
        return lax.broadcast_in_dim(x, SQUARE, [0])

    def in_columns(x: Float32[Array, " chunk"], index: int) -> _Tile:
        buffer = _stored(shared.gates.at[index], x)
        return lax.broadcast_in_dim(
            plgpu.load(buffer, layout=plgpu.Layout.WGMMA.reduce(0)), SQUARE, [1]
        )

    log_decay, beta = (load_column(ref.at[tile.head, rows]) for ref in refs[3:])
    beta = jnp.where(row < live, in_rows(beta), 0.0).sum(axis=1) / CHUNK
    (q, q_scale), (k, k_scale) = with_scale(refs.q, shared.q), with_scale(refs.k, shared.k)
    old, keys = _stored(shared.state, state).transpose((1, 0)), k.transpose((1, 0))

    steps = jnp.where(column < live, in_columns(log_decay, 0), 0.0)
    total, last = jnp.where(column <= row, steps, 0.0).sum(axis=1), steps.sum(axis=1)
    decays = jnp.where(column <= row, jnp.exp(in_rows(total) - in_columns(total, 1)), 0.0)
    decays *= in_columns(k_scale, 2)
    q_scale *= state.shape[1] ** -0.5
    attention = scale_rows(_matmul(q, keys) * decays, q_scale).astype(q.dtype)
    system = scale_rows(_matmul(k, keys) * decays, beta * k_scale).astype(jnp.float16)
    inverse = _inverse(system, shared.inverse).astype(q.dtype)

    v = loaded(refs.v.at[rows, tile.head, tile.rows])
    errors = scale_rows(v - scale_rows(_matmul(k, old), jnp.exp(total) * k_scale), beta)
    corrections = _matmul(inverse, _stored(shared.values[0], errors))
    out = scale_rows(_matmul(q, old), jnp.exp(total) * q_scale)
    out = _matmul(attention, _stored(shared.values[1], corrections), out)
    at_the_end = _stored(shared.values[2], scale_rows(corrections, jnp.exp(last - total) * k_scale))
    return _matmul(at_the_end.transpose((1, 0)), k, scale_rows(state, jnp.exp(last))), out


def _inverse(system: Float[Array, "chunk chunk"], buffers: list[Ref]) -> _Tile:
    """Of the identity plus the part below the diagonal. A round joins pairs of inverted blocks."""

    def between_blocks(level: Scalar | int) -> Float[Array, "chunk chunk"]:
        row, column = (x >> level for x in indices(0, 0, CHUNK))
        return jnp.where((row - column == 1) & (row & 1 == 1), system, jnp.zeros_like(system))

    def joined(level: Scalar, inverse: _Tile) -> _Tile:
        right = _matmul(between_blocks(level), _stored(buffers[0], inverse))
        return inverse - _matmul(inverse.astype(system.dtype), _stored(buffers[1], right))

    pairs = jnp.where(jnp.equal(*indices(0, 0, CHUNK)), 1.0, -between_blocks(0).astype(jnp.float32))
    return lax.fori_loop(jnp.int32(1), CHUNK.bit_length() - 1, joined, pairs)


def _stored(buffer: Ref, values: Array) -> Ref:
    buffer[...] = values.astype(buffer.dtype)
    plgpu.commit_smem()
    return buffer


def _matmul(left: Array | Ref, right: Ref, onto: _Tile | None = None) -> _Tile:
    multiply = functools.partial(plgpu.wgmma, a=left, b=right)
    if onto is not None:
        return pl.run_state(multiply)(plgpu.ACC.init(onto))
    return pl.run_scoped(
        lambda acc: (multiply(acc), acc[...])[1], plgpu.ACC((ROWS, right.shape[1]), jnp.float32)
    )
