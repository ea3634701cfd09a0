"""The jitted functions that the runner calls."""

import functools
from typing import Any

from jax.sharding import Sharding

from jaxllm.core.state import State
from jaxllm.engine.device_state import empty_state
from jaxllm.engine.launch import launch
from jaxllm.engine.limits import Limits
from jaxllm.kv_cache import fork
from jaxllm.kv_cache.paged_cache import Caches, allocate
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


def _empty(*, specs: tuple[CacheSpec, ...], limits: Limits) -> tuple[Caches, State]:
    """One call makes all the arrays, since a call for each would hold up a short `generate`."""
    caches = (allocate(spec, limits.pool_sizes, limits.num_query_buffers) for spec in specs)
    return tuple(caches), empty_state(limits)


copy = Program(fork.copy, donate_argnames="caches")
