"""A question with known answers, and how a reply to it is scored."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jaxllm import arguments


class Metric(NamedTuple):
    """`score` takes a reply and the known answers, and returns a number from 0 to 1."""

    name: str
    score: Callable[[str, Sequence[str]], float]


def _contains_all(reply: str, answers: Sequence[str]) -> float:
    return float(all(answer.casefold() in reply.casefold() for answer in answers))


CONTAINS_ALL = Metric("contains_all", _contains_all)


@dataclasses.dataclass(frozen=True)
class Question:
    """A prompt, and the answers that a reply is compared with.

    Attributes:
        name: How a message refers to it.
        length: The tokens that it was made to have, if it was generated.
        depth: Where its first fact stands, from 0 at the start of the text to 1 at its end.
        max_new_tokens: The length of reply that its benchmark allows.
        chat: Whether the prompt becomes a user's message, if the model has a chat template.
        context: The part of the prompt before what is asked, if that is known.
    """

    name: str
    task: str
    prompt: Any
    answers: Sequence[str]
    length: int | None = None
    depth: float | None = None
    metric: Metric = CONTAINS_ALL
    max_new_tokens: int | None = None
    chat: bool = False
    context: str | list[int] | None = None

    def score(self, text: str) -> float:
        return self.metric.score(text, self.answers)


def is_full(score: float) -> bool:
    """ROUGE adds a small number to its denominator, so a perfect reply falls just short of 1."""
    return math.isclose(score, 1, abs_tol=1e-6)


def answers_of(fields: dict[str, Any], name: str, blank: bool = False) -> list[str]:
    """A row's field of one answer or several. `blank` allows an answer that is only spaces."""
    value = fields.get(name)
    answers = value if isinstance(value, list) else [value]
    if not answers or not all(type(a) in (str, int) and (blank or str(a).strip()) for a in answers):
        raise ValueError(
            f"{name} must list the strings that a right answer contains, "
            f"not {arguments.brief(value)}"
        )
    return list(map(str, answers))


def text_of(fields: dict[str, Any], name: str, default: str | None = None) -> str:
    if (value := fields.get(name, default)) is None:
        raise ValueError(f"the row has no {name}")
    if not isinstance(value, str):
        raise arguments.WrongType(f"{name} must be a string, not {arguments.brief(value)}")
    return value
