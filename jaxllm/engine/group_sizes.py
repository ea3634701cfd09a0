"""Divides the pool's memory among the cache groups."""

import bisect
import math
from typing import NamedTuple

from jaxllm.engine.limits import GroupSize
from jaxllm.kv_cache.format import PoolFormat

TYPICAL_OUTPUT = 1024  # tokens, which every layer keeps if its policy has no evict_every
WINDOWED_CHUNK = 2048  # tokens of a long prompt that windowed layers have room for in one step


class GroupSizer(NamedTuple):
    """Sizes the cache groups, given the pages of the first, which keeps the most tokens.

    If memory allows, each has all that the batch can use. Otherwise each has room for the longest
    prompt, and the rest is divided so that all run out of pages at about the same batch.
    """

    formats: list[PoolFormat]  # the target's, and any draft model's
    page_size: int
    prompt_len: int  # the longest
    typical_len: int
    batch_size: int
    num_drafts: int
    memory_pages: int  # the memory, in pages of all layers

    def of(self, num_pages: int) -> tuple[GroupSize, ...]:
        """The windowed layers get whatever memory the others leave, if they can use it."""
        groups, counts = self.formats[0].groups, self._least(num_pages)
        window_left = self.formats[0].config.window_left
        if groups[1:] and groups[-1].windowed:
            left = (self.memory_pages - self._cost([*counts[:-1], 0])) / self._shares[-1]
            fewest, most = (self._windowed(n, num_pages) for n in (1, self.batch_size))
            counts[-1] = min(max(int(left), fewest), most)
        return tuple(
            GroupSize(group.budget, count, len(group.layers), window_left if group.windowed else -1)
            for group, count in zip(groups, counts, strict=True)
        )

    def cost(self, num_pages: int) -> float:
        """Their memory, in pages of all layers."""
        return self._cost([size.num_pages for size in self.of(num_pages)])

    def most_pages(self) -> int:
        """The most that the first group can have. One is kept spare, since rounding may cost it."""
        counts = range(1, self.memory_pages * self.formats[0].config.num_hidden_layers + 1)
        most = bisect.bisect_right(
            counts, self.memory_pages - 1.0, key=lambda n: self._cost(self._least(n))
        )
        return max(most, self.memory_pages)

    def _least(self, num_pages: int) -> list[int]:
        """Each group's pages, for as many requests as the first group's hold."""
        groups, policy = self.formats[0].groups, self.formats[0].policy
        beyond = (policy and policy.evict_every) or TYPICAL_OUTPUT
        each = [self._pages(group.budget + beyond) for group in groups if group.budget]
        counts, typical = [num_pages], min([self._pages(self.typical_len), *each[:1]])
        if each:
            spare = max(num_pages - self._pages(self.prompt_len) - each[0], 0)
            batch = min(self.batch_size, spare / each[0]) if num_pages > self.memory_pages else 0
            counts = [num_pages - int(batch * (each[0] - own)) for own in each]
        if groups[1:] and groups[-1].windowed:
            requests = min(self.batch_size, math.ceil(num_pages / typical))
            counts.append(self._windowed(requests, num_pages))
        return counts

    def _windowed(self, requests: int, num_pages: int) -> int:
        """A window may begin and end in mid-page, and the drafts of two steps may follow it."""
        each = self._pages(self.formats[0].config.window_left + 2 * self.num_drafts) + 1
        return min(requests * each + self._pages(WINDOWED_CHUNK), num_pages)

    def _cost(self, counts: list[int]) -> float:
        saved = (share * (counts[0] - n) for share, n in zip(self._shares, counts, strict=True))
        return counts[0] - sum(saved)

    @property
    def _shares(self) -> list[float]:
        """Each group's part of a slot of all layers."""
        by_format = ([f.bytes_in(group) / f.devices for group in f.groups] for f in self.formats)
        sizes = list(map(sum, zip(*by_format, strict=True)))
        return [size / sum(sizes) for size in sizes]

    def _pages(self, slots: int) -> int:
        return -(-slots // self.page_size)
