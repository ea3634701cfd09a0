"""Between the tags of Hermes, the function's name, and then a key and a value for each argument:

    <tool_call>save<arg_key>text</arg_key><arg_value>hi</arg_value></tool_call>

That is GLM-4.7. GLM-4.5 and 4.6 end a line after the name, each key and each value.
"""

import re

from jaxllm.entrypoints.server.replies.hermes import END_CALL
from jaxllm.entrypoints.server.replies.rules import Rules, Schema, literal
from jaxllm.entrypoints.server.replies.schemas import arguments_of, is_text
from jaxllm.entrypoints.server.replies.unquoted import Unquoted

ARG_KEY, END_KEY, ARG_VALUE, END_VALUE = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
KEY = r"[^<]+"


class Glm4Moe(Unquoted):
    TAGS = (*Unquoted.TAGS, ARG_KEY, END_KEY, ARG_VALUE, END_VALUE)
    END_TAGS = ("<|observation|>",)
    SPACE = r'"\n"?'
    NAME = re.compile(r"\s*([\w.-]+)")
    ARGUMENT = re.compile(
        rf"\s*{ARG_KEY}({KEY}){END_KEY}\s*{ARG_VALUE}(.*?){END_VALUE}(?=\s*(?:{ARG_KEY}|{END_CALL}))",
        re.DOTALL,
    )
    END_ARGUMENTS = re.compile(rf"(?=\s*{END_CALL})")  # nothing else shows that the call is whole

    def _call_grammar(self, rules: Rules, name: str, schema: Schema) -> str:
        if (arguments := arguments_of(schema, KEY)) is None:
            return rules.json_call(name, schema)
        parts = [literal(name)]
        for key, own, required in arguments:
            if is_text(own):
                value = rules.text_until(END_VALUE, own.get("enum", ()))
            else:
                value = f"{rules.json(own)} {rules.tag(END_VALUE)}"
            head = f"{rules.tag(ARG_KEY)} {literal(key)} {rules.tag(END_KEY)}"
            argument = f"{self.SPACE} {head} {self.SPACE} {rules.tag(ARG_VALUE)} {value}"
            parts.append(argument if required else f"({argument})?")
        return " ".join(parts)
