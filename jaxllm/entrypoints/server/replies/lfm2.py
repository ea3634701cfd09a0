"""A list of calls in Python's syntax:

    <|tool_call_start|>[save(text="hi", lines=2), now()]<|tool_call_end|>

It is parsed and never run, so each value has to be a literal.
"""

import ast
import re
import warnings
from typing import Any

from jaxllm.entrypoints.server.replies.delimited import Delimited
from jaxllm.entrypoints.server.replies.parser import (
    Call,
    json_constant,
    json_object,
    json_string,
    whole_json,
)
from jaxllm.entrypoints.server.replies.rules import Part, Rules, Schema, literal, one_of
from jaxllm.entrypoints.server.replies.schemas import arguments_of

CALLS, END_CALLS = "<|tool_call_start|>", "<|tool_call_end|>"
STRING = r"""(?P<raw>r?)(?P<quote>(?>'{3}|"{3}|'|"))(?P<text>(?:\\.|[^\\])*?)(?P=quote)"""
WORD = r"[\w.+-]+"
BODY = re.compile(rf"""(?:{STRING}|[^'"<])*""", re.DOTALL)
TOKEN = re.compile(f"{STRING}|{WORD}", re.DOTALL)
FILE_NAME = "<tool call>"

warnings.filterwarnings("ignore", module=FILE_NAME)  # of a model's escapes, such as "\d"


class Lfm2(Delimited):
    """A grammar asks for JSON in place of each value, and in place of the whole call if the schema
    is more than a list of arguments."""

    CALL_TAGS = (CALLS, END_CALLS)
    TAGS = (*Delimited.TAGS, *CALL_TAGS)

    @staticmethod
    def written(name: str, arguments: Any) -> str:
        if isinstance(arguments, dict):
            arguments = ", ".join(
                f"{key}={json_string(value) if isinstance(value, str) else value}"
                for key, value in arguments.items()
            )
        return f"{CALLS}[{name}({arguments})]{END_CALLS}"

    @staticmethod
    def adapt(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> None:
        for message in messages:
            if thought := message.get("reasoning_content"):
                message["thinking"] = thought

    def _calls_grammar(self, rules: Rules, several: bool) -> str:
        call = rules.rule(one_of(self._call_grammar(rules, *tool) for tool in self._tools.items()))
        calls = f'{call} (", " {call})*' if several else call
        return f'{rules.tag(CALLS)} "[" {calls} "]" {rules.tag(END_CALLS)}'

    def _call_grammar(self, rules: Rules, name: str, schema: Schema) -> str:
        if (arguments := arguments_of(schema, WORD)) is None:
            return rules.json_call(name, schema)
        parts = [
            Part(f"{literal(f'{key}=')} {rules.json(own)}", required)
            for key, own, required in arguments
        ]
        return f'{literal(f"{name}(")} {rules.joined(parts, ", ")} ")"'

    def _leading_calls(self, text: str) -> tuple[list[Call], str]:
        body = BODY.match(text)
        assert body
        try:
            tree = ast.parse(TOKEN.sub(_as_python, body[0]).strip(), FILE_NAME, "eval").body
            nodes = tree.elts if isinstance(tree, ast.List) else [tree]
            return list(map(self._call, nodes)), text[body.end() :]
        except (SyntaxError, ValueError, RecursionError, MemoryError):  # the last two for depth
            return [], text

    def _call(self, node: ast.expr) -> Call:
        match node:
            case ast.Call(ast.Name(name), [], keywords) if _word(name) in self._tools:
                arguments = {_word(own.arg): _as_json(own.value) for own in keywords}
                return Call(_word(name), json_object(arguments))
            case ast.Dict() if call := self._leading_json_call(_as_json(node))[0]:
                return call
        raise ValueError("it calls no tool")


def _as_python(token: re.Match[str]) -> str:
    """Each word becomes an identifier that spells it, since Python would refuse `get-time` or
    `from` and would round a number. Each string gets three quotes, since it may span lines."""
    if not token["quote"]:
        return f"_{token[0].encode().hex()}"
    quotes = 3 * token["quote"][0]
    return f"{token['raw']}{quotes}{token['text']}{quotes}"


def _word(identifier: str | None) -> str:
    if identifier is None:
        raise ValueError("an argument has no name")
    return bytes.fromhex(identifier.removeprefix("_")).decode()


def _as_json(node: ast.expr | None) -> str:
    match node:
        case ast.Constant(str(text)):
            return json_string(text)
        case ast.Name(name) if source := whole_json(json_constant(_word(name))):
            return source
        case ast.List(items) | ast.Tuple(items):
            return f"[{', '.join(map(_as_json, items))}]"
        case ast.Dict(keys, values):
            return json_object(dict(zip(map(_key, keys), map(_as_json, values), strict=True)))
    raise ValueError("JSON has no such value")


def _key(node: ast.expr | None) -> str:
    match node:
        case ast.Constant(str(text)):
            return text
    raise ValueError("JSON has no such key")
