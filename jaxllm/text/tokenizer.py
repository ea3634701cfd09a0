"""Text to token ids and back, exactly as a checkpoint's `tokenizer.json` says."""

import fnmatch
import functools
import hashlib
import importlib.util
import json
import tempfile
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import tokenizers

from jaxllm.text import chat_template
from jaxllm.text.chat_template import Message

NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
OLDER_FORMS = ("tokenizer.model", "vocab.json", "merges.txt")  # of what tokenizer.json holds
FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    NAMED_TEMPLATES,
    *OLDER_FORMS,
)
LONG = 4096  # tokens; fewer are decoded in less time than it takes to get the GIL back
MISSING = "has no tokenizer.json (to use a tokenizer.model instead, `pip install sentencepiece`)"


def files_among(names: Iterable[str]) -> list[str]:
    return [name for name in names if any(fnmatch.fnmatchcase(name, file) for file in FILES)]


def readable(names: Iterable[str]) -> bool:
    """Whether these files make a tokenizer."""
    sentencepiece = importlib.util.find_spec("sentencepiece") is not None
    return any(n == "tokenizer.json" or (n == "tokenizer.model" and sentencepiece) for n in names)


class Tokenizer:
    """Holds the tokenizer's files, and compares by their digest."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.files = dict(files)
        digest = hashlib.sha256()
        for name in sorted(files):
            digest.update(name.encode() + hashlib.sha256(files[name]).digest())
        self._digest = digest.digest()
        config, named = map(self._json, ("tokenizer_config.json", "special_tokens_map.json"))
        # As in transformers, the map wins unless the config is of the newer, complete kind.
        self._settings = named | config if "added_tokens_decoder" in config else config | named
        name = "tokenizer.json" if "tokenizer.json" in files else "tokenizer.model"
        try:
            text = self._text(name) if name == "tokenizer.json" else _from_sentencepiece(files)
            self._core = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # the libraries raise nothing narrower
            raise ValueError(f"{name} is not a tokenizer: {error}") from error
        self._core.no_truncation()
        self._core.no_padding()
        self._add_tokens()
        self._start = self._special_tokens().get("bos_token")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"Tokenizer({self._digest.hex()[:12]})"

    @property
    def vocab_size(self) -> int:
        return self._core.get_vocab_size()

    def as_json(self) -> str:
        """A tokenizer.json, with all the added tokens."""
        return self._core.to_str()

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Text that begins with the BOS token, such as a rendered chat, gets no second one."""
        # Unlike `encode`, the functions for batches let other threads run.
        adds = self._adds_special_tokens(text, add_special_tokens)
        return self._core.encode_batch_fast([text], add_special_tokens=adds)[0].ids

    def spans(self, text: str) -> list[tuple[int, int]]:
        """The characters that each token of `encode(text)` stands for; (0, 0) if it was added."""
        adds = self._adds_special_tokens(text, True)
        return self._core.encode_batch([text], add_special_tokens=adds)[0].offsets

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = True) -> str:
        ids = [int(token) for token in token_ids]
        if len(ids) > LONG:
            return self._core.decode_batch([ids], skip_special_tokens=skip_special_tokens)[0]
        return self._core.decode(ids, skip_special_tokens=skip_special_tokens)

    def token_names(self, token_ids: Sequence[int]) -> list[str | None]:
        """As tokenizer.json spells them; None for an id that it lacks."""
        names = {token: self._core.id_to_token(token) for token in set(token_ids)}
        return [names[token] for token in token_ids]

    @property
    def eos_token_id(self) -> int | None:
        """Of the `eos_token` that the tokenizer's own settings name."""
        return self._core.token_to_id(self._special_tokens().get("eos_token", ""))

    @property
    def bos_token_id(self) -> int | None:
        return self._core.token_to_id(self._start or "")

    def special_ids(self, texts: Sequence[str]) -> list[int]:
        """The ids of those texts that are special tokens."""
        ids = (self._core.token_to_id(text) for text in texts)
        return [token for token in ids if token is not None and not self.decode([token])]

    def unlike(self, other: "Tokenizer") -> str | None:
        """The first id that means something else to `other`, in words; None if there is none."""
        if self == other:
            return None
        for token in range(max(t._core.get_vocab_size() for t in (self, other))):
            if (ours := self._core.id_to_token(token)) != (
                theirs := other._core.id_to_token(token)
            ):
                return f"token {token} is {ours!r}, and {theirs!r}"
        return None

    def render_chat(self, messages: Sequence[Message], **variables: Any) -> str:
        """The chat as text, ready for the assistant's turn.

        `variables` are those of transformers' `apply_chat_template`, such as `tools` and
        `continue_final_message`. Any others reach the template.
        """
        return chat_template.render(self._templates, messages, self._special_tokens() | variables)

    def encode_chat(self, messages: Sequence[Message], **variables: Any) -> list[int]:
        return self.encode(self.render_chat(messages, **variables), add_special_tokens=False)

    @property
    def chat_template(self) -> str | None:
        return self._templates.get("default")

    @property
    def tool_template(self) -> str | None:
        return self._templates.get("tool_use", self.chat_template)

    @functools.cached_property
    def _templates(self) -> dict[str, str]:
        """By name. As in transformers, templates in files replace those in the settings."""
        names = {PurePosixPath(f).stem: f for f in fnmatch.filter(self.files, NAMED_TEMPLATES)}
        if "chat_template.jinja" in self.files:
            names["default"] = "chat_template.jinja"
        in_files = {name: self._text(file).replace("\r\n", "\n") for name, file in names.items()}
        found = (self._settings | self._json("chat_template.json")).get("chat_template") or {}
        if isinstance(found, list):
            found = {item["name"]: item["template"] for item in found}
        found = {"default": found} if isinstance(found, str) else found
        return in_files if "default" in in_files else found | in_files

    def _adds_special_tokens(self, text: str, asked: bool) -> bool:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the text has a lone surrogate at character {error.start}") from None
        return asked and not (self._start and text.startswith(self._start))

    def _add_tokens(self) -> None:
        """Adds the tokens that the settings have and tokenizer.json lacks, as transformers does."""
        listed = self._settings.get("added_tokens_decoder") or {
            index: {"content": text} for text, index in self._json("added_tokens.json").items()
        }
        special = list(self._special_tokens().values())
        for name in ("additional_special_tokens", "extra_special_tokens"):
            more = self._settings.get(name) or ()
            special += map(_content, more.values() if isinstance(more, dict) else more)
        known = {token.content for token in self._core.get_added_tokens_decoder().values()}
        for index, fields in sorted((int(index), fields) for index, fields in listed.items()):
            if (text := fields["content"]) in known:
                continue
            options = {"special": text in special} | fields
            options.pop("__type", None)
            self._core.add_tokens([tokenizers.AddedToken(**options)])
            if (found := self._core.token_to_id(text)) != index:
                warnings.warn(
                    f"The tokenizer's settings give {text!r} the id {index}, but by tokenizer.json "
                    f"it is {found}. Check that the tokenizer's files belong together.",
                    stacklevel=2,
                )
        known |= {fields["content"] for fields in listed.values()}
        self._core.add_special_tokens([text for text in special if text and text not in known])

    def _special_tokens(self) -> dict[str, str]:
        texts = {n: _content(v) for n, v in self._settings.items() if n.endswith("_token")}
        return {name: text for name, text in texts.items() if isinstance(text, str)}

    def _text(self, name: str) -> str:
        return self.files[name].decode(json.detect_encoding(self.files[name]))

    def _json(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads(self.files.get(name, b"{}")))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{name} is not a JSON object: {error}") from error


def _content(token: Any) -> Any:
    return token.get("content") if isinstance(token, dict) else token


def _from_sentencepiece(files: Mapping[str, bytes]) -> str:
    """The tokenizer.json that transformers makes of a tokenizer.model."""
    settings = json.loads(files.get("tokenizer_config.json", b"{}"))
    with tempfile.TemporaryDirectory() as folder:
        for name in files.keys() & FILES:
            Path(folder, name).write_bytes(files[name])
        converted = chat_template.from_transformers("LlamaTokenizer").from_pretrained(
            folder, add_bos_token=settings.get("add_bos_token", True)
        )
    return converted.backend_tokenizer.to_str()
