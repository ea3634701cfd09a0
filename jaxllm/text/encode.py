"""Turns a prompt, in any of its forms, into checked token ids."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from jaxllm import arguments
from jaxllm.text.chat_template import Message, check_messages
from jaxllm.text.tokenizer import MISSING, Tokenizer

type Prompt = str | Sequence[int] | Sequence[Message]

LONGEST_TOKEN = 256  # characters; longer text than this allows is refused without encoding it


class TooLong(ValueError):
    """A prompt does not fit in the context or the pool, alone or with its output."""


def encode(
    tokenizer: Tokenizer | None, prompt: Any, asked: Mapping[str, Any], longest: int
) -> list[int]:
    """`asked` are the sampling options, of which some go to the chat template."""
    if hasattr(prompt, "tolist"):
        prompt = prompt.tolist()
    if isinstance(prompt, bytes) or not isinstance(prompt, Sequence):
        raise arguments.WrongType(
            "a prompt is a string, a list of token ids or a list of chat messages, not "
            f"{arguments.brief(prompt)}; wrap one prompt's ids or messages in a list"
        )
    if not prompt:
        raise ValueError("it is empty; a prompt needs at least one token")
    is_chat = isinstance(prompt[0], Mapping)
    variables = dict(asked.get("chat_template_kwargs", {}))
    if tools := asked.get("tools"):
        variables["tools"] = list(tools)
    if is_chat:
        check_messages(prompt)
    elif variables:
        raise ValueError("tools and chat_template_kwargs need a list of chat messages")
    if is_chat or isinstance(prompt, str):
        tokenizer = needed(tokenizer, "text")
        text = tokenizer.render_chat(prompt, **variables) if is_chat else str(prompt)
        if _far_too_long(tokenizer, text, longest):
            raise TooLong(f"its {len(text)} characters exceed the context of {longest} tokens")
        if not (prompt := tokenizer.encode(text, add_special_tokens=not is_chat)):
            raise ValueError("its text encodes to no tokens")
    if set(map(type, prompt)) != {int}:
        prompt = [_token(token) for token in prompt]
    return list(prompt)


def _far_too_long(tokenizer: Tokenizer, text: str, longest: int) -> bool:
    """Megabytes take seconds to encode, so it looks at ever longer starts of the text. Where a
    start is cut changes its number of tokens by far less than half."""
    size = 8 * longest
    while 2 * size <= len(text) <= longest * LONGEST_TOKEN:
        if len(tokenizer.encode(text[:size])) > 2 * longest:
            return True
        size *= 2
    return len(text) > longest * LONGEST_TOKEN


def _token(value: Any) -> int:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise arguments.WrongType(f"token ids are integers, and {arguments.brief(value)} is not")
    return int(value)


def check_ids(vocab_size: int, ids: Sequence[int], what: str) -> None:
    for token in (min(ids, default=0), max(ids, default=0)):
        if not 0 <= token < vocab_size:
            raise ValueError(
                f"{what} {arguments.brief(token)} is outside the vocabulary (0 to {vocab_size - 1})"
            )


def needed(tokenizer: Tokenizer | None, use: str) -> Tokenizer:
    if tokenizer is None:
        raise ValueError(f"{use} needs a tokenizer, and this model {MISSING}; pass token ids")
    return tokenizer
