"""Between the tags of Hermes, a tag for the function and one for each argument:

    <function=save>
    <parameter=text>
    hi
    </parameter>
    </function>

A string has no quotes there, so only the tool's schema tells it from a number.
"""

import json
import re
from typing import Any

from jaxllm.entrypoints.server.replies.hermes import Hermes
from jaxllm.entrypoints.server.replies.parser import Call, leading_json
from jaxllm.entrypoints.server.replies.rules import Rules, Schema, literal, one_of

FUNCTION = re.compile(r"\s*<function=([^>\n]+)>")
PARAMETER = re.compile(
    r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))", re.DOTALL
)
END_FUNCTION = re.compile(r"\s*</function>")
PYTHON = {"True": "true", "False": "false", "None": "null"}  # as the template writes them
TYPES: dict[type, set[str]] = {
    type(None): {"null"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    str: {"string"},
    list: {"array"},
    dict: {"object"},
}

NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
DEFINITIONS = {"$defs", "definitions"}
OTHER_REFERENCE = re.compile(r'"\$ref": "(?!#/(\$defs|definitions)/)')


class Qwen3Coder(Hermes):
    """A grammar must keep the arguments to their schema. Where this format cannot say what the
    schema does, the grammar asks for JSON: a string in quotes, or a whole call as in Hermes."""

    def _call_grammar(self, rules: Rules, name: str, schema: Schema) -> str:
        if not _is_record(schema):
            return super()._call_grammar(rules, name, schema)
        definitions = {key: schema[key] for key in sorted(DEFINITIONS & schema.keys())}
        parts, end = [literal(f"<function={name}>\n")], literal("\n</parameter>")
        for key, own in schema["properties"].items():
            if not _is_text(own):
                value = f"{rules.json(own | definitions)} {end}"
            elif "enum" in own:
                value = one_of(literal(f"{text}\n</parameter>") for text in own["enum"])
            else:
                value = rules.rule(r"/(?s:.*)<\/parameter>/", "[lazy]")
            optional = "" if key in schema.get("required", ()) else "?"
            parts.append(f'({literal(f"<parameter={key}>\n")} {value} "\\n"){optional}')
        return " ".join([*parts, literal("</function>")])

    def _leading_call(self, text: str) -> tuple[Call | None, str]:
        if not (function := FUNCTION.match(text)):
            return super()._leading_call(text)
        if (schema := self._tools.get(function[1])) is None:
            return None, text
        arguments, at = {}, function.end()
        while parameter := PARAMETER.match(text, at):
            key, value = parameter.groups()
            arguments[key], at = self._as_json(value, key, schema), parameter.end()
        if not (end := END_FUNCTION.match(text, at)):
            return None, text
        members = ", ".join(f"{literal(key)}: {value}" for key, value in arguments.items())
        return Call(function[1], f"{{{members}}}"), text[end.end() :]

    def _as_json(self, value: str, key: str, schema: Schema) -> str:
        """A value that does not have its type stays a string, for the caller to refuse."""
        own = _find(schema, "properties", key)
        source, rest = leading_json(PYTHON.get(value.strip(), value))
        if own is None or not source or rest.strip():
            return literal(value)
        if self._constrained:
            return literal(value) if _is_text(own) else source
        allowed, found = _types(own, schema), TYPES[type(json.loads(source))]
        is_text = "string" in allowed and not (found - {"string"}) & allowed
        return literal(value) if is_text else source


def _is_record(schema: Schema) -> bool:
    """Whether it is enough that each listed argument fits its own schema."""
    known = {"type", "properties", "required", "additionalProperties"} | NOTES | DEFINITIONS
    properties, required = schema.get("properties"), schema.get("required", [])
    return (
        schema.keys() <= known
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
        and all(isinstance(own, dict) for own in properties.values())
        and all(re.fullmatch(r"[^>\n]+", key) for key in properties)
        and not OTHER_REFERENCE.search(json.dumps(schema))
    )


def _is_text(schema: Schema) -> bool:
    """Whether it allows any string, or those of a list."""
    listed = schema.get("enum", [""])
    return (
        schema.get("type") == "string"
        and schema.keys() <= {"type", "enum"} | NOTES
        and isinstance(listed, list)
        and {type(text) for text in listed} == {str}
    )


def _types(schema: Any, root: Schema) -> set[str]:
    """Those that the schema names, in any of its branches. Nothing has checked that it is valid."""
    found, branches, seen = set[str](), [schema], set[str]()
    while branches:
        if not isinstance(own := branches.pop(), dict):
            continue
        found.update(name for name in _listed(own, "type") if isinstance(name, str))
        found.update(*(TYPES[type(value)] for value in _listed(own, "enum", "const")))
        branches += _listed(own, "anyOf", "oneOf", "allOf")
        if isinstance(reference := own.get("$ref"), str) and reference not in seen:
            seen.add(reference)
            branches.append(_find(root, *reference.split("/")[1:]))
    return found


def _listed(schema: Schema, *keys: str) -> list[Any]:
    values = (schema[key] for key in keys if key in schema)
    return [item for value in values for item in (value if isinstance(value, list) else [value])]


def _find(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value
