"""Reads and writes JSON in steps that are short, since native code keeps the GIL while it runs."""

import json
import re
from typing import Any

from pydantic import BaseModel, ValidationError

from jaxllm.entrypoints.server.errors import ApiError
from jaxllm.entrypoints.server.protocol import MAX_CHOICES

MAX_VALUES = 100_000  # in all the lists and objects of a body, apart from a prompt's token ids
MAX_DEPTH = 128
TOKEN_FIELDS = ("prompt", "tokens")
STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
SLICE = 512  # items of a list that are written at a time
ADVICE = "Send a JSON object, as Content-Type application/json."


def parse(raw: bytes, content_type: str) -> dict[str, Any]:
    """Any web page can make a browser send another type, so only JSON's is taken."""
    kind = content_type.partition(";")[0].strip().lower()
    if kind != "application/json" and not kind.endswith("+json"):
        raise ApiError(400, f"The body has another type. {ADVICE}")
    try:
        body = loads(raw.decode("utf-8-sig"))
    except ValueError as error:
        raise ApiError(400, f"The body is not JSON: {error}. {ADVICE}") from None
    if not isinstance(body, dict):
        raise ApiError(400, f"The body is no object. {ADVICE}")
    check_shape([None if name in TOKEN_FIELDS and _is_ids(x) else x for name, x in body.items()])
    return body


def loads(text: str) -> Any:
    """Counts the lists and objects first, since building a million takes a second."""
    if _brackets(text) > MAX_VALUES and _brackets(STRING.sub("", text)) > MAX_VALUES:
        raise _too_many()
    try:
        return json.loads(text)
    except RecursionError:
        raise _too_deep() from None


def validate[T: BaseModel](kind: type[T], body: dict[str, Any]) -> T:
    try:
        return kind.model_validate(body)
    except ValidationError as error:
        # Of a union's errors, the one that lies deepest is of the form that the client meant.
        errors = error.errors(include_url=False, include_input=False)
        field = errors[0]["loc"][:1]
        found = max((e for e in errors if e["loc"][:1] == field), key=lambda e: len(e["loc"]))
        place = [str(part)[:200] for part in found["loc"] if "[" not in str(part)[1:]]
        message = f"{'.'.join(place)[:200] or 'The body'}: {found['msg']}"
        raise ApiError(400, message, place[0] if place else None) from None


def check_shape(values: list[Any]) -> None:
    """Counts a level at a time, and stops before it has looked at more values than the limit."""
    count = len(values)
    for _ in range(MAX_DEPTH):
        if count <= MAX_VALUES:
            inner = [
                x.values() if type(x) is dict else x for x in values if type(x) in (dict, list)
            ]
            count += sum(map(len, inner))
        if count > MAX_VALUES:
            raise _too_many()
        if not (values := [value for own in inner for value in own]):
            return
    raise _too_deep()


def dumps(value: Any) -> str:
    """As `json.dumps`, for an object that has long lists."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)}: {dumps(x)}" for key, x in value.items()) + "}"
    if isinstance(value, list):
        slices = (json.dumps(value[at : at + SLICE])[1:-1] for at in range(0, len(value), SLICE))
        return "[" + ", ".join(slices) + "]"
    return json.dumps(value)


def _is_ids(value: Any) -> bool:
    """Whether it is a list of integers, or a few such lists."""
    if type(value) is not list:
        return False
    rows = value if len(value) <= MAX_CHOICES and set(map(type, value)) == {list} else [value]
    return all(set(map(type, row)) <= {int} for row in rows)


def _brackets(text: str) -> int:
    return text.count("[") + text.count("{")


def _too_many() -> ApiError:
    return ApiError(400, f"The body has more than {MAX_VALUES} values besides token ids.")


def _too_deep() -> ApiError:
    return ApiError(400, f"The body's lists and objects are nested more than {MAX_DEPTH} deep.")
