"""A batch job's output: one JSON line per input row, in the input's order.

The order is what makes resuming cheap. The whole lines of the file are the rows that are done,
and a last line without its newline is one that a kill has torn.
"""

import contextlib
import errno
import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from jaxllm.entrypoints.batch.digests import Digests
from jaxllm.files import sole_writer
from jaxllm.prompt_files.rows import Row

SECONDS_BETWEEN_SYNCS = 5
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# Valid inside a JSON string, but some readers of lines would split there.
_LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class Output:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.rows = self.errors = 0
        self._path, self._file = path, file
        self._kept: int | None = 0  # bytes; the rest goes when the first new row is written
        self._synced = time.monotonic()

    def skip_done(self, rows: Iterator[Row], digests: Digests) -> None:
        """Consumes the input rows whose results are already here, and checks that they match."""
        self._file.seek(0)
        kept = 0
        for line in self._file:
            torn = not line.endswith(b"\n")
            if torn and b'{"id": '.startswith(line[:7].rstrip(b"\0")):
                break
            if torn or (done := _result(line)) is None:
                raise self._foreign("is not a result of jaxllm batch")
            row = next(rows, None)
            if row is None:
                raise self._foreign("has no row in the input")
            if not digests.fits(done, row):
                why = f", which is an error: {row.error}" if row.error else ""
                raise self._foreign(f"is not the result of line {row.line} of the input{why}")
            self._count(done)
            kept += len(line)
        self._kept = kept

    def write(self, result: dict[str, Any]) -> None:
        self.trim()
        line = json.dumps(result, ensure_ascii=False).translate(_LINE_BREAKS) + "\n"
        self._file.write(line.encode(errors="backslashreplace"))
        self._file.flush()
        self._count(result)
        if time.monotonic() - self._synced > SECONDS_BETWEEN_SYNCS:
            self.sync()

    def trim(self) -> None:
        """Drops a torn line, or the contents that are being overwritten."""
        if self._kept is not None:
            self._file.truncate(self._kept)
            self._kept = None

    def sync(self) -> None:
        os.fsync(self._file.fileno())
        self._synced = time.monotonic()

    def _count(self, result: dict[str, Any]) -> None:
        self.rows += 1
        self.errors += "error" in result

    def _foreign(self, problem: str) -> ValueError:
        return ValueError(
            f"cannot resume: line {self.rows + 1} of {self._path} {problem}. "
            "Resume with the same input, model, sampling flags and policy, or pass --overwrite"
        )


@contextlib.contextmanager
def open_output(path: Path, *, may_exist: bool) -> Iterator[Output]:
    """Nothing in the file changes until a row is written. Only one job can hold it."""
    existed = path.exists()
    if existed and not path.is_file():
        raise OSError(f"{path} is not a plain file; give a file to write")
    if existed and not may_exist:
        raise FileExistsError(f"{path} exists; pass --resume to continue it, or --overwrite")
    path.parent.mkdir(parents=True, exist_ok=True)
    with _explaining_a_full_disk(path), sole_writer(path, "job"), path.open("a+b") as file:
        output = Output(path, file)
        try:
            yield output
        except BaseException:
            if not existed and not output.rows:
                path.unlink()
            raise
        output.trim()
        output.sync()


@contextlib.contextmanager
def _explaining_a_full_disk(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise OSError(
            f"could not write {path}: {error.strerror}. Its whole lines are kept; make room, and "
            "run the same command with --resume"
        ) from None


def _result(line: bytes) -> dict[str, Any] | None:
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(line)
        if isinstance(value, dict) and "id" in value and value.keys() & {"finish_reason", "error"}:
            return value
    return None
