"""What the formats share that put each argument in tags of its own, between the tags of Hermes.

A string has no quotes there, so only the tool's schema tells it from a number.
"""

import re
from typing import ClassVar

from jaxllm.entrypoints.server.replies.hermes import Hermes
from jaxllm.entrypoints.server.replies.parser import Call, json_object
from jaxllm.entrypoints.server.replies.schemas import as_json


class Unquoted(Hermes):
    """A grammar must keep the arguments to their schema. Where the format cannot say what the
    schema does, the grammar asks for JSON: a string in quotes, or a whole call as in Hermes."""

    NAME: ClassVar[re.Pattern[str]]
    ARGUMENT: ClassVar[re.Pattern[str]]  # its groups are the key and the value
    END_ARGUMENTS: ClassVar[re.Pattern[str]]

    def _leading_calls(self, text: str) -> tuple[list[Call], str]:
        if not (name := self.NAME.match(text)):
            return super()._leading_calls(text)
        if (schema := self._tools.get(name[1])) is None:
            return [], text
        arguments, at = {}, name.end()
        while argument := self.ARGUMENT.match(text, at):
            key, value = argument.groups()
            arguments[key], at = as_json(value, key, schema, self._constrained), argument.end()
        if not (end := self.END_ARGUMENTS.match(text, at)):
            return [], text
        return [Call(name[1], json_object(arguments))], text[end.end() :]
