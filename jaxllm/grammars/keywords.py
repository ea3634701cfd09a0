"""Rewrites the keywords of a JSON schema that llguidance would refuse without need."""

import math
from typing import Any

FORMATS = (
    *("date-time", "date", "time", "duration", "email"),
    *("hostname", "ipv4", "ipv6", "uri", "uuid"),
)
ANNOTATIONS = (
    *("title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"),
    *("$comment", "$vocabulary", "contentEncoding", "contentMediaType", "contentSchema"),
)
APPLIES_TO = {
    **dict.fromkeys(("uniqueItems", "contains", "unevaluatedItems"), "array"),
    **dict.fromkeys(("propertyNames", "dependencies", "unevaluatedProperties"), "object"),
    **dict.fromkeys(("dependentRequired", "dependentSchemas"), "object"),
}
LARGEST = 2**63 - 1024  # llguidance holds a number as a float64, and then as an int64
LONGEST = 2**31 - 1


def simplify(schema: dict[str, Any]) -> None:
    """In place, and not in its subschemas. Whatever fits the result also fitted before."""
    for keyword in [keyword for keyword in schema if _constrains_nothing(schema, keyword)]:
        del schema[keyword]
    for keyword, sign in {"minimum": -1, "maximum": 1}.items():
        exclusive = f"exclusive{keyword.title()}"
        for name in (keyword, exclusive):
            if isinstance(bound := schema.get(name), int | float) and abs(bound) >= 2**53:
                is_open = name == exclusive or schema.get(exclusive) is True
                schema[name] = sign * _float_below(min(sign * bound, LARGEST), is_open)
    _check_exact([schema.get("const"), schema.get("enum")])
    if type(schema.get("maxLength")) is int:
        schema["maxLength"] = min(schema["maxLength"], LONGEST)


def _constrains_nothing(schema: dict[str, Any], keyword: str) -> bool:
    value, types = schema[keyword], schema.get("type")
    if keyword in APPLIES_TO and isinstance(types, str | list) and APPLIES_TO[keyword] not in types:
        return True
    match keyword:
        case "format":  # by the standard, an unknown one is only a note
            return value not in FORMATS
        case "uniqueItems":
            return value is False or schema.get("maxItems") in (0, 1)
        case "propertyNames":
            return _allows_all(value, type="string", minLength=0)
        case "unevaluatedItems" | "unevaluatedProperties":
            return _allows_all(value)
        case "dependencies" | "dependentRequired" | "dependentSchemas":
            return isinstance(value, dict) and all(
                needs == [] or _allows_all(needs) for needs in value.values()
            )
        case "minContains" | "maxContains":
            return "contains" not in schema
        case "if" | "then" | "else":
            branches = (schema.get(name, True) for name in ("then", "else"))
            return "if" not in schema or all(map(_allows_all, branches))
        case "not":
            return value is False
    return keyword in ANNOTATIONS


def _allows_all(schema: Any, **certain: Any) -> bool:
    """`certain` has keywords that hold anyway."""
    if not isinstance(schema, dict):
        return schema is True
    return all(name in ANNOTATIONS or (name, x) in certain.items() for name, x in schema.items())


def _check_exact(value: Any) -> None:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _check_exact(item)
    elif type(value) is int and (abs(value) > LARGEST or float(value) != value):
        raise ValueError(f"the constant {value} would be rounded; use a regex or a string for it")


def _float_below(bound: float, is_open: bool) -> int:
    """The nearest whole number within the bound that a float64 holds exactly."""
    if bound < -LARGEST:
        raise ValueError(f"its bounds allow no number between {-LARGEST:.2g} and {LARGEST:.2g}")
    bound = int(bound) - is_open
    return int(float(bound) if float(bound) <= bound else math.nextafter(bound, -math.inf))
