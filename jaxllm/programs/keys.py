"""The name under which a program is kept on disk. It covers all that the program depends on."""

import dataclasses
import enum
import functools
import hashlib
import importlib.metadata
import os
import platform
import types
from collections.abc import Iterator, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec, Sharding

import pallas_kernels
from pallas_kernels.backends import default_device

OURS = ("jaxllm", "pallas_kernels")
ROOTS = Path(__file__).parents[1], Path(pallas_kernels.__file__).parent
PACKAGES: tuple[str, ...] = ("jax", "jaxlib", "flax", "jax-triton", "triton")
PACKAGES += tuple(f"jax-cuda{n}-{part}" for n in (12, 13) for part in ("plugin", "pjrt"))
VARIABLES = ("XLA_FLAGS", "JAX_MOSAIC_GPU_", "NVIDIA_TF32_OVERRIDE")
PLAIN: tuple[type, ...] = (type(None), bool, int, float, Fraction, str, bytes, enum.Enum)
PLAIN += (np.dtype, np.generic, PartitionSpec)
RANDOM_KEYS = ("key<fry>", "key<rbg>", "key<urbg>")


class Foreign(Exception):
    """Something of a user's own, such as a function, whose meaning no name can cover."""


def source_digest() -> str:
    files = (path for root in ROOTS for path in sorted(root.rglob("*.py")))
    return hashlib.sha256(b"\0".join(path.read_bytes() for path in files)).hexdigest()


SOURCE = source_digest()  # as it was imported, since the files may be edited while this runs


def settings() -> tuple[Any, ...]:
    """Those of JAX that hold in this thread, and XLA's."""
    variables = sorted(
        (name, os.environ[name]) for name in os.environ if name.startswith(VARIABLES)
    )
    return repr(jax.config.values), current_mesh(), default_device(), *variables


def current_mesh() -> Mesh:
    with jax.core.eval_context():  # an engine may be called under `grad`
        return jax.sharding.get_mesh()


def name_of(key: Any) -> str | None:
    """None if the program must not be kept.

    Where JAX's own cache is on, that serves: what comes out of it cannot be stored again.
    """
    jax_keeps_it = jax.config.jax_compilation_cache_dir
    if jax_keeps_it or not jax.config.jax_enable_compilation_cache or jax.process_count() > 1:
        return None
    try:
        words = [SOURCE, *_versions(), *_words(key)]
    except Foreign:
        return None
    return hashlib.sha256("\0".join(words).encode()).hexdigest()


@functools.cache
def _versions() -> list[str]:
    found = (importlib.metadata.distributions(name=name) for name in PACKAGES)
    return [platform.python_version(), *(repr([one.version for one in all_]) for all_ in found)]


def _words(value: Any) -> Iterator[str]:
    """Spells a value out, so that equal spellings mean equal values in any process."""
    if isinstance(value, PLAIN) or _is_type_of_random_keys(value):
        yield repr(value)
    elif isinstance(value, type | types.FunctionType):
        plain = value in (tuple, list, dict, type(None))
        if not (plain or value.__module__.split(".")[0] in OURS) or "<" in value.__qualname__:
            raise Foreign
        yield f"{value.__module__}.{value.__qualname__}"
    else:
        parts = _parts(value)
        yield f"{len(parts)} parts"
        for part in parts:
            yield from _words(part)


def _is_type_of_random_keys(value: Any) -> bool:
    """Of one of JAX's own generators."""
    return getattr(value, "type", None) is jax.dtypes.prng_key and value.name in RANDOM_KEYS


def _parts(value: Any) -> list[Any]:
    if isinstance(value, tuple | list):
        return [type(value), *value]
    if isinstance(value, Mapping):
        return [dict, *value.items()]
    if dataclasses.is_dataclass(value):
        return [type(value), *(getattr(value, field.name) for field in dataclasses.fields(value))]
    if isinstance(value, jax.tree_util.PyTreeDef):
        return [value.node_data(), *value.children()]
    if isinstance(value, jax.Device):
        # Code for a CPU uses whatever instructions its host has.
        host = platform.node() if value.platform == "cpu" else None
        cores = getattr(value, "core_count", None)
        return [value.client.platform_version, value.device_kind, cores, value.id, host]
    if isinstance(value, Mesh | AbstractMesh):
        return [repr(value), *(value.devices.flat if isinstance(value, Mesh) else ())]
    if isinstance(value, NamedSharding):
        return [value.mesh, value.spec, value.memory_kind]
    if isinstance(value, Sharding) and value.num_devices == 1:
        return [*value.device_set, value.memory_kind]
    raise Foreign
