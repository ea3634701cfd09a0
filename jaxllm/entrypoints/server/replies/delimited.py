"""What the formats share that put their calls between two tags, anywhere in the reply."""

from typing import ClassVar

from jaxllm.entrypoints.server.replies.parser import Call, ReplyParser
from jaxllm.entrypoints.server.replies.rules import Rules, Schema, one_of


class Delimited(ReplyParser):
    CALL_TAGS: ClassVar[tuple[str, str]]  # the second may be empty
    SPACE: ClassVar[str] = ""  # in a grammar, inside the tags and between two calls

    def _call_grammar(self, rules: Rules, name: str, schema: Schema) -> str:
        """For what stands between the tags."""
        raise NotImplementedError

    def _leading_calls(self, text: str) -> tuple[list[Call], str]:
        """The calls, if any, with which the text after the first tag begins, and the rest."""
        raise NotImplementedError

    def _calls_grammar(self, rules: Rules, several: bool) -> str:
        start, end = (tag and rules.tag(tag) for tag in self.CALL_TAGS)
        body = one_of(self._call_grammar(rules, *tool) for tool in self._tools.items())
        call = rules.rule(f"{start} {self.SPACE} {body} {self.SPACE} {end}")
        return f"{call} ({self.SPACE} {call})*" if several else call

    def _read_calls(self, final: bool) -> None:
        start, end = self.CALL_TAGS
        while True:
            self._take_content(self._before(start, final=final))
            if not self._text.startswith(start) or not (final or end in self._text):
                return
            # An argument may hold the closing tag, so the call itself says where it ends.
            calls, rest = self._leading_calls(self._text.removeprefix(start))
            rest = rest.lstrip()
            if calls and (rest.startswith(end) or (final and not rest)):
                for call in calls:
                    self._add_call(call)
                self._text = rest.removeprefix(end).lstrip()
                self._strips = not self._text
            elif final:
                self._take_content(len(start))
            else:
                return
