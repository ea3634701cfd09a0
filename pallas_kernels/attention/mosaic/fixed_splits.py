"""The one order in which decode and prefill add up a row under batch invariance.

Both kernels go through blocks of 64 keys that begin at multiples of 64 in the sequence, with the
same steps of `Softmax`. A block that a row does not see changes none of its bits. Every `SPLIT`
keys they begin afresh, so that a decode can run these splits side by side, and the splits are
joined from first to last. Under a window there is only one.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float32

from pallas_kernels.attention.operands import INVARIANT_BLOCK, Attended, AttentionConfig, PagedKV
from pallas_kernels.invariance import batch_invariant, by_row
from pallas_kernels.mosaic.pages import Scalar

SPLIT = 64 * INVARIANT_BLOCK

type Partial = tuple[Float32[Array, "*rows d"], Float32[Array, "*rows"]]  # an output and its LSE


def most_splits(keys: PagedKV, config: AttentionConfig) -> int:
    """That a sequence of this table can have."""
    return 1 if config.window_left >= 0 else pl.cdiv(keys.table.shape[1] * keys.page_size, SPLIT)


def in_order(split: Callable[[Scalar], Any], keys: PagedKV, config: AttentionConfig) -> Attended:
    """Joins `split(n)` for as many as the longest sequence has."""

    def add(n: Scalar, so_far: Partial) -> Partial:
        with batch_invariant(True):
            return by_row(_joined, so_far, split(n))

    count = pl.cdiv(keys.lens.max(), jnp.int32(SPLIT))
    out, lse = lax.fori_loop(jnp.int32(1), count, add, tuple(split(jnp.int32(0))))
    # Or XLA might hand the next operation the bits that a kernel would have rounded off.
    return lax.optimization_barrier(
        out.astype(config.out_dtype)
    ), lse if config.return_lse else None


def _joined(so_far: Partial, split: Partial) -> Partial:
    """A row that has no key in the split stays as it is, whatever its output there holds."""
    (out, lse), (other, other_lse) = so_far, split
    total, has_keys = jnp.logaddexp(lse, other_lse), other_lse > -jnp.inf
    moved = out + jnp.exp(other_lse - total)[..., None] * (other - out)
    return jnp.where(has_keys[..., None], moved, out), jnp.where(has_keys, total, lse)
