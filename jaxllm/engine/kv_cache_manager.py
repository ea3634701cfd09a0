"""Decides which pages hold each request's keys and values.

The scheduler speaks to it in positions and never sees a page. Each cache group has its own pages
and its own manager, and a request gets what it needs in all of them or in none.

The device runs launches in order. A page can therefore be shared or given to another request as
soon as the last launch that touches it has been scheduled.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxllm.engine.cache_group import Copies, GroupManager
from jaxllm.engine.limits import Limits
from jaxllm.engine.request import Request
from jaxllm.engine.state_group import Snapshots, StateManager

type Hits = tuple[int, dict[GroupManager, list[int]]]  # cached positions, and their pages


class Eviction(NamedTuple):
    """Of a complete prompt, or of its tokens before `evict_at`."""

    row: int  # the request's, on the device
    length: int
    query_buffer: int
    moves: list[tuple[list[int], list[int]]]  # in each cache group, its pages and the survivors'


@dataclasses.dataclass
class CacheChanges:
    """What the device must do, in this order. The launch comes before the evictions."""

    new_pages: list[list[tuple[Request, int, list[int]]]]  # for each cache group
    buffer_index: dict[Request, int]  # each request's query buffer
    copies_before: Sequence[Copies]  # of pages, in each cache group
    snapshots: Snapshots  # of recurrent states, during the launch
    evictions: list[Eviction]
    copies: Sequence[Copies]
    query_buffer_copies: Copies


class KVCacheManager:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        sized = list(zip(limits.groups, limits.pool_sizes, strict=True))
        self._states = StateManager(limits, *sized.pop()) if limits.recurrent else None
        self._paged = [GroupManager(limits, spec, num_pages) for spec, num_pages in sized]
        self.groups = [*self._paged, *filter(None, [self._states])]
        self._sliding = [group for group in self.groups if group.spec.first_needed(2**31)]
        self._free_buffers = list(range(limits.num_query_buffers))
        self._buffers: dict[Request, int] = {}  # the query buffer of each request that holds one
        self._buffer_copies: Copies = []
        self._stale: set[Request] = set()  # those that hold keys of earlier weights

    @property
    def pages_in_use(self) -> int:
        return self._per_layer([group.pool.size - group.pool.free for group in self._paged])

    def slots_held(self) -> int:
        """In a layer, summed over the requests. A shared page counts as often as it is read."""
        return self._per_layer([g.pages_held() for g in self._paged]) * self.limits.page_size

    def shared_slots(self) -> int:
        """In the first cache group, those of a shared page for each holder but one."""
        first = self.groups[0]
        return (first.pages_held() - first.pool.size + first.pool.free) * self.limits.page_size

    def pages_of(self, request: Request) -> list[int]:
        """In the first cache group."""
        return self.groups[0].tables[request].pages

    def admit(self, request: Request) -> int | None:
        """Starts a request on its cached prefix, and returns that prefix's length.

        Returns None if the rest of its tokens have no room, or if it had better wait a launch.
        """
        cached, hits = self._cached_cut(request) or self._cached_prefix(request, self.groups)
        branch = self._cached_prefix(request, self._paged)[0] if self._states else 0
        if self._states and cached < branch and self._states.is_coming(request, branch):
            return None
        moves = cached < request.cut_len and self.limits.moves_prompt(request.cut_len)
        if moves and not self._free_buffers:
            return None
        if not all(group.can_admit(request, pages, cached) for group, pages in hits.items()):
            return None
        for group, pages in hits.items():
            group.admit(request, pages, cached)
        if moves:
            self._buffers[request] = self._free_buffers.pop()
        if self._states:
            size = self.limits.page_size
            last = min(self._sharable_pages(request), len(request.prompt) // size) * size
            positions = min(branch, last), last
            self._states.want_snapshots(request, positions, moves and self._shares_cut(request))
        return cached

    def fork(self, source: Request, request: Request) -> bool:
        """Starts a request on the prompt of `source`, unless there is no room."""
        if not all(group.can_fork(source) for group in self.groups):
            return False
        for group in self.groups:
            group.fork(source, request)
        if source in self._stale:
            self._stale.add(request)
        if self.limits.evict_every:
            self._buffers[request] = self._free_buffers.pop()
            self._buffer_copies.append((self._buffers[source], self._buffers[request]))
        return True

    def room(self, request: Request) -> int:
        """How many positions the request could have, with all the free pages."""
        return min(group.room(request) for group in self.groups)

    def allocate(self, request: Request, positions: int) -> bool:
        """Gives the request pages for this many positions, unless too few are free."""
        for group in self.groups:
            if request in group.growing and group.missing_pages(request, positions):
                return self.allocate_all({request: positions})
        return True  # as in most decode steps

    def allocate_all(self, positions: dict[Request, int]) -> bool:
        """Like `allocate`, for all of these requests or for none."""
        missing = {
            group: {request: group.missing_pages(request, n) for request, n in positions.items()}
            for group in self.groups
        }
        if any(sum(counts.values()) > group.pool.free for group, counts in missing.items()):
            return False
        for group, counts in missing.items():
            for request, count in counts.items():
                group.allocate(request, count)
        return True

    def dense_length(self, request: Request) -> int:
        """How many of the request's tokens see all those before them, and so can be shared."""
        if self.limits.moves_prompt(request.cut_len):
            return request.cut_len
        return len(request.prompt) if self.limits.selects else request.length

    def slide_window(self, request: Request, position: int) -> None:
        """Releases the pages that no query from `position` on can see."""
        for group in self._sliding:
            group.slide_window(request, position)

    def publish(self, request: Request) -> None:
        """Lets later requests find the full pages that this one has computed."""
        page_size, first = self.limits.page_size, self.groups[0].tables[request]
        has_more = not first.moved and request.num_computed // page_size > first.published
        if has_more and self.limits.prefix_cache and request not in self._stale:
            full = min(request.num_computed, self.dense_length(request)) // page_size
            for group in self.groups:
                group.publish(request, full)

    def schedule_snapshot(self, request: Request, start: int, stop: int) -> int:
        """Of the recurrent states, if one is due in this chunk. Returns where the chunk ends."""
        if self._states is None or request in self._stale:
            return stop
        return self._states.schedule_snapshot(request, start, stop)

    def unpublish(self, request: Request) -> bool:
        """Takes its pages out of the prefix cache, and says whether another request wrote any."""
        for group in self.groups:
            group.unpublish(request)
        return self.groups[0].tables[request].reused

    def reset_prefix_cache(self) -> None:
        """The running requests keep their pages, but no other will find those, now or later."""
        self._stale = set(self.groups[0].tables)
        for group in self.groups:
            group.pool.forget_all()

    def free(self, request: Request) -> None:
        self._stale.discard(request)
        for group in self.groups:
            group.free(request)
        if request in self._buffers:
            self._free_buffers.append(self._buffers.pop(request))

    def take_changes(self) -> CacheChanges:
        """Closes a launch. The prompts that it completes move to their survivors' pages."""
        before, after = zip(*(group.take_copies() for group in self.groups), strict=True)
        changes = CacheChanges(
            new_pages=[group.take_new_pages() for group in self.groups],
            buffer_index=dict(self._buffers),
            copies_before=before,
            snapshots=self._states.take_snapshots() if self._states else {},
            evictions=[],
            copies=after,
            query_buffer_copies=self._buffer_copies,
        )
        self._buffer_copies = []
        complete = [r for r in self._buffers if r.num_computed == r.cut_len]
        for request in [r for r in complete if self.groups[0].tables[r].survivors]:
            moves = [group.move_to_survivors(request) for group in self.groups]
            assert request.row is not None
            changes.evictions.append(
                Eviction(request.row, request.cut_len, self._buffers[request], moves)
            )
            if self._shares_cut(request) and request not in self._stale:
                for group in self._paged:
                    group.publish_cut(request)
            if not self.limits.evict_every:
                self._free_buffers.append(self._buffers.pop(request))
        return changes

    def _per_layer(self, counts: list[int]) -> int:
        """The mean of the cache groups' counts over all layers, rounded up."""
        layers = [len(group.spec.layers) for group in self._paged]
        return -(-int(math.sumprod(counts, layers)) // sum(layers))

    def _shares_cut(self, request: Request) -> bool:
        return self.limits.prefix_cache and request.sampling.evict_at is not None

    def _cached_cut(self, request: Request) -> Hits | None:
        """A request that ends at the cut cannot use it, since it needs the last token's logits."""
        cut_len, unscored = request.cut_len, request.unscored
        shares = self._shares_cut(request) and request.shares_pages
        if not (shares and cut_len < len(request.prompt) and self.limits.moves_prompt(cut_len)):
            return None
        if unscored is not None and unscored <= cut_len:  # a logprob comes from the token before
            return None
        found = {g: pages for g in self.groups if (pages := g.cached_cut(request)) is not None}
        return (cut_len, found) if len(found) == len(self.groups) else None

    def _sharable_pages(self, request: Request) -> int:
        """The last token is left to compute for its logits, and a window for its queries. A policy
        that accumulates attention needs all queries."""
        limits, first = self.limits, self.limits.groups[0]
        moves = limits.moves_prompt(request.cut_len)
        left = max(first.window_size, 1) if moves else 1
        shares = limits.prefix_cache and request.shares_pages and not (moves and first.accumulates)
        return max(self.dense_length(request) - left, 0) // limits.page_size if shares else 0

    def _cached_prefix(self, request: Request, groups: Sequence[GroupManager]) -> Hits:
        """The longest that all these cache groups have."""
        count, size = self._sharable_pages(request), self.limits.page_size
        hits: dict[GroupManager, list[int]] = {}
        if (unscored := request.unscored) is not None:  # a logprob comes from the token before
            count = min(count, (unscored - 1) // size)
        # A window or a snapshot that serves one length may not serve a shorter one.
        while len(hits) < len(groups):
            group = next(group for group in groups if group not in hits)
            if len(pages := group.cached_prefix(request, count)) < count:
                count, hits = len(pages), {}
            hits[group] = pages
        return count * size, hits
