"""Where a request stands in the cache, and its share of a step."""

import dataclasses
from typing import NamedTuple

from jaxllm.engine.request import Request


class Eviction(NamedTuple):
    """What a prompt holds until it is evicted: its survivors' pages, and a window of queries."""

    pages: list[int]
    window: int


@dataclasses.dataclass(eq=False)
class Placement:
    """The token at position p lies in slot `p - evicted`."""

    request: Request
    pages: list[int] = dataclasses.field(default_factory=list)
    passed: int = 0  # leading pages that the sliding window has left, and that were released
    published: int = 0  # leading pages whose keys the pool was told
    keys: list[bytes] = dataclasses.field(default_factory=list)
    computed: int = 0  # positions that scheduled steps cover, if they accept all their drafts
    evicted: int = 0
    eviction: Eviction | None = None
    in_flight: int = 0  # the most tokens that scheduled steps yield, and that have not come back
    seat: int | None = None  # a row of its own in any state on the device, from its first draw on

    @property
    def length(self) -> int:
        return self.request.length + self.in_flight

    @property
    def past_prompt(self) -> bool:
        return self.computed >= len(self.request.prompt)


class Chunk(NamedTuple):
    """One step's share of a request: positions `start:stop`, and the most tokens it yields."""

    placement: Placement
    start: int
    stop: int
    draws: int
    copy: tuple[int, int] | None = None  # a page to copy after the step's evictions: from, to

    @property
    def kv_len(self) -> int:
        return self.stop - self.placement.evicted

    @property
    def speculates(self) -> bool:
        """If so, `start` and `stop` are upper bounds, and only the device knows better."""
        return self.draws > 1

    @property
    def decodes(self) -> bool:
        """Whether it is one generated token."""
        return len(self.placement.request.prompt) <= self.start == self.stop - 1


class Drawn(NamedTuple):
    """What came of a chunk that draws: any accepted drafts, and then one more token."""

    chunk: Chunk
    tokens: list[int]
    logprobs: list[float]
    drafted: int = 0
