"""Samples as arrays, laid out for training."""

from collections.abc import Sequence
from typing import Any, Self

import flax.struct
import numpy as np
from jaxtyping import Array, Bool, Float, Float32, Int

from jaxllm import arguments
from jaxllm.outputs import Completion


@flax.struct.dataclass
class Rollout:
    """A prompt's `n` rows stand next to each other. Past a row's length, every entry is 0.

    Attributes:
        tokens: The generated tokens, with the end token if one came.
        lengths: How many there are.
        logprobs: Theirs, after the penalties and the temperature (1 when greedy).
        stopped: Whether an end token or a stop sequence came.
        failed: Whether the sample ended because its logits were not finite. The entry of
            `logprobs` after its last token is then NaN.
        sequences: The prompt and then `tokens`, as `score` takes them.
        prompt_lengths: Where `tokens` start in `sequences`.
        stop_sequence: The index of the stop sequence that ended the row, or -1.
        loss_mask: Laid out like the result of `score`: whether `sequences[:, t + 1]` was
            generated, in this turn or an earlier one.
        sequence_logprobs: Those tokens' logprobs, in the same layout.
        hidden: For each of `hidden_layers`, the state from which each token was drawn.
    """

    tokens: Int[Array, "rows new"]
    lengths: Int[Array, " rows"]
    logprobs: Float32[Array, "rows new"]
    stopped: Bool[Array, " rows"]
    failed: Bool[Array, " rows"]
    sequences: Int[Array, "rows length+new"]
    prompt_lengths: Int[Array, " rows"]
    stop_sequence: Int[Array, " rows"]
    loss_mask: Bool[Array, "rows length+new-1"]
    sequence_logprobs: Float32[Array, "rows length+new-1"]
    hidden: tuple[Float[Array, "rows new hidden"], ...]
    top_tokens: Int[Array, "rows new k"] | None
    top_logprobs: Float32[Array, "rows new k"] | None
    prompt_logprobs: Float32[Array, "rows length-1"] | None = None

    @property
    def sequence_lengths(self) -> Int[Array, " rows"]:
        return self.prompt_lengths + self.lengths

    @classmethod
    def from_completions(
        cls,
        completions: Sequence[Completion],
        *,
        max_prompt_len: int | None = None,
        max_new_tokens: int | None = None,
    ) -> Self:
        """A row for each of an engine's completions, which need `logprobs=True`.

        The rows are as wide as the longest needs. Give both sizes to keep the shapes the same from
        call to call, so that a jitted function compiles once. A cancelled sample has `failed`.
        """
        listed = isinstance(completions, Sequence) and len(completions) > 0
        if not (listed and all(isinstance(one, Completion) for one in completions)):
            raise arguments.WrongType(
                f"completions must be a list of at least one, not {arguments.brief(completions)}"
            )
        if any(one.logprobs is None for one in completions):
            raise ValueError("the completions have no logprobs; generate them with logprobs=True")
        starts = np.array([len(one.prompt_token_ids) for one in completions], np.int32)
        lengths = np.array([len(one.token_ids) for one in completions], np.int32)
        new = _size("max_new_tokens", max_new_tokens, lengths)
        width = _size("max_prompt_len", max_prompt_len, starts) + new

        def rows(values: list[Any], width: int, dtype: str) -> Any:
            return np.stack([np.pad(np.array(row, dtype), (0, width - len(row))) for row in values])

        pairs = [([0] * (len(x.prompt_token_ids) - 1), x.logprobs or []) for x in completions]
        arrays: dict[str, Any] = {
            "tokens": rows([one.token_ids for one in completions], new, "int32"),
            "lengths": lengths,
            "logprobs": rows([own for _, own in pairs], new, "float32"),
            "stopped": np.array([one.finish_reason == "stop" for one in completions]),
            "failed": np.array([one.finish_reason == "cancelled" for one in completions]),
            "sequences": rows(
                [x.prompt_token_ids + x.token_ids for x in completions], width, "int32"
            ),
            "prompt_lengths": starts,
            "stop_sequence": np.full_like(lengths, -1),
            "loss_mask": rows([given + [1] * len(own) for given, own in pairs], width - 1, "bool"),
            "sequence_logprobs": rows(
                [[*given, *own] for given, own in pairs], width - 1, "float32"
            ),
        }
        return cls(**arrays, hidden=(), top_tokens=None, top_logprobs=None)


def _size(name: str, given: int | None, lengths: Int[np.ndarray, " rows"]) -> int:
    longest = max(int(lengths.max()), 1)
    return longest if given is None else arguments.integer(name, given, least=longest)
