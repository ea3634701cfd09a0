"""The gated delta rule in `jax.numpy`.

Within a chunk, each token's correction depends linearly on the earlier ones and on the state before
the chunk. Solving that triangular system leaves only a few matmuls to do in order.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int

from pallas_kernels.recurrent.operands import CHUNK, EPSILON, States, Tokens
from pallas_kernels.recurrent.states import StateSlots, read_states, write_states

type _State = Float32[Array, "v_heads value_d d"]

_einsum = functools.partial(jnp.einsum, precision="highest")


class _Chunk(NamedTuple):
    """With S the state before it, the corrections are `values - keys @ S.T`."""

    values: Float32[Array, "v_heads chunk value_d"]
    keys: Float32[Array, "v_heads chunk d"]
    queries: Float32[Array, "v_heads chunk d"]  # with which the outputs read S
    attention: Float32[Array, "v_heads chunk chunk"]  # and the corrections
    last_keys: Float32[Array, "v_heads chunk d"]  # with which those reach the next state
    decay: Float32[Array, " v_heads"]


@jax.jit
def from_zeros(tokens: Tokens, starts: Int[Array, " batch+1"]) -> Float[Array, "tokens heads d"]:
    """Chunks ignore the sequences' bounds, so their number is fixed and it has a gradient.

    A weight of 0 parts the sequences, and would let a NaN through. So a token that is not finite
    is left out, and its sequence gets NaN from there on.
    """
    count, (heads, value_d) = len(tokens.v), tokens.v.shape[1:]
    rows = jnp.arange(count + -count % CHUNK).reshape(-1, CHUNK)
    resets = jnp.zeros(rows.size, bool).at[starts].set(True, mode="drop").reshape(rows.shape)
    real = (rows >= starts[0]) & (rows < starts[-1])
    finite = jnp.stack([jnp.isfinite(x).reshape(count, -1).all(axis=1) for x in tokens]).all(axis=0)
    bad = real & ~finite.at[rows].get(mode="clip")
    chunks = jax.vmap(jax.checkpoint(_solved))(_taken(tokens, rows, real & ~bad), resets)
    _, out = lax.scan(_advanced, jnp.zeros((heads, value_d, tokens.q.shape[2]), "f4"), chunks)
    last_bad, last_start = (lax.cummax(jnp.where(x, rows, -1).ravel()) for x in (bad, resets))
    spoilt = (real.ravel() & (last_bad >= last_start))[:, None, None]
    return jnp.where(spoilt, jnp.nan, out.reshape(-1, heads, value_d))[:count].astype(
        tokens.v.dtype
    )


@jax.jit
def gated_delta_rule(
    tokens: Tokens, starts: Int[Array, " batch+1"], states: States, slots: StateSlots
) -> tuple[Float[Array, "tokens heads d"], States]:
    def over(first: Array, stop: Array, out: Array, state: _State) -> tuple[Array, _State]:
        def one_chunk(index: Array, carry: tuple[Array, _State]) -> tuple[Array, _State]:
            rows = first + index * CHUNK + jnp.arange(CHUNK)
            chunk = _solved(_taken(tokens, rows, rows < stop), jnp.zeros(CHUNK, bool))
            state, new = _advanced(carry[1], chunk)
            where = jnp.where(rows < stop, rows, len(out))
            return carry[0].at[where].set(new.astype(out.dtype), mode="drop"), state

        return lax.fori_loop(0, -((first - stop) // CHUNK), one_chunk, (out, state))

    def one_sequence(index: Array, carry: tuple[Array, States]) -> tuple[Array, States]:
        (out, states), own = carry, order[index]
        read, write, snapshot, length = (x[own] for x in jax.tree.leaves(slots))
        bounds = starts[own], starts[own] + jnp.where(snapshot < 0, 0, length), starts[own + 1]
        out, state = over(*bounds[:2], out, read_states(states, read))
        states = write_states(states, snapshot, state)
        out, state = over(*bounds[1:], out, state)
        return out, write_states(states, write, state)

    (order,) = jnp.nonzero(slots.write >= 0, size=len(slots.write))
    return lax.fori_loop(
        0, (slots.write >= 0).sum(), one_sequence, (jnp.zeros_like(tokens.v), states)
    )


@jax.jit
def gated_delta_decode(
    tokens: Tokens, states: States, slots: StateSlots
) -> tuple[Float[Array, "batch q_len heads d"], States]:
    def one_token(state: Float32[Array, "batch heads v d"], token: Tokens) -> tuple[Array, Array]:
        q, k, v, log_decay, beta = _prepared(token)
        state *= jnp.exp(log_decay)[..., None, None]
        state += (beta[..., None] * (v - (state * k[:, :, None]).sum(3)))[..., None] * k[:, :, None]
        return state, (state * q[:, :, None]).sum(3)

    in_order = jax.tree.map(lambda x: x.swapaxes(0, 1), tokens)
    state, out = lax.scan(one_token, read_states(states, slots.read), in_order)
    return out.swapaxes(0, 1).astype(tokens.v.dtype), write_states(states, slots.write, state)


def _taken(tokens: Tokens, rows: Int[Array, "*rows"], real: Bool[Array, "*rows"]) -> Tokens:
    """A token of zeros changes no state."""
    rows = jnp.where(real, rows, len(tokens.q))
    return jax.tree.map(lambda x: x.at[rows].get(mode="fill", fill_value=0), tokens)


def _prepared(tokens: Tokens) -> Tokens:
    """In float32, with a scaled query and a unit key for each value head."""

    def unit(x: Float[Array, "*rows heads d"]) -> Float32[Array, "*rows v_heads d"]:
        x = x.astype(jnp.float32)
        x *= lax.rsqrt((x * x).sum(axis=-1, keepdims=True) + EPSILON)
        return x.repeat(tokens.v.shape[-2] // x.shape[-2], axis=-2)

    q, k, v, *gates = tokens
    return Tokens(unit(q) * q.shape[-1] ** -0.5, unit(k), v.astype(jnp.float32), *gates)


def _solved(tokens: Tokens, resets: Bool[Array, " chunk"]) -> _Chunk:
    """`resets` marks the tokens before which the state is zeroed."""
    q, k, v, log_decay, beta = (x.swapaxes(0, 1) for x in _prepared(tokens))
    total, segments = log_decay.cumsum(axis=1), resets.cumsum()
    seen = jnp.tril(segments[:, None] == segments)
    decays = jnp.exp(jnp.where(seen, total[:, :, None] - total[:, None], -jnp.inf))
    carried = (jnp.exp(total) * (segments == 0))[..., None]
    system = beta[..., None] * _einsum("hid,hjd->hij", k, k) * decays
    known = beta[..., None] * jnp.concatenate([v, carried * k], axis=2)
    solved = lax.linalg.triangular_solve(
        system, known, left_side=True, lower=True, unit_diagonal=True
    )
    return _Chunk(
        values=solved[..., : v.shape[2]],
        keys=solved[..., v.shape[2] :],
        queries=carried * q,
        attention=_einsum("hid,hjd->hij", q, k) * decays,
        last_keys=decays[:, -1, :, None] * k,
        decay=carried[:, -1, 0],
    )


def _advanced(
    state: _State, chunk: _Chunk
) -> tuple[_State, Float32[Array, "chunk v_heads value_d"]]:
    corrections = chunk.values - _einsum("hid,hvd->hiv", chunk.keys, state)
    out = _einsum("hid,hvd->ihv", chunk.queries, state)
    out += _einsum("hij,hjv->ihv", chunk.attention, corrections)
    new = _einsum("hiv,hid->hvd", corrections, chunk.last_keys)
    return chunk.decay[:, None, None] * state + new, out
