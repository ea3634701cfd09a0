"""Which backend serves a call."""

import functools
import importlib
import math
import warnings
from collections.abc import Callable
from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Shaped

Backend = Literal["auto", "mosaic", "xla", "interpret"]

REWIND_BYTES = 224 * 1024  # of shared memory, for one sequence's accepted rows


def choose_backend(backend: Backend, obstacle: str | None, *, traced: bool = False) -> Backend:
    """Resolves `"auto"`, and raises if a backend asked for by name cannot serve the call.

    `obstacle` says why its shapes or types do not suit the Mosaic kernels, if they do not.
    A traced call may name `"mosaic"` without a GPU, since it can still be lowered for one.
    """
    if backend not in get_args(Backend):
        raise ValueError(f"backend must be one of {get_args(Backend)}, not {backend!r}")
    if backend == "xla":
        return backend
    device = default_device()
    on_gpu = device.platform == "gpu"
    if backend == "interpret":
        if jax.__version_info__ < (0, 12, 1):
            obstacle = obstacle or f"interpreting them needs JAX 0.12.1, not {jax.__version__}"
    elif on_gpu and device.compute_capability != "9.0":
        obstacle = f"they need a Hopper GPU (H100, H200), not {device.device_kind}"
    elif not on_gpu and not (traced and backend == "mosaic"):
        obstacle = obstacle or f"they need a Hopper GPU, and JAX runs on the {device.platform}"

    if obstacle is None:
        return "mosaic" if backend == "auto" else backend
    if backend != "auto":
        raise ValueError(
            f"backend={backend!r} cannot run the Mosaic kernels: {obstacle}. Use backend='xla'."
        )
    if on_gpu:
        _warn_once(obstacle)
    return "xla"


def implementation(
    op: str, backend: Backend, obstacle: str | None, *arrays: Shaped[Array, "..."]
) -> Callable[..., Array]:
    """The function that runs `op`. Pallas is imported only when it is needed."""
    traced = any(isinstance(array, jax.core.Tracer) for array in arrays)
    backend = choose_backend(backend, obstacle, traced=traced)
    if backend == "xla":
        return getattr(importlib.import_module("pallas_kernels.xla"), op)
    kernel = getattr(importlib.import_module("pallas_kernels.mosaic"), op)
    return functools.partial(kernel, interpret=backend == "interpret")


def default_device() -> jax.Device:
    """The device that new computations run on, `jax.default_device` considered."""
    chosen = jax.config.jax_default_device
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def paged_obstacle(dtype: DTypeLike, head_dim: int, page_size: int) -> str | None:
    pages = f"they take page sizes that are multiples of 16, not {page_size}"
    return _query_obstacle(dtype, head_dim) or (pages if page_size % 16 else None)


def summary_obstacle(dtype: DTypeLike, head_dim: int, summary_dtype: DTypeLike) -> str | None:
    wide = jnp.dtype(summary_dtype).itemsize > 2
    return _query_obstacle(dtype, head_dim) or ("they take no float32 summaries" if wide else None)


def sparse_obstacle(
    dtype: DTypeLike, head_dim: int, pool_dtype: DTypeLike, summary_size: int
) -> str | None:
    """A copy into shared memory starts at a multiple of 128 bytes."""
    unaligned = summary_size * head_dim * jnp.dtype(pool_dtype).itemsize % 128
    odd = f"with fp8 and heads of 64, a summary must have an even size, not {summary_size}"
    return _query_obstacle(dtype, head_dim) or (odd if unaligned else None)


def rewind_heads(kv_heads: int, head_dim: int, dtype: DTypeLike, moves: int) -> int:
    """The most KV heads whose accepted rows one block can hold, or 0."""
    row = head_dim * jnp.dtype(dtype).itemsize
    counts = (n for n in range(min(kv_heads, 256), 0, -1) if kv_heads % n == 0)
    return next((n for n in counts if moves * math.lcm(n * row, 128) <= REWIND_BYTES), 0)


def rewind_obstacle(kv_heads: int, head_dim: int, dtype: DTypeLike, moves: int) -> str | None:
    row = head_dim * jnp.dtype(dtype).itemsize
    if row % 16 or head_dim > 256:
        return f"they move heads of up to 256 values and a multiple of 16 bytes, not {row} bytes"
    if not rewind_heads(kv_heads, head_dim, dtype, moves):
        return (
            f"a sequence might accept {moves} rows, more than shared memory holds; "
            "a Python int for num_drafts bounds that"
        )
    return None


def _query_obstacle(dtype: DTypeLike, head_dim: int) -> str | None:
    if jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float16):
        return f"they take bfloat16 or float16, not {jnp.dtype(dtype)}"
    if head_dim not in (64, 128):
        return f"they take head sizes 64 and 128, not {head_dim}"
    return None


@functools.cache
def _warn_once(obstacle: str) -> None:
    warnings.warn(
        f"Attention runs in XLA, which is slower than the Mosaic kernels: {obstacle}. "
        "Pass backend='xla' to silence this warning.",
        stacklevel=2,
    )
