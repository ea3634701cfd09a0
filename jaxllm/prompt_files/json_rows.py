"""JSON Lines, a JSON array, or objects that are spread over lines, a value at a time.

`json` decides where a value ends, so a valid file is never misread. A broken row of JSON Lines
ends with its line. Any other has no end that can be told, so nothing after it is read.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from jaxllm import arguments
from jaxllm.prompt_files.fields import Record, named, unique
from jaxllm.prompt_files.text import BLANK, MAX_CHARACTERS, Text, checked

MAX_DEPTH = 32
SPACE = BLANK.replace("\n", "")


def records(text: Text, known: Sequence[str]) -> Iterator[Record]:
    if _opens_an_array(text):
        text.drop_character()
        while (ahead := text.skip(BLANK + ",")) not in ("]", ""):
            line, (row, valid) = text.line, _next_value(text)
            yield _record(line, row, known, is_last=not valid)
            if not valid:
                return
        if not ahead:
            yield Record(text.line, {}, "the file ends before its array does, so it was cut short")
        text.drop_character()
    while text.skip(BLANK):
        line, (row, valid) = text.line, _next_value(text)
        if not valid and _spans_lines(row):
            yield _record(line, row, known, is_last=True)
            return
        if not valid:
            row = text.rest_of_line()
        elif text.skip(SPACE + ",") not in ("\n", "") and "\n" not in row:
            row += text.rest_of_line()  # a line of JSON Lines holds one value
        yield _record(line, row, known)


def _opens_an_array(text: Text) -> bool:
    """A first line of `[...]` that other lines follow is a bad row of JSON Lines."""
    if text.skip(BLANK) != "[":
        return False
    head = text.at_least(MAX_CHARACTERS)
    text.put_back(head)
    first, _, rest = head.partition("\n")
    whole_line = first.rstrip(BLANK).endswith("]") and rest.lstrip(BLANK).startswith(("{", "["))
    return not whole_line and head[1:].lstrip(BLANK).startswith(("{", "]", '"'))


def _next_value(text: Text) -> tuple[str, bool]:
    """Takes the value that comes next. If that is not valid, it takes nothing, and returns the text
    up to the end of the line with the fault."""
    taken, end = "", 0
    while len(taken) <= MAX_CHARACTERS and (more := text.at_least(len(taken) or 1)):
        taken += more
        try:
            end = json.JSONDecoder().raw_decode(taken)[1]
        except json.JSONDecodeError as error:
            # No token spans a newline, so more text cannot mend a fault on a whole line.
            if end := taken.find("\n", error.pos) + 1:
                break
        except (ValueError, RecursionError):
            break
        else:
            text.put_back(taken[end:])
            return taken[:end], True
    text.put_back(taken)
    return taken[: end or None], False


def _spans_lines(broken: str) -> bool:
    """A line of JSON Lines that was cut short is followed by the next row's brace."""
    later = [line for line in broken.split("\n")[1:] if line.strip(BLANK)]
    return bool(later) and not later[0].lstrip("\ufeff").startswith("{")


def _record(line: int, row: str, known: Sequence[str], is_last: bool = False) -> Record:
    try:
        return Record(line, named(_parse(line, checked(row.rstrip("\n"))).items(), known))
    except ValueError as error:
        lost = ", and its end cannot be told, so the rest of the file was not read"
        return Record(line, {}, f"{error}{lost if is_last else ''}")


def _parse(line: int, row: str) -> dict[str, Any]:
    too_deep = ValueError(f"the row is nested more than {MAX_DEPTH} levels deep")
    try:
        value = json.loads(row, object_pairs_hook=unique)
    except RecursionError:
        raise too_deep from None
    except json.JSONDecodeError as error:
        hint = "" if "{" in row or "[" in row else "; plain prompts belong in a .txt file"
        if row.startswith(("#", "//", "```")):
            hint = "; JSON has no comments or code fences, so remove the line"
        where = f"at character {error.colno}"
        if error.lineno > 1:
            where += f" of line {line + error.lineno - 1}"
        raise ValueError(f"the row is not valid JSON ({error.msg}, {where}){hint}") from None
    level = [value]
    for _ in range(MAX_DEPTH):
        inside = (
            item.values() if isinstance(item, dict) else item
            for item in level
            if isinstance(item, dict | list)
        )
        level = [item for items in inside for item in items]
    if level:
        raise too_deep
    if not isinstance(value, dict):
        raise ValueError(
            f'a row is an object such as {{"prompt": "..."}}, not {arguments.brief(value)}'
        )
    return value
