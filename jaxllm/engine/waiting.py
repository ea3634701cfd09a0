"""The requests that wait to start, and which of them is next.

They start in the order of their arrival, except that one which shares a prefix with the latest to
start may go first. It then finds that prefix cached, and both read it together when they decode.
"""

import collections
from collections.abc import Iterator

from jaxllm.engine.request import Request

PREFIX_STEP = 256  # tokens; a shorter prefix is not worth going first


class WaitingQueue:
    """At most `patience` requests go ahead of the first in line."""

    def __init__(self, patience: int) -> None:
        self._patience, self._overtaken = patience, 0
        self._prefixes = collections.OrderedDict[Request, list[int]]()  # the shortest first
        self._with_prefix = collections.defaultdict[int, dict[Request, None]](dict)
        self._latest: list[int] = []  # the prefixes of the latest to start

    def __len__(self) -> int:
        return len(self._prefixes)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._prefixes)

    def add(self, request: Request) -> None:
        last = next(reversed(self._prefixes), None)
        if last and last.prompt is request.prompt:
            self._prefixes[request] = self._prefixes[last]
        else:
            self._prefixes[request] = _prefixes(request) if self._patience else []
        for prefix in self._prefixes[request]:
            self._with_prefix[prefix][request] = None

    def put_back(self, request: Request) -> None:
        """One that was preempted goes first, and nobody overtakes it."""
        self._prefixes[request] = []
        self._prefixes.move_to_end(request, last=False)

    def peek(self) -> Request | None:
        first = next(iter(self), None)
        preempted = first is not None and first.cached_tokens is not None
        if preempted or self._overtaken >= self._patience:
            return first
        shared = (self._with_prefix.get(prefix) for prefix in reversed(self._latest))
        return next(iter(next(filter(None, shared), [first])))

    def start(self, request: Request) -> None:
        self._overtaken = 0 if request is next(iter(self)) else self._overtaken + 1
        self._latest = self._prefixes[request]
        self.discard(request)

    def discard(self, request: Request) -> None:
        for prefix in self._prefixes.pop(request, ()):
            del self._with_prefix[prefix][request]
            if not self._with_prefix[prefix]:
                del self._with_prefix[prefix]


def _prefixes(request: Request) -> list[int]:
    """Their hashes. A collision costs only the order."""
    found = [int.from_bytes(request.cache_salt)]
    for stop in range(PREFIX_STEP, len(request.prompt) + 1, PREFIX_STEP):
        found.append(hash((found[-1], *request.prompt[stop - PREFIX_STEP : stop])))
    return found[1:]
