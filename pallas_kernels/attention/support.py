"""Which shapes and types the kernels of attention serve, and why not the others."""

from jax.typing import DTypeLike

from pallas_kernels.attention.score_mod import TracedScoreMod
from pallas_kernels.backends import Unsupported, unsupported_head_size, unsupported_type

HEAD_SIZES = (64, 96, 128, 256, 512, (192, 128))
MLA_KEY, MLA_VALUE = 576, 512


def paged_unsupported(
    dtype: DTypeLike,
    head_dim: int,
    page_size: int,
    value_dim: int | None = None,
    out_dtype: DTypeLike = "float16",
) -> Unsupported:
    types = unsupported_type(dtype) or unsupported_type(out_dtype)
    sizes = head_dim if value_dim in (None, head_dim) else (head_dim, value_dim)
    mosaic = unsupported_head_size(sizes, HEAD_SIZES) or _unsupported_page_size(page_size)
    return Unsupported(types or mosaic, types or unsupported_head_size(sizes, (32, 64, 128, 256)))


def backward_unsupported(forward: Unsupported, head_dim: int) -> Unsupported:
    """The kernel holds four tiles of whole heads in shared memory."""
    wide = f"the gradient needs heads of up to 256, not {head_dim}" if head_dim > 256 else None
    return Unsupported(forward.mosaic or wide, "it has no gradient")


def latent_unsupported(
    dtype: DTypeLike,
    row_size: int,
    page_size: int,
    value_size: int,
    out_dtype: DTypeLike = "float16",
) -> Unsupported:
    types = unsupported_type(dtype) or unsupported_type(out_dtype)
    sizes = unsupported_head_size((row_size, value_size), ((MLA_KEY, MLA_VALUE),))
    return Unsupported(types or sizes or _unsupported_page_size(page_size))


def _unsupported_page_size(size: int) -> str | None:
    return f"page sizes must be multiples of 16, not {size}" if size % 16 else None


def with_score_mod(
    unsupported: Unsupported, score_mod: TracedScoreMod, backward: bool = False
) -> Unsupported:
    """For a call that has a caller's own function of the scores."""
    from pallas_kernels.attention.mosaic.score_mod import score_mod_unsupported

    mosaic = unsupported.mosaic or score_mod_unsupported(score_mod, backward)
    return Unsupported(mosaic, "it takes no score_mod")
