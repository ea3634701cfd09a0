"""Constrained output: llguidance says, on the host, which tokens may come next."""

import functools
import itertools
import json
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from jaxtyping import Int32

from jaxllm.engine import precompile
from jaxllm.engine.request import Request
from jaxllm.engine.row_outputs import Pass, new_tokens
from jaxllm.models.params import Params
from jaxllm.sampling.options import Sampling
from jaxllm.tokenizer import Tokenizer

# With free whitespace, a model can fill its whole output with it.
JSON_STYLE: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
EXACT: Any = {"lenient": False, "coerce_one_of": False}  # a schema must not turn these on

# A matcher is slow to build and quick to copy. But its copies share a lock, so their masks are made
# one at a time, and they share a limit on the lexer's states. So prompts take turns at several
# matchers of a grammar, and each is replaced after a while.
MATCHERS, PROMPTS_PER_MATCHER = 32, 32
_turns = itertools.count()

# One thread, so that masks which Ctrl-C has abandoned are done before the next ones begin.
_masking = ThreadPoolExecutor(1, "jaxllm-masks")


class ConstraintError(ValueError):
    """A grammar failed after its request had started."""


class Constraint:
    """Follows one sample's output through its grammar."""

    def __init__(self, matcher: Any) -> None:
        self.matcher, self._consumed = matcher, 0

    def copy(self) -> "Constraint":
        return Constraint(self.matcher.deep_copy())

    def catch_up(self, output: Sequence[int], newest: Sequence[int]) -> None:
        """The text is `output` and then `newest`. It shrinks if the engine has lost a launch."""
        if self._consumed > len(output) + len(newest):
            self.matcher.reset()
            self._consumed = 0
        unread = [*output[self._consumed :], *newest[max(self._consumed - len(output), 0) :]]
        if not self.matcher.is_stopped():
            self.matcher.consume_tokens(unread)
        self._consumed += len(unread)


def compiled(params: Params, sampling: Sampling) -> Constraint | None:
    """Raises if the constraint cannot be enforced. Its matcher is shared: advance only a copy."""
    if (kind := sampling.constraint) is None:
        return None
    turn = next(_turns)
    which = turn % MATCHERS, turn // (MATCHERS * PROMPTS_PER_MATCHER)
    try:
        return Constraint(_matcher(vocabulary(params), kind, getattr(sampling, kind), which))
    except ValueError as error:
        raise ValueError(f"{kind} cannot be enforced: {str(error).strip()[:500]}") from None


@functools.lru_cache(4 * MATCHERS)
def _matcher(tokens: Any, kind: str, text: Any, which: tuple[int, int]) -> Any:
    """`which` only tells the cache's matchers of one grammar apart."""
    import llguidance

    if kind == "json_schema":
        grammar = llguidance.LLMatcher.grammar_from_json_schema(text, JSON_STYLE, EXACT)
    elif kind == "choices":
        grammar = llguidance.grammar_from("choice", json.dumps(text, ensure_ascii=False))
    else:
        grammar = llguidance.grammar_from(kind, text)  # type: ignore[arg-type]
    limits = llguidance.LLParserLimits(verbose_errors=False)
    matcher = llguidance.LLMatcher(tokens, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()
    if problem := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
        raise ValueError("no text fits it" if problem.startswith("NoExtension") else problem)
    return matcher


def start_masks(
    params: Params, requests: Sequence[Request], rows: int, unreported: Sequence[Pass]
) -> Callable[[], Int32[np.ndarray, "rows words"]]:
    """Makes them in another thread, and returns a function that waits for them."""
    make = functools.partial(_masks, params, requests, rows, unreported)
    return made.result if (made := precompile.submit(_masking, make)) else make


def _masks(
    params: Params, requests: Sequence[Request], rows: int, unreported: Sequence[Pass]
) -> Int32[np.ndarray, "rows words"]:
    """A bit for each token that each row may draw next. It cancels a request whose grammar fails.

    `unreported` has the tokens that the requests do not know of yet.
    """
    from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par

    newest = {request: own for done in unreported for request, own in new_tokens(done).items()}
    constrained = {row: request for row, request in enumerate(requests) if request.constraint}
    for request in constrained.values():
        request.constraint.catch_up(request.output, newest.get(request, ()))
    found = allocate_token_bitmask(rows, vocabulary(params).vocab_size)
    matchers = [(request.constraint.matcher, row) for row, request in constrained.items()]
    if matchers:  # on several cores, without the GIL
        fill_next_token_bitmask_par(_executor(), matchers, found)
    for request in constrained.values():
        if error := request.constraint.matcher.get_error():
            request.cancel(ConstraintError(f"the grammar of {request.name} failed: {error[:500]}"))
    return found


def end_tokens(params: Params) -> tuple[int, ...]:
    """One of these follows a complete text."""
    own = params.tokenizer.eos_token_id if params.tokenizer else None
    return params.generation_config.eos_token_ids or (() if own is None else (own,))


def vocabulary(params: Params) -> Any:
    """llguidance's tokenizer, which knows every token's bytes."""
    if params.tokenizer is None or not (ends := end_tokens(params)):
        raise ValueError("the model needs a tokenizer and an end token")
    return _vocabulary(params.tokenizer, params.config.vocab_size, ends)


@functools.lru_cache(4)
def _vocabulary(tokenizer: Tokenizer, size: int, ends: tuple[int, ...]) -> Any:
    import llguidance

    return llguidance.LLTokenizer(tokenizer.as_json(), max(size, tokenizer.vocab_size), list(ends))


@functools.cache
def _executor() -> Any:
    import llguidance

    return llguidance.LLExecutor()
