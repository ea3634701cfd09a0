"""Solves each chunk's triangular system, which needs no state. `xla.py` has the mathematics.

Grid: (chunk, value head), one warpgroup each. A copy must begin at a multiple of 8 rows, so a chunk
may have other rows before and after its own, which are cleared.

There is no barrier but that of the first copies, and the fence after each store to shared memory.
Every matmul is awaited before the buffers that it reads are written again.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.mosaic.launch import make_kernel
from pallas_kernels.mosaic.pages import TILE_ROWS, Ref, Scalar, clear_head, clear_tail, div, operand
from pallas_kernels.mosaic.softmax import ROWS, indices, load_column, scale_rows
from pallas_kernels.recurrent.operands import CHUNK, EPSILON

SQUARE = (CHUNK, CHUNK)

type Tile = Float32[Array, "64 _"]
type _Column = Float32[Array, " chunk"]


class Span(NamedTuple):
    """A chunk's 64 rows begin at `row`. Counted from there, its own go from `start` to `stop`."""

    row: Scalar
    start: Scalar
    stop: Scalar

    @property
    def rows(self) -> pl.Slice:
        return pl.ds(pl.multiple_of(self.row, TILE_ROWS), CHUNK)

    def owns(self, index: Int[Array, "chunk _"]) -> Array:
        return (index >= self.start) & (index < self.stop)

    def clear(self, buffer: Ref) -> None:
        clear_head(buffer, self.start)
        clear_tail(buffer, self.stop)


class Factors(NamedTuple):
    """Of each token. Those that give unit length come after the matmuls, to save a rounding."""

    keys: _Column  # with which a key reads the state before the chunk
    queries: _Column  # and a query
    beta: _Column
    last_keys: _Column  # with which a correction reaches the next state
    decay: _Column  # of the whole chunk, and so the same in each row


class Systems(NamedTuple):
    inverse: Float[Array, "chunks heads chunk chunk"]  # makes corrections of errors
    attention: Float[Array, "chunks heads chunk chunk"]  # with which the outputs read those
    factors: Float32[Array, "chunks heads 5 chunk"]


class _Buffers(NamedTuple):
    q: Ref
    k: Ref
    landed: Ref
    gates: Ref
    rounds: list[Ref]  # in float16, which has the more bits
    out: list[Ref]


def solved(
    packed: Float[Array, "tokens k_heads width"],
    gates: list[Float32[Array, "v_heads padded"]],
    spans: Span,
    d: int,
    interpret: bool,
) -> Systems:
    """The gates are `log_decay` and `beta`. A chunk without rows is left unwritten."""
    dtype, grid = packed.dtype, (len(spans.row), len(gates[0]))
    square = jax.ShapeDtypeStruct((*grid, *SQUARE), dtype)
    factors = jax.ShapeDtypeStruct((*grid, len(Factors._fields), CHUNK), jnp.float32)
    shared = _Buffers(
        q=operand((CHUNK, d), dtype),
        k=operand((CHUNK, d), dtype),
        landed=plgpu.Barrier(num_arrivals=2),
        gates=plgpu.SMEM((3, CHUNK), jnp.float32),
        rounds=[operand(SQUARE, jnp.float16)] * 2,
        out=[operand(SQUARE, dtype)] * 2,
    )

    def kernel(packed: Ref, gates: list[Ref], spans: Span, *out: Ref, shared: _Buffers) -> None:
        here = chunk, head = lax.axis_index("chunk"), lax.axis_index("head")
        span, own = Span(*(x[chunk] for x in spans)), Systems(*(ref.at[here] for ref in out))
        pl.when(span.stop > jnp.maximum(span.start, 0))(
            lambda: _solve(packed, gates, span, head, shared, own)
        )

    return Systems(
        *make_kernel(
            kernel,
            out_type=[square, square, factors],
            scratch_types={"shared": shared},
            grid=grid,
            grid_names=("chunk", "head"),
            name="gated_delta_systems",
            interpret=interpret,
        )(packed, gates, spans)
    )


