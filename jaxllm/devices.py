"""The device that jaxllm runs on: what it is, and how to compile for it."""

import importlib
import os
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state

from pallas_kernels.backends import default_device, is_ampere_or_later, is_hopper

FEW_ROWS = 8
# Compiler options. cuBLAS's own choice of a kernel is as fast as one that XLA finds by timing them.
CUBLAS = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}
GRAPHS = "xla_gpu_enable_command_buffer"  # the option that says what CUDA graphs may hold


def on_cpu() -> bool:
    return default_device().platform == "cpu"


def prefers_cublas(device: jax.Device, rows: int | None) -> bool:
    """XLA's own matmuls beat cuBLAS for a few rows only, and tuning them slows compilation."""
    return device.platform == "gpu" and (rows is None or rows > FEW_ROWS)


def compiler_options(device: jax.Device, rows: int | None, graph: bool = True) -> dict[str, Any]:
    """For a program whose matmuls have this many rows, or None if it has no matmul.

    With its loop and its branches inside one CUDA graph, a launch needs nothing more of the host.
    XLA's own flag wins, so that a profile can turn graphs off.
    """
    options: dict[str, Any] = dict(CUBLAS) if prefers_cublas(device, rows) else {}
    if is_ampere_or_later(device) and GRAPHS not in os.environ.get("XLA_FLAGS", ""):
        every = "FUSION,CUBLAS,CUBLASLT,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE"
        options[GRAPHS] = every if graph else ""
    return options


def nominal_rates() -> tuple[float, float]:
    """Bytes and FLOP per second that an accelerator of this generation can be counted on for."""
    hopper_or_later = getattr(default_device(), "compute_capability", "") in ("9.0", "10.0", "10.3")
    return (2.5e12, 5e14) if hopper_or_later else (3e11, 5e13)


def import_kernels() -> None:
    """That takes half a second, which is better spent while the weights are on their way."""
    if is_hopper(default_device()):
        importlib.import_module("pallas_kernels.attention.mosaic")


def tracing() -> bool:
    """Arrays that are made under a trace may be meant for another machine."""
    return isinstance(jnp.zeros(()), jax.core.Tracer)


def transforming() -> bool:
    """Under `jit`, `grad` or `vmap`, where even a function's closure may hold tracers."""
    here = get_opaque_trace_state()
    with jax.core.eval_context():
        return here != get_opaque_trace_state()


def readable(array: Any) -> bool:
    """Whether this process can read the array's values now."""
    if isinstance(array, jax.core.Tracer):
        return False
    return (
        not isinstance(array, jax.Array) or array.is_fully_addressable or array.is_fully_replicated
    )
