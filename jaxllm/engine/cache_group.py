"""The pages of one cache group: who holds them, and how they are shared, passed and evicted."""

import dataclasses

from jaxllm.engine.limits import Limits
from jaxllm.engine.page_pool import PagePool
from jaxllm.engine.request import Request
from jaxllm.kv_cache.groups import GroupSpec


@dataclasses.dataclass
class PageTable:
    """One request's pages."""

    pages: list[int]
    moved: bool = False  # whether they hold what survived an eviction, rather than the whole text
    reused: bool = False  # whether it started on pages that another request wrote
    passed: int = 0  # leading pages that the sliding window has left, and that were released
    published: int = 0  # leading pages that the prefix cache was told of
    # Until a long prompt is evicted, it also holds pages for the survivors.
    survivors: list[int] = dataclasses.field(default_factory=list)


class GroupManager:
    def __init__(self, limits: Limits, spec: GroupSpec, num_pages: int) -> None:
        self.limits, self.spec, self.pool = limits, spec, PagePool(num_pages)
        self.tables: dict[Request, PageTable] = {}
        self.growing: set[Request] = set()  # those that may need another page
        self._unsent: dict[Request, int] = {}  # the first entry that the device does not know
        self._copies: list[tuple[int, int]] = []

    def cached_prefix(self, request: Request, most_pages: int) -> list[int]:
        """The longest prefix of which it has all pages that the next token sees.

        Under a sliding window the pages before those are never read, and page 0 stands for them.
        """
        size, hits, longest, first = self.spec.page_size, [], 0, 0
        for entry in range(most_pages):
            if (page := self.pool.find(request.page_hash(entry, size))) is None:
                if self._passed(most_pages * size) <= entry:
                    break
                first = entry + 1
            hits.append(page or 0)
            if self._passed(len(hits) * size) >= first:
                longest = len(hits)
        return hits[:longest]

    def can_admit(self, request: Request, hits: list[int]) -> bool:
        spec, prompt_len = self.spec, len(request.prompt)
        passed = self._passed(len(hits) * spec.page_size)
        after_eviction = spec.pages(spec.slots(prompt_len, request.length))
        peak = max(after_eviction, spec.pages(prompt_len) + self._survivor_pages(request))
        missing = self.limits.held(spec, peak - len(hits))
        revived = sum(not self.pool.ref_counts[page] for page in hits[passed:])
        return not self.tables or self._can_spare(missing + revived)

    def admit(self, request: Request, hits: list[int]) -> None:
        passed = self._passed(len(hits) * self.spec.page_size)
        table = self._start(request, PageTable(hits, reused=bool(hits), passed=passed))
        table.survivors = [self.pool.take() for _ in range(self._survivor_pages(request))]

    def can_fork(self, request: Request) -> bool:
        return self._can_spare(self._survivor_pages(request) if self.spec.evict_every else 1)

    def fork(self, source: Request, request: Request) -> None:
        """Shares the full pages of the prompt of `source`, and copies the last. Under
        `evict_every` it copies all, since each request rewrites its own."""
        spec, theirs, prompt_len = self.spec, self.tables[source], len(request.prompt)
        pages = theirs.survivors or theirs.pages
        shared = 0 if spec.evict_every else spec.slots(prompt_len, prompt_len) // spec.page_size
        table = PageTable(pages[:shared], bool(theirs.survivors), True, theirs.passed)
        self._start(request, table)
        self.allocate(request, self.missing_pages(request, prompt_len))
        self._copies += zip(pages[shared:], table.pages[shared:], strict=False)

    def room(self, request: Request) -> int:
        """How many positions the request could have without evicting, with all the free pages."""
        table = self.tables[request]
        evicted = self.spec.evicted(len(request.prompt)) if table.moved else 0
        return (len(table.pages) + self.pool.free) * self.spec.page_size + evicted

    def missing_pages(self, request: Request, positions: int) -> int:
        table = self.tables[request]
        slots = self.spec.slots(len(request.prompt), positions) if table.moved else positions
        return max(self.spec.pages(slots) - len(table.pages), 0)

    def allocate(self, request: Request, count: int) -> None:
        if count:
            pages = self.tables[request].pages
            self._unsent.setdefault(request, len(pages))
            pages += [self.pool.take() for _ in range(count)]
            self._note_growth(request)

    def pages_held(self) -> int:
        """Summed over the requests, so that a shared page counts as often as it is read."""
        return sum(len(table.pages) - table.passed for table in self.tables.values())

    def slide_window(self, request: Request, position: int) -> None:
        table = self.tables[request]
        while table.passed < self._passed(position):
            self.pool.release(table.pages[table.passed])
            table.passed += 1

    def publish(self, request: Request, full_pages: int) -> None:
        table = self.tables[request]
        if full_pages > table.published and not table.moved:
            for entry in range(max(table.published, table.passed), full_pages):
                key = request.page_hash(entry, self.spec.page_size)
                self.pool.publish(table.pages[entry], key)
            table.published = full_pages

    def unpublish(self, request: Request) -> None:
        table = self.tables[request]
        for page in table.pages[table.passed :]:
            self.pool.forget(page)

    def free(self, request: Request) -> None:
        table = self.tables.pop(request)
        self._release(table.pages[table.passed :] + table.survivors)
        self.growing.discard(request)
        self._unsent.pop(request, None)

    def move_to_survivors(self, request: Request) -> tuple[list[int], list[int]]:
        """Returns the prompt's pages, which the request gives up, and the survivors'."""
        old = self.tables[request]
        if self.spec.budget is None:
            return [], []
        self._release(old.pages)
        self.tables[request] = PageTable(list(old.survivors), moved=True, reused=old.reused)
        self._unsent[request] = 0
        self._note_growth(request)
        return old.pages, old.survivors

    def take_new_pages(self) -> list[tuple[Request, int, list[int]]]:
        """Those that the device does not know yet, with the entry of the table where they start."""
        unsent, self._unsent = self._unsent, {}
        return [(r, first, self.tables[r].pages[first:]) for r, first in unsent.items()]

    def take_copies(self) -> list[tuple[int, int]]:
        copies, self._copies = self._copies, []
        return copies

    def _can_spare(self, pages: int) -> bool:
        """One page stays free for each request that may need more than it has, or a newly admitted
        request would soon be preempted."""
        left = self.pool.free - pages
        needy = (not self._recycles(self.tables[request]) for request in self.growing)
        return left >= len(self.growing) or (self.spec.bounded and left >= sum(needy))

    def _recycles(self, table: PageTable) -> bool:
        """Whether it frees a page for each that it takes: it holds a whole sliding window, and
        nobody shares the page that the window leaves next."""
        held = len(table.pages) - table.passed
        whole_window = self.limits.held(self.spec, held + 1) <= held
        return whole_window and self.pool.ref_counts[table.pages[table.passed]] == 1

    def _passed(self, position: int) -> int:
        """How many leading pages no query from `position` on can see."""
        return self.spec.first_needed(position) // self.spec.page_size

    def _survivor_pages(self, request: Request) -> int:
        return self.limits.survivor_pages(self.spec, len(request.prompt))

    def _start(self, request: Request, table: PageTable) -> PageTable:
        for page in table.pages[table.passed :]:
            self.pool.share(page)
        table.published = len(table.pages)
        self.tables[request], self._unsent[request] = table, 0
        self._note_growth(request)
        return table

    def _release(self, pages: list[int]) -> None:
        """Last pages first, so that the prefix cache drops a prefix from its end."""
        for page in reversed(pages):
            self.pool.release(page)

    def _note_growth(self, request: Request) -> None:
        if self.missing_pages(request, request.max_computed + self.limits.num_drafts):
            self.growing.add(request)
        else:
            self.growing.discard(request)
