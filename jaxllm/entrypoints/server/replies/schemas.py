"""What a tool's schema says of each argument, for the formats that do not write them as JSON."""

import json
import re
from typing import Any, NamedTuple

from jaxllm.entrypoints.server.replies.parser import json_constant, json_string, whole_json
from jaxllm.entrypoints.server.replies.rules import Schema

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


class Argument(NamedTuple):
    key: str
    schema: Schema
    required: bool


def arguments_of(schema: Schema, keys: str) -> list[Argument] | None:
    """None if the schema says more than a list of them can, or if a key does not match `keys`."""
    if not _is_record(schema, keys):
        return None
    definitions = {key: schema[key] for key in sorted(DEFINITIONS & schema.keys())}
    return [
        Argument(key, own if is_text(own) else own | definitions, key in schema.get("required", ()))
        for key, own in schema["properties"].items()
    ]


def as_json(value: str, key: str, schema: Schema, constrained: bool) -> str:
    """Types a value that has no quotes. One that does not have its type stays a string, for the
    caller to refuse."""
    own, source = _find(schema, "properties", key), whole_json(json_constant(value))
    if own is None or not source:
        return json_string(value)
    if constrained:
        return json_string(value) if is_text(own) else source
    allowed, found = _types(own, schema), TYPES[type(json.loads(source))]
    is_string = "string" in allowed and not (found - {"string"}) & allowed
    return json_string(value) if is_string else source


def is_text(schema: Schema) -> bool:
    """Whether it allows any string, or those of a list."""
    listed = schema.get("enum", [""])
    return (
        schema.get("type") == "string"
        and schema.keys() <= {"type", "enum"} | NOTES
        and isinstance(listed, list)
        and {type(text) for text in listed} == {str}
    )


def _is_record(schema: Schema, keys: str) -> bool:
    """Whether it is enough that each listed argument fits its own schema."""
    known = {"type", "properties", "required", "additionalProperties"} | NOTES | DEFINITIONS
    properties, required = schema.get("properties"), schema.get("required", [])
    return (
        schema.keys() <= known
        and isinstance(properties, dict)
        and isinstance(required, list)
        and all(isinstance(key, str) and key in properties for key in required)
        and all(isinstance(own, dict) for own in properties.values())
        and all(re.fullmatch(keys, key) for key in properties)
        and not OTHER_REFERENCE.search(json.dumps(schema))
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
