"""Turns a growing list of tokens into text that never has to be taken back."""

from collections.abc import Callable, Sequence

type Decode = Callable[[Sequence[int]], str]

BROKEN = "\ufffd"  # what a character cut between tokens decodes to
CONTEXT = 8  # the most tokens of the prompt that are decoded before the first new one
CHARACTER = 4  # the most tokens that one character can span


class Detokenizer:
    """Decodes new tokens behind a few old ones, since a token's text depends on its neighbour.

    The text is the same however the tokens are grouped, and takes time linear in their number.
    """

    def __init__(self, decode: Decode, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self.num_tokens = 0
        self.stopped = False  # by a stop string
        self._decode, self._stops = decode, stops
        self._text, self._final = "", False
        self._pending: list[int] = []  # tokens whose text ends in an unfinished character
        tails = (list(prompt[-count:]) for count in range(1, CONTEXT + 1))
        self._context = next((t for t in tails if (s := decode(t)) and BROKEN not in s), [])

    def extend(self, tokens: Sequence[int], final: bool) -> None:
        """An unfinished character waits for further tokens, unless these are `final`."""
        self.num_tokens += len(tokens)
        self._final = final
        # A decoder may let one bad byte spoil its neighbours, so such tokens go one at a time.
        spoilt = len(tokens) > 1 and BROKEN in self._text_of([*self._pending, *tokens])
        for group in ([token] for token in tokens) if spoilt else [tokens]:
            self._add(group)
        if final and self._pending:
            self._commit(len(self._pending), self._text_of(self._pending))

    def certain_text(self) -> str:
        """The text, less an end that may still turn into a stop string."""
        text, longest = self._text, 0 if self._final else max(map(len, self._stops), default=0)
        for start in range(max(len(text) - longest + 1, 0), len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return text[:start]
        return text

    def _add(self, tokens: Sequence[int]) -> None:
        # Tokens without text, such as special ones, are skipped. They are decoded twice over, since
        # a decoder may strip a single leading space.
        if not self._decode([*tokens, *tokens]):
            return
        self._pending += tokens
        text = self._text_of(self._pending)
        if text and not text.endswith(BROKEN):
            self._commit(len(self._pending), text)
        elif self._stop_index(whole := text.rstrip(BROKEN)) is not None:
            self._commit(len(self._pending), whole)
        elif (old := len(self._pending) - CHARACTER) >= CHARACTER:
            # No further token can mend the oldest ones, if no character spans the cut.
            head = self._text_of(self._pending[:old])
            if head + self._decode(self._pending[old:]) == text:
                self._commit(old, head)

    def _text_of(self, tokens: Sequence[int]) -> str:
        before, after = self._decode(self._context), self._decode([*self._context, *tokens])
        return after[len(before) :] if after.startswith(before) else self._decode(tokens)

    def _commit(self, count: int, text: str) -> None:
        """Moves `count` pending tokens into the text, which ends before any stop string."""
        if not self.stopped:
            index = self._stop_index(text)
            self._text, self.stopped = (self._text + text)[:index], index is not None
        self._context, self._pending = self._pending[:count], self._pending[count:]

    def _stop_index(self, new: str) -> int | None:
        text = self._text + new if self._stops else ""
        found = (text.find(stop, max(len(self._text) - len(stop), 0)) for stop in self._stops)
        return min((index for index in found if index >= 0), default=None)
