"""Between the tags of Hermes, a tag for the function and one for each argument:

    <function=save>
    <parameter=text>
    hi
    </parameter>
    </function>

Qwen3.5 writes the same.
"""

import re

from jaxllm.entrypoints.server.replies.rules import Rules, Schema, literal
from jaxllm.entrypoints.server.replies.schemas import arguments_of, is_text
from jaxllm.entrypoints.server.replies.unquoted import Unquoted

KEY, END_VALUE = r"[^>\n]+", "</parameter>"


class Qwen3Coder(Unquoted):
    NAME = re.compile(rf"\s*<function=({KEY})>")
    ARGUMENT = re.compile(
        rf"\s*<parameter=({KEY})>\n?(.*?)\n?{END_VALUE}(?=\s*(?:<parameter=|</function>))",
        re.DOTALL,
    )
    END_ARGUMENTS = re.compile(r"\s*</function>")

    def _call_grammar(self, rules: Rules, name: str, schema: Schema) -> str:
        if (arguments := arguments_of(schema, KEY)) is None:
            return rules.json_call(name, schema)
        parts = [literal(f"<function={name}>\n")]
        for key, own, required in arguments:
            if is_text(own):
                value = rules.text_until(END_VALUE, [f"{text}\n" for text in own.get("enum", ())])
            else:
                value = f"{rules.json(own)} {literal(f'\n{END_VALUE}')}"
            argument = f"{literal(f'<parameter={key}>\n')} {value} {self.SPACE}"
            parts.append(argument if required else f"({argument})?")
        return " ".join([*parts, literal("</function>")])
