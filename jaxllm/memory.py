"""How much memory JAX may use, and whether a model fits in it."""

from collections.abc import Mapping
from typing import Any

import jax
import psutil

from jaxllm import cgroups, devices


def free_bytes() -> int:
    return memory_bytes() - (devices.default_device().memory_stats() or {}).get("bytes_in_use", 0)


def memory_bytes() -> int:
    """All that JAX may use, whatever is free just now."""
    device = devices.default_device()
    if limit := (device.memory_stats() or {}).get("bytes_limit"):
        return limit
    if device.platform == "gpu":  # its allocator keeps no statistics, so take what JAX preallocates
        return int(0.75 * device.device_memory_bytes_limit)
    return min([psutil.virtual_memory().total, *cgroups.memory_limits()])


def nbytes(tree: Any) -> int:
    arrays = (leaf for leaf in jax.tree.leaves(tree) if hasattr(leaf, "dtype"))
    return sum(array.size * array.dtype.itemsize for array in arrays)


def gibibytes(count: float) -> str:
    return f"{count / 2**30:.1f} GiB"


def check_weights_fit(
    count: int, size: float, held_in: str, smaller: Mapping[str, float], sharded: bool
) -> None:
    """Refuses a model, or a device's shard of one, before any weight is read or made.

    `smaller` has its bytes under other options, the most accurate first.
    """
    if size < (limit := memory_bytes()) or devices.tracing():
        return
    fitting = (
        f"With {o} it takes {gibibytes(n)} and fits" for o, n in smaller.items() if n < limit
    )
    remedy = next(fitting, f"At most {limit / 2e9:.1f} billion weights fit, in a 16-bit type")
    if not devices.on_cpu():
        remedy += "; XLA_CLIENT_MEM_FRACTION sets the share of a GPU that JAX may use"
        remedy += ", and mesh= (--tensor-parallel-size) spreads a model over several"
    owner = "Each device's" if sharded else "The model's"
    raise ValueError(
        f"{owner} {count / 1e9:.1f} billion weights take {gibibytes(size)} "
        f"in {held_in}, and the device has {gibibytes(limit)}. {remedy}."
    )
