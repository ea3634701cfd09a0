"""Which backend serves a call."""

import functools
import importlib.util
import math
import re
import warnings
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Shaped

Backend = Literal["auto", "mosaic", "triton", "xla", "interpret"]
MOSAIC = ("mosaic", "interpret")  # those that run the Mosaic kernels

REWIND_BYTES = 224 * 1024  # of shared memory, for one sequence's accepted rows
H100_MULTIPROCESSORS = 132


class Obstacles(NamedTuple):
    """Why a call's shapes or types do not suit a backend's kernels, if they do not."""

    mosaic: str | None
    triton: str | None = "it does not serve this op"


def choose_backend(backend: Backend, obstacles: Obstacles, *, traced: bool = False) -> Backend:
    """Resolves `"auto"`, and raises if a backend asked for by name cannot serve the call.

    A traced call may name a GPU's backend without a GPU, since it can still be lowered for one.
    """
    if backend not in get_args(Backend):
        raise ValueError(f"backend must be one of {get_args(Backend)}, not {backend!r}")
    device = default_device()
    if backend == "xla" or (backend == "auto" and device.platform != "gpu"):
        return "xla"
    mosaic, triton = obstacles
    if backend == "interpret":
        if jax.__version_info__ < (0, 12, 1):
            mosaic = mosaic or f"interpreting them needs JAX 0.12.1, not {jax.__version__}"
    elif device.platform == "gpu":
        if device.compute_capability != "9.0":
            mosaic = f"they need a Hopper GPU (H100, H200), not {device.device_kind}"
        if not re.fullmatch(r"([89]|\d\d)\.\d", device.compute_capability):
            triton = f"it needs an NVIDIA GPU from Ampere on, not {device.device_kind}"
    elif not traced:
        mosaic = mosaic or f"they need a Hopper GPU, and JAX runs on the {device.platform}"
        triton = triton or f"it needs a GPU, and JAX runs on the {device.platform}"
    if not triton and not has_triton():
        triton = "it needs jax-triton, which the cuda12 and cuda13 extras install"

    reasons = {"mosaic": f"the Mosaic kernels: {mosaic}", "triton": f"the Triton kernel: {triton}"}
    if backend == "auto":
        if mosaic and triton:
            _warn_once(f"{reasons['mosaic']}; nor {reasons['triton']}")
        return "mosaic" if not mosaic else "triton" if not triton else "xla"
    if triton if backend == "triton" else mosaic:
        reason = reasons["triton" if backend == "triton" else "mosaic"]
        raise ValueError(f"backend={backend!r} cannot run {reason}. Use backend='xla'.")
    return backend


def beside(backend: Backend) -> Backend:
    """The backend of selection and of the rewind, when attention has this one."""
    return "xla" if backend == "triton" else backend


@functools.cache
def has_triton() -> bool:
    return importlib.util.find_spec("jax_triton") is not None


def implementation(
    op: str, backend: Backend, obstacles: Obstacles, *arrays: Shaped[Array, "..."]
) -> Callable[..., Any]:
    """The function that runs `op`. Pallas and Triton are imported only when they are needed."""
    traced = any(isinstance(array, jax.core.Tracer) for array in arrays)
    backend = choose_backend(backend, obstacles, traced=traced)
    if backend in ("xla", "triton"):
        return getattr(importlib.import_module(f"pallas_kernels.{backend}"), op)
    kernel = getattr(importlib.import_module("pallas_kernels.mosaic"), op)
    return functools.partial(kernel, interpret=backend == "interpret")


def multiprocessors() -> int:
    """Without a GPU, kernels are lowered and interpreted as for an H100."""
    device = default_device()
    return device.core_count if device.platform == "gpu" else H100_MULTIPROCESSORS


