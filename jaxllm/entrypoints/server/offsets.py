"""Where each token lies in the text that the tokens decode to."""

from collections.abc import Sequence
from typing import Any

from jaxllm.text.detokenizer import Decode, Detokenizer


def continues(byte: int) -> bool:
    """Whether this byte of UTF-8 belongs to a character that has begun before it."""
    return byte & 0xC0 == 0x80


class TokenSpans:
    """A token's bytes say how long it is. But a decoder may drop a space or replace broken bytes,
    so each token goes back from the end of the text, as the engine's own detokenizer makes it."""

    def __init__(self, decode: Decode, vocabulary: Any, prompt: Sequence[int]) -> None:
        self._decode, self._vocabulary = decode, vocabulary
        self._detokenizer = Detokenizer(decode, prompt, stops=())
        self._length, self._last = 0, range(0)

    def next(self, token: int) -> range:
        """The characters that begin in this token."""
        size = sum(not continues(byte) for byte in self._vocabulary.decode_bytes([token]))
        self._detokenizer.extend([token], final=False)
        before, self._length = self._length, len(self._detokenizer.certain_text())
        if self._length > before:
            self._last = range(max(self._length - size, self._last.start), self._length)
        else:  # it has no text, or its last character is unfinished
            size = size if self._decode([token]) else 0
            self._last = range(self._last.stop, self._last.stop + size)
        return self._last
