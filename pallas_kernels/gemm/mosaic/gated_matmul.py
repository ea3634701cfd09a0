"""A gated matmul of many rows. The gate comes before the store, which saves a pass over the sums.

A tile of `tiled.py` has some of the gate's outputs, and those that they gate.
"""

import jax
from jaxtyping import Array, Float

from pallas_kernels.gemm.fused import Activation, Fused
from pallas_kernels.gemm.mosaic import steps
from pallas_kernels.gemm.mosaic.tiled import Columns, Tile, tiled_matmul
from pallas_kernels.gemm.support import gated_width
from pallas_kernels.mosaic.pages import Ref


def gated_matmul(
    x: Float[Array, "rows inputs"],
    weight: Float[Array, "2*results inputs"],
    activation: Activation,
    interpret: bool,
) -> Float[Array, "rows results"]:
    rows, results = len(x), len(weight) // 2
    width = gated_width(rows, results)

    def finish(tile: Tile, _: None, out_ref: Ref) -> None:
        halves = [tile.sums[:, :width], tile.sums[:, width:]]
        y = steps.gated(halves, Fused(gated=True, activation=activation), [])
        tile.store(y, out_ref, tile.number * width)

    return tiled_matmul(
        finish,
        x,
        weight,
        None,
        Columns(results // width, width, step=width, gap=results),
        out_type=jax.ShapeDtypeStruct((rows, results), x.dtype),
        name="gated_matmul",
        interpret=interpret,
    )
