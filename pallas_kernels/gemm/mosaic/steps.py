"""The steps of `Fused` in a warpgroup's registers, for 64 rows. Inside a kernel, its arrays are
references.

Batch invariance needs the compiler to fuse their multiplications and additions alike in each
kernel. It does so when they come in the same order, which only a GPU's tests can confirm.
"""

import math

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32

from pallas_kernels.gemm.fused import Fused, Norm, sigmoid_input
from pallas_kernels.mosaic.pages import Ref
from pallas_kernels.mosaic.softmax import load_row

type _Column = Float32[Array, " rows"]
type _Tile = Float32[Array, "rows width"]


def strip(inputs: int) -> int:
    """The inputs whose squares are summed at once. They do not follow a kernel's stages."""
    return math.gcd(inputs, 128)


def times_gain(
    x: Float[Array, "rows inputs"], scale_ref: Ref, norm: Norm
) -> Float[Array, "rows inputs"]:
    scaled = x * load_row(scale_ref, x.shape)
    return scaled + x * norm.offset if norm.offset else scaled


def add_squares(squares: _Column, x: Float[Array, "rows inputs"]) -> _Column:
    for first in range(0, x.shape[1], width := strip(x.shape[1])):
        squares += jnp.square(x[:, first : first + width].astype(jnp.float32)).sum(axis=1)
    return squares


def factors(squares: _Column, inputs: int, norm: Norm) -> _Column:
    return lax.rsqrt(squares / inputs + norm.epsilon)


def gated(halves: list[_Tile], fused: Fused, spans: list[pl.Slice]) -> _Tile:
    """The sums of the outputs in `spans`, after the bias and any gate."""
    if (bias_ref := fused.bias) is not None:
        halves = [y + load_row(bias_ref.at[s], y.shape) for y, s in zip(halves, spans, strict=True)]
    y = halves[0]
    return y / (1 + jnp.exp(-sigmoid_input(y, fused.activation))) * halves[1] if fused.gated else y


def load(ref: Ref) -> Float[Array, "rows width"]:
    return plgpu.load(ref, layout=plgpu.Layout.WGMMA, optimized=False)
