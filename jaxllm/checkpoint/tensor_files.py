"""Tensors in safetensors files: one file, or several that an index lists."""

import contextlib
import functools
import json
import math
import struct
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy
from jax.typing import DTypeLike

from jaxllm.checkpoint.folder import Folder

SHARD_BYTES = 2**30
AT_ONCE = 4  # matrices that are loaded side by side, and so held by the host
READ_BYTES, READERS = 2**23, 4  # in one read, and the threads that read a tensor
TYPES = {"BF16": jnp.bfloat16, "F16": jnp.float16, "F32": jnp.float32}
QUANTIZED_TYPES = TYPES | {"F8_E4M3": jnp.float8_e4m3fn, "U8": jnp.uint8, "U16": jnp.uint16}
QUANTIZED_TYPES |= {"I8": jnp.int8, "I32": jnp.int32, "I64": jnp.int64}
MISMATCH = "check that the configuration and the weights belong together"


class Tensor(NamedTuple):
    """A tensor that is read only when it is needed."""

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]

    @staticmethod
    def of(array: np.ndarray) -> "Tensor":
        return Tensor(array.shape, array.dtype, lambda: array)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def map(
        self,
        function: Callable[[np.ndarray], np.ndarray],
        shape: tuple[int, ...],
        dtype: DTypeLike | None = None,
    ) -> "Tensor":
        """`shape` and `dtype` are those of the function's result."""
        dtype = self.dtype if dtype is None else jnp.dtype(dtype)
        return Tensor(shape, dtype, lambda: function(self.read()))

    def astype(self, dtype: np.dtype, name: str) -> "Tensor":
        def read() -> np.ndarray:
            stored = self.read()
            with np.errstate(over="ignore"):
                cast = stored.astype(dtype, copy=False)
            narrows = dtype == np.float16 and stored.dtype != dtype
            if narrows and np.isinf(cast).sum() > np.isinf(stored).sum():
                raise ValueError(f"{name} has values too large for float16; use bfloat16")
            return cast

        return Tensor(self.shape, dtype, read)


def exist(folder: Folder, stem: str) -> bool:
    return folder.has(f"{stem}.safetensors") or folder.has(f"{stem}.safetensors.index.json")


def read(
    folder: Folder, stem: str, ignored: Callable[[str], bool], types: Mapping[str, Any] = TYPES
) -> dict[str, Tensor]:
    """Reads and checks the headers alone.

    A single file wins over an index, as in transformers, which leaves an old index behind when it
    saves. Otherwise the index decides which files and tensors count.
    """
    index, single = f"{stem}.safetensors.index.json", f"{stem}.safetensors"
    if folder.has(single):
        return _header(folder, single, lambda name: not ignored(name), types)
    homes = folder.json(index).get("weight_map")
    if not isinstance(homes, dict):
        raise ValueError(f"{index} in {folder.label} has no weight_map")
    for file in homes.values():
        if not _inside(file):
            raise ValueError(f"{index} names {file!r}, which is no safetensors file in its folder")
    wanted = {name: file for name, file in homes.items() if not ignored(name)}
    tensors: dict[str, Tensor] = {}
    for file in sorted(set(wanted.values())):
        names = {name for name, home in wanted.items() if home == file}
        tensors |= _header(folder, file, names.__contains__, types)
    for name in wanted.keys() - tensors.keys():
        raise ValueError(f"{index} puts {name} in {wanted[name]}, which lacks it; download again")
    return tensors


