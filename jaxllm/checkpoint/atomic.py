"""Writes a folder beside its destination, and moves it into place when it is complete."""

import contextlib
import ctypes
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from jaxllm import arguments, memory
from jaxllm.checkpoint.folder import ADAPTER, CONFIGS, GENERATION
from jaxllm.checkpoint.source import Source
from jaxllm.files import sole_writer
from jaxllm.text import tokenizer

# What a save writes beside the tokenizer, and so all that overwriting may remove.
OURS = (
    *CONFIGS,
    GENERATION,
    *(
        f"{stem}{end}"
        for stem in ("model", "weights")
        for end in (".safetensors*", "-*.safetensors")
    ),
)


def check_target(folder: Source, overwrite: bool, adapter: bool = False) -> Path:
    if not isinstance(folder, str | os.PathLike) or folder == "":
        raise arguments.WrongType(f"the destination must be a folder's path, not {folder!r}")
    target = Path(folder).expanduser().resolve()
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(f"{folder} is a file; give a folder to write")
    if target.is_dir() and (target.is_mount() or target == Path.cwd()):
        raise OSError(f"{folder} cannot be replaced as a whole; give a new folder inside it")
    if target.exists() and any(target.iterdir()):
        if not ((target / ADAPTER).exists() if adapter else _holds_checkpoint(target)):
            kind = "adapter" if adapter else "checkpoint"
            raise FileExistsError(f"{folder} is not empty and holds no {kind}; give a new folder")
        if not overwrite:
            raise FileExistsError(
                f"{folder} exists and is not empty; to replace it pass overwrite=True (--overwrite)"
            )
    return target


@contextlib.contextmanager
def staged(folder: Source, overwrite: bool, size: int, adapter: bool = False) -> Iterator[Path]:
    """Yields an empty folder that becomes `folder` if the block succeeds.

    Files of the old folder that are no part of a checkpoint, such as a README, are kept.
    """
    target = check_target(folder, overwrite, adapter)
    target.parent.mkdir(parents=True, exist_ok=True)
    staging, old = (target.with_name(f".{target.name}.{end}") for end in ("partial", "old"))
    with sole_writer(target):
        if old.exists() and not target.exists():  # a save was killed between its two renames
            old.rename(target)
        _remove(staging, old)
        check_target(folder, overwrite, adapter)
        if size > (free := shutil.disk_usage(target.parent).free):
            raise OSError(
                f"the checkpoint takes {memory.gibibytes(size)}, and the disk of {target.parent} "
                f"has {memory.gibibytes(free)} free"
            )
        try:
            staging.mkdir()
            yield staging
            for path in (*staging.rglob("*"), staging):
                _flush(path)
            _replace(staging, target, old, adapter)
            _flush(target.parent)
        finally:
            _remove(staging)
        _remove(old)


def _holds_checkpoint(folder: Path) -> bool:
    hf_config, manifest = (folder / name for name in CONFIGS)
    return manifest.exists() or (hf_config.is_file() and b'"model_type"' in hf_config.read_bytes())


def _link(source: str, target: str) -> None:
    """A hard link costs no space, and a file that is open for writing stays the same file."""
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _matches(path: Path, pattern: str) -> bool:
    return len(path.parts) == pattern.count("/") + 1 and path.match(pattern)


def _replace(staging: Path, target: Path, old: Path, adapter: bool) -> None:
    if not target.exists():
        staging.rename(target)
        return

    # A lone tokenizer.model is kept unless a tokenizer replaces it, since `load` may not read it.
    written = [path.name for path in staging.iterdir() if path.is_file()]
    replaced = tokenizer.readable(written) or (target / "tokenizer.json").exists()
    patterns = written if adapter else [*OURS, *written, *(tokenizer.FILES if replaced else ())]

    def ours(folder: str, names: list[str]) -> list[str]:
        inside = Path(folder).relative_to(target)
        return [n for n in names if any(_matches(inside / n, pattern) for pattern in patterns)]

    shutil.copytree(
        target, staging, symlinks=True, ignore=ours, copy_function=_link, dirs_exist_ok=True
    )
    if not _exchange(staging, target):
        target.rename(old)
        try:
            staging.rename(target)
        except BaseException:
            old.rename(target)
            raise


def _exchange(a: Path, b: Path) -> bool:
    """Swaps two folders in one step, where the system can: Linux and macOS, on most disks."""
    if os.name != "posix":
        return False
    libc, here, swap = ctypes.CDLL(None), -100, 2  # AT_FDCWD; RENAME_EXCHANGE and RENAME_SWAP
    if hasattr(libc, "renameat2"):
        return libc.renameat2(here, bytes(a), here, bytes(b), swap) == 0
    return hasattr(libc, "renamex_np") and libc.renamex_np(bytes(a), bytes(b), swap) == 0


def _flush(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _remove(*folders: Path) -> None:
    for folder in folders:
        shutil.rmtree(folder, ignore_errors=True)
