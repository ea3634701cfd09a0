"""Which results `score` gives beside the logprobs."""

from typing import Any, NamedTuple

from jaxtyping import Array, Int

from jaxllm.layers.lm_head import LMHead
from jaxllm.layers.logprobs import Scores, TopLogprobs


class ExtraResults(NamedTuple):
    entropy: bool
    greedy: bool
    top_logprobs: int

    @property
    def top(self) -> int:
        """How many of the likeliest tokens that takes."""
        return max(self.top_logprobs, int(self.greedy))

    def __call__(self, heads: list[LMHead], targets: Array, temperature: Array, keep: bool) -> Any:
        scores = heads[0].scores(targets, temperature, self.entropy, self.top, keep)
        return self.results(scores, targets)

    def results(self, scores: Scores, targets: Int[Array, "*tokens"]) -> tuple[Any, ...]:
        top: TopLogprobs | Any = scores.top
        return (
            scores.logprobs,
            *([scores.entropy] if self.entropy else []),
            *([top.tokens[..., 0] == targets] if self.greedy else []),
            *([top] if self.top_logprobs else []),
        )
