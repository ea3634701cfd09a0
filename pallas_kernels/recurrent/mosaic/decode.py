"""A few tokens of each sequence, in float32 and without a matmul, since memory sets the pace.

Grid: (sequence, value head, 64 of its channels), one warpgroup each. It loads its tile of the state
into registers, takes the tokens in turn, and stores it. No two blocks share a tile.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Float32

from pallas_kernels.mosaic.pages import Ref, Scalar
from pallas_kernels.mosaic.softmax import ROWS, column, load_column, load_row, scale_rows
from pallas_kernels.recurrent.mosaic.state_tile import StateTile, over_tiles
from pallas_kernels.recurrent.operands import EPSILON, States, Tokens
from pallas_kernels.recurrent.states import StateSlots

type _Tile = Float32[Array, "rows d"]
type _Column = Float32[Array, " rows"]


@jax.jit(static_argnames="interpret")
def gated_delta_decode(
    tokens: Tokens, states: States, slots: StateSlots, *, interpret: bool
) -> tuple[Float[Array, "batch q_len heads d"], States]:
    out = jax.ShapeDtypeStruct(tokens.v.shape, jnp.float32)
    # XLA starts a kernel for each operand that it must make, so they are packed into two.
    gates = jnp.stack([jnp.exp(tokens.log_decay), tokens.beta], axis=3)
    operands = tokens.packed(), gates, slots.read, slots.write
    options = {"out_type": out, "name": "gated_delta_decode", "interpret": interpret}
    found, states = over_tiles(_kernel, len(tokens.q), operands, states, **options)
    return found.astype(tokens.v.dtype), states


def _kernel(sequence: Scalar, tile: StateTile, operands: tuple[Ref, ...], out_ref: Ref) -> None:
    packed_ref, gates_ref, read_ref, write_ref = operands
    d, (_, q_len, key_heads, _) = tile.pool.shape[3], packed_ref.shape
    key_head, values = tile.in_packed(key_heads)

    def one_token(index: Scalar, state: _Tile) -> _Tile:
        own, qkv = (sequence, index, tile.head), packed_ref.at[sequence, index, key_head]
        q, k = (Direction.of(qkv.at[pl.ds(first, d)]) for first in (0, d))
        gates = (column(gates_ref[*own, which]) for which in (0, 1))
        state, out_ref[*own, tile.rows] = advanced(state, q, k, load_column(qkv.at[values]), *gates)
        return state

    state = lax.fori_loop(0, q_len, one_token, tile.read(read_ref[sequence]))
    tile.write(write_ref[sequence], state)


class Direction(NamedTuple):
    """A query or a key in every row of a tile, and the factor that gives it unit length."""

    rows: _Tile
    factor: _Column

    @classmethod
    def of(cls, ref: Ref) -> Self:
        x = load_row(ref, (ROWS, *ref.shape)).astype(jnp.float32)
        return cls(x, lax.rsqrt((x * x).sum(axis=1) + EPSILON))


def advanced(
    state: _Tile,
    q: Direction,
    k: Direction,
    v: Float[Array, " rows"],
    decay: _Column,
    beta: _Column,
) -> tuple[_Tile, _Column]:
    """The state after one token, and its output."""
    state = scale_rows(state, decay)
    error = v.astype(jnp.float32) - (state * k.rows).sum(axis=1) * k.factor
    state += scale_rows(k.rows, error * k.factor * beta)
    return state, (state * q.rows).sum(axis=1) * q.factor * state.shape[1] ** -0.5
