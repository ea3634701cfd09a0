"""What the engine hands back."""

import dataclasses
import itertools
from typing import Any, Literal

type FinishReason = Literal["stop", "length", "cancelled"]


class ConstraintError(ValueError):
    """A grammar failed after its request had started."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Completion:
    """One generated continuation.

    Attributes:
        text: Without special tokens, the end token or a stop string. Empty without a tokenizer.
        token_ids: The generated tokens, with the one that ended them.
        logprobs: One per generated token, if they were asked for, like the fields after it.
        top_logprobs: For each generated token, the likeliest ids with their logprobs.
        prompt_logprobs: One for each token of the prompt but the first, at temperature 1.
        prompt_top_logprobs: For the same tokens, with both `prompt_logprobs` and `top_logprobs`.
        cached_tokens: How many tokens of the prompt did not have to be computed.
    """

    text: str
    token_ids: list[int]
    prompt_token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[float] | None
    top_logprobs: list[dict[int, float]] | None = None
    prompt_logprobs: list[float] | None = None
    prompt_top_logprobs: list[dict[int, float]] | None = None
    cached_tokens: int = dataclasses.field(default=0, compare=False)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Update:
    """What one sample of a request has gained since its last update.

    Attributes:
        request_id: What `Engine.add` returned.
        sample: Which of the request's `n` samples this is.
        completion: The whole result, in a sample's last update.
        error: Why the engine cancelled the sample, if it did.
        logprobs: Those of `token_ids`, if they were asked for, and `top_logprobs` likewise.
    """

    request_id: int
    sample: int
    text: str
    token_ids: list[int]
    completion: Completion | None
    error: Exception | None = None
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None


@dataclasses.dataclass(kw_only=True)
class Stats:
    """Counts since the engine was made.

    Attributes:
        steps: Runs of the model.
        computed_tokens: Tokens that went through the model, again after a preemption too.
        prefix_hit_tokens: Tokens that did not have to, because their pages were cached.
        drafted_tokens: Drafts that were verified; in a tree, those of every branch.
        accepted_tokens: Drafts that became output.
        pages_in_use: Pages that live requests hold now.
    """

    steps: int = 0
    computed_tokens: int = 0
    generated_tokens: int = 0
    prefix_hit_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    pages_in_use: int = 0
    peak_pages: int = 0


def merged(updates: list[Update]) -> list[Update]:
    """One for each sample. Several pile up while other callers run the steps."""
    groups: dict[tuple[int, int], list[Update]] = {}
    for update in updates:
        groups.setdefault((update.request_id, update.sample), []).append(update)
    return [
        group[0]
        if len(group) == 1
        else dataclasses.replace(
            group[-1],
            text="".join(update.text for update in group),
            **{name: _joined(group, name) for name in ("token_ids", "logprobs", "top_logprobs")},
        )
        for group in groups.values()
    ]


def _joined(updates: list[Update], name: str) -> Any:
    parts = [getattr(update, name) for update in updates]
    return None if parts[0] is None else list(itertools.chain(*parts))
