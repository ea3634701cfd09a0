"""The float types that weights and caches may have."""

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxllm import arguments, devices

FLOATS = ("bfloat16", "float16", "float32")
CACHE_TYPES = ("fp8", "float8_e4m3fn", "float8_e5m2", *FLOATS)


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
    if devices.on_cpu():
        return jnp.dtype("float32")
    return jnp.dtype("float16" if stored == jnp.float16 else "bfloat16")
