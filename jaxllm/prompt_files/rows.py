"""The rows of a batch job's input."""

import contextlib
import dataclasses
import json
import sqlite3
import unicodedata
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxllm import arguments
from jaxllm.prompt_files import other_formats
from jaxllm.prompt_files.fields import Record, unique
from jaxllm.prompt_files.records import read_records
from jaxllm.sampling.options import FIELDS

PROMPT_FIELDS = ("prompt", "messages", "token_ids")
ROLES = ("system", "user", "assistant", "tool")
KNOWN = ("id", *PROMPT_FIELDS, *FIELDS)
# Data sets have columns of these names, which are not meant to constrain the text.
AMBIGUOUS = ("choices", "regex", "grammar")


@dataclasses.dataclass
class Row:
    """A prompt with its sampling options, or the reason why there is none."""

    id: str | int | None
    line: int
    prompt: Any = None
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    error: str | None = None
    index: int = 0  # among the rows


class Rows:
    """A file's rows, each with an id that no other row has. They can be iterated once.

    A row without an id gets its index among the rows. If another row names that number as its own
    id, it gets "row-N" instead. So the file is first read for its ids, unless it is a pipe.
    """

    def __init__(
        self, path: Path, ignore_unknown: bool = False, encoding: str | None = None
    ) -> None:
        self._ignore_unknown = ignore_unknown
        self._records = read_records(path, KNOWN, encoding)
        self._ids, self._any_named = _Ids(), False
        self.count: int | None = None
        if not (path.is_fifo() or path.is_char_device() or path.is_socket()):
            self.count = 0
            for record in read_records(path, KNOWN, encoding, warn=False):
                with contextlib.suppress(arguments.WrongType):
                    if (named := _named_id(record)) is not None:
                        self._ids.claim(named, self.count, record.line)
                self.count += 1

    def __iter__(self) -> Iterator[Row]:
        with contextlib.closing(self._ids):
            for index, record in enumerate(self._records):
                row = Row(None, record.line, error=record.error, index=index)
                try:
                    self._name(row, record)
                    if row.error is None:
                        self._fill(row, record.fields)
                except (arguments.WrongType, ValueError) as error:
                    row.error = str(error)
                if row.id is None and not (row.error and self._any_named):
                    row.id = self._free_id(row)
                yield row

    def _name(self, row: Row, record: Record) -> None:
        if (named := _named_id(record)) is not None:
            self._any_named = True
            if line := self._ids.claim(named, row.index, row.line):
                raise ValueError(f"the id {arguments.brief(named)} is already that of line {line}")
            row.id = named

    def _fill(self, row: Row, fields: dict[str, Any]) -> None:
        if _is_openai(fields):
            fields = other_formats.from_openai(fields)
        if not fields.keys() & PROMPT_FIELDS:
            other_formats.explain_training_row(fields)
        if not self._ignore_unknown:
            try:
                arguments.known("field", fields, KNOWN)
            except TypeError as error:
                raise arguments.WrongType(f"{error} (--ignore-unknown skips such fields)") from None
        elif skipped := [name for name in AMBIGUOUS if name in fields]:
            fields = {name: value for name, value in fields.items() if name not in skipped}
            message = f"--ignore-unknown skips {' and '.join(skipped)}, so it constrains no text"
            warnings.warn(message, stacklevel=1)
        row.prompt = prompt_of(fields)
        row.options = {name: _whole(fields[name]) for name in FIELDS if name in fields}
        # This comes last, so that `--resume` still knows such a row if version 0.1 ran it.
        other_formats.explain_training_chat(row.prompt)

    def _free_id(self, row: Row) -> str | int:
        found: str | int = row.index
        while self._ids.claim(found, row.index, row.line):
            found = f"row-{found}"
        return found


class _Ids:
    """Which row has each id, in a temporary database on disk so that memory stays flat."""

    def __init__(self) -> None:
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.execute("CREATE TABLE ids (id TEXT PRIMARY KEY, row, line) WITHOUT ROWID")

    def claim(self, value: str | int, index: int, line: int) -> int | None:
        """Gives the id to this row, or returns the line of another row that has it."""
        key = json.dumps(value)
        try:
            self._db.execute("INSERT OR IGNORE INTO ids VALUES (?, ?, ?)", [key, index, line])
        except sqlite3.OperationalError as error:
            raise OSError(
                f"the rows' ids could not be kept in a temporary file ({error}); make room, or "
                "set TMPDIR to another folder, and go on with --resume"
            ) from None
        owner = self._db.execute("SELECT row, line FROM ids WHERE id = ?", [key]).fetchone()
        return None if owner[0] == index else owner[1]

    def close(self) -> None:
        self._db.close()


def _is_openai(fields: dict[str, Any]) -> bool:
    return isinstance(fields.get("body"), dict) and not fields.keys() & PROMPT_FIELDS


def _named_id(record: Record) -> str | int | None:
    fields = record.fields
    value = _whole(fields.get("id", fields.get("custom_id") if _is_openai(fields) else None))
    if isinstance(value, bool) or not isinstance(value, str | int | None):
        raise arguments.WrongType(
            f"id must be a string or an integer, not {arguments.brief(value)}"
        )
    return value


def prompt_of(fields: dict[str, Any]) -> Any:
    given = [name for name in PROMPT_FIELDS if name in fields]
    if len(given) != 1:
        other_formats.explain_training_row(fields)
        found = f"this one has {' and '.join(given)}" if given else "here all are missing or empty"
        raise ValueError(f"a row needs exactly one of prompt, messages and token_ids, but {found}")
    field, value = given[0], fields[given[0]]
    if field == "prompt":
        if not isinstance(value, str):
            raise arguments.WrongType(f"prompt must be a string, not {arguments.brief(value)}")
        return value
    kind, items = (dict, "objects") if field == "messages" else (int, "integers")
    if not isinstance(value, list) or not all(type(_whole(item)) is kind for item in value):
        raise arguments.WrongType(
            f"{field} must be a list of {items}, not {arguments.brief(value)}"
        )
    return list(map(_message if field == "messages" else _whole, value))


def _message(value: dict[str, Any]) -> dict[str, Any]:
    """A template would pass `User` to the model as it stands, so common roles are tidied."""
    message = unique((name.strip().lower(), item) for name, item in value.items())
    role = unicodedata.normalize("NFKC", str(message.get("role"))).strip(" .:").lower()
    return message | {"role": role} if role in ROLES else message


def _whole(value: Any) -> Any:
    """Data frames write a column of integers with gaps as floats."""
    return int(value) if isinstance(value, float) and value.is_integer() else value
