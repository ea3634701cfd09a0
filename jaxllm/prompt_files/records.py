"""Finds an input file's format, and reads it a row at a time."""

import json
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from jaxllm.prompt_files import json_rows, tables
from jaxllm.prompt_files.fields import Record
from jaxllm.prompt_files.text import BLANK, Text, checked, open_text

HEAD = 2**16  # characters, from which the format is told
COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz")
TABLES = (".csv", ".tsv")


def read_records(
    path: Path,
    known: Sequence[str],
    encoding: str | None = None,
    plain_text: bool = True,
    warn: bool = True,
) -> Iterator[Record]:
    """Field names are spelt as in `known`. With `plain_text`, a .txt file has a prompt per line."""
    suffix = uncompressed(path).suffix.lower()
    with open_text(path, encoding) as text:
        text.put_back(head := text.at_least(HEAD))
        is_json = head.lstrip(BLANK).startswith(("{", "[")) and suffix not in TABLES
        if plain_text and suffix == ".txt":
            if warn:
                _warn_unless_plain(path, head, tables.find_header(text, known))
            yield from _lines(text)
        elif not is_json and (header := tables.find_header(text, known)):
            yield from tables.records(text, header, known)
        elif suffix in TABLES and text.skip(BLANK) not in ("{", "[", ""):
            raise ValueError(
                f"{path} has no header with a column named prompt, messages or token_ids in its "
                f"first {tables.HEADER_WITHIN} lines; add one, or rename a column"
            )
        else:
            yield from json_rows.records(text, known)


def uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSED_SUFFIXES else path


def _lines(text: Text) -> Iterator[Record]:
    while text.peek():
        number, line = text.line, text.rest_of_line().removesuffix("\n").lstrip("\ufeff")
        try:
            if checked(line).strip(BLANK):
                yield Record(number, {"prompt": line})
        except ValueError as error:
            yield Record(number, {}, str(error))


def _warn_unless_plain(path: Path, head: str, header: tables.Header | None) -> None:
    """Notepad adds .txt to a name, and a spreadsheet gives it to tab-separated text."""
    if head.lstrip(BLANK).startswith(("{", "[")) and any(
        json.dumps(name) in head.lower() for name in tables.PROMPT_COLUMNS
    ):
        kind, suffix = "JSON rows", ".jsonl"
    elif header and header.names[1:]:
        kind, suffix = "a table", ".csv"
    else:
        return
    warnings.warn(
        f"{path} looks like {kind}, but its name ends in .txt, so each line is taken as a "
        f"literal prompt. If that is not meant, make its name end in {suffix}.",
        stacklevel=2,
    )
