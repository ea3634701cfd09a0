"""Turns a growing list of tokens into text that never has to be taken back."""

from collections.abc import Callable, Sequence

type Decode = Callable[[Sequence[int]], str]

BROKEN = "\ufffd"  # what a character cut between tokens decodes to
CONTEXT = 8


class TextStream:
    """Decodes new tokens behind a few old ones, since a token's text depends on its neighbour."""

    def __init__(self, decode: Decode, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self.text = ""
        self.stopped = False
        self._decode, self._stops = decode, stops
        self._read = self._tried = 0  # tokens that are in the text, and that were looked at
        tails = (list(prompt[-count:]) for count in range(1, CONTEXT + 1))
        self._context = next((t for t in tails if (s := decode(t)) and BROKEN not in s), [])

    def update(self, tokens: Sequence[int], final: bool) -> None:
        """Catches up with all the tokens so far. An unfinished character waits, unless `final`.

        The text is the same however often this is called.
        """
        if len(tokens) > self._tried + 1 and BROKEN in self._piece(tokens[self._read :]):
            # A decoder may let one bad byte spoil its neighbours, so take them one at a time.
            for count in range(self._tried + 1, len(tokens)):
                self._extend(tokens[self._read : count], final=False)
        self._extend(tokens[self._read :], final)
        self._tried = len(tokens)

    def _piece(self, new: Sequence[int]) -> str:
        before, after = self._decode(self._context), self._decode([*self._context, *new])
        return after[len(before) :] if after.startswith(before) else self._decode(new)

    def _extend(self, new: Sequence[int], final: bool) -> None:
        if self.stopped or not new:
            return
        piece = self._piece(new)
        whole = piece if final else piece.rstrip(BROKEN)
        text = self.text + whole
        found = (text.find(stop, max(len(self.text) - len(stop), 0)) for stop in self._stops)
        if (cut := min((index for index in found if index >= 0), default=None)) is not None:
            self.text, self.stopped = text[:cut], True
        elif piece and whole == piece:
            self.text, self._context, self._read = text, list(new), self._read + len(new)

    def settled(self) -> str:
        """The text, less an end that may still turn into a stop string."""
        text, longest = self.text, max(map(len, self._stops), default=0)
        for start in range(max(len(text) - longest + 1, 0), len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return text[:start]
        return text
