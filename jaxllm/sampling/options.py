"""What a caller asks of one prompt's generation. Each option is declared here, once.

Its array on the device, its argument of `rollout`, its flag, its column in a table of prompts and
its field in the server's requests all follow from that.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxllm import arguments
from jaxllm.sampling import checks
from jaxllm.sampling.checks import MAX_BIASES

MAX_NEW_TOKENS = 256
MAX_SAMPLES = 4096
MAX_TOP_LOGPROBS = 64
CONSTRAINTS = ("json_schema", "regex", "choices", "grammar")


class Option(NamedTuple):
    """
    Attributes:
        kind: The type of its value or, if it is `repeated`, of each. None if it has no plain type.
        neutral: If the sampler reads it, as one number for each row, the value that does nothing.
        flag: Whether the commands take it.
    """

    check: Callable[[str, Any], Any]
    help: str
    kind: type | None = None
    neutral: float | None = None
    repeated: bool = False
    flag: bool = True


def _option(*args: Any, **fields: Any) -> Any:
    return dataclasses.field(default=None, metadata={"option": Option(*args, **fields)})


def _integer(help: str, least: int = 1, most: int = 2**31 - 1, **fields: Any) -> Any:
    return _option(
        functools.partial(arguments.integer, least=least, most=most), help, int, **fields
    )


def _number(help: str, neutral: float, most: float = 1e30) -> Any:
    """Above 0, or from 0 if that is neutral."""
    check = functools.partial(arguments.number, zero=not neutral, most=most)
    return _option(check, help, float, neutral)


def _switch(help: str, flag: bool = True) -> Any:
    return _option(arguments.flag, help, bool, flag=flag)


def _token_ids(help: str) -> Any:
    return _option(checks.token_ids, help, int, repeated=True)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling:
    """Sampling settings. What is left as None follows the checkpoint's generation config.

    docs/generation.md describes them in full.
    """

    max_new_tokens: int | None = _integer("The most tokens to generate.")
    temperature: float | None = _number("0 is greedy.", neutral=0)
    top_k: int | None = _integer("Keep the k likeliest tokens.", least=0, neutral=0)
    top_p: float | None = _number("Keep the likeliest tokens, up to this probability.", 1, most=1)
    min_p: float | None = _number("Keep tokens at least this fraction as likely as the top.", 0, 1)
    repetition_penalty: float | None = _number("Above 1, discourages repeats.", neutral=1)
    seed: int | None = _integer("Makes sampling repeatable.", least=0, most=2**64 - 1)
    n: int | None = _integer("How many completions to draw.", most=MAX_SAMPLES, flag=False)
    stop: str | Sequence[str] | None = _option(
        checks.stop_strings, "A string that ends the text.", str, repeated=True
    )
    stop_token_ids: Sequence[int] | None = _token_ids("A token that ends the text.")
    ignore_eos: bool | None = _switch("Go on past the model's end tokens.")
    logprobs: bool | None = _switch("Report each generated token's logprob.", flag=False)
    skip_special_tokens: bool | None = _switch("Leave special tokens out, as by default.")
    tools: Sequence[Any] | None = _option(checks.tools, "What the model may call.")
    chat_template_kwargs: Mapping[str, Any] | None = _option(
        checks.keywords, "Further variables of the chat template."
    )
    min_new_tokens: int | None = _integer("No end token comes before this many.", 0, neutral=0)
    logit_bias: Mapping[int, float] | None = _option(checks.biases, "Added to these ids' logits.")
    presence_penalty: float | None = _option(
        checks.signed, "Lowers the logits of generated tokens.", float, neutral=0
    )
    frequency_penalty: float | None = _option(
        checks.signed, "Lowers them for each time that they came.", float, neutral=0
    )
    top_logprobs: int | None = _integer(
        "Report this many of the likeliest tokens.", 0, MAX_TOP_LOGPROBS, flag=False
    )
    prompt_logprobs: bool | None = _switch("Report the prompt's logprobs.", flag=False)
    prompt_logprobs_from: int | None = _integer("The first token to score.", flag=False)
    json_schema: Mapping[str, Any] | str | None = _option(
        checks.schema, "The text is JSON that fits this schema.", str
    )
    regex: str | None = _option(checks.text, "The text matches this regular expression.", str)
    choices: Sequence[str] | None = _option(
        checks.choices, "A string that the whole text may be.", str, repeated=True
    )
    grammar: str | None = _option(checks.text, "The text follows this Lark or GBNF grammar.", str)
    suppress_tokens: Sequence[int] | None = _token_ids("A token that is never drawn.")
    begin_suppress_tokens: Sequence[int] | None = _token_ids("A token that is not drawn first.")
    evict_at: int | None = _integer("A sparse policy cuts this many first tokens, and no others.")
    cache_salt: str | None = _option(
        checks.text, "Only requests with equal salts share cached pages.", str, flag=False
    )

    def __post_init__(self) -> None:
        for name, value in self.given().items():
            object.__setattr__(self, name, check_option(name, value))
        if len(both := [name for name in CONSTRAINTS if name in self.given()]) > 1:
            raise ValueError(f"{' and '.join(both)} each constrain the text; give one of them")
        if (count := len(self.biases())) > MAX_BIASES:
            raise ValueError(
                f"logit_bias and the suppressed tokens are {count} ids, and {MAX_BIASES} fit"
            )

    @property
    def constraint(self) -> str | None:
        """The name of the option that constrains the text."""
        return next((name for name in CONSTRAINTS if getattr(self, name) is not None), None)

    def biases(self) -> list[tuple[int, float]]:
        """What is added to the logits. Those that hold only for the first token come last."""
        banned = (*(self.suppress_tokens or ()), *(self.begin_suppress_tokens or ()))
        return [*(self.logit_bias or {}).items(), *((token, -math.inf) for token in banned)]

    def given(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if value is not None}


OPTIONS: dict[str, Option] = {f.name: f.metadata["option"] for f in dataclasses.fields(Sampling)}
FIELDS = tuple(OPTIONS)
NEUTRAL = {name: o.neutral for name, o in OPTIONS.items() if o.neutral is not None}


def check_option(name: str, value: Any) -> Any:
    return OPTIONS[name].check(name, value)
