"""Which backend serves a call."""

import functools
import importlib.util
import re
import warnings
from pathlib import Path
from typing import Literal, NamedTuple, cast, get_args

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

Backend = Literal["auto", "mosaic", "triton", "xla", "interpret"]
MOSAIC = ("mosaic", "interpret")  # those that run the Mosaic kernels

H100_MULTIPROCESSORS = 132


class Unsupported(NamedTuple):
    """For each backend, why it cannot serve a call's shapes or types, or None if it can.

    The defaults describe an op whose Mosaic kernel takes everything, and that Triton lacks.
    """

    mosaic: str | None = None
    triton: str | None = "it does not serve this op"


class DeviceModel(NamedTuple):
    """All that tracing reads of a device."""

    platform: str
    device_kind: str
    compute_capability: str | None
    core_count: int | None

    @classmethod
    def of(cls, device: jax.Device) -> "DeviceModel":
        return cls._make(getattr(device, name, None) for name in cls._fields)


stand_in: DeviceModel | None = None  # in a process that only lowers, for another one's device


def check_backend(backend: Backend) -> None:
    if backend not in get_args(Backend):
        raise ValueError(f"backend must be one of {get_args(Backend)}, not {backend!r}")


def choose_backend(backend: Backend, unsupported: Unsupported, *, traced: bool = False) -> Backend:
    """Resolves `"auto"`, and raises if a backend asked for by name cannot serve the call.

    A traced call may name a GPU's backend without a GPU, since it can still be lowered for one.
    """
    check_backend(backend)
    device = default_device()
    if backend == "xla" or (backend == "auto" and device.platform != "gpu"):
        return "xla"
    mosaic, triton = unsupported
    if backend == "interpret":
        if jax.__version_info__ < (0, 12, 1):
            mosaic = mosaic or f"interpreting them needs JAX 0.12.1, not {jax.__version__}"
    elif device.platform == "gpu":
        if not is_hopper(device):
            mosaic = f"they need a Hopper GPU (H100, H200), not {device.device_kind}"
        if not is_ampere_or_later(device):
            triton = f"it needs an NVIDIA GPU from Ampere on, not {device.device_kind}"
    elif not traced:
        mosaic = mosaic or f"they need a Hopper GPU, and JAX runs on the {device.platform}"
        triton = triton or f"it needs a GPU, and JAX runs on the {device.platform}"
    if not triton and not has_triton():
        triton = "it needs jax-triton, which the cuda12 and cuda13 extras install"

    reasons = {
        "mosaic": mosaic and f"the Mosaic kernels: {mosaic}",
        "triton": triton and f"the Triton kernel: {triton}",
    }
    if backend == "auto":
        if mosaic and triton:
            _warn_once(f"{reasons['mosaic']}; nor {reasons['triton']}")
        return "mosaic" if not mosaic else "triton" if not triton else "xla"
    if reason := reasons["mosaic" if backend in MOSAIC else backend]:
        raise ValueError(f"backend={backend!r} cannot run {reason}. Use backend='xla'.")
    return backend


def backend_without_triton(backend: Backend) -> Backend:
    """The backend of the ops that Triton lacks, when attention has this one."""
    return "xla" if backend == "triton" else backend


@functools.cache
def has_triton() -> bool:
    """Not with a `stand_in`, since lowering its kernel takes the GPU itself."""
    return not stand_in and importlib.util.find_spec("jax_triton") is not None


def is_hopper(device: jax.Device) -> bool:
    return getattr(device, "compute_capability", None) == "9.0"


def is_ampere_or_later(device: jax.Device) -> bool:
    """An AMD card is a GPU too, with a compute capability such as gfx942."""
    capability = device.compute_capability if device.platform == "gpu" else ""
    return bool(re.fullmatch(r"([89]|\d\d)\.\d", capability))


def multiprocessors() -> int:
    """Without a GPU, kernels are lowered and interpreted as for an H100."""
    device = default_device()
    return device.core_count if device.platform == "gpu" else H100_MULTIPROCESSORS


def default_device() -> jax.Device:
    """The device that new computations run on, `jax.default_device` considered."""
    if stand_in:
        return cast(jax.Device, stand_in)
    chosen = jax.config.jax_default_device
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def unsupported_type(dtype: DTypeLike) -> str | None:
    if jnp.dtype(dtype) in (jnp.bfloat16, jnp.float16):
        return None
    return f"the type must be bfloat16 or float16, not {jnp.dtype(dtype)}"


def unsupported_head_size(size: object, served: tuple[object, ...]) -> str | None:
    return None if size in served else f"the head size must be one of {served}, not {size}"


@functools.cache
def _warn_once(reasons: str) -> None:
    warnings.warn(
        f"This call runs in XLA, which is slower, since it cannot run {reasons}. "
        "Pass backend='xla' to silence this warning.",
        stacklevel=2,
        skip_file_prefixes=(str(Path(__file__).parent),),
    )
