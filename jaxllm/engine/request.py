"""One sample of one prompt, from submission to its last token."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from jaxllm.engine.page_pool import hash_tokens
from jaxllm.outputs import Completion, FinishReason, Update
from jaxllm.sampling.options import Sampling
from jaxllm.text.detokenizer import Decode, Detokenizer


@dataclasses.dataclass(eq=False)
class Request:
    """The tokens are the truth: the cache, the device's state and the text all follow from them."""

    prompt: list[int]
    max_new_tokens: int
    sampling: Sampling = dataclasses.field(default_factory=Sampling)
    seed: int = 0
    sample: int = 0
    end_tokens: frozenset[int] = frozenset()
    cache_salt: bytes = b""  # only requests with equal salts share pages
    name: str = "the prompt"
    detokenize: Decode | None = None
    constraint: Any = None  # a `Constraint`

    output: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    top_logprobs: list[dict[int, float]] = dataclasses.field(default_factory=list)
    # Each scored token's logprob and top logprobs. The samples of a prompt share the list.
    prompt_scores: list[tuple[float, dict[int, float]]] = dataclasses.field(default_factory=list)
    finish_reason: FinishReason | None = None
    error: Exception | None = None
    cached_tokens: int | None = None  # that it found in the prefix cache when it first started

    # Where the updates go, and how much they have told.
    id: int = 0
    outbox: Callable[[Update], None] | None = None
    streams: bool = False  # if not, there is one update, at the end
    reported_tokens: int = 0
    reported_characters: int = 0

    # Where the request stands in the scheduler.
    row: int | None = None  # of the state on the device, while it runs
    num_computed: int = 0  # positions that are certain to be cached once all launches have ended
    steps_in_flight: int = 0  # decode steps that were launched, and whose output has not come
    decoding: bool = False  # whether it goes on a token at a time, rather than in chunks
    shares_pages: bool = True  # whether it may start on pages that another request has written

    _page_hashes: list[bytes] = dataclasses.field(default_factory=list)
    _detokenizer: Detokenizer | None = None

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)

    @property
    def cut_len(self) -> int:
        """The tokens that a policy's first eviction cuts."""
        return self.sampling.evict_at or len(self.prompt)

    @property
    def max_computed(self) -> int:
        """The last token is never cached."""
        return len(self.prompt) + self.max_new_tokens - 1

    @property
    def unscored(self) -> int | None:
        """The first token of the prompt whose logprob is wanted and has not come."""
        first = (self.sampling.prompt_logprobs_from or 1) + len(self.prompt_scores)
        return first if self.sampling.prompt_logprobs and first < len(self.prompt) else None

    def add_prompt_scores(
        self, first: int, logprobs: list[float], top: list[dict[int, float]]
    ) -> None:
        """Of the tokens from `first` on. After a preemption, some may come a second time."""
        if (wanted := self.unscored) is not None and first <= wanted:
            scores = zip(logprobs, top or [{}] * len(logprobs), strict=True)
            self.prompt_scores += list(scores)[wanted - first : len(self.prompt) - first]

    def forget_bad_prompt_scores(self) -> None:
        if any(math.isnan(logprob) for logprob, _ in self.prompt_scores):
            self.prompt_scores = []

    def tokens(self, start: int, stop: int) -> list[int]:
        count = len(self.prompt)
        return self.prompt[start:stop] + self.output[max(start - count, 0) : max(stop - count, 0)]

    def page_hash(self, entry: int, page_size: int) -> bytes:
        """The prefix cache's key for a page of the request's tokens."""
        keys = self._page_hashes
        for start in range(len(keys) * page_size, (entry + 1) * page_size, page_size):
            previous = keys[-1] if keys else self.cache_salt
            keys.append(hash_tokens(previous, self.tokens(start, start + page_size)))
        return keys[entry]

    def cut_hash(self, page_size: int) -> bytes:
        """It stands for the tokens that are cut."""
        full = self.cut_len // page_size
        previous = self.page_hash(full - 1, page_size) if full else self.cache_salt
        return hash_tokens(previous, [*self.prompt[full * page_size : self.cut_len], -1])

    def extend(
        self, tokens: Sequence[int], logprobs: Sequence[float], top: Sequence[dict[int, float]] = ()
    ) -> int:
        """Takes tokens until one ends the request, and returns how many it took."""
        before = len(self.output)
        self.top_logprobs += top
        for token, logprob in zip(tokens, logprobs, strict=False):
            if self.finish_reason:
                break
            self.logprobs.append(logprob)
            self.output.append(token)
            if token in self.end_tokens or (self.sampling.stop and self._detokenized().stopped):
                self.finish_reason = "stop"
            elif len(self.output) >= self.max_new_tokens:
                self.finish_reason = "length"
        del self.top_logprobs[len(self.output) :]
        return len(self.output) - before

    def cancel(self, error: Exception | None = None) -> None:
        if not self.finish_reason:
            self.error, self.finish_reason = error, "cancelled"

    def restart(self) -> None:
        """Readies the request for a new scheduler, and mends an `extend` that was interrupted."""
        self.row, self.num_computed, self.steps_in_flight, self.decoding = None, 0, 0, False
        self._detokenizer = None
        del self.logprobs[len(self.output) :], self.top_logprobs[len(self.output) :]
        if self.output and not self.finish_reason:  # the last token may not have been checked
            self.extend([self.output.pop()], [self.logprobs.pop()])

    def report(self, interval: int = 1) -> None:
        """Sends the caller what is new: its first token, `interval` further ones, or its end."""
        reason, tokens = self.finish_reason, self.output[self.reported_tokens :]
        enough = len(tokens) >= (interval if self.reported_tokens else 1)
        if self.outbox is None or not (reason or (self.streams and enough)):
            return
        text = self._detokenized(final=bool(reason)).certain_text() if self.detokenize else ""
        update = Update(
            request_id=self.id,
            sample=self.sample,
            text=text[self.reported_characters :],
            token_ids=tokens,
            logprobs=self.logprobs[self.reported_tokens :] if self.sampling.logprobs else None,
            top_logprobs=self.top_logprobs[self.reported_tokens :]
            if self.sampling.top_logprobs
            else None,
            completion=self._completion(text, reason) if reason else None,
            error=self.error,
        )
        self.outbox(update)
        self.reported_tokens, self.reported_characters = len(self.output), len(text)
        if reason:
            self.outbox = self.constraint = None  # a matcher can hold megabytes

    def _completion(self, text: str, reason: FinishReason) -> Completion:
        k, scored = self.sampling.top_logprobs, self.sampling.prompt_logprobs
        return Completion(
            text=text,
            token_ids=list(self.output),
            prompt_token_ids=list(self.prompt),
            finish_reason=reason,
            cached_tokens=self.cached_tokens or 0,
            logprobs=list(self.logprobs) if self.sampling.logprobs else None,
            top_logprobs=list(self.top_logprobs) if k else None,
            prompt_logprobs=[logprob for logprob, _ in self.prompt_scores] if scored else None,
            prompt_top_logprobs=[top for _, top in self.prompt_scores] if scored and k else None,
        )

    def _detokenized(self, final: bool = False) -> Detokenizer:
        """The detokenizer, once it has read the output so far, less an end token."""
        assert self.detokenize is not None
        self._detokenizer = self._detokenizer or Detokenizer(
            self.detokenize, self.prompt, self.sampling.stop or ()
        )
        ended = bool(self.output) and self.output[-1] in self.end_tokens
        new = self.output[self._detokenizer.num_tokens : len(self.output) - ended]
        self._detokenizer.extend(new, final)
        return self._detokenizer
