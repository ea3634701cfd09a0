"""Calls as JSON between tags, anywhere in the reply."""

import json
from typing import Any

from jaxllm.entrypoints.server.replies.delimited import Delimited
from jaxllm.entrypoints.server.replies.parser import Call
from jaxllm.entrypoints.server.replies.rules import Rules, Schema

CALL, END_CALL = "<tool_call>", "</tool_call>"


class Hermes(Delimited):
    CALL_TAGS = (CALL, END_CALL)
    TAGS = (*Delimited.TAGS, *CALL_TAGS)
    SPACE = r'"\n"'

    @staticmethod
    def written(name: str, arguments: Any) -> str:
        call = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
        return f"{CALL}\n{call}\n{END_CALL}"

    def _call_grammar(self, rules: Rules, name: str, schema: Schema) -> str:
        return rules.json_call(name, schema)

    def _leading_calls(self, text: str) -> tuple[list[Call], str]:
        call, rest = self._leading_json_call(text)
        return [call] if call else [], rest
