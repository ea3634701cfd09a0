"""Measures a regex, or the right side of a rule. Whether its syntax is right is not our concern."""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxllm.grammars.limits import checked_work

OPERATOR = r"(?P<bracket>[()|]) | (?P<repeat>[?*+]|\{(?=[\d,\s]*\})\s*(?P<least>\d{0,10})[^}]*\})"
REGEX_TOKEN = re.compile(
    r"""(?P<set>\[\^?\]?(?:\\.|[^\]\\])*\]? | \\[wWdDsS] | \\[pP](?:\{[^{}]*\}|.))
    | \\[xuU]\{[^{}]*\} | \\. | (?P<open>\(\?(?:P?<\w+>|[a-zA-Z-]*:?)) | """
    + OPERATOR
    + " | .",
    re.VERBOSE | re.DOTALL,
)
IGNORES_CASE = re.compile(r"\(\?[a-zA-Z]*i")
WIDE_SET = re.compile(r"\\[pPwWDSxuU]|[^\x00-\x7f]")


class Size(NamedTuple):
    """The lexer's work at a run of optional parts, as in `a?a?a?`, grows with their pairs."""

    work: int = 1
    first: int = 0  # the optional parts with which it may begin
    last: int = 0
    optional: bool = False

    def then(self, other: "Size") -> "Size":
        return Size(
            checked_work(self.work + other.work + self.last * other.first),
            self.first + other.first * self.optional,
            other.last + self.last * other.optional,
            self.optional and other.optional,
        )

    def either(self, other: "Size") -> "Size":
        work, first, last, optional = (a + b for a, b in zip(self, other, strict=True))
        skips = EMPTY in (self, other)
        return Size(checked_work(work), first + skips, last + skips, bool(optional))

    def repeated(self, least: int) -> "Size":
        if least:
            return self._replace(work=checked_work(self.work * least))
        return Size(self.work, max(self.first, 1), max(self.last, 1), True)


EMPTY = Size(0, optional=True)

type Part = Size | int | str  # an operand, the least count of a repetition, or one of "(", "|", ")"


def size_of(parts: Iterable[Part]) -> Size:
    groups: list[list[list[Size]]] = [[[]]]  # the open ones, each with its branches' operands
    for part in parts:
        branch = groups[-1][-1]
        if isinstance(part, Size):
            branch.append(part)
        elif isinstance(part, int):
            branch[-1:] = [last.repeated(part) for last in branch[-1:]]
        elif part == "(":
            groups.append([[]])
        elif part == "|":
            groups[-1].append([])
        elif len(groups) > 1:
            closed = _joined(groups.pop())
            groups[-1][-1].append(closed)
    return _joined([branch for group in groups for branch in group])


def _joined(branches: list[list[Size]]) -> Size:
    return functools.reduce(Size.either, (functools.reduce(Size.then, b, EMPTY) for b in branches))


def operator(token: re.Match[str]) -> Part | None:
    """Of a match for `OPERATOR`."""
    return int(token["least"] or token[0] == "+") if token["repeat"] else token["bracket"]


def regex_size(pattern: str) -> Size:
    checked_work(len(pattern))
    return size_of(_parts(pattern))


def _parts(pattern: str) -> Iterator[Part]:
    folds = bool(IGNORES_CASE.search(pattern))
    for token in REGEX_TOKEN.finditer(pattern):
        if (part := operator(token)) is not None:
            yield part
        elif folds and token["set"] and WIDE_SET.search(token[0]):
            yield Size(2500)  # the other case of each of its characters is looked up
        else:
            yield "(" if token["open"] else Size(len(token[0]))
