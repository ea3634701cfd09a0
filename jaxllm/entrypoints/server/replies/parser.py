"""Takes a model's reply apart as it comes: its reasoning, its content and its tool calls."""

import collections
import json
import re
import secrets
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from jaxllm.entrypoints.server.replies.rules import Rules, Schema, one_of

THINK, END_THINK = "<think>", "</think>"
ARGUMENTS = re.compile(r'"(arguments|parameters)"\s*:')


class Call(NamedTuple):
    name: str
    arguments: str  # a JSON object


class ReplyParser:
    """Reads reasoning in think tags, and then content. A subclass adds a format of tool calls.

    It holds back whatever may still turn into a tag or a call. A call is handed over whole, and
    text that only looks like one stays content.
    """

    THINK_TAGS: ClassVar[tuple[str, str]] = (THINK, END_THINK)
    TAGS: ClassVar[tuple[str, ...]] = THINK_TAGS  # these must stay in the text
    END_TAGS: ClassVar[tuple[str, ...]] = ()  # these end a reply
    ONE_CALL_PER_MESSAGE: ClassVar[bool] = False  # is all that the format's templates write
    CONTENT_BESIDE_CALLS: ClassVar[bool] = True  # whether they write it in its place

    def __init__(self, prompt_end: str, tools: Mapping[str, Schema], constrained: bool) -> None:
        """`tools` has the schema of the arguments of each tool that the model may call."""
        self.num_calls = 0
        self.content_spans = collections.deque[range]()  # where in the reply's text it lies
        self._tools, self._constrained = tools, constrained
        self._text, self._length = "", 0
        self._strips = not constrained and prompt_end.endswith(self.THINK_TAGS[1])
        self._delta: dict[str, Any] = {}
        # With None, the reply has reasoning if it begins with the tag.
        opened = bool(self.reasoning_end(prompt_end))
        self._thinking = False if constrained else (opened or None)

    @property
    def position(self) -> int:
        """How many characters it has read for good."""
        return self._length - len(self._text)

    def feed(self, text: str, final: bool) -> dict[str, Any]:
        """Returns what is new, as the delta of a message."""
        self._text += text
        self._length += len(text)
        self._delta = {"reasoning_content": "", "content": "", "tool_calls": []}
        self._read(final)
        return {name: value for name, value in self._delta.items() if value}

    def grammar(self, rules: Rules, several: bool, answer: Schema | None) -> str:
        """Allows a call of a tool, or `several`, or else JSON of the schema `answer`."""
        calls = [self._calls_grammar(rules, several)] if self._tools else []
        return rules.source(one_of(calls if answer is None else [*calls, rules.json(answer)]))

    @classmethod
    def reasoning_end(cls, prompt_end: str) -> str:
        """What closes the reasoning, if this prompt has opened it."""
        think, end_think = cls.THINK_TAGS
        if prompt_end.endswith(think):
            return end_think
        return f"{end_think}\n\n" if prompt_end.rstrip().endswith(think) else ""

    @staticmethod
    def content_header(prompt_end: str) -> str:
        """What the model has to write after this prompt, before its content can begin."""
        return ""

    @staticmethod
    def written(name: str, arguments: Any) -> str:
        """A call as the model would have written it, for a template that leaves calls out."""
        return json.dumps({"name": name, "parameters": arguments}, ensure_ascii=False)

    @staticmethod
    def adapt(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> None:
        """Changes them to what the format's templates expect."""

    def _calls_grammar(self, rules: Rules, several: bool) -> str:
        raise NotImplementedError

    def _read_calls(self, final: bool) -> None:
        """Reads the text after the reasoning, if the model may call a tool."""
        raise NotImplementedError

    def _read(self, final: bool) -> None:
        think, end_think = self.THINK_TAGS
        if self._thinking is None:
            start = self._text.lstrip()
            if start.startswith(think):
                self._thinking, self._text = True, start.removeprefix(think)
            elif final or not think.startswith(start):
                self._thinking = False
        if self._thinking:
            self._take_reasoning(self._before(end_think, final=final))
            if self._text.startswith(end_think):
                self._thinking, self._strips = False, True
                self._text = self._text.removeprefix(end_think)
        if self._thinking is not False:
            return
        if self._strips:  # the blank lines after a tag
            self._text = self._text.lstrip()
            self._strips = not self._text
        if self._tools:
            self._read_calls(final)
        else:
            self._take_content(len(self._text))

    def _before(self, *tags: str, final: bool) -> int:
        """How many characters stand before a tag, or before an end that may be the start of one."""
        starts = (re.escape(tag[:count]) + r"\Z" for tag in tags for count in range(1, len(tag)))
        found = re.search("|".join([*map(re.escape, tags), *(() if final else starts)]), self._text)
        return found.start() if found else len(self._text)

    def _take_reasoning(self, count: int) -> None:
        self._delta["reasoning_content"] += self._text[:count]
        self._text = self._text[count:]

    def _take_content(self, count: int) -> None:
        if count:
            self.content_spans.append(range(self.position, self.position + count))
        self._delta["content"] += self._text[:count]
        self._text = self._text[count:]

    def _add_call(self, call: Call) -> None:
        identity = {"index": self.num_calls, "id": f"call_{secrets.token_hex(12)}"}
        self._delta["tool_calls"] += [identity | {"type": "function", "function": call._asdict()}]
        self.num_calls += 1

    def _leading_json_call(self, text: str) -> tuple[Call | None, str]:
        """The call with which the text begins, as JSON of a name and arguments, and the rest."""
        source, rest = leading_json(text)
        value = json.loads(source or "null")
        if not isinstance(value, dict) or not isinstance(name := value.get("name"), str):
            return None, rest
        arguments = value.get("arguments", value.get("parameters", {}))
        if name not in self._tools or not isinstance(arguments, dict):
            return None, rest
        # The model's own text, since writing the numbers again could round them.
        texts = (leading_json(source[key.end() :])[0] for key in ARGUMENTS.finditer(source))
        own = (text for text in texts if text and json.loads(text) == arguments)
        return Call(name, next(own, json.dumps(arguments))), rest


def leading_json(text: str) -> tuple[str, str]:
    """The JSON value with which the text begins, if any, and the rest."""
    try:
        end = json.JSONDecoder(parse_constant=_not_json).raw_decode(text := text.lstrip())[1]
    except (ValueError, RecursionError):
        end = 0
    return text[:end], text[end:]


def whole_json(text: str) -> str:
    """The JSON value that the text is, if any."""
    source, rest = leading_json(text)
    return "" if rest.strip() else source


def json_object(members: Mapping[str, str]) -> str:
    """Of values that are JSON already."""
    return "{" + ", ".join(f"{json_string(key)}: {own}" for key, own in members.items()) + "}"


def json_constant(text: str) -> str:
    """Many templates write Python's constants. Any other text stays as it is."""
    return {"True": "true", "False": "false", "None": "null"}.get(text.strip(), text)


def json_string(text: str) -> str:
    """UTF-8 has no surrogates, so they are escaped."""
    return json.dumps(text, ensure_ascii=False).encode(errors="backslashreplace").decode()


def _not_json(constant: str) -> None:
    raise ValueError(f"JSON has no {constant}")
