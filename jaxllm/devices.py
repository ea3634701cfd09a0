"""The device that jaxllm runs on: its memory, and the float type that suits it."""

import os
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import psutil
from jax.typing import DTypeLike

from jaxllm import arguments, cgroups
from pallas_kernels.backends import default_device, is_ampere_or_later

FLOATS = ("bfloat16", "float16", "float32")
CACHE_TYPES = ("fp8", "float8_e4m3fn", "float8_e5m2", *FLOATS)
FEW_ROWS = 8
# Compiler options. cuBLAS's own choice of a kernel is as fast as one that XLA finds by timing them.
CUBLAS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
GRAPHS = "xla_gpu_enable_command_buffer"  # the option that says what CUDA graphs may hold


def on_cpu() -> bool:
    return default_device().platform == "cpu"


def prefers_cublas(device: jax.Device, rows: int) -> bool:
    """XLA's own matmuls beat cuBLAS for a few rows only, and tuning them slows compilation."""
    return device.platform == "gpu" and rows > FEW_ROWS


def compiler_options(device: jax.Device, rows: int) -> dict[str, Any]:
    """For an engine's step of this many rows.

    With its loop and its branches inside one CUDA graph, a launch needs nothing more of the host.
    XLA's own flag wins, so that a profile can turn graphs off.
    """
    options: dict[str, Any] = dict(CUBLAS) if prefers_cublas(device, rows) else {}
    if is_ampere_or_later(device) and GRAPHS not in os.environ.get("XLA_FLAGS", ""):
        options[GRAPHS] = (
            "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE"
        )
    return options


def nominal_rates() -> tuple[float, float]:
    """Bytes and FLOP per second that an accelerator of this generation can be counted on for."""
    hopper_or_later = getattr(default_device(), "compute_capability", "") in ("9.0", "10.0", "10.3")
    return (2.5e12, 5e14) if hopper_or_later else (3e11, 5e13)


def free_bytes() -> int:
    return memory_bytes() - (default_device().memory_stats() or {}).get("bytes_in_use", 0)


def memory_bytes() -> int:
    """All that JAX may use, whatever is free just now."""
    device = default_device()
    if limit := (device.memory_stats() or {}).get("bytes_limit"):
        return limit
    if device.platform == "gpu":  # its allocator keeps no statistics, so take what JAX preallocates
        return int(0.75 * device.device_memory_bytes_limit)
    return min([psutil.virtual_memory().total, *cgroups.memory_limits()])


def tracing() -> bool:
    """Arrays that are made under a trace may be meant for another machine."""
    return isinstance(jnp.zeros(()), jax.core.Tracer)


def readable(array: Any) -> bool:
    """Whether this process can read the array's values now."""
    if isinstance(array, jax.core.Tracer):
        return False
    return (
        not isinstance(array, jax.Array) or array.is_fully_addressable or array.is_fully_replicated
    )


def nbytes(tree: Any) -> int:
    arrays = (leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype"))
    return sum(array.size * array.dtype.itemsize for array in arrays)


def gibibytes(count: float) -> str:
    return f"{count / 2**30:.1f} GiB"


def float_type(dtype: DTypeLike) -> np.dtype:
    try:
        found = jnp.dtype(dtype)
    except TypeError:
        found = None
    if found is None or found.name not in FLOATS:
        raise ValueError(f"dtype must be one of {', '.join(FLOATS)}, not {dtype!r}")
    return found


def cache_type(name: str, dtype: DTypeLike) -> np.dtype:
    try:
        spelt = dtype if isinstance(dtype, str) else jnp.dtype(dtype).name
    except TypeError:
        spelt = repr(dtype)
    spelt = arguments.choice(name, spelt, CACHE_TYPES)
    return jnp.dtype("float8_e4m3fn" if spelt == "fp8" else spelt)


def weight_type(dtype: DTypeLike | None, stored: DTypeLike = "bfloat16") -> np.dtype:
    """The type asked for; else float32 on the CPU and a 16-bit type on an accelerator."""
    if dtype is not None:
        return float_type(dtype)
    if on_cpu():
        return jnp.dtype("float32")
    return jnp.dtype("float16" if stored == jnp.float16 else "bfloat16")


def check_weights_fit(
    count: int, size: float, held_in: str, smaller: Mapping[str, float], sharded: bool
) -> None:
    """Refuses a model, or a device's shard of one, before any weight is read or made.

    `smaller` has its bytes under other options, the most accurate first.
    """
    if size < (memory := memory_bytes()) or tracing():
        return
    fitting = (
        f"With {o} it takes {gibibytes(n)} and fits" for o, n in smaller.items() if n < memory
    )
    remedy = next(fitting, f"At most {memory / 2e9:.1f} billion weights fit, in a 16-bit type")
    if not on_cpu():
        remedy += "; XLA_CLIENT_MEM_FRACTION sets the share of a GPU that JAX may use"
        remedy += ", and mesh= (--tensor-parallel-size) spreads a model over several"
    owner = "Each device's" if sharded else "The model's"
    raise ValueError(
        f"{owner} {count / 1e9:.1f} billion weights take {gibibytes(size)} "
        f"in {held_in}, and the device has {gibibytes(memory)}. {remedy}."
    )
