"""The jitted functions that the runner calls."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import Sharding

from jaxllm.engine.device_state import DeviceState, empty_state
from jaxllm.engine.launch import Caches, launch
from jaxllm.engine.limits import Limits
from jaxllm.kv_cache import fork
from jaxllm.kv_cache.paged_cache import allocate
from jaxllm.kv_cache.spec import CacheSpec


@functools.cache
def jitted_launch(
    compiler_options: tuple[tuple[str, Any], ...] = (),
    sharding: Sharding | None = None,
    changes_state: bool = True,
) -> Any:
    """With `sharding`, weights share a compilation whether or not they are committed to it."""
    return jax.jit(
        launch,
        in_shardings=sharding,
        static_argnames="bucket",
        donate_argnames=("caches", "held") if changes_state else "caches",
        compiler_options=dict(compiler_options),
    )


@functools.cache
def allocator(sharding: Sharding | None) -> Any:
    """One call makes all the arrays, since a call for each would hold up a short `generate`."""

    def empty(specs: tuple[CacheSpec, ...], limits: Limits) -> tuple[Caches, DeviceState]:
        caches = (allocate(spec, limits.pool_sizes, limits.num_query_buffers) for spec in specs)
        return tuple(caches), empty_state(limits)

    return jax.jit(empty, static_argnums=(0, 1), out_shardings=sharding)


@jax.jit(donate_argnames="caches")
def copy_pages(caches: Caches, copies: Sequence[Any]) -> Caches:
    return tuple(fork.copy_pages(cache, copies) for cache in caches)


@jax.jit(donate_argnames="caches")
def copy_query_buffers(caches: Caches, copies: Any) -> Caches:
    return tuple(fork.copy_query_buffers(cache, copies) for cache in caches)
