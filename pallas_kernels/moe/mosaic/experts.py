"""The experts as two grouped matmuls, and their gradient as four more.

The backward pass keeps only the sums before the gate. A choice's weight has the gradient
`d_out · (gated @ down.T)`, and that is also `(d_out @ down) · gated`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.gemm.weight import QuantizedWeight
from pallas_kernels.moe.gate import Gate
from pallas_kernels.moe.mosaic.grouped_matmul import gather_rows, grouped_matmul
from pallas_kernels.moe.mosaic.grouped_outer import grouped_outer
from pallas_kernels.moe.operands import Choices, Matrices
from pallas_kernels.promotion import standard_promotion

type _Tokens = Float[Array, "tokens hidden"]
type _Rows = Float[Array, "tiles height width"]


@functools.partial(jax.custom_vjp, nondiff_argnames=("gate", "interpret"))
def apply_experts(
    x: _Tokens, gate_up: Matrices, down: Matrices, choices: Choices, gate: Gate, interpret: bool
) -> _Tokens:
    run = functools.partial(grouped_matmul, experts=choices.tiles.experts, interpret=interpret)
    rows = gather_rows(x, choices.tiles, interpret=interpret)
    return choices.combined(run(run(rows, *gate_up, gate=gate), *down))


@standard_promotion()
def _forward(
    x: _Tokens, gate_up: Matrices, down: Matrices, choices: Choices, gate: Gate, interpret: bool
) -> tuple[_Tokens, Any]:
    run = functools.partial(grouped_matmul, experts=choices.tiles.experts, interpret=interpret)
    sums = run(gather_rows(x, choices.tiles, interpret=interpret), *gate_up)
    out = choices.combined(run(_gated(gate, sums).astype(x.dtype), *down))
    return out, (x, gate_up, down, choices, sums)


@standard_promotion()
@jax.named_scope("experts")
def _backward(gate: Gate, interpret: bool, saved: Any, d_out: _Tokens) -> tuple[Any, ...]:
    x, gate_up, down, choices, sums = saved
    # Or XLA would keep the forward pass's rows and its gate, the latter in float32.
    x, sums, d_out = jax.lax.optimization_barrier((x, sums, d_out))
    tiles, count = choices.tiles, down.weight.shape[0]
    rows, d_rows = (gather_rows(y, tiles, interpret=interpret) for y in (x, d_out))
    places = jnp.where(choices.held, tiles.rows, tiles.tokens.size)
    weights = jnp.zeros(tiles.tokens.size, jnp.float32).at[places].set(choices.weights, mode="drop")
    weights = weights.reshape(*tiles.tokens.shape, 1)  # 0 in a row of padding

    def through(matrices: Matrices, d_outputs: _Rows) -> _Rows:
        weight = matrices.weight
        weight = weight.dequantize(x.dtype) if isinstance(weight, QuantizedWeight) else weight
        transposed = weight.reshape(count, -1, weight.shape[-1]).swapaxes(1, 2)
        return grouped_matmul(d_outputs, transposed, None, tiles.experts, interpret=interpret)

    def gradient(of: Matrices, d_outputs: _Rows, inputs: _Rows, shares: Any = 1) -> Matrices:
        weight: Any = None
        if not isinstance(of.weight, QuantizedWeight):
            inputs = (inputs * shares).astype(x.dtype)
            weight = grouped_outer(d_outputs, inputs, tiles.experts, count, interpret=interpret)
            weight = weight.reshape(of.weight.shape)
        if of.bias is None:
            return Matrices(weight)
        by_tile = (d_outputs * shares).sum(axis=1, dtype=jnp.float32)
        bias = jax.ops.segment_sum(by_tile, tiles.experts, count).reshape(of.bias.shape)
        return Matrices(weight, bias.astype(of.bias.dtype))

    gated, pull = jax.vjp(functools.partial(_gated, gate), sums)
    d_gated = through(down, d_rows)
    d_sums, d_weights = pull(d_gated * weights)[0], (d_gated * gated).sum(axis=2)
    if down.bias is not None:
        d_weights += (d_rows * down.bias[tiles.experts, None].astype(jnp.float32)).sum(axis=2)
    d_weights = d_weights.ravel().at[places].get(mode="fill", fill_value=0)
    return (
        choices._replace(weights=jnp.ones_like(choices.weights)).combined(through(gate_up, d_sums)),
        gradient(gate_up, d_sums, rows),
        gradient(down, d_rows, gated, weights),
        Choices(d_weights.astype(choices.weights.dtype), None, None),  # type: ignore[arg-type]
    )


def _gated(gate: Gate, sums: _Rows) -> _Rows:
    return gate(*jnp.split(sums.astype(jnp.float32), 2, axis=2))


apply_experts.defvjp(_forward, _backward)