def _solve(
    packed: Ref, gates: list[Ref], span: Span, head: Scalar, shared: _Buffers, out: Ref
) -> None:
    key_head, (q, k) = div(head, gates[0].shape[0] // packed.shape[1]), shared[:2]
    for index, buffer in enumerate((q, k)):
        source = packed.at[span.rows, key_head, pl.ds(index * q.shape[1], q.shape[1])]
        plgpu.copy_gmem_to_smem(source, buffer, shared.landed)
    row, column = indices(0, 0, CHUNK)

    def to_unit_length(buffer: Ref) -> _Column:
        span.clear(buffer)
        x = plgpu.load(buffer, layout=plgpu.Layout.WGMMA).astype(jnp.float32)
        return lax.rsqrt((x * x).sum(axis=1) + EPSILON)

    def in_rows(x: _Column) -> Tile:
        return lax.broadcast_in_dim(x, SQUARE, [0])

    def in_columns(x: _Column, index: int) -> Tile:
        buffer = stored(shared.gates.at[index], x)
        return lax.broadcast_in_dim(
            plgpu.load(buffer, layout=plgpu.Layout.WGMMA.reduce(0)), SQUARE, [1]
        )

    log_decay, beta = (load_column(ref.at[head, span.rows]) for ref in gates)
    beta = jnp.where(span.owns(row), in_rows(beta), 0.0).sum(axis=1) / CHUNK
    steps = jnp.where(span.owns(column), in_columns(log_decay, 0), 0.0)
    total, last = jnp.where(column <= row, steps, 0.0).sum(axis=1), steps.sum(axis=1)
    decays = jnp.where(column <= row, jnp.exp(in_rows(total) - in_columns(total, 1)), 0.0)

    plgpu.barrier_wait(shared.landed)
    q_scale, k_scale = to_unit_length(q) * q.shape[1] ** -0.5, to_unit_length(k)
    so_far, until_the_end = jnp.exp(total), jnp.exp(last - total)
    factors = so_far * k_scale, so_far * q_scale, beta, until_the_end * k_scale, jnp.exp(last)
    for index, factor in enumerate(factors):
        out.factors[index] = factor

    decays, keys = decays * in_columns(k_scale, 2), k.transpose((1, 0))
    attention = scale_rows(matmul(q, keys) * decays, q_scale)
    plgpu.copy_smem_to_gmem(stored(shared.out[0], attention), out.attention)
    system = scale_rows(matmul(k, keys) * decays, beta * k_scale).astype(jnp.float16)
    plgpu.copy_smem_to_gmem(stored(shared.out[1], _inverse(system, shared.rounds)), out.inverse)
    plgpu.wait_smem_to_gmem(0)


def _inverse(system: Float[Array, "chunk chunk"], buffers: list[Ref]) -> Tile:
    """Of the identity plus the part below the diagonal. A round joins pairs of inverted blocks."""

    def between_blocks(level: Scalar | int) -> Float[Array, "chunk chunk"]:
        row, column = (x >> level for x in indices(0, 0, CHUNK))
        return jnp.where((row - column == 1) & (row & 1 == 1), system, jnp.zeros_like(system))

    def joined(level: Scalar, inverse: Tile) -> Tile:
        right = matmul(between_blocks(level), stored(buffers[0], inverse))
        return inverse - matmul(inverse.astype(system.dtype), stored(buffers[1], right))

    pairs = jnp.where(jnp.equal(*indices(0, 0, CHUNK)), 1.0, -between_blocks(0).astype(jnp.float32))
    return lax.fori_loop(jnp.int32(1), CHUNK.bit_length() - 1, joined, pairs)


def stored(buffer: Ref, values: Array) -> Ref:
    buffer[...] = values.astype(buffer.dtype)
    plgpu.commit_smem()
    return buffer


def matmul(left: Array | Ref, right: Ref, onto: Tile | None = None) -> Tile:
    multiply = functools.partial(plgpu.wgmma, a=left, b=right)
    if onto is not None:
        return pl.run_state(multiply)(plgpu.ACC.init(onto))
    return pl.run_scoped(
        lambda acc: (multiply(acc), acc[...])[1], plgpu.ACC((ROWS, right.shape[1]), jnp.float32)
    )
