"""The matmul of `matmul.py` with a LoRA adapter, which takes one further kernel.

That kernel multiplies x by the adapter's `a`. Grid: one warpgroup for each part of the inputs,
since a single one would take longer than the large matmul can hide by prefetching.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_kernels.gemm.fused import Fused, Norm
from pallas_kernels.gemm.mosaic.matmul import LowRank, in_row_tiles, tile_sums
from pallas_kernels.mosaic.launch import make_kernel
from pallas_kernels.mosaic.pages import Ref
from pallas_kernels.mosaic.softmax import ROWS


@jax.jit(static_argnames="interpret")
def adapted_matmul(
    x: Float[Array, "rows inputs"],
    weight: Float[Array, "outputs inputs"],
    a: Float[Array, "rank inputs"],
    b: Float[Array, "outputs rank"],
    fused: Fused,
    *,
    interpret: bool,
) -> Float[Array, "rows results"]:
    if x.dtype == jnp.float16:  # x times the scale could overflow
        x, fused = fused.with_norm_applied(x)
    rank, inputs = a.shape
    size = math.gcd(inputs, 1024 if inputs > 8192 else 512)

    def kernel(x_ref: Ref, a_ref: Ref, norm: Norm | None, out_ref: Ref) -> None:
        own = pl.ds(pl.multiple_of(lax.axis_index("block") * size, size), size)
        gain = Fused(jax.tree.map(lambda scale: scale.at[own], norm))
        sums, _ = tile_sums(x_ref.at[:, own], a_ref.at[:, own], gain, [pl.ds(0, rank)], None)
        out_ref[lax.axis_index("block")] = sums

    shrunk = make_kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct((inputs // size, ROWS, rank), jnp.float32),
        grid=(inputs // size,),
        grid_names=("block",),
        name="shrink",
        interpret=interpret,
    )(x, a, fused.norm)
    return in_row_tiles(x, weight, fused, x.dtype, None, interpret, LowRank(shrunk, b))
