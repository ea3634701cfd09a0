"""The pages of sequences that fork from others.

A fork shares the full pages, which nothing writes again, and gets a copy of the unfinished one.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxllm.kv_cache.pools import Pools
from jaxllm.kv_cache.sharding import over_heads
from jaxllm.parallel.tensor_parallel import TensorParallel

type Branched = tuple[Int[Array, "rows width"], tuple[Pools, ...]]


def copy_pages(
    parallel: TensorParallel,
    pools: tuple[Pools, ...],
    sources: Int[Array, " pages"],
    targets: Int[Array, " pages"],
) -> tuple[Pools, ...]:
    """Copies pages within every layer's pools. A target past their end is skipped."""
    return _copy(Pools.map_pages, parallel, pools, sources, targets)


def copy_query_buffers(
    parallel: TensorParallel,
    pools: tuple[Pools, ...],
    sources: Int[Array, " buffers"],
    targets: Int[Array, " buffers"],
) -> tuple[Pools, ...]:
    """Like `copy_pages`, for the query buffers and what comes with them."""
    return _copy(Pools.map_buffers, parallel, pools, sources, targets)


def copied(
    parallel: TensorParallel,
    pools: tuple[Pools, ...],
    rows: Int[Array, " rows"],
    tables: Int[Array, "rows width"],
) -> Branched:
    """New pools, in which each row has a copy of the pages in its table."""

    def copy(pools: tuple[Pools, ...], rows: Array, tables: Array) -> Branched:
        pages = tables.ravel()
        moved = (
            layer.map_buffers(lambda x: x[rows]).map_pages(lambda pool: pool[pages])
            for layer in pools
        )
        return jnp.arange(len(pages), dtype=jnp.int32).reshape(tables.shape), tuple(moved)

    return over_heads(parallel, copy, pools, rows, tables)


def shared(
    parallel: TensorParallel,
    pools: tuple[Pools, ...],
    tables: Int[Array, "rows old_width"],
    kv_lens: Int[Array, " rows"],
    room: int,
    width: int,
) -> Branched:
    """The rows share their full pages. The pools gain, for each, pages for `room` more slots,
    of which the first starts as a copy of the row's unfinished page."""
    old, page_size = len(pools[0].stored_k), pools[0].page_size
    own = -(-(page_size - 1 + room) // page_size)

    def grow(pools: tuple[Pools, ...]) -> tuple[None, tuple[Pools, ...]]:
        padding = [(0, own * len(tables)), (0, 0), (0, 0), (0, 0)]
        return None, tuple(layer.map_pages(lambda pool: jnp.pad(pool, padding)) for layer in pools)

    full, entries = kv_lens[:, None] // page_size, jnp.arange(width)
    firsts = old + own * jnp.arange(len(tables))
    private = firsts[:, None] + (entries - full).clip(0, own - 1)
    table = jnp.where(entries < full, tables.take(entries, axis=1, mode="clip"), private)
    unfinished = jnp.take_along_axis(tables, full, axis=1, mode="clip")[:, 0]
    _, grown = over_heads(parallel, grow, pools)
    return table.astype(jnp.int32), copy_pages(parallel, grown, unfinished, firsts)


def _copy(
    over: Callable[..., Pools], parallel: TensorParallel, pools: tuple[Pools, ...], *where: Array
) -> tuple[Pools, ...]:
    def copy(pools: tuple[Pools, ...], sources: Array, targets: Array) -> tuple[None, Any]:
        def within(array: Array) -> Array:
            # If XLA fused the read into the write, it would copy the whole array.
            return array.at[targets].set(
                lax.optimization_barrier(array[sources]), mode="drop", unique_indices=True
            )

        return None, tuple(over(layer, within) for layer in pools)

    return over_heads(parallel, copy, pools, *where)[1]
