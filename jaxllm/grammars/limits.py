"""The limits on a constraint, which are checked before llguidance sees it.

llguidance's own limits leave gaps: it follows references by recursion, and it does some work that
is quadratic or exponential without counting it. A unit of work here is at most a few microseconds.
"""

from collections.abc import Callable, Hashable

MAX_DEPTH = 200
MAX_WORK = 250_000
TOO_DEEP = f"it nests more than {MAX_DEPTH} levels deep, counting references"


def checked_work(work: int) -> int:
    if work > MAX_WORK:
        raise ValueError(
            f"it has more than {MAX_WORK:,} parts, once repetitions and references are written out "
            "and each pair in a run of optional parts is counted"
        )
    return work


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
