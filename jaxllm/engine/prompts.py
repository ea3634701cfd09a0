"""Turns what callers pass into checked requests."""

import functools
import numbers
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxllm import arguments
from jaxllm.chat_template import Message, check_messages
from jaxllm.engine import constraints
from jaxllm.engine.limits import MAX_END_TOKENS, Limits
from jaxllm.engine.page_pool import hash_tokens
from jaxllm.engine.request import Request
from jaxllm.models.params import Params
from jaxllm.sampling.options import CONSTRAINTS, FIELDS, MAX_NEW_TOKENS, Sampling
from jaxllm.tokenizer import MISSING, Tokenizer

type Prompt = str | Sequence[int] | Sequence[Message]

LONGEST_TOKEN = 256  # characters; longer text than this allows is refused without encoding it


class TooLong(ValueError):
    """A prompt does not fit in the context or the pool, alone or with its output."""


class Submission:
    """A prompt's tokens and settings, before they meet an engine's limits."""

    def __init__(
        self,
        params: Params,
        prompt: Prompt,
        sampling: Sampling | None,
        options: Mapping[str, Any],
        longest: int,
        name: str = "the prompt",
    ) -> None:
        """A setting comes from `sampling`, else from `options`, else from the checkpoint."""
        if not isinstance(sampling, Sampling | None):
            raise arguments.WrongType(
                f"sampling takes jaxllm.Sampling objects, not {arguments.brief(sampling)}"
            )
        arguments.known("sampling option", options, FIELDS)
        asked = Sampling(**options).given() | (sampling.given() if sampling else {})
        self.params, self.name = params, name
        self.exact = "max_new_tokens" in asked  # a default gives way to the limits
        try:
            self.tokens = _encode(params, prompt, asked, longest)
            self.sampling = _over_defaults(params, asked, len(self.tokens))
            _check_settings(params, self.sampling)
            self.grammar = constraints.compiled(params, self.sampling)
        except TooLong as error:
            raise TooLong(f"{name}: {error}") from None
        except (arguments.WrongType, ValueError) as error:
            kind = arguments.WrongType if isinstance(error, TypeError) else ValueError
            raise kind(f"{name}: {error}") from None

    @property
    def lengths(self) -> list[int]:
        """The greatest length of each sample."""
        return [len(self.tokens) + (self.sampling.max_new_tokens or 0)] * (self.sampling.n or 1)

    def requests(self, limits: Limits) -> list[Request]:
        """One for each sample. The scheduler knows them by their one shared prompt."""
        params, sampling, tokenizer = self.params, self.sampling, self.params.tokenizer
        ends = set(sampling.stop_token_ids or ())
        ends.update(() if sampling.ignore_eos else params.generation_config.eos_token_ids)
        ends.update(constraints.end_tokens(params) if self.grammar else ())
        if tokenizer and sampling.stop:  # a special token may leave no text to match
            ends.update(tokenizer.special_ids(sampling.stop))
        if sampling.min_new_tokens and len(ends) > MAX_END_TOKENS:
            raise ValueError(f"min_new_tokens allows {MAX_END_TOKENS} end tokens, not {len(ends)}")
        skip = sampling.skip_special_tokens is not False
        decode = (
            functools.partial(tokenizer.decode, skip_special_tokens=skip) if tokenizer else None
        )
        request = functools.partial(
            Request,
            self.tokens,
            self._fit(limits),
            sampling,
            seed=self._seed(),
            end_tokens=frozenset(ends),
            cache_salt=self._salt(),
            name=self.name,
            detokenize=decode,
            prompt_scores=[],
        )
        each = constraints.for_samples(self.grammar, sampling.n or 1)
        return [request(sample=sample, constraint=own) for sample, own in enumerate(each)]

    def streamed(self, limits: Limits) -> Request:
        if (self.sampling.n or 1) > 1:
            raise ValueError("a stream is one text, so n must be 1; use generate, or add and step")
        if self.params.tokenizer is None:
            raise ValueError("a stream of text needs a tokenizer; use generate, or add and step")
        return self.requests(limits)[0]

    def _salt(self) -> bytes:
        """Prompts that RoPE rotates differently share no pages either."""
        rotation = self.params.config.rope.rotation(len(self.tokens))
        return hash_tokens(ascii(self.sampling.cache_salt).encode(), [rotation])

    def _seed(self) -> int:
        """The prompt is mixed in, or prompts with one seed would all draw the same noise."""
        if self.sampling.seed is None:
            return secrets.randbits(64)
        return int.from_bytes(hash_tokens(self.sampling.seed.to_bytes(8), self.tokens)[:8])

    def _fit(self, limits: Limits) -> int:
        """How many tokens to generate. Raises if the request could never finish."""
        count, wanted = len(self.tokens), self.sampling.max_new_tokens or 0
        longest, limit = limits.max_seq_len, f"the context (max_seq_len) is {limits.max_seq_len}"
        for group in limits.groups:
            peak, pages = group.pages(count) + group.survivor_pages(count), group.num_pages
            if group.moves_prompt(count) and count < limits.max_seq_len and peak > pages:
                raise TooLong(
                    f"{self.name} has {count} tokens, which take {peak} pages with those that "
                    f"survive eviction, but the pool has {pages} (see num_pages and "
                    "kv_cache_fraction)"
                )
            if group.pages_needed(count, longest - 1) > pages:
                longest = pages * group.page_size + 1 + group.evicted(count) - group.num_drafts
                drafts = " beside the drafts" if group.num_drafts else ""
                limit = (
                    f"the pool of {pages} pages holds {max(longest - 1, 0)}{drafts} "
                    "(see num_pages and kv_cache_fraction)"
                )
        if count >= longest:
            raise TooLong(f"{self.name} has {count} tokens, but {limit}, the output included")
        if self.exact and count + wanted > longest:
            raise TooLong(
                f"{self.name} has {count} tokens and max_new_tokens is {wanted}, but {limit}; "
                f"ask for at most {longest - count}"
            )
        return min(wanted, longest - count)


