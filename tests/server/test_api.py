"""The real server, driven by OpenAI's client."""

import json
import re
import socket

import jsonschema
import numpy as np
import openai
import pytest

import jaxllm
from tests.engine.test_constraints import DIGIT, SCHEMAS, record
from tests.models import BOS, SMALL_POOL
from tests.server.conftest import FLAGS, serving_here

# The client marks /v1/completions as deprecated.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:deprecated")]

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 12}
ADD = {"type": "function", "function": {"name": "add", "parameters": record(a=DIGIT, b=DIGIT)}}
NOW = {"type": "function", "function": {"name": "now"}}


@pytest.fixture(scope="module")
def server(served, tmp_path_factory):
    with serving_here(served.path, tmp_path_factory.mktemp("server") / "log", *FLAGS) as running:
        yield running


@pytest.fixture
def generate(served):
    engine = jaxllm.Engine(served.params, **SMALL_POOL)
    return lambda *prompts, **asked: engine.generate(prompts, **{"max_new_tokens": 12} | asked)


@pytest.fixture
def chat(server):
    return lambda **asked: server.client.chat.completions.create(
        **GREEDY | {"messages": HELLO} | asked
    )


@pytest.fixture
def complete(server):
    return lambda prompt, **asked: server.client.completions.create(prompt=prompt, **GREEDY | asked)


def test_a_chat_equals_generate(chat, generate):
    (done,), reply = generate(HELLO), chat()
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (
        done.text,
        "length",
    )
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        len(done.prompt_token_ids),
        12,
    )
    *chunks, last = chat(stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == done.text
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == (
        "assistant",
        "length",
    )
    assert (last.choices, last.usage.total_tokens) == ([], reply.usage.total_tokens)
    assert (
        last.usage.prompt_tokens_details.cached_tokens == (len(done.prompt_token_ids) - 1) // 8 * 8
    )


@pytest.mark.parametrize("prompts", [["One", "Two"], [[65, 66], [67]]])
def test_prompts_samples_and_seeds(complete, generate, prompts):
    asked = {"n": 2, "temperature": 1.5, "seed": 7, "top_p": 0.9, "presence_penalty": 1.0}
    expected = [done.text for done in generate(*prompts, **asked)]
    assert [choice.text for choice in complete(prompts, **asked).choices] == expected
    streamed = [""] * 4
    for chunk in complete(prompts, **asked, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == expected


def test_a_request_samples_unless_it_says_otherwise(complete):
    defaults = {"temperature": openai.omit, "max_tokens": openai.omit}
    found = complete("One", **defaults, n=4, seed=0, extra_body={"ignore_eos": True})
    assert len({choice.text for choice in found.choices}) > 1
    assert found.usage.completion_tokens == 4 * 16


def test_stop(complete):
    text = complete("One").choices[0].text
    (choice,) = complete("One", stop=[text[5:7]]).choices
    assert (choice.text, choice.finish_reason) == (text[: text.index(text[5:7])], "stop")


@pytest.mark.exhaustive
def test_logprobs_of_a_chat(chat, generate):
    (done,) = generate(HELLO, logprobs=True)
    found = chat(logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert [entry.bytes for entry in found] == [[token] for token in done.token_ids]
    np.testing.assert_allclose([entry.logprob for entry in found], done.logprobs, atol=1e-4)
    assert {(len(e.top_logprobs), e.top_logprobs[0].token == e.token) for e in found} == {(3, True)}


def test_echo_scores_the_prompt(complete, served):
    tokens = list(b"Score me")
    (choice,) = complete(tokens, echo=True, logprobs=1, max_tokens=0).choices
    logits = np.asarray(jaxllm.forward(served.params, [tokens])[0], np.float64)[:-1]
    expected = logits[np.arange(7), tokens[1:]] - np.log(np.exp(logits).sum(axis=1))
    first, *logprobs = choice.logprobs.token_logprobs
    assert (choice.text, first, choice.logprobs.text_offset) == ("Score me", None, [*range(8)])
    np.testing.assert_allclose(logprobs, expected, atol=1e-4)
    split = complete("aé b", echo=True, logprobs=1, max_tokens=0).choices[0].logprobs
    assert (split.text_offset, split.tokens[2]) == ([0, 0, 1, 2, 2, 3], r"bytes:\xc3")


def test_response_format(chat):
    shape = {"type": "json_schema", "json_schema": {"name": "person", "schema": SCHEMAS[0]}}
    for choice in chat(response_format=shape, max_tokens=100, temperature=1, n=3).choices:
        jsonschema.validate(json.loads(choice.message.content), SCHEMAS[0])
    assert chat(response_format={"type": "json_object"}).choices[0].message.content[0] == "{"


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("required", {"add", "now"}),
        (NOW, {"now"}),
        ({"type": "function", "function": {"name": "add"}}, {"add"}),
    ],
)
def test_a_required_call(server, chat, choice, names):
    asked = {
        "tools": [ADD, NOW],
        "tool_choice": choice,
        "parallel_tool_calls": False,
        "max_tokens": 150,
    }
    (reply,) = chat(**asked).choices
    (call,) = reply.message.tool_calls
    assert (reply.finish_reason, reply.message.content) == ("tool_calls", None)
    assert call.function.name in names
    schema = record(a=DIGIT, b=DIGIT) if call.function.name == "add" else {"const": {}}
    jsonschema.validate(json.loads(call.function.arguments), schema)
    deltas = [chunk.choices[0].delta for chunk in chat(**asked, stream=True)]
    (streamed,) = [own.function for delta in deltas for own in delta.tool_calls or ()]
    assert (streamed.name, streamed.arguments) == (call.function.name, call.function.arguments)


@pytest.mark.parametrize(("first", "reason"), [("<", "tool_calls"), ("[", "stop")])
def test_a_call_or_else_json(chat, first, reason):
    shape = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"const": [1]}}}
    asked = {"tools": [NOW], "response_format": shape, "parallel_tool_calls": False}
    (reply,) = chat(**asked, max_tokens=100, logit_bias={ord(first): 100}).choices
    assert (reply.finish_reason, reply.message.content) == (reason, "[1]" if first == "[" else None)


