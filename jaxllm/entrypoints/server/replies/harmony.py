"""gpt-oss's format. A reply is a row of messages, each with a channel, and a call has a recipient:

    <|channel|>analysis<|message|>The reasoning<|end|>
    <|start|>assistant<|channel|>final<|message|>The content<|return|>
    <|start|>assistant<|channel|>commentary to=functions.add <|constrain|>json<|message|>{}<|call|>

The prompt ends in the first message's header, after `<|start|>assistant`.
"""

import re
from collections.abc import Mapping
from typing import Any

from jaxllm.entrypoints.server.replies.parser import Call, ReplyParser, leading_json
from jaxllm.entrypoints.server.replies.rules import Rules, Schema, literal, one_of

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
CALL, RETURN = "<|call|>", "<|return|>"
ENDS = "<|end|>", CALL, RETURN
ASSISTANT = f"{START}assistant"
HEADER_STARTS = (START, CHANNEL, MESSAGE, " to=")
CHANNEL_NAME = re.compile(re.escape(CHANNEL) + r"\s*(\w+)")
RECIPIENT = re.compile(r"\bto=functions\.([\w.-]+)")


class Harmony(ReplyParser):
    TAGS = (START, CHANNEL, CONSTRAIN, MESSAGE, *ENDS)
    END_TAGS = (CALL, RETURN)
    ONE_CALL_PER_MESSAGE = True

    def __init__(self, prompt_end: str, tools: Mapping[str, Schema], constrained: bool) -> None:
        super().__init__(prompt_end, tools, constrained)
        self._in_header = prompt_end.endswith((ASSISTANT, *ENDS))
        self._channel, self._recipient = "final", ""

    def grammar(self, rules: Rules, several: bool, answer: Schema | None) -> str:
        """The model may reason first. A call ends the reply, so there is only one."""
        if not self._in_header:
            if answer is None:
                raise ValueError("a message that is continued cannot be a tool call")
            return rules.source(rules.json(answer))
        start, channel, constrain, message, end = map(rules.tag, self.TAGS[:5])
        typed = f'" " {constrain} "json"'
        reasoning = f'"analysis" {message} {rules.text_without(*ENDS)} {end}'
        last = [
            f"{literal(f'commentary to=functions.{name}')} {typed} {message} {rules.json(schema)}"
            for name, schema in self._tools.items()
        ]
        if answer is not None:
            last.append(f'"final" ({typed})? {message} {rules.json(answer)}')
        return rules.source(
            f'{channel} ({reasoning} {start} "assistant" {channel})? {one_of(last)}'
        )

    @staticmethod
    def content_header(prompt_end: str) -> str:
        return f"{CHANNEL}final{MESSAGE}" if prompt_end.endswith(ASSISTANT) else ""

    @staticmethod
    def adapt(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> None:
        """The template needs a description of each tool. Beside a call it takes either `thinking`
        or content, and writes both as reasoning."""
        for tool in tools:
            tool["function"].setdefault("description", "")
        for message in messages:
            if message.get("tool_calls") and (thought := message.get("reasoning_content")):
                message["thinking"] = "\n".join(filter(None, [thought, message["content"]]))
                message["content"] = ""

    def _read(self, final: bool) -> None:
        while self._read_header() and self._read_body(final):
            self._in_header = True

    def _read_header(self) -> bool:
        """Returns whether the body has begun. Text without a header is content."""
        if not self._in_header:
            return True
        header = ""
        if self._text.startswith(HEADER_STARTS):
            header, complete, body = self._text.partition(MESSAGE)
            if not complete:
                return False
            self._text = body
        elif any(start.startswith(self._text) for start in HEADER_STARTS):
            return False
        channel, recipient = CHANNEL_NAME.search(header), RECIPIENT.search(header)
        self._channel = channel[1] if channel else "final"
        self._recipient, self._in_header = recipient[1] if recipient else "", False
        return True

    def _read_body(self, final: bool) -> bool:
        """Returns whether another message may follow."""
        if self._recipient in self._tools:
            if not final:  # a call is the reply's last message
                return False
            arguments, rest = leading_json(self._text)
            rest = rest.lstrip()
            if arguments.startswith("{") and (not rest or rest.startswith(ENDS)):
                self._add_call(Call(self._recipient, arguments))
                self._text = rest
        if self._constrained and self._channel == "final":  # all the rest is the constrained text
            self._take_content(len(self._text))
        take = self._take_reasoning if self._channel == "analysis" else self._take_content
        take(self._before(*ENDS, final=final))
        end = next(filter(self._text.startswith, ENDS), "")
        self._text = self._text.removeprefix(end)
        return bool(end)
