"""CSV and TSV with a header, as spreadsheets and data frames save them."""

import ast
import contextlib
import csv
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from jaxllm.prompt_files.fields import Record, named, spelling
from jaxllm.prompt_files.text import BLANK, MAX_CHARACTERS, Text, checked
from jaxllm.sampling import checks
from jaxllm.sampling.options import OPTIONS

SEPARATORS = ",;\t|"
ONE_COLUMN = "\x1f"  # a separator that no text holds
EMPTY = BLANK + SEPARATORS  # all that an empty row holds
HEADER_WITHIN = 20  # lines
PROMPT_COLUMNS = {"prompt", "messages", "token_ids", "input_context"}
TEXT_COLUMNS = {"prompt", "input_context", "input_query", "task"}
TEXT_COLUMNS |= {name for name, option in OPTIONS.items() if option.check is checks.text}
TEXT_OR_LIST_COLUMNS = {"stop", "outputs"}
COUNTS = {name for name, option in OPTIONS.items() if option.kind is int and not option.repeated}
FLAGS = {"true": True, "yes": True, "false": False, "no": False}
STRING = r"""(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")"""
SPACED_STRINGS = re.compile(rf"\[{STRING}(?:\s+{STRING})+\]")  # which Python would join into one


class Header(NamedTuple):
    names: list[str]
    separator: str
    num_lines: int  # with any title above it
    spaced: bool  # whether a space follows each separator


def find_header(text: Text, known: Sequence[str]) -> Header | None:
    """The first line that names a prompt's column. The lines above it are a title."""
    lines = [text.piece() for _ in range(HEADER_WITHIN)]
    text.put_back("".join(lines))
    headers = [_as_header(line, n, known) for n, line in enumerate(lines, 1) if line.strip(EMPTY)]
    for header, below in itertools.pairwise([*headers, None]):
        # A title may be the one word Prompt or Messages.
        is_title = below and any(below.names[1:]) and {*below.names} <= {*known, ""}
        if header and not (is_title and sum(map(bool, header.names)) == 1):
            return header
    return None


def _as_header(line: str, number: int, known: Sequence[str]) -> Header | None:
    """The line, split at the separator that gives most known names."""
    found = []
    for separator in SEPARATORS:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        if PROMPT_COLUMNS.intersection(names := _names(cells, known)):
            spaced = all(cell.startswith(" ") for cell in line.split(separator)[1:])
            header = Header(names, separator, number, spaced)
            found.append(header if names[1:] else Header(names, ONE_COLUMN, number, False))
    return max(found, key=lambda header: sum(n in known for n in header.names), default=None)


def records(text: Text, header: Header, known: Sequence[str]) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_CHARACTERS))
    header_line = [text.piece() for _ in range(header.num_lines)][-1].strip(BLANK)
    # Joined files repeat their header. In a lone column of text, that line may as well be a row,
    # and only a byte order mark shows it to begin a file.
    may_be_a_row = header.names[0] in TEXT_COLUMNS and not any(header.names[1:])
    while ahead := text.peek():
        line, cells = text.line, []
        is_row = may_be_a_row and not ahead.startswith("\ufeff")
        repeats_header = ahead.strip(BLANK) == header_line and not is_row
        try:
            cells = _next_cells(text, header)
            if "".join(cells).strip(BLANK) and not repeats_header:
                yield Record(line, named(_fields(cells, header, known), known))
        except ValueError as error:
            cell = dict(zip(header.names, cells, strict=False)).get("id", "")
            yield Record(line, {"id": _value("id", cell)} if cell.strip(BLANK) else {}, str(error))


def _names(cells: list[str], known: Sequence[str]) -> list[str]:
    return [spelling(cell.strip(BLANK + '"'), known) for cell in cells]


def _next_cells(text: Text, header: Header) -> list[str]:
    """A quote that is not closed costs its own line, and the lines after it are read again."""
    taken: list[str] = []

    def lines() -> Iterator[str]:
        size = 0
        while size <= MAX_CHARACTERS and (line := text.rest_of_line()):
            taken.append(line)
            size += len(line)
            yield line

    dialect: Any = {"delimiter": header.separator, "skipinitialspace": header.spaced}
    try:
        cells = next(csv.reader(lines(), **dialect, strict=True))
    except csv.Error:
        text.put_back("".join(taken[1:]))
        checked("".join(taken))
        raise ValueError(
            "the row's quotes do not match; a cell that begins with a quote must end with one, "
            "and any quote inside it must be doubled"
        ) from None
    checked("".join(taken).rstrip("\n"))
    return cells


def _fields(cells: list[str], header: Header, known: Sequence[str]) -> Iterator[tuple[str, Any]]:
    for index, cell in enumerate(cells):
        name = header.names[index] if index < len(header.names) else ""
        empty = not (cell if name == "stop" else cell.strip(BLANK))  # a newline is a stop string
        if empty or (index, name) == (0, ""):  # a data frame's index has no name
            continue
        if not name:
            raise ValueError(
                f"cell {index + 1} has no name in the header; if {header.separator!r} is part of "
                "a text, put that text in quotes"
            )
        yield name, _value(name, cell) if name in known and name not in TEXT_COLUMNS else cell


def _value(name: str, cell: str) -> Any:
    """What a cell would be in JSON. One that makes no sense stays text, for the field's check."""
    text = cell.strip(BLANK)
    if name == "id":
        whole = re.fullmatch(r"(0|[1-9][0-9]{0,14})(\.0)?", text)  # a data frame may write 7.0
        return int(whole[1]) if whole else text
    if text.startswith(("[", "{")):
        if SPACED_STRINGS.fullmatch(text):
            raise ValueError(
                f"{name} lists strings without commas, as NumPy prints an array; write it as "
                'JSON, as in ["a", "b"]'
            )
        for parse in (json.loads, ast.literal_eval):  # a data frame writes Python's spelling
            with contextlib.suppress(ValueError, SyntaxError, RecursionError, TypeError):
                return json.loads(json.dumps(parse(text)))
    if name in TEXT_OR_LIST_COLUMNS:
        return cell
    if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", text) and (name in COUNTS or "," in text):
        raise ValueError(
            f"{name} is {text}, whose separator may mark decimals or thousands; write it without"
        )
    for number in (int, float):
        with contextlib.suppress(ValueError):
            return number(text.replace(",", "."))
    return FLAGS.get(text.lower(), text)
