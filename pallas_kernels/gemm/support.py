"""Which shapes and types the matmul kernels serve, and where they are faster than XLA."""

import math
from typing import Any

import jax
import numpy as np
from jaxtyping import Array, Float

from pallas_kernels.backends import multiprocessors, unsupported_type
from pallas_kernels.gemm.fused import Fused, Norm
from pallas_kernels.gemm.weight import QuantizedWeight, Weight
from pallas_kernels.invariance import batch_invariant

FEWEST_WEIGHTS = 2**22  # in a smaller matmul, starting a kernel takes longer than the reading
MANY_WAVES = 4  # of `matmul`'s tiles, as an LM head has. Then a short last one costs little.
QUANTIZED_ROWS = 256  # beyond them, it pays to widen the whole matrix once
ADAPTER_RANKS = range(16, 97, 16)  # that of a fused matrix is the sum of its parts'
GROUP_SIZES = (32, 64, 128)
PLAIN_ROWS = 64  # the most that `matmul`'s own kernel takes
WIDTH_STEP = 16  # its tiles are a multiple of this wide
TILED_ROWS = 128  # of a tile of `tiled.py`
GATED_WIDTHS = (128, 112, 96)  # of half a tile of `gated_matmul`


def matmul_tiles(outputs: int, gated: bool, row_tiles: int = 1) -> tuple[int, int]:
    """The count and the width of `matmul`'s tiles: the narrowest that all run at once, if any do.

    The width need not divide the results.
    """
    results = outputs // (1 + gated)
    steps = -(-results * row_tiles // (WIDTH_STEP * multiprocessors()))
    width = min(steps * WIDTH_STEP, 128, results)
    return -(-results // width), width


def gated_width(rows: int, results: int, widths: tuple[int, ...] = GATED_WIDTHS) -> int:
    """The width of `gated_matmul`'s tiles that ends soonest, or 0 if none divides the results."""

    def time(width: int) -> int:
        """The waves of tiles, times what a tile takes. Starting one costs about 8 columns."""
        return math.ceil(_waves(rows, results, width)) * (width + 8)

    return min((width for width in widths if results % width == 0), key=time, default=0)


def _waves(rows: int, results: int, width: int) -> float:
    tiles = (rows // TILED_ROWS) * (results // width)
    return tiles / multiprocessors()


def is_large_and_gated(x: Float[Array, "rows inputs"], fused: Fused) -> bool:
    """Whether the call is one for `gated_matmul`."""
    return fused.gated and len(x) > PLAIN_ROWS


def kernel_is_faster(x: Float[Array, "rows inputs"], weight: Weight, fused: Fused) -> bool:
    """For a call that a kernel supports."""
    if math.prod(weight.shape) < FEWEST_WEIGHTS:
        return False
    if isinstance(weight, QuantizedWeight):
        few = len(x) <= QUANTIZED_ROWS
        return few or weight.round_activations or widens_for_gate(x, weight, fused)
    if is_large_and_gated(x, fused):
        results = len(weight) // 2
        waves = _waves(len(x), results, gated_width(len(x), results))
        return waves >= 0.85 * math.ceil(waves)
    count, _ = matmul_tiles(len(weight), fused.gated)
    waves = count / multiprocessors()
    return 0.7 <= waves <= 1 or waves >= MANY_WAVES


def widens_for_gate(x: Float[Array, "rows inputs"], weight: QuantizedWeight, fused: Fused) -> bool:
    """Whether it pays to widen the whole matrix for `gated_matmul`. XLA would too, but without
    groups it scales the sums, which is more exact."""
    wide: Any = jax.ShapeDtypeStruct(weight.shape, x.dtype)
    serves = fused.gated and weight.group_size and not unsupported_reason(x, wide, fused, x.dtype)
    return bool(len(x) > QUANTIZED_ROWS and serves and kernel_is_faster(x, wide, fused))


def fuses_adapter(
    x: Float[Array, "*rows inputs"], weight: Weight, a: Float[Array, "rank inputs"], fused: Fused
) -> bool:
    """Whether `adapted_matmul` serves the call, and is faster than XLA."""
    if isinstance(weight, QuantizedWeight) or batch_invariant.value:
        return False
    matrix: Any = jax.ShapeDtypeStruct((math.prod(weight.shape[:-1]), a.shape[1]), weight.dtype)
    fits = len(a) in ADAPTER_RANKS and a.dtype == x.dtype and a.shape[1] % 256 == 0
    serves = fits and len(x) <= PLAIN_ROWS and not unsupported_reason(x, matrix, fused, x.dtype)
    return serves and kernel_is_faster(x, matrix, fused)


def adds_normed_faster(residual: Array, x: Array, norm: Norm) -> bool:
    """A row must fit in the registers. With more rows, XLA also joins the next norm to it."""
    fits = x.ndim == 2 and 0 < len(x) <= PLAIN_ROWS and x.shape[1] in range(128, 8193, 128)
    alike = residual.dtype == norm.scale.dtype == x.dtype and not unsupported_type(x.dtype)
    return fits and alike and not batch_invariant.value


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
    many = is_large_and_gated(x, fused)
    result = x.dtype if out_dtype == np.float32 and not fused.gated else out_dtype
    if {weight.dtype, result, *(y.dtype for y in jax.tree.leaves(fused))} != {x.dtype}:
        return f"everything must have the type of x, {x.dtype}"
    return (
        (_unsupported_gate(x, weight, fused) if many else unsupported_rows_or_fused(x, fused))
        or unsupported_type(x.dtype)
        or _unsupported_sizes(weight, 32 if fused.gated else 16, 64)
    )


def invariant_unsupported(
    x: Float[Array, "*rows inputs"], weight: Array, fused: Fused
) -> str | None:
    if any(y.dtype != x.dtype for y in jax.tree.leaves((weight, fused))):
        return f"everything must have the type of x, {x.dtype}"
    return unsupported_type(x.dtype)


def logsumexp_unsupported(dtype: np.dtype, weight: Weight) -> str | None:
    """In float16, the gradient of most logits would round to zero."""
    if isinstance(weight, QuantizedWeight) or not dtype == weight.dtype == "bfloat16":
        return "x and the weights must be in bfloat16"
    if len(weight) < 256:
        return f"there must be at least 256 outputs, not {len(weight)}"
    return _unsupported_sizes(weight, 8, 64)


def unsupported_rows_or_fused(x: Float[Array, "rows inputs"], fused: Fused) -> str | None:
    """For the kernel of `mosaic/matmul.py`, whatever its weights are."""
    if any(y.dtype != x.dtype for y in jax.tree.leaves(fused)):
        return f"everything must have the type of x, {x.dtype}"
    if len(x) > PLAIN_ROWS or (len(x) > 8 and len(x) % 8):
        return f"the rows must be fewer than 8, or a multiple of 8 up to {PLAIN_ROWS}, not {len(x)}"
    return None


def _unsupported_gate(x: Float[Array, "rows inputs"], weight: Array, fused: Fused) -> str | None:
    call, results = f"a gated call of more than {PLAIN_ROWS} rows", len(weight) // 2
    if fused.bias is not None:
        return f"{call} cannot have a bias"
    if len(x) % TILED_ROWS:
        return f"{call} needs a multiple of {TILED_ROWS} rows, not {len(x)}"
    if not gated_width(len(x), results):
        return f"{call} needs results that are a multiple of one of {GATED_WIDTHS}, not {results}"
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
