"""The pages of one cache group: who holds them, and how they are shared, passed and evicted."""

import dataclasses

from jaxllm.engine.limits import Limits
from jaxllm.engine.page_pool import PagePool, hash_tokens
from jaxllm.engine.request import Request
from jaxllm.kv_cache.groups import GroupSpec

type Copies = list[tuple[int, int]]  # sources and targets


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
        self._copies: Copies = []  # that follow a launch
        self._copies_before: Copies = []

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

    def cached_cut(self, request: Request) -> list[int] | None:
        """The pages that another request had just after the same cut, if all are still there."""
        found = [self.pool.find(key) for key in self._cut_keys(request)]
        pages = [page for page in found if page is not None]
        return [0] * self._passed(request.cut_len) + pages if pages == found else None

    def can_admit(self, request: Request, hits: list[int], cached: int) -> bool:
        """`hits` hold the first `cached` positions."""
        spec, cut_len = self.spec, request.cut_len
        peak = self.limits.pages_for(spec, cut_len, request.length)
        shared = self._shared(request, cached)
        if not self._is_past_cut(request, cached):
            peak = max(peak, spec.pages(cut_len) + self._survivor_pages(request))
        missing = self.limits.held(spec, peak - shared)
        revived = sum(
            not self.pool.ref_counts[page] for page in hits[self._passed(cached) : shared]
        )
        return not self.tables or self._can_spare(missing + revived)

    def admit(self, request: Request, hits: list[int], cached: int) -> None:
        """It takes over an unfinished page that nobody holds, and gets a copy of any other."""
        past_cut, unfinished = self._is_past_cut(request, cached), self._shared(request, cached)
        table = PageTable(
            hits, past_cut and bool(self.spec.budget), bool(hits), self._passed(cached)
        )
        self._start(request, table)
        for entry, page in enumerate(hits[unfinished:], unfinished):
            if self.pool.ref_counts[page] > 1:
                self.pool.release(page)
                table.pages[entry] = self.pool.take()
                self._copies_before.append((page, table.pages[entry]))
        if not past_cut:
            table.survivors = [self.pool.take() for _ in range(self._survivor_pages(request))]

    def can_fork(self, source: Request) -> bool:
        pages, shared = self._prompt_pages(source)
        return self._can_spare(max(len(pages) - shared, 1))

    def fork(self, source: Request, request: Request) -> None:
        """Shares those pages of `source` that nobody writes again, and copies the rest."""
        theirs, (pages, shared) = self.tables[source], self._prompt_pages(source)
        moved = theirs.moved or bool(theirs.survivors)
        self._start(request, table := PageTable(pages[:shared], moved, True, theirs.passed))
        self.allocate(request, self.missing_pages(request, len(request.prompt)))
        self._copies += zip(pages[shared:], table.pages[shared:], strict=False)

    def room(self, request: Request) -> int:
        """How many positions the request could have without evicting, with all the free pages."""
        table, cut_len = self.tables[request], request.cut_len
        gained = self.limits.gained(self.spec, cut_len) if table.moved else 0
        return (len(table.pages) + self.pool.free) * self.spec.page_size + gained

    def missing_pages(self, request: Request, positions: int) -> int:
        table, spec = self.tables[request], self.spec
        needed = (
            spec.pages_for(request.cut_len, positions) if table.moved else spec.pages(positions)
        )
        return max(needed - len(table.pages), 0)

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

    def publish_cut(self, request: Request) -> None:
        """Two cuts of the same tokens may differ by rounding, so their pages must never mix."""
        pages, keys = (
            self.tables[request].pages[self._passed(request.cut_len) :],
            self._cut_keys(request),
        )
        for page, key in zip(pages, keys, strict=True):
            if self.spec.budget and (old := self.pool.find(key)) is not None:
                self.pool.forget(old)
            self.pool.publish(page, key)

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

    def take_copies(self) -> tuple[Copies, Copies]:
        """Those that come before the launch, and after it."""
        copies, self._copies_before, self._copies = (self._copies_before, self._copies), [], []
        return copies

    def _is_past_cut(self, request: Request, position: int) -> bool:
        return position >= request.cut_len and self.limits.moves_prompt(request.cut_len)

    def _shared(self, request: Request, position: int) -> int:
        """The leading pages that a request at this position never writes again."""
        if not self._is_past_cut(request, position):
            return position // self.spec.page_size
        return self.spec.shared_pages(self.spec.slots(request.cut_len, position))

    def _prompt_pages(self, request: Request) -> tuple[list[int], int]:
        """Where its prompt lies after this launch, and how many of those pages can be shared."""
        table = self.tables[request]
        return table.survivors or table.pages, self._shared(request, len(request.prompt))

    def _cut_keys(self, request: Request) -> list[bytes]:
        """Those of the pages that it holds just after its cut. A group that does not evict has its
        full pages under their usual keys."""
        spec, cut_len, stem = self.spec, request.cut_len, request.cut_hash(self.spec.page_size)
        dense = 0 if spec.budget else cut_len // spec.page_size
        return [
            request.page_hash(entry, spec.page_size)
            if entry < dense
            else hash_tokens(stem, [entry])
            for entry in range(self._passed(cut_len), spec.pages_for(cut_len, cut_len))
        ]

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
        return self.limits.survivor_pages(self.spec, request.cut_len)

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