IDS = {"extra_body": {"return_token_ids": True}}


def test_token_ids_of_a_chat(chat, generate):
    (done,), reply = generate(HELLO), chat(**IDS)
    assert reply.prompt_token_ids == done.prompt_token_ids
    assert reply.choices[0].token_ids == done.token_ids
    first, *later = chunks = list(chat(**IDS, stream=True))
    assert first.prompt_token_ids == done.prompt_token_ids
    assert not any(hasattr(chunk, "prompt_token_ids") for chunk in later)
    assert [token for chunk in chunks for token in chunk.choices[0].token_ids] == done.token_ids


def test_token_ids_of_completions(complete, generate):
    expected = [(done.prompt_token_ids, done.token_ids) for done in generate("One", "Two", n=2)]
    choices = complete(["One", "Two"], n=2, **IDS).choices
    assert [(choice.prompt_token_ids, choice.token_ids) for choice in choices] == expected
    streamed = [([], []) for _ in expected]
    for chunk in complete(["One", "Two"], n=2, **IDS, stream=True):
        prompt, tokens = streamed[(choice := chunk.choices[0]).index]
        prompt += choice.prompt_token_ids or []
        tokens += choice.token_ids
    assert streamed == expected


def test_only_requests_with_one_salt_share_a_prefix(complete):
    def cached(salt):
        reply = complete("A prompt with a salt", extra_body={"cache_salt": salt})
        return reply.usage.prompt_tokens_details.cached_tokens

    assert list(map(cached, ["a", "b", None, "a"])) == [0, 0, 0, 16]


def test_tokenize_and_detokenize(server, chat):
    def post(path, **body):
        return server.http.post(path, json=body).json()

    assert post("/tokenize", model="tiny", prompt="a", return_token_strs=True) == {
        "count": 2,
        "max_model_len": 256,
        "tokens": [BOS, 97],
        "token_strs": ["<s>", "<0x61>"],
    }
    long = post("/tokenize", prompt="a" * 5000, add_special_tokens=False)["tokens"]
    assert post("/detokenize", tokens=[BOS, *long]) == {"prompt": "<s>" + "a" * 5000}
    asked = {"messages": [{"role": "developer", "content": "Be brief."}, *HELLO], "tools": [NOW]}
    assert post("/tokenize", **asked)["tokens"] == chat(**asked, **IDS).prompt_token_ids
    closed = post("/tokenize", messages=HELLO, add_generation_prompt=False)
    assert closed["tokens"] == [BOS, *b"[user]Hello"]
    assert post("/tokenize", model="other", prompt="a")["error"]["code"] == "model_not_found"
    for token in (-1, 258, 2**70):
        assert "outside the vocabulary" in post("/detokenize", tokens=[token])["error"]["message"]


