"""Errors in OpenAI's format, and JSON that any text can be written in."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

from fastapi import Response

from jaxllm.arguments import WrongType
from jaxllm.text.encode import TooLong

TYPES = {
    401: "authentication_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "server_error",
}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        kind = TYPES.get(status, "invalid_request_error")
        self.status = status
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}

    def response(self) -> Response:
        response = as_json(self.body, self.status)
        if self.status == 429:
            response.headers["Retry-After"] = "1"
        return response


@contextlib.contextmanager
def refusing() -> Iterator[None]:
    """Turns the library's errors about its input into 400, with the fields' names in the API."""
    try:
        yield
    except (ValueError, WrongType, RecursionError) as error:
        code = "context_length_exceeded" if isinstance(error, TooLong) else None
        message = str(error).replace("max_new_tokens", "max_tokens")
        raise ApiError(400, message.replace("min_new_tokens", "min_tokens"), code=code) from None


def as_json(body: Any, status: int = 200) -> Response:
    """Escaped to ASCII, since a message may quote a lone surrogate."""
    return Response(json.dumps(body), status, media_type="application/json")
