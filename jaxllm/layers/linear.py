"""A linear layer. Its matrix may be plain or quantised, and sharded along either axis."""

import functools
import math
from typing import Any, cast

import flax.linen as nn
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxllm.layers.execution import ExecutionConfig
from jaxllm.quant.leaves import LORA
from jaxllm.quant.slicing import own_inputs
from pallas_kernels.backends import MOSAIC
from pallas_kernels.gemm import (
    Activation,
    Fused,
    Norm,
    QuantizedWeight,
    Weight,
    adapted_matmul,
    apply_gate,
    fuses_adapter,
    matmul,
)
from pallas_kernels.invariance import batch_invariant, by_row

FEW_TOKENS = 512  # up to here, an adapter's first matmul is split along its inputs
SPLIT = 512  # inputs in each part

normal = nn.initializers.normal(0.02)


def matrix(module: nn.Module, name: str, shape: tuple[int, ...]) -> Weight:
    """Declares a matrix. Flax can check the shape of a plain one only."""
    held: Weight | None = module.get_variable("params", name)
    return held if isinstance(held, QuantizedWeight) else module.param(name, normal, shape)


class Matrix(nn.Module):
    """The weights of a linear layer, for a block that multiplies by them in a way of its own."""

    shape: tuple[int, ...]
    use_bias: bool = False

    @nn.compact
    def __call__(self) -> tuple[Weight, Float[Array, "*outputs"] | None]:
        weight, zeros = matrix(self, "weight", self.shape), nn.initializers.zeros
        return weight, self.param("bias", zeros, self.shape[:-1]) if self.use_bias else None

    def real(
        self, dtype: DTypeLike, adapted_dtype: DTypeLike | None = None
    ) -> Float[Array, "*outputs inputs"]:
        """Widened if it is quantised, and with any adapter added. In 16 bits, that rounds most of a
        small change away."""
        weight, _ = self()
        if isinstance(weight, QuantizedWeight):
            weight = lax.stop_gradient(weight).dequantize(dtype)
        if not (adapter := _adapter(self)):
            return weight
        return weight + jnp.matmul(adapter[1], adapter[0], preferred_element_type=adapted_dtype)


def _adapter(module: nn.Module) -> list[Array]:
    """Its `a` and `b`, if the module has a LoRA adapter."""
    names = ["weight" + suffix for suffix in LORA]
    return [module.variables["params"][n] for n in names if module.has_variable("params", n)]


class Linear(nn.Module):
    """It is handed the steps on either side of its matmul, since one kernel may do them all."""

    features: tuple[int, ...]
    use_bias: bool
    execution: ExecutionConfig
    row_parallel: bool = False  # the inputs are sharded, so the devices add their results

    @nn.compact
    def __call__(
        self,
        x: Float[Array, "*tokens inputs"],
        norm: Norm | None = None,
        *,
        gate: Activation | None = None,
        residual: Float[Array, "*tokens outputs"] | None = None,
    ) -> Float[Array, "*tokens outputs"]:
        """With a `gate`, the features are `(2, width)`, and the first half gates the second."""
        if gate and (len(self.features) < 2 or self.features[0] != 2):  # or a mesh would part them
            raise ValueError(f"a gated layer needs the features (2, width), not {self.features}")
        weight, bias = matrix(self, "weight", (*self.features, x.shape[-1])), None
        if self.use_bias:
            bias = jnp.ravel(self.param("bias", nn.initializers.zeros, self.features))
        backend, parallel = self.execution.backend, self.execution.parallel
        multiply = functools.partial(matmul, backend=backend, only_if_faster=True)
        adds_up, adapter = self.row_parallel and parallel.num_shards > 1, _adapter(self)
        if adapter and backend in MOSAIC and not adds_up:
            (a, b), fused = adapter, Fused(norm, bias, bool(gate), residual, gate or "silu")
            if fuses_adapter(x, weight, a, fused):
                return adapted_matmul(x, cast(Array, weight), a, b, fused, backend)
        adapted = self._adapted(x, norm, *adapter) if adapter else None
        if adds_up:
            assert norm is None and not gate, "they would need all the inputs, or all the sums"
            y = multiply(*own_inputs(x, weight, parallel.all_gather), residual=adapted)
            return _sum(residual, _sum(parallel.all_reduce(y), bias))
        multiply = functools.partial(multiply, x, weight, norm=norm, bias=bias)
        if not gate:
            return multiply(residual=_sum(residual, adapted))
        if adapted is None:
            return multiply(gated=True, activation=gate, residual=residual)
        return _sum(residual, by_row(lambda y: apply_gate(y, gate), multiply(residual=adapted)))

    def _adapted(
        self, x: Float[Array, "*tokens inputs"], norm: Norm | None, a: Array, b: Array
    ) -> Float[Array, "*tokens outputs"]:
        """What a LoRA adapter adds to the outputs."""
        backend = self.execution.backend
        if batch_invariant.value:
            return matmul(matmul(x, a, norm=norm, backend=backend), b, backend=backend)
        return matmul(_shrunk(norm(x) if norm else x, a), b, backend="xla")


def _shrunk(
    x: Float[Array, "*tokens inputs"], a: Float[Array, "rank inputs"]
) -> Float[Array, "*tokens rank"]:
    """`x @ a.T`. With few rows it is summed over chunks of inputs, so that cuBLAS fills the GPU."""
    few = math.prod(x.shape[:-1]) <= FEW_TOKENS and x.shape[-1] % SPLIT == 0
    chunks = (x.shape[-1] // SPLIT, SPLIT) if few else (1, x.shape[-1])
    x, a = (y.reshape(*y.shape[:-1], *chunks) for y in (x, a))
    sums = jnp.einsum("...sk,rsk->s...r", x, a, preferred_element_type=jnp.float32)
    return sums.sum(axis=0).astype(x.dtype)


def _sum(a: Any, b: Any) -> Any:
    return b if a is None else a if b is None else a + b
