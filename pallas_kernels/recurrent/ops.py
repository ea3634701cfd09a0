"""The gated delta rule. Each value head has a state S, a matrix from keys to values. A token does

    S = exp(log_decay) * S;    S += beta * outer(v - S @ k, k);    out = S @ q / sqrt(d)

with q and k scaled to unit length. Value head h reads key head h // (v_heads / k_heads).
"""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from pallas_kernels import checks
from pallas_kernels.backends import (
    Backend,
    Unsupported,
    check_backend,
    unsupported_head_size,
    unsupported_type,
)
from pallas_kernels.dispatch import implementation
from pallas_kernels.promotion import standard_promotion
from pallas_kernels.recurrent import xla
from pallas_kernels.recurrent.operands import States, Tokens
from pallas_kernels.recurrent.states import StateSlots, checked_slots


@standard_promotion()
@jax.named_scope("gated_delta_rule")
def gated_delta_rule(
    q: Float[Array, "tokens k_heads d"],
    k: Float[Array, "tokens k_heads d"],
    v: Float[Array, "tokens v_heads value_d"],
    log_decay: Float[Array, "tokens v_heads"],
    beta: Float[Array, "tokens v_heads"],
    starts: Int[Array, " batch+1"],
    *,
    states: States | None = None,
    slots: StateSlots | None = None,
    backend: Backend = "auto",
) -> Any:
    """Runs packed sequences in chunks. Rows `starts[b]:starts[b + 1]` are sequence b's.

    Without `states`, every sequence starts from zeros, and the result, which is shaped like `v`,
    has a gradient. That form runs in XLA. With them it returns `(out, states)`, and skips each
    sequence that has no slot to write. Rows that are skipped or belong to no sequence give zeros.
    """
    tokens = _checked(Tokens(q, k, v, log_decay, beta), "tokens", states)
    checks.check_indices("starts", starts, "batch + 1")
    starts = jnp.clip(jnp.asarray(starts, jnp.int32), 0, len(q))
    slots = checked_slots(states, slots, jnp.diff(starts))
    if slots is None:
        check_backend(backend)
        return xla.from_zeros(tokens, starts)
    run = implementation("recurrent.gated_delta_rule", backend, _unsupported(tokens), q, v)
    return run(tokens, starts, jnp.asarray(states), slots)


@standard_promotion()
@jax.named_scope("gated_delta_decode")
def gated_delta_decode(
    q: Float[Array, "batch q_len k_heads d"],
    k: Float[Array, "batch q_len k_heads d"],
    v: Float[Array, "batch q_len v_heads value_d"],
    log_decay: Float[Array, "batch q_len v_heads"],
    beta: Float[Array, "batch q_len v_heads"],
    states: States,
    slots: StateSlots,
    *,
    backend: Backend = "auto",
) -> tuple[Float[Array, "batch q_len v_heads value_d"], States]:
    """Runs a few tokens of each sequence, and reads and writes its state once.

    To verify drafts, write nowhere, and run them again with zeros for those that were rejected.
    """
    tokens = _checked(Tokens(q, k, v, log_decay, beta), "batch, q_len", states)
    if getattr(slots, "snapshot", None) is not None:
        raise ValueError("gated_delta_decode takes no snapshot")
    run = implementation("recurrent.gated_delta_decode", backend, _unsupported(tokens), q, v)
    lengths = jnp.full(len(q), q.shape[1], jnp.int32)
    return run(tokens, jnp.asarray(states), checked_slots(states, slots, lengths))


def _checked(tokens: Tokens, rows: str, states: States | None) -> Tokens:
    q, k, v, log_decay, beta = tokens
    checks.check_rank("q", q, f"{rows}, k_heads, d")
    checks.check_rank("v", v, f"{rows}, v_heads, value_d")
    checks.check_shape("k", k, q.shape, "that of q")
    checks.check_shape("v", v, (*q.shape[:-2], *v.shape[-2:]), "a row for each of q's")
    for name, array in (("log_decay", log_decay), ("beta", beta)):
        checks.check_shape(name, array, v.shape[:-1], "one for each token and value head")
    checks.check_float("q", q, checks.FLOATS)
    if not q.dtype == k.dtype == v.dtype:
        raise ValueError(f"q, k and v must have one type, not {q.dtype}, {k.dtype} and {v.dtype}")
    if not (q.size and v.size) or v.shape[-2] % q.shape[-2]:
        raise ValueError(
            f"there must be tokens, and a whole number of value heads for each key head, but q is "
            f"{q.shape} and v {v.shape}"
        )
    if states is not None:
        checks.check_shape(
            "states", states, (len(states), *v.shape[-2:], q.shape[-1]), "for v and q"
        )
        checks.check_float("states", states, (jnp.float32,))
    gates = (jnp.asarray(x, jnp.float32) for x in (log_decay, beta))
    return Tokens(*map(jnp.asarray, (q, k, v)), *gates)


def _unsupported(tokens: Tokens) -> Unsupported:
    keys, values = (unsupported_head_size(x.shape[-1], (64, 128)) for x in (tokens.q, tokens.v))
    return Unsupported(unsupported_type(tokens.q.dtype) or keys or values)
