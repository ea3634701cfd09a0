"""Calls as JSON between tags, anywhere in the reply."""

import json
from typing import Any

from jaxllm.entrypoints.server.replies.parser import ReplyParser
from jaxllm.entrypoints.server.replies.rules import Rules, Schema, literal, one_of

CALL, END_CALL = "<tool_call>", "</tool_call>"


class Hermes(ReplyParser):
    TAGS = (*ReplyParser.TAGS, CALL, END_CALL)

    @staticmethod
    def written(name: str, arguments: Any) -> str:
        call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
        return f"{CALL}\n{call}\n{END_CALL}"

    def _calls_grammar(self, rules: Rules, several: bool) -> str:
        body = one_of(self._call_grammar(rules, *tool) for tool in self._tools.items())
        call = rules.rule(rf'{rules.tag(CALL)} "\n" {body} "\n" {rules.tag(END_CALL)}')
        return rf'{call} ("\n" {call})*' if several else call

    def _call_grammar(self, rules: Rules, name: str, schema: Schema) -> str:
        head = literal(f'{{"name": "{name}", "arguments": ')
        return f'{head} {rules.json(schema)} "}}"'

    def _read_calls(self, final: bool) -> None:
        while True:
            self._take_content(self._before(CALL, final=final))
            if not self._text.startswith(CALL) or not (final or END_CALL in self._text):
                return
            # An argument may hold the closing tag, so the call itself says where it ends.
            call, rest = self._leading_call(self._text.removeprefix(CALL))
            rest = rest.lstrip()
            if call and (rest.startswith(END_CALL) or (final and not rest)):
                self._add_call(call)
                self._text = rest.removeprefix(END_CALL).lstrip()
                self._strips = not self._text
            elif final:
                self._take_content(len(CALL))
            else:
                return
