"""Constrained output: llguidance says, on the host, which tokens may come next.

The samples of a prompt share a matcher's lexer, which has a lock and limits, so one task makes all
their masks. Prompts share nothing, so that none can fail or wait because of another.
"""

import collections
import functools
from collections.abc import Callable, Collection, Sequence
from concurrent import futures
from typing import Any

import numpy as np
from jaxtyping import Bool, Int32

from jaxllm.engine.request import Request
from jaxllm.engine.row_outputs import InFlight, new_tokens
from jaxllm.grammars.constraint import PromptGrammar, vocabulary
from jaxllm.models.params import Params
from jaxllm.outputs import ConstraintError
from jaxllm.programs.program import submit

# One thread, so that masks which Ctrl-C has abandoned are done before the next ones begin.
_collecting = futures.ThreadPoolExecutor(1, "jaxllm-masks")
_matching = futures.ThreadPoolExecutor(32, "jaxllm-match")


# A bit for each token that a row may draw next, and whether its mask is late, so it draws none.
type Masks = tuple[Int32[np.ndarray, "rows words"], Bool[np.ndarray, " rows"]]


def mask_words(params: Params) -> int:
    return -(-params.config.vocab_size // 32)


def start_masks(
    params: Params,
    requests: Sequence[Request],
    rows: int,
    unreported: Sequence[InFlight],
    decodes: Collection[Request],
    timeout: float | None,
) -> Callable[[], Masks]:
    """Makes them in other threads, and returns a function that waits for them.

    `unreported` has the tokens that the requests do not know of yet. Only `decodes` can be late,
    which they are after `timeout` seconds. A request whose grammar fails is cancelled.
    """

    def collect() -> Masks:
        newest = {request: own for done in unreported for request, own in new_tokens(done).items()}
        own = {row: request for row, request in enumerate(requests) if request.constraint}
        chunks = set(own.values()).difference(decodes)
        futures.wait(_tasks(chunks))
        futures.wait(_start_tasks(own.values(), newest), timeout)
        futures.wait(_tasks(chunks))
        words = -(-vocabulary(params).vocab_size // 32)  # a tokenizer may outnumber the logits
        masks = np.full((rows, words), -1, np.int32), np.zeros(rows, bool)
        for row, request in own.items():
            _fill(masks, row, request)
        return masks[0][:, : mask_words(params)], masks[1]

    return made.result if (made := submit(_collecting, collect)) else collect


def _tasks(requests: Collection[Request]) -> set[futures.Future[None]]:
    return {request.constraint.task for request in requests} - {None}


def _start_tasks(
    requests: Collection[Request], newest: dict[Request, list[int]]
) -> list[futures.Future[None]]:
    """A request that is still busy has drawn nothing since its task began, so it needs no other."""
    work: dict[PromptGrammar, dict[Request, Any]] = collections.defaultdict(dict)
    for request in requests:
        own = request.constraint
        if not own.busy and (tokens := own.unread(request.output, newest.get(request, ()))):
            work[own.shared][request] = functools.partial(own.advance, tokens)

    def advance(shared: PromptGrammar) -> None:
        with shared.lock:
            for request, advance_one in work[shared].items():
                if not request.finish_reason:
                    advance_one()

    started = []
    for shared, samples in work.items():
        if task := submit(_matching, functools.partial(advance, shared)):
            started.append(task)
        else:
            advance(shared)
        for request in samples:
            request.constraint.task = task
    return started


def _fill(masks: Masks, row: int, request: Request) -> None:
    own, (allowed, late) = request.constraint, masks
    late[row] = own.late = own.busy
    if own.late:
        return
    allowed[row] = np.frombuffer(own.mask, np.int32, count=allowed.shape[1])
    if error := (own.task and own.task.exception()) or own.error[:500]:
        request.cancel(ConstraintError(f"the grammar of {request.name} failed: {error}"))
