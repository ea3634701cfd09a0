"""The kinds of quantisation that jaxllm does itself. Each weight goes to the nearest value."""

import math
from collections.abc import Mapping
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxllm import arguments
from jaxllm.quant.leaves import SCALES, VALUES, ZEROS, is_matrix, matrices
from pallas_kernels.gemm import pack_int4

Quantize = Literal["fp8", "w8a8", "int4"]
GROUP_SIZE = 128
BYTES_PER_WEIGHT: dict[Quantize, float] = {"fp8": 1, "w8a8": 1, "int4": 0.5 + 3 / GROUP_SIZE}


def checked(quantize: Quantize | None) -> Quantize | None:
    if quantize is not None:
        arguments.choice("quantize", quantize, get_args(Quantize))
    return quantize


def kind(leaves: Mapping[str, Any], round_activations: bool) -> Quantize | None:
    """The nearest name for a model's format, whoever quantised it."""
    if not (found := matrices(leaves).values()):
        return None
    return "int4" if any(m.is_int4 for m in found) else "w8a8" if round_activations else "fp8"


def applies_to(name: str, quantize: Quantize | None) -> bool:
    """Four bits would cost the head too much accuracy, and a delta net's gates are too few."""
    if name.endswith(".ba.weight"):
        return False
    return quantize is not None and is_matrix(name) and (quantize, name) != ("int4", "head")


@jax.jit(static_argnums=1)
def rounded(matrix: Float[Array, "*outputs inputs"], quantize: Quantize) -> dict[str, Array]:
    """The matrix's leaves, by their suffix."""
    return (_in_int4 if quantize == "int4" else _in_fp8)(jnp.asarray(matrix, jnp.float32))


def _in_fp8(matrix: Float[Array, "*outputs inputs"]) -> dict[str, Array]:
    """Each row's scale makes its largest value e4m3's largest."""
    scales = abs(matrix).max(axis=-1) / float(jnp.finfo(jnp.float8_e4m3fn).max)
    scales = scales.clip(jnp.finfo(jnp.float32).tiny)
    return {VALUES: (matrix / scales[..., None]).astype(jnp.float8_e4m3fn), SCALES: scales}


def _in_int4(matrix: Float[Array, "*outputs inputs"]) -> dict[str, Array]:
    """A group's 16 codes span its least and its greatest weight, and one of them is exactly 0."""
    *outputs, inputs = matrix.shape
    if inputs % 8:
        raise ValueError(f"int4 needs matrices whose inputs are a multiple of 8, not {inputs}")
    groups = matrix.reshape(*outputs, -1, math.gcd(inputs, GROUP_SIZE))
    low, high = groups.min(axis=-1, initial=0), groups.max(axis=-1, initial=0)
    # Unlike a cast to bfloat16 and back, this rounding is never optimised away.
    scales = jax.lax.reduce_precision((high - low) / 15, exponent_bits=8, mantissa_bits=7)
    scales = jnp.where(scales == 0, 1, scales)
    zeros = jnp.round(-low / scales).clip(0, 15)
    codes = (jnp.round(groups / scales[..., None]) + zeros[..., None]).clip(0, 15)
    return {
        VALUES: pack_int4(codes.reshape(matrix.shape)),
        SCALES: jnp.moveaxis(scales, -1, 0).astype(jnp.bfloat16),
        ZEROS: jnp.moveaxis(zeros, -1, 0).astype(jnp.uint8),
    }