def write(
    folder: Path,
    stem: str,
    tensors: Mapping[str, Tensor],
    advance: Callable[[float], None],
    shard_bytes: int | None = None,
) -> None:
    """Holds one shard in memory at a time. A tensor larger than a shard gets a file to itself."""
    shards: list[list[str]] = []
    room = 0
    for name, tensor in tensors.items():
        if tensor.nbytes > room:
            shards.append([])
            room = shard_bytes or SHARD_BYTES
        shards[-1].append(name)
        room -= tensor.nbytes

    homes: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        part = f"-{number:05}-of-{len(shards):05}" if len(shards) > 1 else ""
        path = folder / f"{stem}{part}.safetensors"
        arrays = {}
        for name in names:
            # safetensors writes an array's memory as it lies, whatever the strides.
            arrays[name] = np.ascontiguousarray(tensors[name].read())
            advance(tensors[name].nbytes)
        path.touch()
        mode = path.stat().st_mode  # it would make a file that only its owner can read
        try:
            safetensors.numpy.save_file(arrays, path, metadata={"format": "pt"})
        except safetensors.SafetensorError as error:
            raise OSError(f"could not write {path.name}: {error}") from None
        path.chmod(mode)
        homes |= dict.fromkeys(names, path.name)
    if len(shards) > 1:
        size = sum(tensor.nbytes for tensor in tensors.values())
        index = {"metadata": {"total_size": size}, "weight_map": homes}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2))


def _header(
    folder: Folder, file_name: str, wanted: Callable[[str], bool], types: Mapping[str, Any]
) -> dict[str, Tensor]:
    path, remedy = folder.path(file_name), folder.remedy(file_name)

    tensors = {}
    with _open(path, remedy) as file:  # which checks the header against the file
        offsets = _offsets(path)
        for name in filter(wanted, file.keys()):
            entry = file.get_slice(name)
            if (stored := entry.get_dtype()) not in types:
                raise ValueError(
                    f"{name} in {path} is stored as {stored}, and jaxllm reads {', '.join(types)}; "
                    "a quantised checkpoint needs a supported quantization_config in config.json"
                )
            shape, dtype = tuple(entry.get_shape()), jnp.dtype(types[stored])
            read = functools.partial(_read, path, offsets[name], shape, dtype, remedy)
            tensors[name] = Tensor(shape, dtype, read)
    return tensors


def _offsets(path: Path) -> dict[str, int]:
    """Where each tensor starts in the file."""
    with path.open("rb") as file:
        (size,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(size))
    header.pop("__metadata__", None)
    return {name: 8 + size + entry["data_offsets"][0] for name, entry in header.items()}


def _read(
    path: Path, offset: int, shape: tuple[int, ...], dtype: np.dtype, remedy: str
) -> np.ndarray:
    """safetensors would read it in one thread, and cannot read fp8 into NumPy."""
    data = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)

    def fill(start: int) -> None:
        with path.open("rb") as file:
            file.seek(offset + start)
            if file.readinto(part := data[start : start + READ_BYTES].data) < len(part):
                raise ValueError(f"{path} is truncated; {remedy}")

    with ThreadPoolExecutor(READERS) as threads:
        list(threads.map(fill, range(0, len(data), READ_BYTES)))
    return data.view(dtype).reshape(shape)


@contextlib.contextmanager
def _open(path: Path, remedy: str) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is truncated or damaged ({error}); {remedy}") from None


def _inside(file: object) -> bool:
    if not isinstance(file, str) or not file.endswith(".safetensors"):
        return False
    paths = (PurePosixPath(file), PureWindowsPath(file))
    return not any(path.anchor or ".." in path.parts for path in paths)


def check_shapes(
    tensors: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]], label: str
) -> None:
    """The files must hold just the tensors that the configuration describes."""

    def listed(names: list[str]) -> str:
        return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")

    if missing := [name for name in shapes if name not in tensors]:
        raise ValueError(f"{label} lacks {listed(missing)}; {MISMATCH}")
    if extra := [name for name in tensors if name not in shapes]:
        raise ValueError(f"{label} has {listed(extra)}, which the model would not use; {MISMATCH}")
    for name, shape in shapes.items():
        check_tensor(name, tensors[name], shape, None, label)


def check_tensor(
    name: str,
    tensor: Tensor | None,
    shape: tuple[int, ...],
    types: Collection[str] | None,
    label: str,
) -> Tensor:
    if tensor is None:
        raise ValueError(f"{label} lacks {name}; {MISMATCH}")
    if tensor.shape != shape:
        raise ValueError(f"{name} in {label} has shape {tensor.shape}, not {shape}; {MISMATCH}")
    if types is not None and tensor.dtype.name not in types:
        raise ValueError(
            f"the dtype of {name} in {label} must be {' or '.join(types)}, not {tensor.dtype}"
        )
    return tensor
