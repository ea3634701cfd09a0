"""The matmul op. With few rows, its time is that of reading the weights."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels import backends, checks
from pallas_kernels.backends import Backend, Unsupported
from pallas_kernels.dispatch import implementation
from pallas_kernels.gemm import xla
from pallas_kernels.gemm.checks import check_matmul
from pallas_kernels.gemm.fused import Activation, Fused, Norm
from pallas_kernels.gemm.support import (
    adds_normed_faster,
    invariant_unsupported,
    kernel_is_faster,
    logsumexp_unsupported,
    unsupported_reason,
)
from pallas_kernels.gemm.weight import QuantizedWeight, Weight
from pallas_kernels.invariance import batch_invariant
from pallas_kernels.promotion import standard_promotion

UNROUNDED_ROWS = 8  # up to here, reading the weights takes longer than a 16-bit matmul does


@standard_promotion()
def matmul(
    x: Float[Array, "*rows inputs"],
    weight: Weight,
    *,
    norm: Norm | None = None,
    bias: Float[Array, " outputs"] | None = None,
    gated: bool = False,
    activation: Activation = "silu",
    residual: Float[Array, "*rows results"] | None = None,
    out_dtype: DTypeLike | None = None,
    backend: Backend = "auto",
    only_if_faster: bool = False,
) -> Float[Array, "*rows results"]:
    """`residual + gate(norm(x) @ weight.T + bias)`. The gradient of a quantised weight is zero.

    Args:
        weight: `[*outputs, inputs]`, plain or quantised. The result has the outputs on one axis.
        gated: The first half of the outputs go through `activation` and multiply the second half.
        out_dtype: That of `x`, by default.
        only_if_faster: Runs in XLA where the named backend has no kernel that is faster, rather
            than raising an error or running a slower one. `"auto"` always does so.
    """
    fused = Fused(norm, bias, checks.flag("gated", gated), residual, activation)
    check_matmul(x, weight, fused)
    dtype: np.dtype = x.dtype if out_dtype is None else jnp.dtype(out_dtype)
    if isinstance(weight, QuantizedWeight):
        x, weight, fused = _prepared(x, weight, fused)
        op = "gemm.w8a8_matmul" if weight.round_activations else "gemm.quantized_matmul"
    else:
        # As a matrix, because XLA would otherwise transpose a fused weight at every step.
        op, weight = "gemm.matmul", weight.reshape(-1, weight.shape[-1])

    if batch_invariant.value:
        assert not isinstance(weight, QuantizedWeight), "their kernels follow the number of rows"
        unsupported = Unsupported(invariant_unsupported(x, weight, fused))
        run = implementation("gemm.invariant_matmul", backend, unsupported, x, weight)
        return run(x, weight, fused, dtype)
    reason = unsupported_reason(x, weight, fused, dtype)
    if backend == "auto":
        on_hopper = backends.is_hopper(backends.default_device())
        backend, only_if_faster = "mosaic" if on_hopper else "xla", True
    if only_if_faster:
        slower = reason or not kernel_is_faster(x, weight, fused)
        backend = backends.backend_without_triton(backend)
        backend = "xla" if slower and backend in backends.MOSAIC else backend
    run = implementation(op, backend, Unsupported(reason), x, *jax.tree.leaves(weight))
    return run(x, weight, fused, dtype)


@standard_promotion()
def adapted_matmul(
    x: Float[Array, "rows inputs"],
    weight: Float[Array, "*outputs inputs"],
    a: Float[Array, "rank inputs"],
    b: Float[Array, "*outputs rank"],
    fused: Fused,
    backend: Backend,
) -> Float[Array, "rows results"]:
    """`matmul` by `weight + b @ a`. Only Mosaic serves it, where `fuses_adapter` says so.

    Under `grad`, XLA takes over.
    """
    kernel = implementation("gemm.adapted_matmul", backend, Unsupported(), x, weight)
    run = _with_derivative_of(xla.adapted_matmul, kernel)
    return run(x, weight.reshape(-1, x.shape[1]), a, b.reshape(-1, len(a)).astype(x.dtype), fused)


@standard_promotion()
def add_normed(
    residual: Float[Array, "*rows width"],
    x: Float[Array, "*rows width"],
    norm: Norm,
    gain: Float[Array, " 1"] | None,
    backend: Backend,
) -> Float[Array, "*rows width"]:
    """`(residual + norm(x)) * gain`. It runs on Mosaic only where that is faster."""
    run: Callable[..., Any] = xla.add_normed
    if backend in backends.MOSAIC and adds_normed_faster(residual, x, norm):
        run = _with_derivative_of(run, implementation("gemm.add_normed", backend, Unsupported(), x))
    return run(residual, x, norm, gain)


@standard_promotion()
def last_outputs(
    x: Float[Array, "*rows inputs"],
    weight: Float[Array, "heads outputs inputs"],
    count: int,
    backend: Backend,
) -> Float[Array, "*rows heads count"]:
    """`matmul` by `weight[:, -count:]`. For few rows, Mosaic reads those without a copy."""
    one_head: Any = jax.ShapeDtypeStruct((count, weight.shape[2]), weight.dtype)
    if backend in backends.MOSAIC and not unsupported_reason(x, one_head, Fused(), x.dtype):
        return implementation("gemm.last_outputs", backend, Unsupported(), x)(x, weight, count)
    y = matmul(x, weight[:, -count:], backend=backend, only_if_faster=True)
    return y.reshape(*y.shape[:-1], len(weight), count)


def _with_derivative_of(twin: Callable[..., Any], kernel: Callable[..., Any]) -> Callable[..., Any]:
    run = jax.custom_jvp(lambda *inputs: kernel(*inputs))
    run.defjvp(lambda primals, tangents: jax.jvp(twin, primals, tangents))
    return run


@standard_promotion()
def matmul_logsumexp(
    x: Float[Array, "rows inputs"],
    weight: Float[Array, "outputs inputs"],
    targets: Int[Array, " rows"],
    scale: Float32[Array, ""] | float,
    *,
    keep_softmax: bool = False,
    backend: Backend,
) -> tuple[Float32[Array, " rows"], Float32[Array, " rows"]]:
    """Of the logits `scale * x @ weight.T`, each row's logsumexp, and its target's logit or 0.

    It is differentiable. Only Mosaic serves it, which never holds the logits.

    Args:
        keep_softmax: The backward pass keeps two bytes for each logit, and saves a matmul.
    """
    unsupported = Unsupported(logsumexp_unsupported(x.dtype, weight))
    run = implementation("gemm.matmul_logsumexp", backend, unsupported, x, weight)
    targets = jnp.where(targets < len(weight), targets, -1).astype(jnp.int32)
    return run(x, weight, targets, jnp.asarray(scale, jnp.float32), keep_softmax)


def _prepared(
    x: Float[Array, "*rows inputs"], weight: QuantizedWeight, fused: Fused
) -> tuple[Float[Array, "*rows inputs"], QuantizedWeight, Fused]:
    """Decides whether `x` is rounded, and brings it into the order of the weight's columns."""
    rounds = (
        weight.round_activations
        and weight.group_size is None
        and (weight.order is None or weight.order.ndim == 1)
        and x.dtype.itemsize == 2
        and math.prod(x.shape[:-1]) > UNROUNDED_ROWS
    )
    weight = dataclasses.replace(weight, round_activations=rounds)
    if (order := weight.order) is not None:
        if order.ndim > 1:  # no one order of x suits all the rows
            return x, weight, fused
        x, fused = fused.with_norm_applied(x)
        x = x[..., order]
    return x, weight._as_matrix(), fused
