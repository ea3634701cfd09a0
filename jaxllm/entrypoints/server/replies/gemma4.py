"""Gemma 4 reasons in a channel. Its arguments are like JSON, with bare keys and a tag for a quote:

    <|channel>thought
    The reasoning<channel|><|tool_call>call:save{lines:2,text:<|"|>hi<|"|>}<tool_call|>

A string has no escapes, so the next such tag ends it.
"""

import re

from jaxllm.entrypoints.server.replies.delimited import Delimited
from jaxllm.entrypoints.server.replies.parser import Call, json_constant, json_string, whole_json
from jaxllm.entrypoints.server.replies.rules import Part, Rules, Schema, literal
from jaxllm.entrypoints.server.replies.schemas import arguments_of, is_text

CHANNEL, END_CHANNEL = "<|channel>", "<channel|>"
CALL, END_CALL, QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
STRING = rf'{re.escape(QUOTE)}(?P<text>.*?){re.escape(QUOTE)}|"(?:\\.|[^"\\])*"'
WORD = r'[^][{},:"<\s][^][{},:"<]*'
BODY = re.compile(rf'\s*call:(?P<name>[\w.-]+)(?P<arguments>(?:{STRING}|[^"<])*)', re.DOTALL)
TOKEN = re.compile(rf"{STRING}|(?P<key>(?>{WORD})):|(?P<word>{WORD})", re.DOTALL)


class Gemma4(Delimited):
    """A grammar asks for JSON in place of any value but plain text, and in place of all the
    arguments if the schema is more than a list of them."""

    THINK_TAGS = (f"{CHANNEL}thought\n", END_CHANNEL)
    CALL_TAGS = (CALL, END_CALL)
    TAGS = (CHANNEL, END_CHANNEL, *CALL_TAGS, QUOTE)
    END_TAGS = ("<|tool_response>",)
    CONTENT_BESIDE_CALLS = False  # it would come after their results, and end the model's turn

    def _call_grammar(self, rules: Rules, name: str, schema: Schema) -> str:
        head = literal(f"call:{name}")
        if (arguments := arguments_of(schema, r"[\w.-]+")) is None:
            return f"{head} {rules.json(schema)}"
        parts = []
        # The template sorts them, so this is the order that the model knows.
        for key, own, required in sorted(arguments, key=lambda argument: argument.key.lower()):
            if is_text(own):
                value = f"{rules.tag(QUOTE)} {rules.text_until(QUOTE, own.get('enum', ()))}"
            else:
                value = rules.json(own)
            parts.append(Part(f"{literal(f'{key}:')} {value}", required))
        return f'{head} "{{" {rules.joined(parts, ",")} "}}"'

    def _leading_calls(self, text: str) -> tuple[list[Call], str]:
        if not (body := BODY.match(text)) or body["name"] not in self._tools:
            return [], text
        arguments = whole_json(TOKEN.sub(_as_json, body["arguments"]))
        calls = [Call(body["name"], arguments)] if arguments.startswith("{") else []
        return calls, text[body.end() :]


def _as_json(token: re.Match[str]) -> str:
    if token["key"]:
        return f"{json_string(token['key'].rstrip())}:"
    if token["word"]:
        return json_constant(token["word"])
    return token[0] if token["text"] is None else json_string(token["text"])
