"""The small steps before and after a matmul, which a kernel may do along with it."""

import dataclasses
import functools
import math
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32

from pallas_kernels.invariance import by_row, row_sum

Activation = Literal["silu", "gelu_tanh"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Norm:
    """RMS normalisation of the last axis, times `offset + scale`. Gemma's offset is 1."""

    scale: Float[Array, " width"]
    epsilon: float = dataclasses.field(metadata={"static": True})
    offset: float = dataclasses.field(default=0, metadata={"static": True})

    @property
    def gain(self) -> Float[Array, " width"]:
        return self.scale.astype(jnp.float32) + self.offset if self.offset else self.scale

    def __call__(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
        if x.size == x.shape[-1]:  # XLA makes two kernels for one row, and one for two rows
            two = jnp.pad(x.reshape(1, -1), ((0, 1), (0, 0)), constant_values=1)
            return self(two)[0].reshape(x.shape)
        return by_row(_normed, x, shared=(self,))

    def factors(self, x: Float[Array, "*rows width"]) -> Float32[Array, "*rows 1"]:
        wide = x.astype(jnp.float32)
        return lax.rsqrt(row_sum(wide * wide) / x.shape[-1] + self.epsilon)


@jax.checkpoint  # or a backward pass would keep the rows in float32
def _normed(x: Float[Array, "*rows width"], norm: Norm) -> Float[Array, "*rows width"]:
    wide = x.astype(jnp.float32)
    return (wide * norm.factors(wide) * norm.gain).astype(x.dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Fused:
    """The steps in their order. The matmul comes after `norm`.

    If `gated`, the first half of the outputs go through `activation` and multiply the second half.
    """

    norm: Norm | None = None
    bias: Float[Array, " outputs"] | None = None
    gated: bool = dataclasses.field(default=False, metadata={"static": True})
    residual: Float[Array, "*rows results"] | None = None
    activation: Activation = dataclasses.field(default="silu", metadata={"static": True})

    def prologue(self, x: Float[Array, "*rows inputs"]) -> Float[Array, "*rows inputs"]:
        return x if self.norm is None else self.norm(x)

    def with_norm_applied(
        self, x: Float[Array, "*rows inputs"]
    ) -> tuple[Float[Array, "*rows inputs"], "Fused"]:
        """The normed rows, and the steps that are left."""
        return self.prologue(x), dataclasses.replace(self, norm=None)

    def epilogue(self, y: Float[Array, "*rows outputs"]) -> Float[Array, "*rows results"]:
        if self.bias is not None:
            y += self.bias
        if self.gated:
            y = apply_gate(y, self.activation)
        return y if self.residual is None else self.residual + y


@functools.partial(jax.checkpoint, static_argnums=1)  # likewise
def apply_gate(y: Float[Array, "*rows 2*n"], activation: Activation) -> Float[Array, "*rows n"]:
    gate, up = jnp.split(y.astype(jnp.float32), 2, axis=-1)
    return (gate * jax.nn.sigmoid(sigmoid_input(gate, activation)) * up).astype(y.dtype)


def sigmoid_input(
    gate: Float32[Array, "*shape"], activation: Activation
) -> Float32[Array, "*shape"]:
    """Both activations are `gate` times the sigmoid of this."""
    if activation == "silu":
        return gate
    return gate * (1 + 0.044715 * gate * gate) * math.sqrt(8 / math.pi)
