"""Matmuls, with their steps as separate operations."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, Float32

from pallas_kernels.gemm.fused import Fused, Norm
from pallas_kernels.gemm.weight import FP8, QuantizedWeight
from pallas_kernels.invariance import TILE, by_row
from pallas_kernels.promotion import standard_promotion

# With 448 itself, many 16-bit values would land exactly between two of e4m3's, and which way they
# round would depend on the last bit of a device's division.
ALMOST_448 = 447.9


def matmul(
    x: Float[Array, "*rows inputs"],
    weight: Float[Array, "outputs inputs"],
    fused: Fused,
    out_dtype: np.dtype,
) -> Float[Array, "*rows results"]:
    return fused.epilogue(_dot(fused.prologue(x), weight, out_dtype))


@standard_promotion()
def adapted_matmul(
    x: Float[Array, "rows inputs"],
    weight: Float[Array, "outputs inputs"],
    a: Float[Array, "rank inputs"],
    b: Float[Array, "outputs rank"],
    fused: Fused,
) -> Float[Array, "rows results"]:
    x = fused.prologue(x)
    return fused.epilogue(_dot(x, weight, x.dtype) + _dot(_dot(x, a, x.dtype), b, x.dtype))


@standard_promotion()
def add_normed(
    residual: Float[Array, "*rows width"],
    x: Float[Array, "*rows width"],
    norm: Norm,
    gain: Float[Array, " 1"] | None,
) -> Float[Array, "*rows width"]:
    total = by_row(jnp.add, residual, norm(x))
    return total if gain is None else by_row(jnp.multiply, total, shared=(gain,))


def invariant_matmul(
    x: Float[Array, "*rows inputs"],
    weight: Float[Array, "outputs inputs"],
    fused: Fused,
    out_dtype: np.dtype,
) -> Float[Array, "*rows results"]:
    def of_rows(x: Array, residual: Array | None, weight: Array, fused: Fused) -> Array:
        return matmul(x, weight, dataclasses.replace(fused, residual=residual), out_dtype)

    shared = weight, dataclasses.replace(fused, norm=None, residual=None)
    return by_row(of_rows, fused.prologue(x), fused.residual, shared=shared, height=TILE)


def quantized_matmul(
    x: Float[Array, "*rows inputs"], weight: QuantizedWeight, fused: Fused, out_dtype: np.dtype
) -> Float[Array, "*rows results"]:
    # If XLA could widen a matrix before its `x` is there, it would hold all layers widened at once.
    x, weight = lax.optimization_barrier((x, weight))
    y = _dequantized_matmul(fused.prologue(x), lax.stop_gradient(weight), out_dtype)
    return fused.epilogue(y)


def w8a8_matmul(
    x: Float[Array, "*rows inputs"], weight: QuantizedWeight, fused: Fused, out_dtype: np.dtype
) -> Float[Array, "*rows results"]:
    return fused.epilogue(_in_fp8(fused.prologue(x), lax.stop_gradient(weight), out_dtype))


def round_rows(
    x: Float[Array, "*rows inputs"],
) -> tuple[Float[Array, "*rows inputs"], Float32[Array, "*rows"]]:
    """In fp8, with a scale for each row."""
    # XLA may keep more bits than x's type has, and would then round to fp8 unlike a kernel.
    wide = lax.reduce_precision(x.astype(jnp.float32), 8, jnp.finfo(x.dtype).nmant)
    factors = rounding_factor(abs(wide).max(axis=-1))
    return (wide * factors[..., None]).astype(FP8), 1 / factors


def rounding_factor(greatest: Float32[Array, "*rows"]) -> Float32[Array, "*rows"]:
    """What makes a row's greatest value e4m3's greatest. It is finite for a row of zeros too."""
    return ALMOST_448 / jnp.maximum(greatest, 1e-30)


def fp8_dot(
    rounded: Float[Array, "*rows inputs"],
    row_scales: Float32[Array, "*rows"],
    weight: QuantizedWeight,
    out_dtype: np.dtype,
) -> Float[Array, "*rows outputs"]:
    # bfloat16 has the range for sums without their scales, and they take half as long to write.
    sum_type = jnp.dtype("bfloat16") if out_dtype.itemsize == 2 else out_dtype
    sums = _dot(rounded, weight.values, sum_type)
    return (sums * row_scales[..., None] * weight.scales).astype(out_dtype)


@functools.partial(jax.checkpoint, static_argnums=2)
def _dequantized_matmul(
    x: Float[Array, "*rows inputs"], weight: QuantizedWeight, out_dtype: np.dtype
) -> Float[Array, "*rows outputs"]:
    """The backward pass widens the matrix again, or it would hold the whole model widened."""
    if weight.group_size is None and weight.order is None:
        # Before its scale, a sum may be too large for float16.
        sums = _dot(x, weight.values.astype(x.dtype), jnp.dtype("float32"))
        return (sums * weight.scales).astype(out_dtype)
    return _dot(x, weight.dequantize(x.dtype).reshape(-1, x.shape[-1]), out_dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _in_fp8(
    x: Float[Array, "*rows inputs"], weight: QuantizedWeight, out_dtype: np.dtype
) -> Float[Array, "*rows outputs"]:
    return fp8_dot(*round_rows(x), weight, out_dtype)


@_in_fp8.defjvp
def _straight_through(
    out_dtype: np.dtype, primals: tuple[Array, QuantizedWeight], tangents: tuple[Array, object]
) -> tuple[Array, Array]:
    """The derivative is that of the matmul without the rounding, whose own would be zero."""
    (x, weight), (dx, _) = primals, tangents
    return _in_fp8(x, weight, out_dtype), _dequantized_matmul(dx, weight, out_dtype)


def _plain_dot(
    x: Float[Array, "*rows inputs"], matrix: Float[Array, "outputs inputs"], out_dtype: np.dtype
) -> Float[Array, "*rows outputs"]:
    wider = None if out_dtype == x.dtype else out_dtype
    return jnp.tensordot(x, matrix, (-1, -1), preferred_element_type=wider).astype(out_dtype)


_dot = jax.custom_jvp(_plain_dot, nondiff_argnums=(2,))


@functools.partial(_dot.defjvp, symbolic_zeros=True)
def _derivative(out_dtype: np.dtype, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """That of bfloat16 stays in it, or the backward pass would multiply in float32. The barrier
    keeps XLA from computing the result's gradient once for each of the matmuls that read it."""
    (x, matrix), (dx, d_matrix) = primals, tangents
    dtype = x.dtype if x.dtype == matrix.dtype == jnp.bfloat16 else out_dtype
    pairs = [pair for pair in ((dx, matrix), (x, d_matrix)) if SymbolicZero not in map(type, pair)]
    tangent = functools.reduce(jnp.add, (_plain_dot(*pair, dtype) for pair in pairs))
    return _dot(x, matrix, out_dtype), lax.optimization_barrier(tangent).astype(out_dtype)
