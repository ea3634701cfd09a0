"""Divides the pool's memory among the cache groups."""

import bisect
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxllm.kv_cache.groups import GroupSpec
from jaxllm.kv_cache.spec import CacheSpec

TYPICAL_OUTPUT = 1024  # tokens, which every layer keeps if its policy has no evict_every
CHUNK = 2048  # tokens of a long prompt that windowed layers have room for in one step


class GroupSizer(NamedTuple):
    """Sizes the cache groups, given the pages of the first, which keeps the most tokens.

    If memory allows, each has all that the batch can use. Otherwise each has room for the longest
    prompt, and the rest is divided so that all run out of pages at about the same batch.
    """

    specs: tuple[CacheSpec, ...]  # the target's, and any drafter's
    prompt_len: int  # the longest
    typical_len: int
    batch_size: int
    memory_pages: int  # the memory, in pages of all layers

    def of(self, num_pages: int) -> tuple[int, ...]:
        """Groups without a budget get whatever memory the others leave, if they can use it."""
        counts = self._least(num_pages)
        for index, group in enumerate(self.specs[0].groups):
            if index and not group.budget:
                counts[index] = 0
                left = int((self.memory_pages - self.cost(counts)) / self._shares[index])
                fewest, most = (self._for(group, n, num_pages) for n in (1, self.batch_size))
                counts[index] = min(max(left, fewest), most)
        return tuple(counts)

    def most_pages(self) -> int:
        """The most that the first group can have. One is kept spare, since rounding may cost it."""
        counts = range(1, self.memory_pages * self.specs[0].config.num_hidden_layers + 1)
        most = bisect.bisect_right(
            counts, self.memory_pages - 1.0, key=lambda n: self.cost(self._least(n))
        )
        return max(most, self.memory_pages)

    def cost(self, counts: Sequence[int]) -> float:
        """The memory of groups of these sizes, in pages of all layers."""
        return counts[0] - math.sumprod(self._shares, [counts[0] - count for count in counts])

    def _least(self, num_pages: int) -> list[int]:
        """Each group's pages, for as many requests as the first group's hold."""
        first, *others = self.specs[0].groups
        typical, batch = first.pages(self.typical_len), 0.0
        cut_pages = functools.partial(_cut_pages, cut_len=self.typical_len)
        if first.budget:
            typical = min(typical, cut_pages(first))
            spare = max(num_pages - first.pages(self.prompt_len) - cut_pages(first), 0)
            if num_pages > self.memory_pages:
                batch = min(self.batch_size, spare / cut_pages(first))
        requests = min(self.batch_size, math.ceil(num_pages / typical))
        return [num_pages] + [
            num_pages - int(batch * (cut_pages(first) - cut_pages(group)))
            if group.budget
            else self._for(group, requests, num_pages)
            for group in others
        ]

    def _for(self, group: GroupSpec, requests: int, num_pages: int) -> int:
        """The drafts of two steps may follow what each request holds."""
        each = group.held(num_pages, 1 + 2 * self.specs[0].max_drafts)
        return min(requests * each + group.pages(CHUNK), num_pages)

    @property
    def _shares(self) -> list[float]:
        """Each group's part of a page of all layers."""
        by_spec = ([spec.nbytes(group, pages=1) for group in spec.groups] for spec in self.specs)
        sizes = list(map(sum, zip(*by_spec, strict=True)))
        return [size / sum(sizes) for size in sizes]


def _cut_pages(group: GroupSpec, cut_len: int) -> int:
    """What a typical request holds after its eviction."""
    return group.pages(
        group.budget_of(cut_len) + group.slack(cut_len) + (group.evict_every or TYPICAL_OUTPUT)
    )
