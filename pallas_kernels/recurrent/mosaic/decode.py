"""A few tokens of each sequence, in float32 and without a matmul, since memory sets the pace.

Grid: (sequence, value head, 64 of its channels), one warpgroup each. It loads its tile of the state
into registers, takes the tokens in turn, and stores it. No two blocks share a tile.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32

from pallas_kernels.mosaic.pages import Ref, Scalar, div
from pallas_kernels.mosaic.softmax import load_column, scale_rows
from pallas_kernels.recurrent.mosaic.state_tile import StateTile, over_tiles
from pallas_kernels.recurrent.operands import EPSILON, States, Tokens
from pallas_kernels.recurrent.states import StateSlots

type _Tile = Float32[Array, "rows d"]


@jax.jit(static_argnames="interpret")
def gated_delta_decode(
    tokens: Tokens, states: States, slots: StateSlots, *, interpret: bool
) -> tuple[Float[Array, "batch q_len heads d"], States]:
    out = jax.ShapeDtypeStruct(tokens.v.shape, jnp.float32)
    operands = tokens._replace(log_decay=jnp.exp(tokens.log_decay)), slots.read, slots.write
    options = {"out_type": out, "name": "gated_delta_decode", "interpret": interpret}
    found, states = over_tiles(_kernel, len(tokens.q), operands, states, **options)
    return found.astype(tokens.v.dtype), states


def _kernel(sequence: Scalar, tile: StateTile, operands: tuple[Ref, ...], out_ref: Ref) -> None:
    (q_ref, k_ref, v_ref, decay_ref, beta_ref), read_ref, write_ref = operands
    key_head = div(tile.head, v_ref.shape[2] // q_ref.shape[2])

    def one_token(index: Scalar, state: _Tile) -> _Tile:
        def in_every_row(ref: Ref) -> tuple[_Tile, Float32[Array, " rows"]]:
            """A vector, and the factor that gives it unit length."""
            source, layout = ref.at[sequence, index, key_head], plgpu.Layout.WGMMA.reduce(0)
            x = plgpu.load(source, layout=layout, optimized=False).astype(jnp.float32)
            x = lax.broadcast_in_dim(x, state.shape, [1])
            return x, lax.rsqrt((x * x).sum(axis=1) + EPSILON)

        own = sequence, index, tile.head
        (q, q_scale), (k, k_scale) = in_every_row(q_ref), in_every_row(k_ref)
        state *= decay_ref[own]
        error = load_column(v_ref.at[*own, tile.rows]).astype(jnp.float32)
        error -= (state * k).sum(axis=1) * k_scale
        state += scale_rows(k, error * k_scale * beta_ref[own])
        out_ref[*own, tile.rows] = (state * q).sum(axis=1) * q_scale * state.shape[1] ** -0.5
        return state

    state = lax.fori_loop(0, q_ref.shape[1], one_token, tile.read(read_ref[sequence]))
    tile.write(write_ref[sequence], state)
