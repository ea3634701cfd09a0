"""The experts in XLA: a loop over the tiles, which JAX differentiates."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.gemm.weight import QuantizedWeight, Weight
from pallas_kernels.moe.gate import Gate
from pallas_kernels.moe.operands import Choices, Matrices


def apply_experts(
    x: Float[Array, "tokens hidden"],
    gate_up: Matrices,
    down: Matrices,
    choices: Choices,
    gate: Gate,
) -> Float[Array, "tokens hidden"]:
    gated = _grouped_matmul(x[choices.tiles.tokens], *gate_up, choices.tiles.experts, gate)
    return choices.combined(_grouped_matmul(gated, *down, choices.tiles.experts, None))


@jax.jit(static_argnames="gate")
def _grouped_matmul(
    x: Float[Array, "tiles height inputs"],
    weight: Weight,
    bias: Float[Array, "experts ..."] | None,
    experts: Int[Array, " tiles"],
    gate: Gate | None,
) -> Float[Array, "tiles height outputs"]:
    def multiply(rows: Float[Array, "height inputs"], expert: Int[Array, ""]) -> Array:
        if isinstance(weight, QuantizedWeight):
            matrix = lax.stop_gradient(weight)._at(expert).dequantize(x.dtype)
        else:
            matrix = weight[expert]
        y = jnp.einsum("ri,...oi->...ro", rows, matrix, preferred_element_type=jnp.float32)
        if bias is not None:
            y += bias[expert][..., None, :]
        return (gate(*y) if gate else y).astype(x.dtype)

    @jax.checkpoint  # or the backward pass would keep a copy of the expert for each tile
    def tile(inputs: tuple[Array, Array]) -> Float[Array, "height outputs"]:
        unused = jnp.zeros((x.shape[1], weight.shape[-2]), x.dtype)
        return lax.cond(inputs[1] >= 0, multiply, lambda *_: unused, *inputs)

    return lax.map(tile, (x, experts))
