"""The format of Ministral 3. A call has no closing tag:

    [THINK]The reasoning[/THINK][TOOL_CALLS]save[ARGS]{"text": "hi"}

Mistral Small 3.2 may write `[CALL_ID]` and an id after the name.
"""

import hashlib
import re
from typing import Any

from jaxllm.entrypoints.server.replies.delimited import Delimited
from jaxllm.entrypoints.server.replies.parser import Call, leading_json
from jaxllm.entrypoints.server.replies.rules import Rules, Schema, literal
from jaxllm.text.chat_template import with_plain_content

THINK, END_THINK = "[THINK]", "[/THINK]"
CALL, CALL_ID, ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
HEAD = re.compile(rf"\s*([\w.-]+)(?:{re.escape(CALL_ID)}\w+)?\s*{re.escape(ARGS)}")


class Mistral(Delimited):
    THINK_TAGS = (THINK, END_THINK)
    CALL_TAGS = (CALL, "")
    TAGS = (*THINK_TAGS, CALL, CALL_ID, ARGS)

    @staticmethod
    def adapt(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> None:
        """The templates have the reasoning in the content. Those that write ids take only nine
        letters or digits."""
        for message in messages:
            if thought := message.get("reasoning_content"):
                content = with_plain_content(message)["content"]
                message["content"] = f"{THINK}{thought}{END_THINK}{content}"
            for call in message.get("tool_calls", ()):
                call["id"] = _short(call.get("id"))
            if message["role"] == "tool":
                message["tool_call_id"] = _short(message.get("tool_call_id"))

    def _call_grammar(self, rules: Rules, name: str, schema: Schema) -> str:
        return f"{literal(name)} {rules.tag(ARGS)} {rules.json(schema)}"

    def _leading_calls(self, text: str) -> tuple[list[Call], str]:
        if not (head := HEAD.match(text)) or head[1] not in self._tools:
            return [], text
        arguments, rest = leading_json(text[head.end() :])
        return [Call(head[1], arguments)] if arguments.startswith("{") else [], rest


def _short(call_id: Any) -> str:
    return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]
