"""Decides which tokens each launch computes, and takes in what it generated.

The host runs one launch ahead of the device: a launch is scheduled before the output of the one
before it has come. So it reserves pages for the furthest that a request may have got by then.
"""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxllm.engine.buckets import nodes, token_budget
from jaxllm.engine.kv_cache_manager import CacheChanges, KVCacheManager
from jaxllm.engine.limits import MAX_STEPS, Limits
from jaxllm.engine.request import Request
from jaxllm.engine.waiting import WaitingQueue
from jaxllm.outputs import ConstraintError, Stats


@dataclasses.dataclass
class SchedulerOutput:
    """One launch: a step that reads prompts beside the decodes, or several that only decode."""

    decodes: list[Request]  # those that share pages are neighbours, and so read them together
    # How many tokens each request prefills. One with 0 is another sample of the prompt before it,
    # and draws from that prompt's logits.
    chunks: dict[Request, int]
    num_steps: int
    new_requests: dict[Request, int]  # those that are new to the device, and their cached positions
    cache: CacheChanges
    num_requests: int  # running or waiting, which tells the runner what sizes may come next
    shared_slots: int = 0  # that a step would read again, for a further request that holds them
    nodes: int = 1  # the tokens that a step computes for each decode, its drafts included


class RowOutput(NamedTuple):
    """One request's row of a `DeviceOutput`, as plain Python."""

    request: Request
    tokens: list[int]
    logprobs: list[float]
    failed: bool
    num_steps: int
    num_newly_computed: int
    num_drafted: int
    num_accepted: int
    top_logprobs: Sequence[dict[int, float]] = ()
    # The index of a token of the prompt, and the logprobs and top logprobs from there on.
    prompt: tuple[int, list[float], list[dict[int, float]]] | None = None


class LaunchOutput(NamedTuple):
    batch: SchedulerOutput
    rows: Iterable[RowOutput]


