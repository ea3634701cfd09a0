"""Writes a grammar in llguidance's form of Lark."""

import json
from collections.abc import Iterable
from typing import Any

from jaxllm.grammars.grammar import EXACT, JSON_STYLE
from jaxllm.text.tokenizer import Tokenizer

type Schema = dict[str, Any]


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

    def terminal(self, body: str) -> str:
        name = f"TERMINAL_{len(self._rules)}"
        self._rules.append(f"{name}: {body}")
        return name

    def json(self, schema: Schema) -> str:
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': JSON_STYLE | EXACT})}")

    def tag(self, tag: str) -> str:
        """No text matches a special token, so that goes by its id."""
        special = self._tokenizer.special_ids([tag])
        return f"<[{special[0]}]>" if special else literal(tag)


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def one_of(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"
