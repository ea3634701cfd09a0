"""Compiled programs on disk. A failure here costs only the time to compile again."""

import contextlib
import hashlib
import importlib
import io
import os
import pickle
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
from jax.experimental import serialize_executable
from jax.stages import Compiled

from jaxllm import files
from pallas_kernels.backends import default_device

MOST_BYTES = 4 * 2**30  # beyond which the least recently used programs go
KERNEL_MODULES = ("jax.experimental.mosaic.gpu", "jax_triton")  # they register what programs call
DIGEST_BYTES = hashlib.sha256().digest_size


def folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxllm" / "programs"


def has(name: str) -> bool:
    return os.access(folder() / name, os.R_OK)


def load(name: str, in_tree: jax.tree_util.PyTreeDef) -> Compiled | None:
    """None if the file is missing or damaged. `save` then replaces it."""
    with _costs_only_time(), contextlib.suppress(FileNotFoundError), _private_folder() as inside:
        with contextlib.suppress(OSError):  # the disk may be read-only
            os.utime(name, dir_fd=inside)
        with os.fdopen(os.open(name, os.O_RDONLY, dir_fd=inside), "rb") as file:
            digest, pickled = file.read(DIGEST_BYTES), file.read()
        if hashlib.sha256(pickled).digest() == digest:
            modules, devices, out_tree, program = _Unpickler(io.BytesIO(pickled)).load()
            for module in modules:
                importlib.import_module(module)
            return serialize_executable.deserialize_and_load(
                program, in_tree, out_tree, devices[0].client, devices
            )
    return None


def save(name: str, compiled: Compiled) -> None:
    with _costs_only_time():
        program, _, out_tree = serialize_executable.serialize(compiled)
        modules = [module for module in KERNEL_MODULES if module in sys.modules]
        devices = compiled.runtime_executable().local_devices()  # type: ignore[union-attr]
        _Pickler(pickled := io.BytesIO()).dump((modules, devices, out_tree, program))
        folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        with _private_folder(), files.replacing(folder() / name) as partial:
            partial.write_bytes(hashlib.sha256(pickled.getbuffer()).digest() + pickled.getvalue())
        with contextlib.suppress(FileNotFoundError):  # another process is pruning too
            _prune()


def _prune() -> None:
    total = 0
    for path in sorted(folder().iterdir(), key=lambda path: -path.stat().st_mtime):
        if (total := total + path.stat().st_size) > MOST_BYTES:
            path.unlink()


@contextlib.contextmanager
def _private_folder() -> Iterator[int]:
    """Loading a pickle runs its code. Files are opened through the folder that was checked."""
    inside = os.open(folder(), os.O_RDONLY)
    try:
        status = os.fstat(inside)
        if status.st_mode & 0o022 or status.st_uid != os.getuid():
            raise PermissionError("others can write to that folder")
        yield inside
    finally:
        os.close(inside)


@contextlib.contextmanager
def _costs_only_time() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        reason = getattr(error.__cause__ or error, "strerror", None) or error
        warnings.warn(
            f"Compiled programs are not kept in the cache folder: {reason}. Set XDG_CACHE_HOME to "
            "another folder, or JAX_ENABLE_COMPILATION_CACHE=false to keep none.",
            stacklevel=1,
        )


class _Pickler(pickle.Pickler):
    """A device belongs to its process, so only its id is stored."""

    def persistent_id(self, value: Any) -> int | None:
        return value.id if isinstance(value, jax.Device) else None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, id_: int) -> jax.Device:
        return next(d for d in jax.devices(default_device().platform) if d.id == id_)