def default_device() -> jax.Device:
    """The device that new computations run on, `jax.default_device` considered."""
    chosen = jax.config.jax_default_device
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def paged_obstacles(
    dtype: DTypeLike,
    head_dim: int,
    page_size: int,
    value_dim: int | None = None,
    out_dtype: DTypeLike = "float16",
) -> Obstacles:
    types = _type_obstacle(dtype) or _type_obstacle(out_dtype)
    sizes = head_dim if value_dim in (None, head_dim) else (head_dim, value_dim)
    mosaic = _size_obstacle(sizes, (64, 128, 256, (192, 128))) or _page_obstacle(page_size)
    return Obstacles(types or mosaic, types or _size_obstacle(sizes, (32, 64, 128, 256)))


def latent_obstacles(
    dtype: DTypeLike, pool_dtype: DTypeLike, out_dtype: DTypeLike, page_size: int
) -> Obstacles:
    types = _type_obstacle(dtype) or _type_obstacle(pool_dtype) or _type_obstacle(out_dtype)
    return Obstacles(types or _page_obstacle(page_size))


def summary_obstacle(dtype: DTypeLike, head_dim: int, summary_dtype: DTypeLike) -> str | None:
    wide = "summaries must not be float32" if jnp.dtype(summary_dtype).itemsize > 2 else None
    return _type_obstacle(dtype) or _size_obstacle(head_dim, (64, 128)) or wide


def sparse_obstacles(
    dtype: DTypeLike, head_dim: int, pool_dtype: DTypeLike, summary_size: int
) -> Obstacles:
    """A copy into shared memory starts at a multiple of 128 bytes."""
    unaligned = summary_size * head_dim * jnp.dtype(pool_dtype).itemsize % 128
    odd = f"with fp8 and heads of 64, a summary must have an even size, not {summary_size}"
    mosaic = _type_obstacle(dtype) or _size_obstacle(head_dim, (64, 128))
    triton = paged_obstacles(dtype, head_dim, summary_size).triton
    return Obstacles(mosaic or (odd if unaligned else None), triton)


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


def product_blocks(outputs: int, gated: bool) -> int:
    """How many tiles `linear` cuts its outputs into: at most one a multiprocessor, if it can."""
    results = outputs // (1 + gated)
    counts = [results // width for width in range(16, 129, 16) if results % width == 0]
    return next((count for count in counts if count <= multiprocessors()), counts[-1])


def product_obstacle(
    dtype: DTypeLike, rows: int, outputs: int, inputs: int, gated: bool
) -> str | None:
    if rows > 64 or (rows > 8 and rows % 8):
        return f"the rows must be fewer than 8, or a multiple of 8 up to 64, not {rows}"
    return _type_obstacle(dtype) or _matrix_obstacle(outputs, inputs, 32 if gated else 16, 64)


def scaled_product_obstacle(
    dtype: DTypeLike, stored: DTypeLike, outputs: int, inputs: int
) -> str | None:
    if jnp.dtype(stored) != jnp.float8_e4m3fn:
        return f"weights with scales must be float8_e4m3fn, not {jnp.dtype(stored)}"
    return _type_obstacle(dtype) or _matrix_obstacle(outputs, inputs, 64, 128)


def _matrix_obstacle(outputs: int, inputs: int, *steps: int) -> str | None:
    if outputs % steps[0] or inputs % steps[1]:
        return f"the weights' sizes must be multiples of {steps}, not {outputs, inputs}"
    return None


def _type_obstacle(dtype: DTypeLike) -> str | None:
    if jnp.dtype(dtype) in (jnp.bfloat16, jnp.float16):
        return None
    return f"the type must be bfloat16 or float16, not {jnp.dtype(dtype)}"


def _size_obstacle(size: object, served: tuple[object, ...]) -> str | None:
    return None if size in served else f"the head size must be one of {served}, not {size}"


def _page_obstacle(size: int) -> str | None:
    return f"page sizes must be multiples of 16, not {size}" if size % 16 else None


@functools.cache
def _warn_once(reasons: str) -> None:
    warnings.warn(
        f"This call runs in XLA, which is slower, since it cannot run {reasons}. "
        "Pass backend='xla' to silence this warning.",
        stacklevel=2,
    )
