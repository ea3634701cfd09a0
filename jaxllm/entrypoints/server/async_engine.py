"""Runs an `Engine` in a thread, and hands its updates to the event loop.

The thread never waits for a client. A request's updates pile up in a queue of its own, and its
number of tokens bounds them.
"""

import asyncio
import contextlib
import dataclasses
import functools
import logging
import math
import threading
import time
from collections.abc import AsyncIterator, Callable, Sequence

from jaxllm.engine.engine import Engine
from jaxllm.entrypoints.server import workers
from jaxllm.entrypoints.server.errors import ApiError, refusing
from jaxllm.outputs import ConstraintError, Stats, Update, merged
from jaxllm.sampling.options import Sampling
from jaxllm.text.encode import Prompt

CHUNKS_PER_LAUNCH = 64
LONGEST_INTERVAL = 4  # tokens


def stream_interval(tokens_per_launch: int) -> int:
    """A chunk for every token of hundreds of streams would take longer than the launch does."""
    return min(math.ceil(tokens_per_launch / CHUNKS_PER_LAUNCH) or 1, LONGEST_INTERVAL)


@dataclasses.dataclass(eq=False)
class Job:
    """One HTTP request. Sample s of its prompt p is its choice `p * n + s`."""

    n: int
    unfinished: int
    ids: list[int] = dataclasses.field(default_factory=list)
    queue: asyncio.Queue[Update | None] = dataclasses.field(default_factory=asyncio.Queue)
    arrived: float | None = dataclasses.field(default_factory=time.monotonic)


class AsyncEngine:
    """Apart from `_run`, everything here happens in the event loop."""

    def __init__(self, engine: Engine, max_queued: int) -> None:
        self.engine, self.max_queued = engine, max_queued
        self.stats, self.queued = Stats(), 0  # sequences that run or wait
        self.ready = self.failed = self._closing = False
        self.on_first_token: Callable[[float], None] = lambda seconds: None
        self._jobs: dict[int, Job] = {}
        self._early: dict[int, list[Update]] = {}  # those that came before `add` had returned
        self._work = threading.Event()

    @contextlib.asynccontextmanager
    async def running(
        self, on_ready: Callable[[], None], on_failure: Callable[[], None]
    ) -> AsyncIterator[None]:
        thread = threading.Thread(
            target=self._run, args=(asyncio.get_running_loop(), on_ready, on_failure)
        )
        thread.start()
        try:
            yield
        finally:
            self._closing = True
            self._work.set()
            await asyncio.to_thread(thread.join)

    async def submit(self, prompts: Sequence[Prompt], sampling: Sampling) -> Job:
        """Queues all the prompts, or none."""
        job = Job(sampling.n or 1, len(prompts) * (sampling.n or 1))
        self.check_room(job.unfinished)
        self.queued += job.unfinished
        try:
            for prompt in prompts:
                job.ids.append(await self._add(prompt, sampling))
                self._jobs[job.ids[-1]] = job
                self._deliver(self._early.pop(job.ids[-1], []))
                if self.failed:  # while `add` ran
                    raise ApiError(503, "The engine has failed.")
        except BaseException:
            self._finish(job, (len(prompts) - len(job.ids)) * job.n)
            self.cancel(job)
            raise
        finally:
            self._work.set()
        return job

    def check_room(self, sequences: int) -> None:
        if self.failed:
            raise ApiError(503, "The engine has failed.")
        if sequences > self.max_queued:
            raise ApiError(400, f"The server takes {self.max_queued} sequences at a time.", "n")
        if self.queued + sequences > self.max_queued:
            raise ApiError(429, f"The server has {self.queued} sequences queued; try again later.")

    def cancel(self, job: Job) -> None:
        for request_id in job.ids:
            self.engine.cancel(request_id)

    async def updates(self, job: Job) -> AsyncIterator[tuple[int, Update]]:
        """Each with its choice's index. A reader that has fallen behind gets fewer, larger ones."""
        while job.unfinished or not job.queue.empty():
            taken = [
                await job.queue.get(),
                *(job.queue.get_nowait() for _ in range(job.queue.qsize())),
            ]
            if None in taken:
                raise ApiError(500, "The engine has failed.")
            for update in merged(list(filter(None, taken))):
                if update.error:
                    status = 400 if isinstance(update.error, ConstraintError) else 500
                    raise ApiError(status, str(update.error))
                yield job.ids.index(update.request_id) * job.n + update.sample, update

    async def _add(self, prompt: Prompt, sampling: Sampling) -> int:
        add = functools.partial(self.engine.add, prompt, sampling=sampling)
        with refusing():
            if sampling.constraint:
                return await workers.compiling(add)
            return await workers.by_size(len(prompt), add)

    def _run(
        self,
        loop: asyncio.AbstractEventLoop,
        on_ready: Callable[[], None],
        on_failure: Callable[[], None],
    ) -> None:
        try:
            self.engine.warmup(constraints=True)
            self.ready, interval = True, 1
            on_ready()
            while self._work.wait() and not self._closing:
                self._work.clear()
                while self.engine.busy and not self._closing:
                    # These fail one request. The next step reports that in its last update.
                    with contextlib.suppress(FloatingPointError, ConstraintError):
                        updates = self.engine.step(None, stream_interval=interval)
                        before, self.stats = self.stats, self.engine.stats
                        interval = stream_interval(
                            self.stats.generated_tokens - before.generated_tokens
                        )
                        loop.call_soon_threadsafe(self._deliver, updates)
        except Exception:
            logging.getLogger(__name__).exception("The engine has failed.")
            loop.call_soon_threadsafe(self._fail)
            on_failure()

    def _deliver(self, updates: list[Update]) -> None:
        for update in updates:
            if (job := self._jobs.get(update.request_id)) is None:
                self._early.setdefault(update.request_id, []).append(update)
                continue
            if job.arrived and update.token_ids:
                self.on_first_token(time.monotonic() - job.arrived)
                job.arrived = None
            job.queue.put_nowait(update)
            if update.completion:
                self._finish(job, 1)

    def _finish(self, job: Job, sequences: int) -> None:
        self.queued -= sequences
        job.unfinished -= sequences
        if not job.unfinished:
            for request_id in job.ids:
                self._jobs.pop(request_id, None)

    def _fail(self) -> None:
        self.failed = True
        for job in self._jobs.values():
            job.queue.put_nowait(None)
