"""What the device can do at best, measured in the same run as the figures it is compared with."""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxllm import devices, memory


def read_bytes_per_second() -> float:
    """Sums an array far larger than any cache."""
    rows = min(2**15 if devices.on_cpu() else 2**18, memory.memory_bytes() // 2**17)
    x = jax.random.uniform(jax.random.key(0), (rows, 4096), jnp.float32)
    return x.nbytes / _seconds(jax.jit(lambda x: x.sum(axis=1)), x)


def flops_per_second(dtype: DTypeLike) -> float:
    """Multiplies two large random matrices."""
    size = 2048 if devices.on_cpu() else 8192
    a, b = jax.random.normal(jax.random.key(0), (2, size, size), dtype)
    options = None if devices.on_cpu() else devices.CUBLAS
    return 2 * size**3 / _seconds(jax.jit(lambda a, b: a @ b.T, compiler_options=options), a, b)


def _seconds(run: Callable[..., jax.Array], *args: Any, calls: int = 10) -> float:
    """The best of three rounds of calls that are queued back to back."""
    run(*args).block_until_ready()
    rounds = []
    for _ in range(3):
        start = time.perf_counter()
        jax.block_until_ready([run(*args) for _ in range(calls)])
        rounds.append((time.perf_counter() - start) / calls)
    return min(rounds)
