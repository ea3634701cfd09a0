"""Follows a sample's output through its grammar."""

import functools
import math
import threading
from collections.abc import Sequence
from concurrent import futures
from typing import Any

from jaxllm.grammars.grammar import Grammar, checked
from jaxllm.grammars.vocabulary import Vocabulary, vocabulary_of
from jaxllm.models.params import Params
from jaxllm.sampling.options import Sampling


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
    bans = any(bias == -math.inf for _, bias in sampling.biases())  # perhaps of the usual tokens
    try:
        return checked(_vocabulary(params), kind, getattr(sampling, kind), any_split=bans)
    except ValueError as error:
        raise ValueError(f"{kind} cannot be enforced: {str(error).strip()[:500]}") from None


def for_samples(grammar: Grammar | None, n: int) -> list[Constraint | None]:
    shared = PromptGrammar(grammar) if grammar else None
    return [Constraint(shared) if shared else None for _ in range(n)]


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
