"""The checks of sampling options. Each takes a name and a value, and returns the value to keep."""

import json
import math
import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from jaxllm import arguments

MAX_BIASES = 1024


def signed(name: str, value: Any, bans: bool = False) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise arguments.WrongType(f"{name} must be a number, not {arguments.brief(value)}")
    if not (abs(value) <= 1e30 or (bans and value == -math.inf)):  # type: ignore[operator]
        raise ValueError(f"{name} must be finite, not {arguments.brief(value)}")
    return float(value)


def text(name: str, value: Any, kind: str = "a string") -> str:
    if not isinstance(value, str):
        raise arguments.WrongType(f"{name} must be {kind}, not {arguments.brief(value)}")
    return value


def token_ids(name: str, value: Any) -> tuple[int, ...]:
    return tuple(arguments.integer(f"each of {name}", i, least=0) for i in _items(name, value))


def stop_strings(name: str, value: Any) -> tuple[str, ...]:
    strings = (value,) if isinstance(value, str) else _items(name, value)
    if not all(isinstance(string, str) and string for string in strings):
        raise ValueError(f"{name} must hold non-empty strings, not {arguments.brief(value)}")
    return strings


def choices(name: str, value: Any) -> tuple[str, ...]:
    strings = () if isinstance(value, str) else _items(name, value)
    if not strings or not all(isinstance(string, str) for string in strings):
        raise ValueError(f"{name} must be a list of strings, not {arguments.brief(value)}")
    return strings


def schema(name: str, value: Any) -> str:
    if not isinstance(value, Mapping):
        return text(name, value, "a dict or a string")
    try:
        return json.dumps(value, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not JSON: {error}") from None


def tools(name: str, value: Any) -> tuple[Any, ...]:
    found = _items(name, value)
    if not all(isinstance(tool, Mapping) or callable(tool) for tool in found):
        raise ValueError(
            f"{name} must hold JSON schemas or functions, not {arguments.brief(value)}"
        )
    return found


def keywords(name: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise arguments.WrongType(f"{name} must be a dict, not {arguments.brief(value)}")
    return dict(value)


def biases(name: str, value: Any) -> dict[int, float]:
    return {token: signed(f"the bias of {token}", x, bans=True) for token, x in by_token(value)}


def by_token(biases: Any) -> list[tuple[int, Any]]:
    """JSON can only write the ids as strings."""
    if not isinstance(biases, Mapping) or len(biases) > MAX_BIASES:
        raise arguments.WrongType(
            f"logit_bias must be a dict of up to {MAX_BIASES} ids, not {arguments.brief(biases)}"
        )
    ids = (int(key) if isinstance(key, str) and key.isdecimal() else key for key in biases)
    checked = (arguments.integer("a token of logit_bias", token, least=0) for token in ids)
    return list(zip(checked, biases.values(), strict=True))


def _items(name: str, value: Any) -> tuple[Any, ...]:
    if not isinstance(value, Iterable) or isinstance(value, dict | bytes):
        raise arguments.WrongType(f"{name} must be a list, not {arguments.brief(value)}")
    return tuple(value.tolist() if hasattr(value, "tolist") else value)
