"""The limits on a constraint, which are checked before llguidance sees it.

llguidance's own limits leave gaps: it follows references by recursion, and it does some work that
is quadratic or exponential without counting it. A unit of work here is at most a few microseconds.
"""

import re
from collections.abc import Callable, Hashable
from typing import NamedTuple

MAX_DEPTH = 200
MAX_WORK = 250_000
MAX_OPTIONAL_PARTS = 1000  # one step of the lexer takes time and memory by their square
TOO_DEEP = f"it nests more than {MAX_DEPTH} levels deep, counting references"

REGEX_TOKEN = re.compile(
    r"""(?P<unicode>\\[wWdDsS]|\\[pP](?:\{[^{}]*\}|.)) | \\[xuU]\{[^{}]*\} | \\.
    | (?P<set>\[\^?\]?(?:\\.|[^\]\\])*\]?)
    | (?P<open>\((?:\?[a-zA-Z-]*:?)?) | (?P<close>\))
    | (?P<repeat>[?*]|\{\s*(?P<least>\d{1,10})[\d,\s]*\})\?? | .""",
    re.VERBOSE | re.DOTALL,
)
EMPTY_BRANCH = re.compile(r"(?<=[(|:])\||\|\)")
IGNORES_CASE = re.compile(r"\(\?[a-zA-Z]*i")
WIDE_SET = re.compile(r"\\[pPwWDSxuU]|[^\x00-\x7f]")


class Size(NamedTuple):
    work: int = 0
    optional_parts: int = 0

    def plus(self, other: "Size") -> "Size":
        """Raises as soon as a limit is passed, so that checking takes bounded time too."""
        if (optional := self.optional_parts + other.optional_parts) > MAX_OPTIONAL_PARTS:
            raise ValueError(
                f"a regex or a rule has more than {MAX_OPTIONAL_PARTS:,} optional parts"
            )
        return Size(checked_work(self.work + other.work), optional)


def checked_work(work: int) -> int:
    if work > MAX_WORK:
        raise ValueError(
            f"it has more than {MAX_WORK:,} parts, once repetitions and references are written out"
        )
    return work


def regex_size(pattern: str) -> Size:
    """It only measures. Whether the syntax is right is for llguidance to say."""
    checked_work(len(pattern))
    folds = bool(IGNORES_CASE.search(pattern))
    groups, last, optional = [0], 0, len(EMPTY_BRANCH.findall(pattern))
    for token in REGEX_TOKEN.finditer(pattern):
        if token["open"]:
            groups.append(0)
            continue
        if token["close"] and len(groups) > 1:
            last = groups.pop()
        elif token["repeat"]:
            least = int(token["least"] or 0)
            optional += least == 0
            last *= max(least - 1, 0)
        elif folds and (token["set"] or token["unicode"]) and WIDE_SET.search(token[0]):
            last = 1000  # the other case of each of its characters is looked up
        else:
            last = len(token[0])
        groups[-1] = checked_work(groups[-1] + last)
    return Size().plus(Size(sum(groups), optional))


class Walk[T]:
    """Measures each part of a constraint once, and limits the longest chain of parts."""

    def __init__(self, recursion: T) -> None:
        """`recursion` is the measure of a part where it refers to itself."""
        self._recursion = recursion
        self._found: dict[Hashable, tuple[T, int]] = {}  # each with the levels from it down
        self._below: list[int] = [0]  # for each part under way, the most levels seen below it

    def visit(self, key: Hashable, measure: Callable[..., T], *arguments: object) -> T:
        if key not in self._found and len(self._below) <= MAX_DEPTH:
            self._found[key] = self._recursion, 0
            self._below.append(0)
            self._found[key] = measure(*arguments), 1 + self._below.pop()
        found, levels = self._found.get(key, (self._recursion, 1))
        if len(self._below) - 1 + levels > MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        self._below[-1] = max(self._below[-1], levels)
        return found
