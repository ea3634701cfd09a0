"""Decides which tokens each step computes, and which pages hold them.

The host runs one step ahead of the device: a step is scheduled before the one before it is
committed. The device runs steps in order, so a page can be published or reused as soon as the
last step that touches it has been scheduled.
"""

import collections
from collections.abc import Iterable

from jaxllm.engine.limits import Limits
from jaxllm.engine.page_pool import PagePool, digest
from jaxllm.engine.placement import Chunk, Drawn, Eviction, Placement
from jaxllm.engine.request import Request
from jaxllm.engine.results import Stats


class Scheduler:
    """`running` and then `waiting` list the requests from oldest to newest.

    A request starts only when all before it have their prompts scheduled, so going through
    `running` in order serves decodes first, and then the one unfinished prompt.
    """

    def __init__(self, limits: Limits, stats: Stats) -> None:
        self.limits, self.stats = limits, stats
        self.pool = PagePool(limits.num_pages)
        self.running: list[Placement] = []
        self.waiting: collections.deque[Placement] = collections.deque()
        self._seats = list(range(limits.max_batch_size))

    def add(self, request: Request) -> None:
        self.waiting.append(Placement(request))

    def schedule(self) -> list[Chunk]:
        chunks: list[Chunk] = []
        budget, preemptions = self.limits.max_num_tokens, self.stats.preemptions
        for placement in self.running:
            if placement.eviction and placement.past_prompt:  # the step before has evicted it
                self._move_to_survivors(placement, placement.eviction.pages)
        for placement in self.running:  # preemption shortens the list from its end
            if chunk := self._advance(placement, budget):
                chunks.append(chunk)
                budget -= self._cost(chunk)

        if self.waiting and self.stats.preemptions == preemptions:
            # Keep a page for each request that will grow, or a new one would soon be preempted.
            spare = sum(map(self._will_grow, self.running))
            while new := self._next_to_start():
                chunk = self._fork(chunks[-1], new, spare) if chunks else None
                if not chunk and budget and self._admit(new, spare):
                    chunk = self._advance(new, budget)
                if not chunk:
                    break
                chunks.append(chunk)
                budget -= self._cost(chunk)
                spare += self._will_grow(new)
        self.stats.peak_pages = max(self.stats.peak_pages, self.pool.size - self.pool.free)
        return chunks

    def commit(self, results: Iterable[Drawn]) -> None:
        """Takes a step's results. A request that has ended has no use for further tokens."""
        for chunk, tokens, logprobs, drafted in results:
            placement, request = chunk.placement, chunk.placement.request
            before = len(request.output)
            for token, logprob in zip(tokens, logprobs, strict=True):
                if not request.finish_reason:
                    request.append(token, logprob)
            placement.in_flight -= chunk.draws
            placement.computed = min(placement.computed, placement.length - 1)
            if gained := len(request.output) - before:
                self.stats.generated_tokens += gained
                self.stats.drafted_tokens += drafted
                self.stats.accepted_tokens += min(gained, len(tokens) - 1)

    def sweep(self) -> None:
        """Frees the pages of the requests that have ended."""
        running = []
        for placement in self.running:
            if placement.request.finish_reason:
                self._release(placement)
            else:
                running.append(placement)
        self.running = running

    def preempt(self) -> Placement:
        """Sends the newest running request back to wait. Its tokens will be computed again."""
        placement = self.running.pop()
        self._release(placement)
        self.waiting.appendleft(placement)
        self.stats.preemptions += 1
        return placement

    def _move_to_survivors(self, placement: Placement, pages: list[int]) -> None:
        count, placement.eviction = placement.computed, None
        self._release_pages(placement)
        placement.pages, placement.computed = pages, count
        placement.evicted = self.limits.evicted(count)

    def _advance(self, placement: Placement, budget: int) -> Chunk | None:
        """Schedules as many of the request's next tokens as the budget and the pages allow."""
        limits, start, decodes = self.limits, placement.computed, placement.seat is not None
        slots = limits.decode_slots if decodes else 1
        if start >= placement.request.most_positions or budget < slots:
            return None
        self._publish(placement)
        earliest = start - max(placement.in_flight - 1, 0)  # if the step in flight accepts no draft
        while placement.passed < limits.passed_pages(earliest):
            self.pool.release(placement.pages[placement.passed])
            placement.passed += 1
        while (
            room := self._covered(placement) + self.pool.free * limits.page_size
        ) < start + slots:
            if self.preempt() is placement:
                return None

        if decodes:
            stop, draws = start + limits.max_gain, limits.max_gain
        else:
            stop = min(self._goal(placement), start + budget, room)
            slots, draws = stop - start, int(stop == placement.length)
        while self._covered(placement) < start + slots:
            placement.pages.append(self.pool.take())
        placement.computed = stop
        self._expect(placement, draws)
        self._publish(placement)
        self.stats.computed_tokens += slots
        return Chunk(placement, start, stop, draws)

    def _expect(self, placement: Placement, draws: int) -> None:
        placement.in_flight += draws
        if draws and placement.seat is None:
            placement.seat = self._seats.pop()

    def _cost(self, chunk: Chunk) -> int:
        return self.limits.decode_slots if chunk.speculates else chunk.stop - chunk.start

    def _covered(self, placement: Placement) -> int:
        """The first position that has no page."""
        return len(placement.pages) * self.limits.page_size + placement.evicted

    def _goal(self, placement: Placement) -> int:
        """How far one step may go. A resumed request must be computed as it was the first time."""
        if placement.past_prompt:
            return placement.computed + 1 if self.limits.sparse_decode else placement.length
        return min(placement.length, self._dense_length(placement))

    def _dense_length(self, placement: Placement) -> int:
        """How many of the request's tokens see all those before them, and so can be shared."""
        count = len(placement.request.prompt)
        sparse = self.limits.sparse_decode or self.limits.evicted(count)
        return count if sparse else placement.length

    def _next_to_start(self) -> Placement | None:
        while self.waiting and self.waiting[0].request.finish_reason:
            self.waiting.popleft()
        if not self.waiting or len(self.running) == self.limits.max_batch_size:
            return None
        if self.running and not self._decoding(self.running[-1]):
            return None
        return None if self.waiting[0].in_flight else self.waiting[0]

    def _decoding(self, placement: Placement) -> bool:
        return placement.past_prompt and self._goal(placement) <= placement.computed + 1

    def _fork(self, last: Chunk, placement: Placement, spare: int) -> Chunk | None:
        """Starts another sample of the prompt that `last` completes, computing nothing.

        Its empty chunk follows `last`, and so draws from the same logits. It shares the full
        pages, and gets a copy of the one that it will write to.
        """
        source, prompt = last.placement, placement.request.prompt
        fresh = placement.length == source.request.length == last.stop == len(prompt)
        if source.request.prompt is not prompt or not fresh or self.pool.free <= spare:
            return None
        pages = source.eviction.pages if source.eviction else source.pages
        placement.evicted = self.limits.evicted(len(prompt))
        full, rest = divmod(len(prompt) - placement.evicted, self.limits.page_size)
        self._start(placement, pages[:full], source.passed, len(prompt))
        self._expect(placement, 1)
        if not rest:
            return Chunk(placement, last.stop, last.stop, draws=1)
        placement.pages.append(self.pool.take())
        copy = (pages[full], placement.pages[full])
        return Chunk(placement, last.stop, last.stop, draws=1, copy=copy)

    def _admit(self, placement: Placement, spare: int) -> bool:
        """Starts a request on its cached prefix, if the rest of it has room."""
        limits, count = self.limits, len(placement.request.prompt)
        windows = set(range(limits.evictions))
        if reserved := limits.survivor_pages(count):
            windows -= {other.eviction.window for other in self.running if other.eviction}
            if not windows:
                return False
        hits = self._cached_prefix(placement)
        passed = limits.passed_pages(len(hits) * limits.page_size)
        whole = limits.pages(placement.length - limits.evicted(count))
        missing = limits.held_at_once(max(whole, limits.pages(count) + reserved) - len(hits))
        revived = sum(not self.pool.holders[page] for page in hits[passed:])
        if self.running and missing + revived + spare > self.pool.free:
            return False
        self._start(placement, hits, passed, len(hits) * limits.page_size)
        if reserved:
            placement.eviction = Eviction([self.pool.take() for _ in range(reserved)], min(windows))
        return True

    def _start(self, placement: Placement, shared: list[int], passed: int, reused: int) -> None:
        for page in shared[passed:]:
            self.pool.share(page)
        placement.pages, placement.passed, placement.published = shared, passed, len(shared)
        placement.computed = reused
        self.stats.prefix_hit_tokens += reused
        self.running.append(self.waiting.popleft())

    def _cached_prefix(self, placement: Placement) -> list[int]:
        """The last token is left to compute for its logits, and a window for its queries."""
        hits: list[int] = []
        needed = (
            self.limits.query_window if self.limits.evicted(len(placement.request.prompt)) else 1
        )
        reusable = self._dense_length(placement) - needed if self.limits.prefix_cache else 0
        for index in range(reusable // self.limits.page_size):
            if (page := self.pool.find(self._key(placement, index))) is None:
                break
            hits.append(page)
        return hits

    def _publish(self, placement: Placement) -> None:
        filled = placement.computed // self.limits.page_size > placement.published
        if not filled or not self.limits.prefix_cache or placement.evicted:
            return
        known = min(placement.computed, placement.request.length, self._dense_length(placement))
        full = known // self.limits.page_size
        for index in range(placement.published, full):
            self.pool.publish(placement.pages[index], self._key(placement, index))
        placement.published = full

    def _key(self, placement: Placement, index: int) -> bytes:
        keys, request, size = placement.keys, placement.request, self.limits.page_size
        for start in range(len(keys) * size, (index + 1) * size, size):
            previous = keys[-1] if keys else request.namespace
            keys.append(digest(previous, request.tokens(start, start + size)))
        return keys[index]

    def _release(self, placement: Placement) -> None:
        self._release_pages(placement)
        if placement.seat is not None:
            self._seats.append(placement.seat)
            placement.seat = None

    def _release_pages(self, placement: Placement) -> None:
        self._publish(placement)
        # Last pages first, so that a cached prefix is evicted from its end.
        reserved = placement.eviction.pages if placement.eviction else []
        for page in reversed(placement.pages[placement.passed :] + reserved):
            self.pool.release(page)
        placement.pages, placement.eviction = [], None
        placement.passed = placement.published = placement.computed = placement.evicted = 0

    def _will_grow(self, placement: Placement) -> bool:
        return self._covered(placement) < placement.request.most_positions + self.limits.overshoot