def submissions(
    params: Params,
    prompts: Iterable[Prompt] | str,
    sampling: Sampling | Sequence[Sampling | None] | None,
    options: Mapping[str, Any],
    longest: int,
) -> list[Submission]:
    """Checks every prompt before any of them runs."""
    if isinstance(prompts, bytes | Mapping) or not isinstance(prompts, Iterable):
        raise arguments.WrongType(
            f"prompts must be a list of prompts, not {arguments.brief(prompts)}"
        )
    listed = [prompts] if isinstance(prompts, str) else list(prompts)
    each = list(sampling) if isinstance(sampling, Sequence) else [sampling] * len(listed)
    if len(each) != len(listed):
        raise ValueError(f"sampling has {len(each)} entries for {len(listed)} prompts")
    return [
        Submission(params, prompt, settings, options, longest, f"prompt {index}")
        for index, (prompt, settings) in enumerate(zip(listed, each, strict=True))
    ]


def requests_of(work: Iterable[Submission], limits: Limits) -> list[Request]:
    return [request for item in work for request in item.requests(limits)]


def _over_defaults(params: Params, asked: Mapping[str, Any], prompt_len: int) -> Sampling:
    suggested = params.generation_config.sampling_defaults(prompt_len)
    defaults = {"max_new_tokens": MAX_NEW_TOKENS, **suggested}
    if asked.keys() & CONSTRAINTS:  # it decides where the text ends
        defaults.pop("min_new_tokens", None)
    if "max_new_tokens" not in asked:  # a default gives way to what the caller asks for
        if isinstance(most := defaults["max_new_tokens"], int):
            defaults["max_new_tokens"] = max(most, asked.get("min_new_tokens", most))
    elif isinstance(least := defaults.get("min_new_tokens"), int):
        defaults["min_new_tokens"] = min(least, asked["max_new_tokens"])
    try:
        return Sampling(**{**defaults, **asked})
    except (arguments.WrongType, ValueError) as error:
        raise ValueError(f"in the model's generation_config.json, {error}; pass your own") from None


def _encode(params: Params, prompt: Any, asked: Mapping[str, Any], longest: int) -> list[int]:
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
        tokenizer = _tokenizer(params, "text")
        text = tokenizer.render_chat(prompt, **variables) if is_chat else str(prompt)
        if _far_too_long(tokenizer, text, longest):
            raise TooLong(f"its {len(text)} characters exceed the context of {longest} tokens")
        if not (prompt := tokenizer.encode(text, add_special_tokens=not is_chat)):
            raise ValueError("its text encodes to no tokens")
    if set(map(type, prompt)) != {int}:
        prompt = [_token(token) for token in prompt]
    _check_ids(params, prompt, "token id")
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


def _check_settings(params: Params, sampling: Sampling) -> None:
    if (least := sampling.min_new_tokens or 0) > (most := sampling.max_new_tokens or 0):
        raise ValueError(f"min_new_tokens ({least}) is more than max_new_tokens ({most})")
    if sampling.prompt_logprobs_from and not sampling.prompt_logprobs:
        raise ValueError("prompt_logprobs_from needs prompt_logprobs=True")
    if sampling.constraint and (sampling.ignore_eos or sampling.min_new_tokens):
        raise ValueError(
            f"{sampling.constraint} decides where the text ends, so it takes neither ignore_eos "
            "nor min_new_tokens"
        )
    if sampling.logit_bias:
        _check_ids(params, list(sampling.logit_bias), "logit_bias's token id")
    if sampling.stop:
        _tokenizer(params, "a stop string")
    if sampling.stop_token_ids:
        _check_ids(params, sampling.stop_token_ids, "stop token id")


def _check_ids(params: Params, ids: Sequence[int], what: str) -> None:
    for token in (min(ids), max(ids)):
        if not 0 <= token < params.config.vocab_size:
            raise ValueError(
                f"{what} {arguments.brief(token)} is outside the vocabulary "
                f"(0 to {params.config.vocab_size - 1})"
            )


def _tokenizer(params: Params, use: str) -> Tokenizer:
    if params.tokenizer is None:
        raise ValueError(f"{use} needs a tokenizer, and this model {MISSING}; pass token ids")
    return params.tokenizer
