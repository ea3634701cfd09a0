"""The text with which a policy asks the model to repeat its context."""

import dataclasses
from collections.abc import Sequence
from typing import Self

from jaxllm import arguments
from jaxllm.text.encode import check_ids, needed
from jaxllm.text.tokenizer import Tokenizer

type Text = str | Sequence[int]

TEXTS = ("instruction", "continuation", "before", "after")
MARK = "jaxllm-context"  # stands for a message, to find what a chat template puts around it


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reconstruction:
    """Before a cut, the model reads its context again, a chunk at a time, and caches none of it.
    A token's score is the greatest attention that it gets while its own chunk is read.

    Each text is a string or token ids. The defaults are those of the KVzip paper.

    Attributes:
        instruction: It comes before the first chunk.
        continuation: It comes before each later one, with the last `overlap` tokens before that.
        before: A context that begins with this is repeated without it. By default it is what the
            chat template puts before a user's message.
        after: It follows each instruction. By default it is what the chat template puts before the
            reply, or a line break.
        sinks: The softmax of the scores spans these first tokens, the chunk and its repetition.
    """

    instruction: Text = "\n\nRepeat the previous context exactly."
    continuation: Text = "\n\nRepeat the part of the previous context exactly, starting with"
    before: Text | None = None
    after: Text | None = None
    chunk_size: int = 2048
    overlap: int = 8
    sinks: int = 4

    def __post_init__(self) -> None:
        for name, least in (("chunk_size", 1), ("overlap", 0), ("sinks", 0)):
            object.__setattr__(self, name, arguments.integer(name, getattr(self, name), least))
        for name in TEXTS:
            if isinstance(text := getattr(self, name), list | tuple):
                ids = tuple(arguments.integer(f"each id of {name}", token, 0) for token in text)
                object.__setattr__(self, name, ids)
            elif not (isinstance(text, str) or (text is None and name in TEXTS[2:])):
                raise arguments.WrongType(
                    f"{name} must be a string or a list of token ids, not {arguments.brief(text)}"
                )

    def encoded(self, tokenizer: Tokenizer | None, vocab_size: int) -> Self:
        """With token ids for all its texts."""
        around: Sequence[Text] = (), "\n" if tokenizer else ()
        if tokenizer and tokenizer.chat_template and None in (self.before, self.after):
            chat = tokenizer.render_chat([{"role": "user", "content": MARK}], enable_thinking=False)
            around = chat.partition(MARK)[::2]
        texts = dict(zip(TEXTS[2:], around, strict=True))
        texts |= {name: text for name in TEXTS if (text := getattr(self, name)) is not None}
        for name, text in texts.items():
            if isinstance(text, str):
                encode = needed(tokenizer, f"a reconstruction's {name}, as a string,").encode
                texts[name] = encode(text, add_special_tokens=False)
            check_ids(vocab_size, list(map(int, texts[name])), f"{name}'s token id")
        return dataclasses.replace(self, **texts)  # type: ignore[arg-type]