class Scheduler:
    """`running` holds the requests in the order in which they started.

    A request starts only when all before it decode, so only the newest can have a prompt to finish.
    """

    def __init__(self, limits: Limits, stats: Stats) -> None:
        self.limits, self.stats = limits, stats
        self.kv_cache = KVCacheManager(limits)
        self.running: dict[Request, None] = {}
        self.waiting = WaitingQueue(patience=limits.max_batch_size if limits.prefix_cache else 0)
        self._free_rows = list(range(limits.max_batch_size))

    def add(self, request: Request) -> None:
        self.waiting.add(request)

    def remove(self, request: Request) -> None:
        self.waiting.discard(request)
        if request.row is not None:
            self.kv_cache.free(request)
            del self.running[request]
            self._free_rows.append(request.row)
            request.row, request.num_computed, request.decoding = None, 0, False

    def preempt(self, request: Request) -> None:
        """Sends a running request back to wait. Its tokens will be computed again."""
        self.remove(request)
        self.waiting.put_back(request)
        self.stats.preemptions += 1

    def schedule(self, max_steps: int = MAX_STEPS) -> SchedulerOutput | None:
        """Running decodes go first, then the unfinished prompt, then waiting requests."""
        limits, stats, preemptions = self.limits, self.stats, self.stats.preemptions
        decodes, chunks, new_requests = self._schedule_decodes(), {}, {}
        budget = self._prefill_token_budget(len(decodes))
        newest = next(reversed(self.running), None)
        if newest and not newest.decoding and budget and (count := self._chunk(newest, budget)):
            chunks[newest] = count
        if stats.preemptions == preemptions:  # after a preemption there is no room for more
            new_requests = self._start_waiting(chunks, budget - sum(chunks.values()))
        if not (decodes or chunks):
            return None

        num_steps = 1 if chunks else self._reserve_steps(decodes, max_steps)
        for request in decodes:
            request.steps_in_flight += num_steps
        # Further steps are counted when they have run, since all requests may end before them.
        stats.steps += 1
        each = nodes(limits, len(decodes))
        stats.computed_tokens += len(decodes) * each + sum(chunks.values())
        stats.peak_pages = max(stats.peak_pages, self.kv_cache.pages_in_use)
        changes, num_requests = self.kv_cache.take_changes(), len(self.running) + len(self.waiting)
        for request in chunks:  # or the next step's decodes might find no page, and preempt it
            self.kv_cache.slide_window(request, request.num_computed)
        decodes.sort(key=self.kv_cache.pages_of)
        counts = num_requests, self.kv_cache.shared_slots()
        return SchedulerOutput(decodes, chunks, num_steps, new_requests, changes, *counts, each)

    def update(self, output: LaunchOutput | None) -> list[Request]:
        """Takes in a launch's tokens, frees what has ended, and returns the requests it served."""
        if output is None:
            return []
        (batch, rows), stats = output, self.stats
        num_steps = 1
        for row in rows:
            request = row.request
            if request not in batch.chunks:  # a chunk was counted when it was scheduled
                request.steps_in_flight -= batch.num_steps
                request.num_computed += 0 if request.row is None else row.num_newly_computed
            if row.num_steps > 1:
                num_steps = max(num_steps, row.num_steps)
                stats.computed_tokens += (row.num_steps - 1) * batch.nodes
            if row.prompt:
                request.add_prompt_scores(*row.prompt)
            if gained := request.extend(row.tokens, row.logprobs, row.top_logprobs):
                stats.generated_tokens += gained
                stats.drafted_tokens += row.num_drafted
                stats.accepted_tokens += min(gained, row.num_accepted)
            if request.row is not None:
                self.kv_cache.publish(request)
                if row.failed:
                    self._fail(request)
            if request.finish_reason:
                self.remove(request)
        stats.steps += num_steps - 1
        return [*batch.decodes, *batch.chunks]

    def _schedule_decodes(self) -> list[Request]:
        decodes: list[Request] = []
        most = self.limits.max_num_tokens
        for request in list(self.running):  # preemption takes requests from its end
            earliest = request.num_computed + request.steps_in_flight  # where its next step starts
            earliest -= bool(request.constraint and request.constraint.late)  # it stood still
            if request.decoding and earliest < request.max_computed and len(decodes) < most:
                self.kv_cache.slide_window(request, earliest)
                if self._allocate(request, self._positions_after(request, num_steps=1)):
                    decodes.append(request)
        return decodes

    def _reserve_steps(self, decodes: list[Request], max_steps: int) -> int:
        """How many steps the launch runs. It runs one, rather than preempt for the sake of more."""
        steps = min(max_steps, self.limits.num_steps(len(decodes), self.kv_cache.slots_held()))
        if steps == 1 or any(request.constraint for request in decodes):  # the host makes its masks
            return 1
        positions = {request: self._positions_after(request, steps) for request in decodes}
        return steps if self.kv_cache.allocate_all(positions) else 1

    def _positions_after(self, request: Request, num_steps: int) -> int:
        """How far further decode steps may write, if all drafts are accepted."""
        steps_before_last = request.steps_in_flight + num_steps - 1
        last_start = request.num_computed + steps_before_last * self.limits.max_tokens_per_step
        return min(last_start + 1, request.max_computed) + self.limits.num_drafts

    def _allocate(self, request: Request, positions: int) -> bool:
        """Preempts the newest requests to make room. False if this one was among them."""
        while request.row is not None and not self.kv_cache.allocate(request, positions):
            self.preempt(next(reversed(self.running)))
        return request.row is not None

    def _prefill_token_budget(self, decodes: int) -> int:
        """How many prompt tokens the step may take."""
        limits, ready = self.limits, 0
        newest = itertools.islice(reversed(self.running), 1)
        for request in itertools.chain(
            newest, itertools.islice(self.waiting, len(self._free_rows))
        ):
            ready += 0 if request.decoding else request.length - request.num_computed
            if ready >= limits.max_num_tokens:
                break
        left = limits.max_num_tokens - decodes * (each := nodes(limits, decodes))
        packed = 0 if each > 1 else decodes  # drafts are verified in a pass of their own
        return min(left, token_budget(limits, packed, min(ready, left)) - packed)

    def _start_waiting(self, chunks: dict[Request, int], budget: int) -> dict[Request, int]:
        """Adds their first chunks to `chunks`, and returns how many positions each found cached."""
        new_requests: dict[Request, int] = {}
        source = next(iter(chunks), None)  # the last request whose tokens the step computes
        while request := self._next_to_start():
            forks = source is not None and _same_prompt(source, request)
            if source and forks and self.kv_cache.fork(source, request):
                self._start(request, len(request.prompt))
                new_requests[request], chunks[request], request.decoding = (
                    len(request.prompt),
                    0,
                    True,
                )
            elif budget and (cached := self.kv_cache.admit(request)) is not None:
                self._start(request, cached)
                new_requests[request], chunks[request] = cached, self._chunk(request, budget)
                budget, source = budget - chunks[request], request
            else:
                break
        return new_requests

    def _next_to_start(self) -> Request | None:
        newest, request = next(reversed(self.running), None), self.waiting.peek()
        if not self._free_rows or (newest and not newest.decoding):
            return None
        # One that was preempted waits for its last tokens.
        return None if request is None or request.steps_in_flight else request

    def _start(self, request: Request, cached: int) -> None:
        self.waiting.start(request)
        self.running[request] = None
        request.row, request.num_computed = self._free_rows.pop(), cached
        self.stats.prefix_hit_tokens += cached
        if request.cached_tokens is None:
            request.cached_tokens = cached

    def _chunk(self, request: Request, budget: int) -> int:
        """Schedules as many of the request's known tokens as the budget and the pages allow.

        A resumed request is computed as it was the first time: under a sparse policy it stops
        where it is cut, and a policy that selects or evicts again replays its output
        by decoding.
        """
        start, prompt_len = request.num_computed, len(request.prompt)
        self.kv_cache.slide_window(request, start)
        if not self._allocate(request, start + 1):
            return 0
        dense = self.kv_cache.dense_length(request)
        prefill_end = prompt_len if self.limits.replays_by_decoding else request.length
        goal = dense if start < dense else prefill_end
        stop = min(goal, start + budget, self.kv_cache.room(request))
        stop = request.num_computed = self.kv_cache.schedule_snapshot(request, start, stop)
        self.kv_cache.allocate(request, stop)
        self.kv_cache.publish(request)
        request.decoding = stop == prefill_end
        return stop - start

    def _fail(self, request: Request) -> None:
        """Attention weighs a masked value by 0, and 0 times NaN is NaN. So one bad token spoils
        the pages before it in its chunk, and a request that started on another's pages may not be
        at fault. It computes them for itself before it is given up."""
        if self.kv_cache.unpublish(request):
            request.shares_pages = False
            request.forget_bad_prompt_scores()
            self.preempt(request)
        elif request.constraint and request.sampling.biases():
            cause = "its constraint allows only tokens that are banned"
            request.cancel(ConstraintError(f"{request.name} was cancelled, because {cause}"))
        else:
            error = FloatingPointError(
                f"{request.name} was cancelled, because its logits after {request.length} tokens "
                "are not finite: the weights hold NaN or infinity or overflow float16, or every "
                "token is banned"
            )
            request.cancel(error)


def _same_prompt(source: Request, request: Request) -> bool:
    """Whether both are samples of one prompt, and neither has generated anything."""
    fresh = not (source.output or request.output)
    return source.prompt is request.prompt and fresh and request.shares_pages
