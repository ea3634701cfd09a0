"""What a body may hold, and the threads that read it."""

import asyncio
import json
import threading

import pydantic
import pytest

from jaxllm.entrypoints.server import bodies, workers
from jaxllm.entrypoints.server.errors import ApiError
from jaxllm.entrypoints.server.protocol import ChatRequest, CompletionRequest
from tests.server.scripted import HELLO

MANY = bodies.MAX_VALUES + 1


def parse(body):
    return bodies.parse(json.dumps(body).encode(), "application/json; charset=utf-8")


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": [0.5] * MANY},
        {"prompt": [1] * MANY + [True]},
        {"prompt": [[1] * MANY, ["a"]]},
        {"prompt": [[1]] * MANY},
        {"prompt": [""] * MANY},
        {"messages": [1] * MANY},
        {"metadata": {"a": [[0] * 400] * 400}},
        dict.fromkeys(range(MANY)),
    ],
)
def test_too_many_values(body):
    with pytest.raises(ApiError, match="more than 100000 values"):
        parse(body)


@pytest.mark.parametrize("body", [{"prompt": [1] * MANY}, {"prompt": [[1] * MANY, [2]]}])
def test_token_ids_are_not_counted(body):
    assert bodies.validate(CompletionRequest, parse(body)).prompt == body["prompt"]


def test_brackets_in_text_are_not_counted():
    body = {"prompt": '\\"[{' * MANY + "\\", "stop": ["["]}
    assert parse(body) == body


def test_nesting():
    def nested(depth):
        return b'{"a": ' + b"[" * (depth - 1) + b"1" + b"]" * (depth - 1) + b"}"

    assert "a" in bodies.parse(nested(128), "application/json")
    for depth in (129, 50_000):
        with pytest.raises(ApiError, match="nested more than 128"):
            bodies.parse(nested(depth), "application/json")


@pytest.mark.parametrize(
    ("raw", "kind"),
    [(b"{}", "text/plain"), (b"{}", ""), *((x, "application/json") for x in (b"[]", b"\xff", b""))],
)
def test_a_body_is_a_json_object(raw, kind):
    with pytest.raises(ApiError, match="Send a JSON object"):
        bodies.parse(raw, kind)


@pytest.mark.parametrize("kind", [ChatRequest, CompletionRequest])
@pytest.mark.parametrize("value", [[0.5] * 2000, [[0.5]] * 2000])
def test_no_field_has_an_error_for_each_of_many_items(kind, value):
    with pytest.raises(pydantic.ValidationError) as raised:
        kind.model_validate(dict.fromkeys(kind.model_fields, value))
    assert raised.value.error_count() < 200


def test_an_error_names_its_field():
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "some", "tools": []}}
    with pytest.raises(ApiError, match=r"allowed_tools\.mode: Input should be") as raised:
        bodies.validate(ChatRequest, {"messages": HELLO, "tool_choice": choice})
    assert raised.value.body["error"]["param"] == "tool_choice"


def test_a_null_is_an_absent_field():
    schema = {"properties": {"a": {"const": None}}}
    function = {"name": "f", "parameters": schema}
    plain = {"messages": HELLO, "tools": [{"type": "function", "function": function}]}
    plain |= {"chat_template_kwargs": {}, "logit_bias": {}, "stream_options": {}}
    nulls = dict.fromkeys([*ChatRequest.model_fields, "verbosity", "audio"]) | plain
    nulls |= {name: {"a": None} for name in plain if not plain[name]}
    nulls["tools"] = [{"type": "function", "function": function | {"other": None}}]
    found = bodies.validate(ChatRequest, nulls)
    assert found == bodies.validate(ChatRequest, plain)
    assert found.tools[0].function.parameters == {"properties": {"a": {"const": None}}}
    with pytest.raises(ApiError, match="verbosity"):
        bodies.validate(ChatRequest, plain | {"verbosity": "low"})


def test_json_that_is_written_in_slices():
    value = {"a": {"b": [{"c": "é\ud800"}, None] * 1000, "d": [], "e": {}}, "f": 0.1}
    assert bodies.dumps(value) == json.dumps(value)


def test_small_work_does_not_wait_for_large():
    release = threading.Event()

    async def crowd():
        sizes = [2**16, 2**22] * 40
        held = [workers.by_size(size, release.wait, 60) for size in sizes]
        held += [workers.compiling(lambda: release.wait(60)) for _ in range(40)]
        return await asyncio.gather(*held, workers.by_size(100, release.set))

    assert asyncio.run(crowd()) == [True] * 120 + [None]
