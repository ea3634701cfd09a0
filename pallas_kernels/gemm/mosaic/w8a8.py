"""A matmul of fp8 weights with rows that are rounded to fp8 too.

One kernel normalises and rounds the rows, with a warpgroup for each, and holds a row in registers.
XLA would read the rows twice for that, and keep them in float32 in between. The product then comes
from the kernel of `matmul.py` where that serves the rows and the types, and otherwise from cuBLAS.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Float32

from pallas_kernels.gemm import xla
from pallas_kernels.gemm.fused import Fused, Norm
from pallas_kernels.gemm.mosaic.matmul import Scales, in_row_tiles
from pallas_kernels.gemm.support import unsupported_rows_or_fused
from pallas_kernels.gemm.weight import FP8, QuantizedWeight
from pallas_kernels.mosaic.launch import make_kernel
from pallas_kernels.mosaic.pages import Ref, load_vector
from pallas_kernels.mosaic.softmax import ROWS

LONGEST_ROW = 16_384  # that fits in a warpgroup's registers


@jax.jit(static_argnames=("out_dtype", "interpret"))
def w8a8_matmul(
    x: Float[Array, "rows inputs"],
    weight: QuantizedWeight,
    fused: Fused,
    out_dtype: np.dtype,
    *,
    interpret: bool,
) -> Float[Array, "rows results"]:
    if x.shape[1] <= LONGEST_ROW:
        rounded, scales = _round_rows(x, fused.norm, interpret)
    else:
        rounded, scales = xla.round_rows(fused.prologue(x))
        scales = jnp.pad(scales, (0, -len(x) % ROWS))
    if unsupported_rows_or_fused(x, fused):
        return fused.epilogue(xla.fp8_dot(rounded, scales[: len(x)], weight, out_dtype))
    both = Scales(scales, weight.scales.astype(jnp.float32))
    after = dataclasses.replace(fused, norm=None)
    return in_row_tiles(rounded, weight.values, after, out_dtype, both, interpret)


def _round_rows(
    x: Float[Array, "rows inputs"], norm: Norm | None, interpret: bool
) -> tuple[Float[Array, "rows inputs"], Float32[Array, " padded_rows"]]:
    """The scales have room for a whole number of a wgmma's rows."""
    return make_kernel(
        _kernel,
        out_type=(
            jax.ShapeDtypeStruct(x.shape, FP8),
            jax.ShapeDtypeStruct((pl.cdiv(len(x), ROWS) * ROWS,), jnp.float32),
        ),
        grid=(len(x),),
        grid_names=("row",),
        name="round_for_matmul",
        interpret=interpret,
        reduces_across_warps=True,
    )(x, norm)


def _kernel(x_ref: Ref, norm: Norm | None, rounded_ref: Ref, scales_ref: Ref) -> None:
    row = lax.axis_index("row")
    x = load_vector(x_ref.at[row])
    if norm:
        gain = load_vector(norm.scale) + norm.offset
        x *= lax.rsqrt((x * x).sum() / len(x) + norm.epsilon)
        x = (x * gain).astype(x_ref.dtype).astype(jnp.float32)
    factor = xla.rounding_factor(abs(x).max())
    rounded_ref[row], scales_ref[row] = (x * factor).astype(FP8), 1 / factor
