"""Which shapes and types the kernels of the cache serve, and why not the others."""

import math

import jax.numpy as jnp
from jax.typing import DTypeLike

REWIND_BYTES = 224 * 1024  # of shared memory, for one sequence's accepted rows


def fuses_rope(head_dim: int, pairs: int) -> bool:
    """The kernel has an equal part of the pairs in every thread."""
    return head_dim in (64, 128, 256, 512) and pairs in (32, 64, 128, 256)


def copies_pages(shape: tuple[int, ...]) -> bool:
    """The kernel gives each thread an equal part of a page."""
    return math.prod(shape[1:]) % 128 == 0


def rewind_heads(kv_heads: int, head_dim: int, dtype: DTypeLike, moves: int) -> int:
    """The most KV heads whose accepted rows one thread block can hold, or 0."""
    row = head_dim * jnp.dtype(dtype).itemsize
    counts = (n for n in range(min(kv_heads, 256), 0, -1) if kv_heads % n == 0)
    return next((n for n in counts if moves * math.lcm(n * row, 128) <= REWIND_BYTES), 0)


def rewind_unsupported_reason(
    kv_heads: int, head_dim: int, dtype: DTypeLike, moves: int
) -> str | None:
    row = head_dim * jnp.dtype(dtype).itemsize
    if row % 16 or (head_dim > 256 and head_dim != 512):
        return (
            "they move heads of 512 values, or of up to 256 and a multiple of 16 bytes, "
            f"not {head_dim} values in {row} bytes"
        )
    if not rewind_heads(kv_heads, head_dim, dtype, moves):
        return (
            f"a sequence might accept {moves} rows, more than shared memory holds; "
            "a Python int for num_drafts bounds that"
        )
    return None
