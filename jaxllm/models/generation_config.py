"""The generation settings that a checkpoint suggests."""

import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any, Self

from jaxllm import arguments

SPECIAL_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
COPIED: tuple[str, ...] = ("max_new_tokens", "top_k", "top_p", "min_p", "repetition_penalty")
COPIED += ("min_new_tokens", "presence_penalty", "frequency_penalty")
COPIED += ("suppress_tokens", "begin_suppress_tokens")
APPLIED = (*COPIED, "do_sample", "temperature", "stop_strings", "min_length")
# Settings of transformers and vLLM that jaxllm does not apply, each with its neutral value.
NOT_APPLIED: dict[str, Any] = {
    "bad_words_ids": [],  # except for words of one token
    "constraints": [],
    "dola_layers": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "force_words_ids": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "max_length": None,
    "max_time": None,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "remove_invalid_values": False,
    "sequence_bias": [],
    "token_healing": False,
    "top_h": None,
    "typical_p": 1,
    "watermarking_config": None,
}
# Names that change no token: bookkeeping, caches, drafts, outputs, and what only beams use.
NO_EFFECT = re.compile(
    "^_|_token_id$|transformers_version|cache|compile|assistant|^output_|^return_|chunk_size|"
    "lookbehind|prompt_lookup|matching_ngram|low_memory|renormalize|"
    "length_penalty$|early_stopping|num_beam_groups|diversity_penalty"
)


@dataclasses.dataclass(frozen=True)
class GenerationConfig:
    """A `generation_config.json`, kept whole as text so that it can be hashed and saved."""

    text: str = "{}"

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        return cls(json.dumps(values, sort_keys=True))

    def as_dict(self) -> dict[str, Any]:
        return json.loads(self.text)

    @property
    def eos_token_ids(self) -> tuple[int, ...]:
        return end_tokens(self.as_dict())

    def sampling_defaults(self, prompt_len: int = 0) -> dict[str, Any]:
        """The settings in jaxllm's terms: without `do_sample`, the temperature is 0."""
        values = self.as_dict()
        found = {name: values.get(name) for name in COPIED} | {"stop": values.get("stop_strings")}
        if found["top_k"] == -1:  # as vLLM spells "off"
            found["top_k"] = 0
        if found["min_new_tokens"] is None and (least := values.get("min_length")):
            found["min_new_tokens"] = max(arguments.integer("min_length", least) - prompt_len, 0)
        # As in transformers, an end token is no bad word.
        words = [word[0] for word in _bad_words(values) if len(word) == 1]
        if banned := [token for token in words if token not in self.eos_token_ids]:
            found["suppress_tokens"] = [*(found["suppress_tokens"] or ()), *banned]
        if values.get("do_sample"):
            temperature = values.get("temperature")
            found["temperature"] = 1.0 if temperature is None else temperature
        return {name: value for name, value in found.items() if value is not None}

    def with_end_tokens(self, *ids: int) -> Self:
        ends = list(dict.fromkeys(self.eos_token_ids + ids))
        if ends == list(self.eos_token_ids):
            return self
        return self.from_dict(self.as_dict() | {"eos_token_id": ends if ends[1:] else ends[0]})

    def not_applied(self, context_length: int) -> list[str]:
        """The settings that would change the output elsewhere, and those that are unknown."""
        values = self.as_dict()
        limit = values.get("max_length")
        if values.get("max_new_tokens") or (isinstance(limit, int) and limit >= context_length):
            values.pop("max_length", None)  # transformers would not reach it either
        if all(len(word) == 1 for word in _bad_words(values)):
            values.pop("bad_words_ids", None)
        return [
            name
            for name, value in values.items()
            if name in NOT_APPLIED or not (name in APPLIED or NO_EFFECT.search(name))
            if not does_nothing(name, value)
        ]


def does_nothing(name: str, value: Any) -> bool:
    ones = ("temperature", "top_p", "repetition_penalty")
    return value in (None, [], NOT_APPLIED.get(name, int(name in ones)))


def _bad_words(values: Mapping[str, Any]) -> list[list[int]]:
    words = values.get("bad_words_ids") or []
    if not (isinstance(words, list) and all(isinstance(word, list) for word in words)):
        raise ValueError(f"bad_words_ids must hold lists of ids, not {arguments.brief(words)}")
    return words


def settings_in(config: Mapping[str, Any]) -> dict[str, Any]:
    """The generation settings in a config.json, where old checkpoints keep them."""
    return {n: config[n] for n in (*APPLIED, *NOT_APPLIED) if config.get(n) is not None}


def end_tokens(values: Mapping[str, Any]) -> tuple[int, ...]:
    """`eos_token_id` may be missing, one id or a list."""
    found = values.get("eos_token_id")
    ids = [] if found is None else found if isinstance(found, list) else [found]
    return tuple(arguments.integer("eos_token_id", item, least=0) for item in ids)
