"""Ragged attention with its gradient. The backward pass computes the scores again, from the LSE.

With P the softmax's weights, the gradient of score (i, j) is `P[i, j] * (d_out[i] · v[j] -
delta[i])`, where `delta[i] = d_out[i] · out[i] - d_lse[i]`. A backend takes it from there to the
queries, the keys, the values and the arrays of `score_mod`. The rest needs no score.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.attention.dispatch import dispatch_attention, shapes_unsupported
from pallas_kernels.attention.operands import INVARIANT_BLOCK, Attended, Cotangents, PagedKV
from pallas_kernels.attention.options import Call
from pallas_kernels.attention.support import backward_unsupported, with_score_mod
from pallas_kernels.backends import backend_without_triton
from pallas_kernels.dispatch import implementation
from pallas_kernels.promotion import standard_promotion

NO_KEYS = 1e30  # in place of an LSE of -inf, so that every weight is 0

type _Inputs = tuple[Call, Float[Array, "tokens q_heads d"], PagedKV, Int[Array, " batch+1"]]


@jax.custom_vjp
def attend_packed(
    call: Call, q: Float[Array, "tokens q_heads d"], keys: PagedKV, q_starts: Int[Array, " batch+1"]
) -> Attended:
    if call.config.batch_invariant:  # a block of keys must begin where it would in a cache
        keys = keys.in_pages(INVARIANT_BLOCK)
    return dispatch_attention("paged_prefill", call, q, keys, q_starts, name="ragged_attention")


@standard_promotion()
def _forward(call: Call, *inputs: Any) -> tuple[Attended, Any]:
    with_lse = dataclasses.replace(call, config=dataclasses.replace(call.config, return_lse=True))
    out, lse = attend_packed(with_lse, *inputs)
    return (out, lse if call.config.return_lse else None), ((call, *inputs), (out, lse))


@standard_promotion()
@jax.named_scope("ragged_attention_backward")
def _backward(saved: tuple[_Inputs, Any], cotangents: Attended) -> tuple[Any, ...]:
    ((call, q, keys, q_starts), (out, lse)), (d_out, d_lse) = saved, cotangents
    config, (scale, out_scale) = call.config, call.config.scales()
    products = jax.lax.optimization_barrier(_row_products(out, d_out))  # or XLA fuses it slowly
    delta = products if d_lse is None else products - d_lse
    lse = jnp.where(lse == -jnp.inf, NO_KEYS, lse)

    unsupported = backward_unsupported(shapes_unsupported(q, keys, config.out_dtype), q.shape[2])
    if call.has_own_score_mod:
        unsupported = with_score_mod(unsupported, config.score_mod, backward=True)
    # Batch invariance names the kernels for the values, and asks nothing of a gradient.
    gives_way = config.batch_invariant and unsupported.mosaic
    backend = "auto" if gives_way else backend_without_triton(call.backend)
    run = implementation("attention.ragged_backward", backend, unsupported, q, d_out)
    k, v = jax.tree.map(lambda x: x.astype(q.dtype), (keys.k, keys.v))
    given = Cotangents((d_out * out_scale).astype(q.dtype), lse, delta)
    if q.size == 0 or len(keys.lens) == 0:
        return None, None, None, None
    dq, dk, dv, d_score_mod = run(q, dataclasses.replace(keys, k=k, v=v), q_starts, config, given)

    def total(x: Float32[Array, "tokens q_heads"]) -> Float32[Array, " q_heads"]:
        rows = jnp.arange(len(x))[:, None]
        return jnp.where((q_starts[0] <= rows) & (rows < q_starts[-1]), x, 0).sum(axis=0)

    found: dict[str, Any] = {"score_mod": d_score_mod, "alibi_slopes": None}
    if config.sinks is not None:  # a sink is a key whose value is 0
        found["sinks"] = -total(jnp.exp(config.sinks - lse) * delta)
    if config.traced_scales is not None:
        by_scales = total(_row_products(q, dq)) / scale, total(products) / out_scale
        found["traced_scales"] = jnp.stack(by_scales).sum(axis=1)
    d_keys = dataclasses.replace(
        jax.tree.map(lambda _: None, keys), k=dk.astype(keys.k.dtype), v=dv.astype(keys.k.dtype)
    )
    return dataclasses.replace(call, config=dataclasses.replace(config, **found)), dq, d_keys, None


def _row_products(
    a: Float[Array, "*rows d"], b: Float[Array, "*rows d"]
) -> Float32[Array, "*rows"]:
    return (a.astype(jnp.float32) * b.astype(jnp.float32)).sum(axis=-1)


attend_packed.defvjp(_forward, _backward)
