"""Page tables that need no allocator, and the copies that a fork makes.

A fork shares the full pages, which nothing writes again, and gets a copy of the unfinished one.
"""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from jaxllm.kv_cache.paged_cache import Layers, PagedCache

NOWHERE = 2**30  # as the target of a copy, which is then skipped

type Copies = tuple[Int[Array, " copies"], Int[Array, " copies"]]  # the sources and the targets


def page_ranges(
    owners: Int[Array, " rows"], count: int, width: int | None = None, first: int = 0
) -> Int[Array, "rows width"]:
    """The table in which each owner has `count` pages of its own, from page `first` on.

    A wider table goes round and round them, so that a sliding window lies in a ring buffer and the
    kernels still see an ordinary table.
    """
    return (first + count * owners[:, None] + jnp.arange(width or count)[None] % count).astype(
        jnp.int32
    )


def forked_table(
    table: Int[Array, "rows old_width"],
    shared: Int[Array, " rows"],
    own: Int[Array, "rows count"],
    width: int,
) -> Int[Array, "rows width"]:
    """The first `shared` pages of `table`, and then round and round the row's `own`."""
    entries, shared = jnp.arange(width), shared[:, None]
    private = jnp.take_along_axis(own, (entries - shared) % own.shape[1], axis=1)
    return jnp.where(entries < shared, table.take(entries, axis=1, mode="clip"), private)


def unfinished(
    table: Int[Array, "rows width"], shared: Int[Array, " rows"], targets: Int[Array, "rows count"]
) -> Copies:
    """From the pages after each row's `shared` ones."""
    entries = shared[:, None] + jnp.arange(targets.shape[1])
    return jnp.take_along_axis(table, entries, 1, mode="clip").ravel(), targets.ravel()


def copy[C: PagedCache](
    caches: tuple[C, ...], pages: Sequence[Copies | None], query_buffers: Copies | None = None
) -> tuple[C, ...]:
    """Copies within every layer. `pages` has those of each cache group, or None to skip it."""

    def within(copies: Copies, array: Array) -> Array:
        # If XLA fused the read into the write, it would copy the whole array.
        read = lax.optimization_barrier(array[copies[0]])
        return array.at[copies[1]].set(read, mode="drop", unique_indices=True)

    def of_group(_: object, layers: Layers, copies: tuple[Copies, Copies | None]) -> Layers:
        layers = tuple(layer.map_pages(functools.partial(within, copies[0])) for layer in layers)
        if copies[1] is None:
            return layers
        return tuple(layer.map_buffers(functools.partial(within, copies[1])) for layer in layers)

    each = [None if own is None else (own, query_buffers) for own in pages]
    return tuple(cache.map_shards(of_group, each) for cache in caches)
