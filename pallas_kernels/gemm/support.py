"""Which shapes and types the matmul kernels serve, and where they are faster than XLA."""

import math

import jax
import numpy as np
from jaxtyping import Array, Float

from pallas_kernels.backends import multiprocessors, unsupported_type
from pallas_kernels.gemm.fused import Fused
from pallas_kernels.gemm.weight import QuantizedWeight, Weight

FEWEST_WEIGHTS = 2**22  # in a smaller matmul, starting a kernel takes longer than the reading
QUANTIZED_ROWS = 256  # beyond them, it pays to widen the whole matrix once
GROUP_SIZES = (32, 64, 128)
GATED_ROWS = 128  # of a tile of `gated_matmul`


def matmul_tiles(outputs: int, gated: bool) -> tuple[int, int]:
    """The count and the width of `matmul`'s tiles: the narrowest that all run at once, if any do.

    The width need not divide the results.
    """
    results = outputs // (1 + gated)
    width = min(-(-results // (16 * multiprocessors())) * 16, 128)
    return -(-results // width), width


def gated_width(rows: int, results: int) -> int:
    """The width of `gated_matmul`'s tiles that ends soonest, or 0 if none divides the results."""

    def time(width: int) -> int:
        """The waves of tiles, times what a tile takes. Starting one costs about 8 columns."""
        return math.ceil(_waves(rows, results, width)) * (width + 8)

    return min((width for width in (128, 112, 96) if results % width == 0), key=time, default=0)


def _waves(rows: int, results: int, width: int) -> float:
    tiles = (rows // GATED_ROWS) * (results // width)
    return tiles / multiprocessors()


def is_large_and_gated(x: Float[Array, "rows inputs"], weight: Array, fused: Fused) -> bool:
    """Whether `gated_matmul` serves the call."""
    tiled = len(x) % GATED_ROWS == 0 and gated_width(len(x), len(weight) // 2) > 0
    one_type = all(y.dtype == x.dtype for y in jax.tree.leaves(fused))
    return tiled and one_type and fused.gated and fused.bias is None


def kernel_is_faster(x: Float[Array, "rows inputs"], weight: Weight, fused: Fused) -> bool:
    if math.prod(weight.shape) < FEWEST_WEIGHTS:
        return False
    if isinstance(weight, QuantizedWeight):
        return weight.round_activations or len(x) <= QUANTIZED_ROWS
    if is_large_and_gated(x, weight, fused):
        results = len(weight) // 2
        waves = _waves(len(x), results, gated_width(len(x), results))
        return waves >= 0.85 * math.ceil(waves)
    count, _ = matmul_tiles(len(weight), fused.gated)
    return 0.7 <= count / multiprocessors() <= 1


def unsupported_reason(
    x: Float[Array, "*rows inputs"], weight: Weight, fused: Fused, out_dtype: np.dtype
) -> str | None:
    if x.ndim != 2 or not x.size:
        return f"x must be a matrix that is not empty, but its shape is {x.shape}"
    if isinstance(weight, QuantizedWeight):
        return (
            unsupported_type(x.dtype)
            or unsupported_format(weight)
            or _unsupported_sizes(weight, 64, 128)
        )
    if {weight.dtype, out_dtype} != {x.dtype}:
        return f"everything must have the type of x, {x.dtype}"
    return (
        (None if is_large_and_gated(x, weight, fused) else unsupported_rows_or_fused(x, fused))
        or unsupported_type(x.dtype)
        or _unsupported_sizes(weight, 32 if fused.gated else 16, 64)
    )


def unsupported_rows_or_fused(x: Float[Array, "rows inputs"], fused: Fused) -> str | None:
    """For the kernel of `mosaic/matmul.py`, whatever its weights are."""
    if any(y.dtype != x.dtype for y in jax.tree.leaves(fused)):
        return f"everything must have the type of x, {x.dtype}"
    if len(x) > 64 or (len(x) > 8 and len(x) % 8):
        return f"the rows must be fewer than 8, or a multiple of 8 up to 64, not {len(x)}"
    return None


def unsupported_format(weight: QuantizedWeight) -> str | None:
    if weight.order is not None:
        return "all the rows of the weight must have the same order"
    if weight.group_size not in (None, *GROUP_SIZES, weight.shape[-1]):
        return f"a group must be a row, or have {GROUP_SIZES} columns, not {weight.group_size}"
    return None


def _unsupported_sizes(weight: Weight, *steps: int) -> str | None:
    if any(size % step for size, step in zip(weight.shape, steps, strict=True)):
        return f"the weights' sizes must be multiples of {steps}, not {weight.shape}"
    return None
