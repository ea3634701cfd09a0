"""The engine's loop, and how callers on several threads share it.

The loop has no thread of its own. Callers put requests in one inbox, and each waits on a queue of
its own for updates. Whichever caller is waiting runs the next step, for all of them.
"""

import collections
import contextlib
import dataclasses
import itertools
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from jaxllm import progress
from jaxllm.engine.limits import MAX_STEPS
from jaxllm.engine.request import Request
from jaxllm.engine.runner import Runner
from jaxllm.engine.scheduler import Scheduler
from jaxllm.interrupts import holding_ctrl_c
from jaxllm.outputs import Completion, Stats, Update

HANDOVER = 0.005  # seconds after which a waiting caller looks whether another is still stepping


class EngineLoop:
    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.scheduler = Scheduler(runner.limits, Stats())
        self._inbox: collections.deque[Request] = collections.deque()  # new or cancelled
        self._requests: dict[Request, None] = {}  # those that have not ended, oldest first
        self._arrived: dict[Request, None] = {}  # those of them that the scheduler has yet to get
        self._lock = threading.RLock()
        self._inside = self._broken = False
        self._tokens_at_restart: int | None = None  # generated in all, by the last restart

    def _step(self, max_steps: int, stream_interval: int = 1) -> None:
        self._admit()
        batch = self.scheduler.schedule(max_steps)
        output = self.runner.run(batch)
        for request in self.scheduler.update(output):
            self._report(request, stream_interval)

    def step(self, max_steps: int = MAX_STEPS, stream_interval: int = 1) -> None:
        """Runs a launch. After a restart it runs as many as the next token takes, or a caller who
        restarts between any two steps would only ever compute the lost keys and values again."""
        while True:
            self.exclusively(lambda: self._step(max_steps, stream_interval))
            if not self._requests:
                self._tokens_at_restart = None
            if self._tokens_at_restart != self.scheduler.stats.generated_tokens:
                return

    def add(self, requests: Sequence[Request]) -> None:
        self._inbox.extend(requests)

    def cancel(self, requests: Sequence[Request]) -> bool:
        """Takes no lock, so that a signal handler or the garbage collector can call it."""
        live = [request for request in requests if not request.finish_reason]
        for request in live:
            request.cancel()
        self._inbox.extend(live)
        return bool(live)

    def complete(self, requests: Sequence[Request], show: bool | None) -> list[Completion]:
        done: dict[int, Any] = {}
        with (
            contextlib.closing(self._updates(requests, streams=False)) as updates,
            progress.task("Generating", len(requests), show) as advance,
        ):
            for update in updates:
                done[update.request_id] = update.completion
                advance(1)
        if not self.runner.programs.warm:  # or what is being compiled is for another's request
            self.runner.programs.wait()  # so that a later process finds them on disk
        return [done[number] for number in range(len(requests))]

    def stream(self, request: Request, show: bool | None) -> Iterator[str]:
        with contextlib.closing(self._updates([request], streams=True)) as updates:
            with progress.task("Compiling and reading the prompt", None, show):
                first = next(updates)
            yield from (update.text for update in itertools.chain([first], updates) if update.text)

    def stats(self) -> Stats:
        def snapshot() -> Stats:
            in_use = self.scheduler.kv_cache.pages_in_use
            return dataclasses.replace(self.scheduler.stats, pages_in_use=in_use)

        return self.exclusively(snapshot)

    def restart_after(self, action: Callable[[], None]) -> None:
        """Live requests keep their tokens, and all keys and values are computed again."""

        def both() -> None:
            action()
            self._restart()

        self.exclusively(both)

    def exclusively[T](self, action: Callable[[], T]) -> T:
        """Reads the inbox and runs `action`, one thread at a time and with Ctrl-C held back."""
        with self._lock:
            return holding_ctrl_c(lambda: self._repairing(action))

    def _repairing[T](self, action: Callable[[], T]) -> T:
        """After an exception, the next call starts again from the requests' tokens."""
        if self._inside:
            raise RuntimeError("in the middle of a step, an engine takes only cancel")
        try:
            self._inside = True
            if self._broken:
                self._restart()
            self._broken = True
            while self._inbox:
                self._receive(self._inbox[0])
                self._inbox.popleft()
            result = action()
            self._broken = False
            return result
        finally:
            self._inside = False

    def _updates(self, requests: Sequence[Request], streams: bool) -> Generator[Update, None, None]:
        """Runs the requests, numbered from 0. If it is left early, it cancels them."""
        outbox: queue.SimpleQueue[Update] = queue.SimpleQueue()
        for number, request in enumerate(requests):
            request.id, request.outbox, request.streams = number, outbox.put, streams
        try:
            self.add(requests)
            left = len(requests)
            while left:
                update = self._next_update(outbox)
                if update.error:
                    raise update.error
                left -= update.completion is not None
                yield update
        finally:
            self.cancel(requests)

    def _next_update(self, outbox: queue.SimpleQueue[Update]) -> Update:
        """Steps until an update comes, or waits for it while another thread steps."""

        def try_to_step() -> bool:
            if not self._lock.acquire(blocking=False):
                return False
            try:
                if outbox.empty():
                    self._repairing(lambda: self._step(MAX_STEPS))
                return True
            finally:
                self._lock.release()

        while True:
            waits = outbox.empty() and not holding_ctrl_c(try_to_step)
            with contextlib.suppress(queue.Empty):
                return outbox.get(block=waits, timeout=HANDOVER)

    def _receive(self, request: Request) -> None:
        if request.finish_reason:
            self._report(request)
        else:
            self._requests[request] = self._arrived[request] = None

    def _admit(self) -> None:
        """A request whose programs are still being compiled waits, and the others go on."""
        for request in self.runner.ready_among(self._arrived):
            del self._arrived[request]
            self.scheduler.add(request)
        if self._arrived and len(self._arrived) == len(self._requests):
            time.sleep(HANDOVER)

    def _report(self, request: Request, stream_interval: int = 1) -> None:
        ended = request.finish_reason
        request.report(stream_interval)
        if ended:
            self.scheduler.remove(request)
            self._requests.pop(request, None)
            self._arrived.pop(request, None)

    def _restart(self) -> None:
        self.runner.reset()
        self._arrived.clear()
        self.scheduler = Scheduler(self.runner.limits, self.scheduler.stats)
        self._tokens_at_restart = self.scheduler.stats.generated_tokens if self._requests else None
        for request in list(self._requests):
            request.restart()
            self._receive(request)
