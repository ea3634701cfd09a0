"""What a caller asks of one prompt's generation."""

import dataclasses
import json
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxllm import arguments

MAX_NEW_TOKENS = 256
MAX_SAMPLES = 4096
MAX_TOP_LOGPROBS = 64
MAX_BIASES = 1024
CONSTRAINTS = ("json_schema", "regex", "choices", "grammar")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling:
    """Sampling settings. What is left as None follows the checkpoint's generation config.

    Attributes:
        max_new_tokens: By default 256, or as many as the context allows.
        temperature: 0 is greedy.
        top_k: Keeps the k likeliest tokens; 0 keeps all.
        top_p: Keeps the fewest likeliest tokens whose probabilities reach this sum.
        min_p: Keeps tokens at least this fraction as likely as the likeliest.
        repetition_penalty: Above 1, lowers the logits of tokens in the prompt or the output.
        seed: Makes sampling repeatable, whatever else is in the batch.
        n: How many completions to draw.
        stop: Strings that end the text, and are left out of it.
        stop_token_ids: Tokens that end it, besides the model's end tokens.
        ignore_eos: Goes on past the model's end tokens.
        logprobs: Reports each token's log-probability, after the penalties and the temperature
            (1 when greedy) and before the filters.
        skip_special_tokens: False keeps special tokens in the text, but for the one that ends it.
        tools: What the model may call, as JSON schemas or functions, for the chat template.
        chat_template_kwargs: Further variables of the chat template, such as `enable_thinking`.
        min_new_tokens: No end token is drawn before this many tokens.
        logit_bias: Is added to the logits of these token ids. `-inf` bans a token.
        presence_penalty: Is taken from the logit of each token that has been generated.
        frequency_penalty: Likewise, for each time that it has been.
        top_logprobs: Reports this many of the likeliest tokens at each step.
        prompt_logprobs: Reports the logprobs of the prompt's tokens, from `prompt_logprobs_from`
            (1 by default) on. Only the tokens before that can come from the prefix cache.
        json_schema: The text is JSON that fits this schema. Or it matches `regex`, is one of
            `choices`, or follows `grammar`, in Lark or GBNF.
        suppress_tokens: Are never drawn. `begin_suppress_tokens` are not drawn first.
        cache_salt: Only requests with the same salt share pages of the prefix cache.
    """

    max_new_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    n: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool | None = None
    logprobs: bool | None = None
    skip_special_tokens: bool | None = None
    tools: Sequence[Any] | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    min_new_tokens: int | None = None
    logit_bias: Mapping[int, float] | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    top_logprobs: int | None = None
    prompt_logprobs: bool | None = None
    prompt_logprobs_from: int | None = None
    json_schema: Mapping[str, Any] | str | None = None
    regex: str | None = None
    choices: Sequence[str] | None = None
    grammar: str | None = None
    suppress_tokens: Sequence[int] | None = None
    begin_suppress_tokens: Sequence[int] | None = None
    cache_salt: str | None = None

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


FIELDS = tuple(field.name for field in dataclasses.fields(Sampling))


def check_option(name: str, value: Any) -> Any:
    match name:
        case "max_new_tokens" | "prompt_logprobs_from":
            return arguments.integer(name, value)
        case "n":
            return arguments.integer(name, value, most=MAX_SAMPLES)
        case "top_logprobs":
            return arguments.integer(name, value, least=0, most=MAX_TOP_LOGPROBS)
        case "presence_penalty" | "frequency_penalty":
            return _signed(name, value)
        case "logit_bias":
            return {
                token: _signed(f"the bias of {token}", x, bans=True) for token, x in by_token(value)
            }
        case "top_k" | "min_new_tokens":
            return arguments.integer(name, value, least=0)
        case "seed":
            return arguments.integer(name, value, least=0, most=2**64 - 1)
        case "temperature":
            return arguments.number(name, value, zero=True, most=1e30)
        case "top_p" | "min_p":
            return arguments.number(name, value, zero=name == "min_p", most=1)
        case "repetition_penalty":
            return arguments.number(name, value, most=1e30)
        case "stop":
            strings = (value,) if isinstance(value, str) else _items(name, value)
            if not all(isinstance(string, str) and string for string in strings):
                raise ValueError(f"stop must hold non-empty strings, not {arguments.brief(value)}")
            return strings
        case "json_schema" if isinstance(value, Mapping):
            try:
                return json.dumps(value, allow_nan=False)
            except (TypeError, ValueError, RecursionError) as error:
                raise ValueError(f"json_schema is not JSON: {error}") from None
        case "json_schema" | "regex" | "grammar" | "cache_salt":
            if not isinstance(value, str):
                kind = "a dict or a string" if name == "json_schema" else "a string"
                raise arguments.WrongType(f"{name} must be {kind}, not {arguments.brief(value)}")
            return value
        case "choices":
            strings = () if isinstance(value, str) else _items(name, value)
            if not strings or not all(isinstance(string, str) for string in strings):
                raise ValueError(f"choices must be a list of strings, not {arguments.brief(value)}")
            return strings
        case "stop_token_ids" | "suppress_tokens" | "begin_suppress_tokens":
            return tuple(arguments.integer(f"each of {name}", i, 0) for i in _items(name, value))
        case "tools":
            tools = _items(name, value)
            if not all(isinstance(tool, Mapping) or callable(tool) for tool in tools):
                raise ValueError(
                    f"tools must hold JSON schemas or functions, not {arguments.brief(value)}"
                )
            return tools
        case "chat_template_kwargs":
            if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
                raise arguments.WrongType(f"{name} must be a dict, not {arguments.brief(value)}")
            return dict(value)
    return arguments.flag(name, value)


def by_token(biases: Any) -> list[tuple[int, Any]]:
    """JSON can only write the ids as strings."""
    if not isinstance(biases, Mapping) or len(biases) > MAX_BIASES:
        raise arguments.WrongType(
            f"logit_bias must be a dict of up to {MAX_BIASES} ids, not {arguments.brief(biases)}"
        )
    ids = (int(key) if isinstance(key, str) and key.isdecimal() else key for key in biases)
    checked = (arguments.integer("a token of logit_bias", token, least=0) for token in ids)
    return list(zip(checked, biases.values(), strict=True))


def _signed(name: str, value: Any, bans: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise arguments.WrongType(f"{name} must be a number, not {arguments.brief(value)}")
    if not (abs(value) <= 1e30 or (bans and value == -math.inf)):  # type: ignore[operator]
        raise ValueError(f"{name} must be finite, not {arguments.brief(value)}")
    return float(value)


def _items(name: str, value: Any) -> tuple[Any, ...]:
    if not isinstance(value, Iterable) or isinstance(value, dict | bytes):
        raise arguments.WrongType(f"{name} must be a list, not {arguments.brief(value)}")
    return tuple(value.tolist() if hasattr(value, "tolist") else value)
