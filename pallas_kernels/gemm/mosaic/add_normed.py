"""A norm after a block, with the residual. Unlike XLA, it lets the next matmul start early.

Grid: one warpgroup for each row.
"""

import jax
from jax import lax
from jaxtyping import Array, Float

from pallas_kernels.gemm.fused import Norm
from pallas_kernels.mosaic.launch import make_kernel
from pallas_kernels.mosaic.pages import Ref, load_vector


@jax.jit(static_argnames="interpret")
def add_normed(
    residual: Float[Array, "rows width"],
    x: Float[Array, "rows width"],
    norm: Norm,
    gain: Float[Array, " 1"] | None,
    *,
    interpret: bool,
) -> Float[Array, "rows width"]:
    return make_kernel(
        _kernel,
        out_type=jax.ShapeDtypeStruct(x.shape, x.dtype),
        grid=(len(x),),
        grid_names=("row",),
        name="add_normed",
        interpret=interpret,
        reduces_across_warps=True,
    )(residual, x, norm, gain)


def _kernel(residual_ref: Ref, x_ref: Ref, norm: Norm, gain_ref: Ref, out_ref: Ref) -> None:
    row = lax.axis_index("row")
    residual, x, scale = map(load_vector, (residual_ref.at[row], x_ref.at[row], norm.scale))
    gain = 1 if gain_ref is None else gain_ref[0].astype(x.dtype)
    normed = x * lax.rsqrt((x * x).sum() / len(x) + norm.epsilon) * (scale + norm.offset)
    out_ref[row] = ((residual + normed) * gain).astype(out_ref.dtype)
