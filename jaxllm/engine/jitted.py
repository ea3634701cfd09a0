"""The jitted functions that the runner calls."""

import functools
from collections.abc import Sequence
from typing import Any

from jax.sharding import Sharding

from jaxllm.engine.device_state import DeviceState, empty_state
from jaxllm.engine.launch import Caches, launch
from jaxllm.engine.limits import Limits
from jaxllm.kv_cache import fork
from jaxllm.kv_cache.paged_cache import allocate
from jaxllm.kv_cache.spec import CacheSpec
from jaxllm.programs.program import Program


@functools.cache
def launcher(
    compiler_options: tuple[tuple[str, Any], ...] = (),
    sharding: Sharding | None = None,
    changes_state: bool = True,
) -> Program:
    return Program(
        launch,
        sharding,
        donate_argnames=("caches", "held") if changes_state else "caches",
        compiler_options=dict(compiler_options),
    )


@functools.cache
def allocator(sharding: Sharding | None) -> Program:
    return Program(_empty, out_shardings=sharding)


def _empty(*, specs: tuple[CacheSpec, ...], limits: Limits) -> tuple[Caches, DeviceState]:
    """One call makes all the arrays, since a call for each would hold up a short `generate`."""
    caches = (allocate(spec, limits.pool_sizes, limits.num_query_buffers) for spec in specs)
    return tuple(caches), empty_state(limits)


def _copy_pages(caches: Caches, copies: Sequence[Any]) -> Caches:
    return tuple(fork.copy_pages(cache, copies) for cache in caches)


def _copy_query_buffers(caches: Caches, copies: Any) -> Caches:
    return tuple(fork.copy_query_buffers(cache, copies) for cache in caches)


copy_pages = Program(_copy_pages, donate_argnames="caches")
copy_query_buffers = Program(_copy_query_buffers, donate_argnames="caches")
