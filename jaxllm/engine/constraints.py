"""Constrained output: llguidance says, on the host, which tokens may come next.

The samples of a prompt share a matcher's lexer, which has a lock and limits, so one task makes all
their masks. Prompts share nothing, so that none can fail or wait because of another.
"""

import collections
import functools
import threading
from collections.abc import Callable, Collection, Sequence
from concurrent import futures
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Int32

from jaxllm.engine import precompile
from jaxllm.engine.request import Request
from jaxllm.engine.row_outputs import Pass, new_tokens
from jaxllm.grammars.grammar import Grammar, checked
from jaxllm.grammars.vocabulary import Vocabulary, vocabulary_of
from jaxllm.models.params import Params
from jaxllm.sampling.options import Sampling

# One thread, so that masks which Ctrl-C has abandoned are done before the next ones begin.
_collecting = futures.ThreadPoolExecutor(1, "jaxllm-masks")
_matching = futures.ThreadPoolExecutor(32, "jaxllm-match")


class ConstraintError(ValueError):
    """A grammar failed after its request had started."""


class Masks(NamedTuple):
    allowed: Int32[np.ndarray, "rows words"]  # a bit for each token that each row may draw next
    late: Bool[np.ndarray, " rows"]  # rows that have no mask yet, and so must draw nothing


class PromptGrammar:
    """Its matcher is built when a sample first needs it, so a prompt that waits costs no memory."""

    def __init__(self, grammar: Grammar) -> None:
        self.grammar, self.start = grammar, functools.cache(grammar.matcher)
        self.lock = threading.Lock()  # a thread that waited for llguidance's could hold the GIL


class Constraint:
    """Follows one sample's output through its grammar."""

    def __init__(self, shared: PromptGrammar) -> None:
        self.shared, self.mask, self.error = shared, shared.grammar.first_mask, ""
        self.task: futures.Future[None] | None = None  # the last that was to call `advance`
        self.late = False  # whether its last step drew nothing
        self._matcher: Any = None
        self._length = 0  # of the text that `mask` follows, once the task is done

    @property
    def busy(self) -> bool:
        return bool(self.task and not self.task.done())

    def unread(self, output: Sequence[int], newest: Sequence[int]) -> list[int]:
        """The text is `output` and then `newest`. It shrinks if the engine has lost a launch."""
        if self._length > len(output) + len(newest):
            self._matcher, self._length, self.mask = None, 0, self.shared.grammar.first_mask
        return [*output[self._length :], *newest[max(self._length - len(output), 0) :]]

    def advance(self, tokens: list[int]) -> None:
        matcher = self._matcher = self._matcher or self.shared.start().deep_copy()
        if not matcher.is_stopped():
            matcher.consume_tokens(tokens)
        self.mask, self.error = matcher.compute_bitmask(), matcher.get_error()  # without the GIL
        self._length += len(tokens)


def compiled(params: Params, sampling: Sampling) -> Grammar | None:
    """Raises if the constraint cannot be enforced."""
    if (kind := sampling.constraint) is None:
        return None
    try:
        return checked(_vocabulary(params), kind, getattr(sampling, kind))
    except ValueError as error:
        raise ValueError(f"{kind} cannot be enforced: {str(error).strip()[:500]}") from None


def for_samples(grammar: Grammar | None, n: int) -> list[Constraint | None]:
    shared = PromptGrammar(grammar) if grammar else None
    return [Constraint(shared) if shared else None for _ in range(n)]


def start_masks(
    params: Params,
    requests: Sequence[Request],
    rows: int,
    unreported: Sequence[Pass],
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
        words = -(-vocabulary(params).vocab_size // 32)
        masks = Masks(np.full((rows, words), -1, np.int32), np.zeros(rows, bool))
        for row, request in own.items():
            _fill(masks, row, request)
        return masks

    return made.result if (made := precompile.submit(_collecting, collect)) else collect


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
        if task := precompile.submit(_matching, functools.partial(advance, shared)):
            started.append(task)
        else:
            advance(shared)
        for request in samples:
            request.constraint.task = task
    return started


def _fill(masks: Masks, row: int, request: Request) -> None:
    own = request.constraint
    masks.late[row] = own.late = own.busy
    if own.late:
        return
    masks.allowed[row] = np.frombuffer(own.mask, np.int32, count=masks.allowed.shape[1])
    if error := (own.task and own.task.exception()) or own.error[:500]:
        request.cancel(ConstraintError(f"the grammar of {request.name} failed: {error}"))


def end_tokens(params: Params) -> tuple[int, ...]:
    """One of these follows a complete text."""
    own = params.tokenizer.eos_token_id if params.tokenizer else None
    return params.generation_config.eos_token_ids or (() if own is None else (own,))


def vocabulary(params: Params) -> Any:
    """llguidance's tokenizer, which knows every token's bytes."""
    return _vocabulary(params).tokens


def _vocabulary(params: Params) -> Vocabulary:
    if params.tokenizer is None or not (ends := end_tokens(params)):
        raise ValueError("the model needs a tokenizer and an end token")
    return vocabulary_of(params.tokenizer, params.config.vocab_size, ends)
