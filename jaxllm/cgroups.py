"""The limits that Linux's control groups put on this process's memory."""

import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

PROCESS = Path("/proc/self")
# By the type of a hierarchy's file system: its controller in /proc/self/cgroup, and its files with
# limits. Version 2 names no controller, and stalls a process that goes over memory.high.
VERSIONS = {
    "cgroup": ("memory", ["memory.limit_in_bytes"]),
    "cgroup2": ("", ["memory.max", "memory.high"]),
}


def memory_limits() -> Iterator[int]:
    """In bytes, of the process's own group and of each above it, since all of them apply."""
    groups: dict[str, PurePosixPath] = {}
    for line in _lines(PROCESS / "cgroup"):
        _, controllers, path = line.split(":", 2)
        groups |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    for line in _lines(PROCESS / "mountinfo"):
        _, _, _, root, mount, *_, kind, _, _ = line.split(" ")
        controller, names = VERSIONS.get(kind, (None, []))
        # A container may have mounted only a part of the hierarchy, from `root` down.
        if controller in groups and groups[controller].is_relative_to(root):
            own = groups[controller].relative_to(root)
            files = (Path(mount, group, name) for group in (own, *own.parents) for name in names)
            yield from (int(text) for file in files for text in _lines(file) if text != "max")


def _lines(path: Path) -> list[str]:
    text = path.read_bytes() if os.access(path, os.R_OK) else b""
    return list(map(os.fsdecode, text.splitlines()))
