"""Writes a grammar in llguidance's form of Lark."""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from jaxllm.grammars.grammar import EXACT, JSON_STYLE
from jaxllm.text.tokenizer import Tokenizer

type Schema = dict[str, Any]


class Part(NamedTuple):
    expression: str
    required: bool


class Rules:
    """Its methods return expressions, and keep the rules that those refer to."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._rules = tokenizer, list[str]()

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def rule(self, body: str, attribute: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attribute}: {body}")
        return name

    def json(self, schema: Schema) -> str:
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': JSON_STYLE | EXACT})}")

    def json_call(self, name: str, schema: Schema, key: str = "arguments") -> str:
        return literal(f'{{"name": "{name}", "{key}": ') + f' {self.json(schema)} "}}"'

    def tag(self, tag: str) -> str:
        """No text matches a special token, so that goes by its id."""
        special = self._tokenizer.special_ids([tag])
        return f"<[{special[0]}]>" if special else literal(tag)

    def text_without(self, *tags: str) -> str:
        """The parser reads text, so a model must not spell a special tag with ordinary tokens."""
        name = f"TERMINAL_{len(self._rules)}"
        self._rules.append(f"{name}: /(?s:.*)/ & ~/(?s:.*){_any_of(*tags)}(?s:.*)/")
        return f"{name}?"

    def text_until(self, tag: str, choices: Sequence[str] = ()) -> str:
        """Any text, or one of the choices, and then the tag."""
        if self._tokenizer.special_ids([tag]):
            text = one_of(map(literal, choices)) if choices else self.text_without(tag)
            return f"{text} {self.tag(tag)}"
        if choices:
            return one_of(literal(text + tag) for text in choices)
        return self.rule(f"/(?s:.*){_any_of(tag)}/", "[lazy]")

    def joined(self, parts: Sequence[Part], separator: str) -> str:
        """The required parts and any of the others, in their order."""
        if not parts:
            return ""
        expression, required = self._some_of(parts, literal(separator))
        return expression if required else f"{expression}?"

    def _some_of(self, parts: Sequence[Part], separator: str) -> Part:
        """At least one. It goes by halves, so that the rules are neither long nor deep."""
        if not (half := len(parts) // 2):
            return Part(self.rule(parts[0].expression), parts[0].required)
        first, second = (self._some_of(own, separator) for own in (parts[:half], parts[half:]))
        options = [f"{first.expression} {separator} {second.expression}"]
        options += [] if second.required else [first.expression]
        options += [] if first.required else [second.expression]
        return Part(self.rule(one_of(options)), first.required or second.required)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def one_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def _any_of(*tags: str) -> str:
    """As a regular expression that can stand between slashes."""
    return f"({'|'.join(map(re.escape, tags))})".replace("/", r"\/")
