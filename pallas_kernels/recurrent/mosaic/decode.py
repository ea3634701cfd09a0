"""A few tokens of each sequence, in float32 and without a matmul, since memory sets the pace.

Grid: (sequence, value head, 64 of its channels), one warpgroup each. It loads its tile of the state
into registers, takes the tokens in turn, and stores it. No two blocks share a tile.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32

from pallas_kernels.mosaic.pages import Ref, Scalar, div, rem
from pallas_kernels.mosaic.softmax import ROWS, load_column, scale_rows
from pallas_kernels.recurrent.mosaic.state_tile import StateTile, over_tiles
from pallas_kernels.recurrent.operands import EPSILON, States, Tokens
from pallas_kernels.recurrent.states import StateSlots

type _Tile = Float32[Array, "rows d"]


@jax.jit(static_argnames="interpret")
def gated_delta_decode(
    tokens: Tokens, states: States, slots: StateSlots, *, interpret: bool
) -> tuple[Float[Array, "batch q_len heads d"], States]:
    out = jax.ShapeDtypeStruct(tokens.v.shape, jnp.float32)
    # XLA starts a kernel for each operand that it must make, so they are packed into two.
    q, k, v, log_decay, beta = tokens
    packed = jnp.concatenate([q, k, v.reshape(*q.shape[:3], -1)], axis=3)
    operands = packed, jnp.stack([jnp.exp(log_decay), beta], axis=3), slots.read, slots.write
    options = {"out_type": out, "name": "gated_delta_decode", "interpret": interpret}
    found, states = over_tiles(_kernel, len(tokens.q), operands, states, **options)
    return found.astype(tokens.v.dtype), states


def _kernel(sequence: Scalar, tile: StateTile, operands: tuple[Ref, ...], out_ref: Ref) -> None:
    packed_ref, gates_ref, read_ref, write_ref = operands
    (_, heads, value_d, d), (_, q_len, key_heads, _) = tile.pool.shape, packed_ref.shape
    key_head, member = (f(tile.head, heads // key_heads) for f in (div, rem))
    values = pl.ds(pl.multiple_of(2 * d + member * value_d + tile.rows.start, ROWS), ROWS)

    def one_token(index: Scalar, state: _Tile) -> _Tile:
        def in_every_row(first: int) -> tuple[_Tile, Float32[Array, " rows"]]:
            """A vector, and the factor that gives it unit length."""
            source, layout = qkv.at[pl.ds(first, d)], plgpu.Layout.WGMMA.reduce(0)
            x = plgpu.load(source, layout=layout, optimized=False).astype(jnp.float32)
            x = lax.broadcast_in_dim(x, state.shape, [1])
            return x, lax.rsqrt((x * x).sum(axis=1) + EPSILON)

        own, qkv = (sequence, index, tile.head), packed_ref.at[sequence, index, key_head]
        (q, q_scale), (k, k_scale) = in_every_row(0), in_every_row(d)
        state *= gates_ref[*own, 0]
        error = load_column(qkv.at[values]).astype(jnp.float32)
        error -= (state * k).sum(axis=1) * k_scale
        state += scale_rows(k, error * k_scale * gates_ref[*own, 1])
        out_ref[*own, tile.rows] = (state * q).sum(axis=1) * q_scale * d**-0.5
        return state

    state = lax.fori_loop(0, q_len, one_token, tile.read(read_ref[sequence]))
    tile.write(write_ref[sequence], state)
