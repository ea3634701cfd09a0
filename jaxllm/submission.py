"""Checks what a caller passes for one prompt, and fills in the checkpoint's defaults."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxllm import arguments
from jaxllm.grammars import constraint
from jaxllm.models.params import Params
from jaxllm.sampling.options import CONSTRAINTS, FIELDS, MAX_NEW_TOKENS, Sampling
from jaxllm.text.detokenizer import Decode
from jaxllm.text.encode import Prompt, TooLong, check_ids, encode, needed
from jaxllm.text.tokenizer import Tokenizer


def decoder(tokenizer: Tokenizer, sampling: Sampling) -> Decode:
    """How the tokens of a request with these settings become text."""
    skip = sampling.skip_special_tokens is not False
    return functools.partial(tokenizer.decode, skip_special_tokens=skip)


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
            self.tokens = encode(params.tokenizer, prompt, asked, longest)
            check_ids(params.config.vocab_size, self.tokens, "token id")
            self.sampling = _over_defaults(params, asked, len(self.tokens))
            _check_settings(params, self.sampling)
            self.grammar = constraint.compiled(params, self.sampling)
        except TooLong as error:
            raise TooLong(f"{name}: {error}") from None
        except (arguments.WrongType, ValueError) as error:
            kind = arguments.WrongType if isinstance(error, TypeError) else ValueError
            raise kind(f"{name}: {error}") from None

    @property
    def lengths(self) -> list[int]:
        """The greatest length of each sample."""
        return [len(self.tokens) + (self.sampling.max_new_tokens or 0)] * (self.sampling.n or 1)

    @property
    def end_tokens(self) -> frozenset[int]:
        params, sampling = self.params, self.sampling
        ends = set(sampling.stop_token_ids or ())
        ends.update(() if sampling.ignore_eos else params.generation_config.eos_token_ids)
        ends.update(constraint.end_tokens(params) if self.grammar else ())
        if params.tokenizer and sampling.stop:  # a special token may leave no text to match
            ends.update(params.tokenizer.special_ids(sampling.stop))
        return frozenset(ends)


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


def _over_defaults(params: Params, asked: Mapping[str, Any], prompt_len: int) -> Sampling:
    suggested = params.generation_config.sampling_defaults(prompt_len)
    defaults = {"max_new_tokens": MAX_NEW_TOKENS, **suggested}
    if asked.keys() & CONSTRAINTS:  # it decides where the text ends
        defaults.pop("min_new_tokens", None)
    if isinstance(most := defaults["max_new_tokens"], int):  # a default gives way to the caller
        defaults["max_new_tokens"] = max(most, asked.get("min_new_tokens", most))
    least, most = defaults.get("min_new_tokens"), {**defaults, **asked}["max_new_tokens"]
    if isinstance(least, int) and isinstance(most, int):
        defaults["min_new_tokens"] = min(least, most)
    try:
        return Sampling(**{**defaults, **asked})
    except (arguments.WrongType, ValueError) as error:
        raise ValueError(f"in the model's generation_config.json, {error}; pass your own") from None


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
        check_ids(params.config.vocab_size, list(sampling.logit_bias), "logit_bias's token id")
    if sampling.stop:
        needed(params.tokenizer, "a stop string")
    if sampling.stop_token_ids:
        check_ids(params.config.vocab_size, sampling.stop_token_ids, "stop token id")
