"""`matmul.py`'s kernel on the last outputs of each head's weights. It reads no other weights.

Grid: (tile of outputs, head).
"""

import jax
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from pallas_kernels.gemm.fused import Fused
from pallas_kernels.gemm.mosaic.matmul import multiply_tile, prefetch_tile
from pallas_kernels.gemm.support import matmul_tiles
from pallas_kernels.mosaic.launch import make_kernel
from pallas_kernels.mosaic.pages import Ref


@jax.jit(static_argnames=("count", "interpret"))
def last_outputs(
    x: Float[Array, "rows inputs"],
    weight: Float[Array, "heads outputs inputs"],
    count: int,
    *,
    interpret: bool,
) -> Float[Array, "rows heads count"]:
    heads, outputs, _ = weight.shape
    tiles, width = matmul_tiles(count, False, heads)

    def of_head(x_ref: Ref, weight_ref: Ref, out_ref: Ref) -> tuple[Ref, ...]:
        head, last = lax.axis_index("head"), pl.ds(outputs - count, count)
        return width, x_ref, weight_ref.at[head, last], Fused(), None, None, out_ref.at[:, head]

    return make_kernel(
        lambda *refs: multiply_tile(*of_head(*refs)),
        out_type=jax.ShapeDtypeStruct((len(x), heads, count), x.dtype),
        grid=(tiles, heads),
        grid_names=("block", "head"),
        prefetch=lambda *refs: prefetch_tile(*of_head(*refs)),
        name="last_outputs",
        interpret=interpret,
    )(x, weight)
