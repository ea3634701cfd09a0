"""Widens an fp8 cache's pages ahead of a long prefill.

The kernel can widen each block as it arrives, but then does so for every tile of queries and every
query head, which takes a quarter of its time.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from pallas_kernels.attention.operands import Attended, PagedKV
from pallas_kernels.slots import sequence_of_rows

FEWEST_QUERIES = 2048  # with fewer, the gain is not worth compiling the kernel twice
SLOTS_PER_QUERY = 2  # that the widened copy has room for


def with_widened_pages(
    attend: Callable[[PagedKV], Attended],
    q: Float[Array, "tokens q_heads d"],
    keys: PagedKV,
    q_starts: Int[Array, " batch+1"],
) -> Attended:
    """Hands `attend` a copy of the sequences' pages if they fit, and otherwise `keys`.

    The copy is in float16, as the kernel's own widened blocks are, so the results are the same.
    """
    room = min(SLOTS_PER_QUERY * len(q) // keys.page_size, keys.table.size)
    if keys.k.dtype.itemsize > 1 or len(q) < FEWEST_QUERIES or not room:
        return attend(keys)

    def with_pools(pick: Callable[[Array], Array]) -> PagedKV:
        k, v = jax.tree.map(lambda pool: pick(pool).astype(jnp.float16), (keys.k, keys.v))
        return dataclasses.replace(keys, k=k, v=v)

    if keys.pages == 1:  # unpaged keys, which all sequences share
        return attend(with_pools(lambda pool: pool))
    counts = jnp.where(q_starts[1:] > q_starts[:-1], -(-keys.lens // keys.page_size), 0)
    starts = jnp.pad(jnp.cumsum(counts, dtype=jnp.int32), (1, 0))

    def widened() -> Attended:
        owners = sequence_of_rows(starts, room)
        pages = keys.table.at[owners, jnp.arange(room) - starts[owners]].get(mode="clip")
        copy = with_pools(lambda pool: pool.take(pages, axis=0, mode="clip"))
        table = starts[:-1, None] + jnp.arange(keys.table.shape[1], dtype=jnp.int32)
        return attend(dataclasses.replace(copy, table=table))

    return lax.cond(starts[-1] <= room, widened, lambda: attend(keys))