def test_fields_that_change_no_result(chat):
    fields = {"verbosity": None, "audio": None, "prompt_cache_retention": "24h"}
    assert chat(extra_body=fields).choices == chat().choices


def test_replies_do_not_wait_for_acknowledgements(server):
    server.http.get("/health")
    sockets = [
        c.transport.get_extra_info("socket") for c in server.uvicorn.server_state.connections
    ]
    assert sockets and all(s.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY) for s in sockets)


def test_a_prompt_that_is_too_long(chat):
    with pytest.raises(openai.BadRequestError, match="max_tokens is 999") as raised:
        chat(max_tokens=999)
    assert raised.value.code == "context_length_exceeded"


def test_a_call_goes_back_into_the_chat(chat, generate):
    def turns(arguments):
        call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": arguments}}
        asking = {"role": "assistant", "content": "", "tool_calls": [call]}
        return [*HELLO, asking, {"role": "tool", "tool_call_id": "1", "content": "3"}]

    (done,) = generate(turns({"a": 1}), tools=[ADD])
    assert chat(messages=turns('{"a": 1}'), tools=[ADD]).choices[0].message.content == done.text


def test_models_health_and_metrics(server, complete):
    complete("One")
    assert [model.id for model in server.client.models.list()] == ["tiny"]
    assert server.client.models.retrieve("tiny").id == "tiny"
    for path in ("/v1/models/other", "/v1/embeddings"):
        response = server.http.get(path)
        assert response.status_code == 404 and response.json()["error"]["message"]
    assert server.http.get("/health").status_code == 200
    assert re.search(
        r"^jaxllm_generated_tokens_total [1-9]", server.http.get("/metrics").text, re.M
    )


IMAGE = {"type": "image_url", "image_url": {"url": "picture.png"}}


@pytest.mark.parametrize(
    ("asked", "status", "message"),
    [
        ({"model": "other"}, 404, "only 'tiny'"),
        ({"n": 129}, 400, "n: "),
        ({"max_tokens": 10_000}, 400, "256"),
        ({"messages": [{"role": "user", "content": "x" * 300}]}, 400, "256"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, 400, "image_url"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, 400, "."),
        ({"messages": [{"role": "user", "content": "x" * 2**22}]}, 413, "larger than"),
        ({"chat_template": "{{ 1 }}"}, 400, "chat_template"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, 400, "no variable"),
        ({"chat_template_kwargs": {"conversation": "x"}}, 400, "conversation"),
        ({"chat_template_kwargs": {"messages": False}}, 400, "no variable"),
        ({"tools": [ADD], "regex": "a"}, 400, "cannot call a tool"),
        ({"regex": "a" * 2**16}, 400, "limit is 65536"),
        ({"regex": "("}, 400, "cannot be enforced"),
        ({"logit_bias": {"9999": 1}}, 400, "logit_bias"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"tools": [ADD], "tool_choice": NOW}, 400, "tool_choice"),
        ({"messages": [{"role": "User", "content": "Hello"}]}, 400, "role 'User'"),
        ({"messages": HELLO * 4097}, 400, "at most 4096"),
        ({"stop": [0.5] * 100_001}, 400, "100000 values"),
        ({"cache_salt": ""}, 400, "cache_salt"),
        ({"top_logprobs": 2}, 400, "needs logprobs"),
    ],
)
def test_refusals(server, asked, status, message):
    body = json.dumps({"messages": HELLO} | asked)
    response = server.http.post(
        "/v1/chat/completions", content=body, headers={"content-type": "application/json"}
    )
    assert response.status_code == status
    assert re.search(message, response.json()["error"]["message"])
