"""From OpenAI's messages and tools to those that a chat template takes."""

import contextlib
import functools
import json
import re
from typing import Any, Literal

from jaxllm.arguments import brief
from jaxllm.entrypoints.server.bodies import check_shape, loads
from jaxllm.entrypoints.server.errors import ApiError
from jaxllm.entrypoints.server.protocol import (
    MAX_MESSAGES,
    Conversation,
    check_size,
    without_nulls,
)
from jaxllm.entrypoints.server.served import ServedModel
from jaxllm.text.chat_template import check_messages, join_instructions, with_plain_content
from jaxllm.text.tokenizer import Tokenizer

type Message = dict[str, Any]

ROLES = ("system", "developer", "user", "assistant", "tool")
# Arguments of transformers' renderer, as opposed to variables of the template.
RESERVED = re.compile(
    "self|messages|chat_template|tokenize.*|tools|documents|padding|truncation|max_length|return_.*"
)


def for_template(body: Conversation, model: ServedModel) -> tuple[list[Message], dict[str, Any]]:
    """The messages, and the template's variables."""
    messages = [_read(index, without_nulls(own)) for index, own in enumerate(body.messages)]
    check_shape(messages)  # again, now that the calls' arguments are parsed
    check_messages(messages)
    messages = [dict(message) for message in join_instructions(messages)]
    for message in messages:
        if "tool_calls" in message or message["role"] == "tool":
            message |= with_plain_content(message)
    if (form := _form_of_arguments(model.tokenizer)) == "text":
        for message in messages:
            _arguments_to_text(message)
    if form is None:
        messages = [_with_calls_as_content(message, model) for message in messages]
    elif model.parser.ONE_CALL_PER_MESSAGE:
        messages = _one_call_each(messages)
    if not model.parser.CONTENT_BESIDE_CALLS:
        messages = [part for message in messages for part in _content_apart(message)]
    variables = _variables(body)
    model.parser.adapt(messages, variables.get("tools", []))
    if len(messages) > MAX_MESSAGES:
        raise ApiError(400, f"The calls make more than {MAX_MESSAGES} messages.", "messages")
    return messages, variables


def _read(index: int, message: Message) -> Message:
    """A refusal is content, and a call's arguments are an object."""

    def refused(problem: str) -> ApiError:
        return ApiError(400, f"message {index} {problem}", "messages")

    if (role := message.get("role")) not in ROLES:
        raise refused(f"has the role {brief(role)}, which is none of {', '.join(ROLES)}")
    for name in message.keys() & {"audio", "function_call"}:
        raise refused(f"has {name}, which the server does not read")
    if role == "assistant":
        content = message.get("content") or message.get("refusal", message.get("content", ""))
        message["content"] = list(map(_part, content)) if isinstance(content, list) else content
    if not isinstance(message.get("content"), str | list):
        raise refused("needs a 'content' that is a string or a list of text parts")
    if not isinstance(message.get("reasoning_content", ""), str):
        raise refused("has a reasoning_content that is not a string")
    calls = message.pop("tool_calls", [])
    if not isinstance(calls, list) or not all(map(_is_call, calls)):
        raise refused("has tool_calls that do not each have a function with a name")
    if calls:
        message["tool_calls"] = [
            without_nulls(call) | {"function": _function(call["function"])} for call in calls
        ]
    return message | {"role": "system" if role == "developer" else role}


def _part(part: Any) -> Any:
    refusal = isinstance(part, dict) and part.get("type") == "refusal"
    return {"type": "text", "text": part.get("refusal")} if refusal else part


def _is_call(call: Any) -> bool:
    function = call.get("function") if isinstance(call, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str)


def _function(function: dict[str, Any]) -> dict[str, Any]:
    """Arguments that are not JSON reach the template as they are."""
    arguments = function.get("arguments")
    try:
        arguments = loads(arguments.strip() or "{}") if type(arguments) is str else arguments
    except ValueError:
        return function
    return function | {"arguments": {} if arguments is None else arguments}


@functools.cache
def _form_of_arguments(tokenizer: Tokenizer) -> Literal["object", "text"] | None:
    """How the template takes an earlier call's arguments. None if it leaves the call out."""
    function = {"name": "jaxllm_probe", "arguments": {}}
    call = {"id": "123456789", "type": "function", "function": function}  # Mistral's kind of id
    calling: Message = {"role": "assistant", "content": "", "tool_calls": [call]}
    chat = [{"role": "user", "content": "Hello"}, calling]
    for form in ("object", "text"):
        with contextlib.suppress(ValueError):
            if "jaxllm_probe" in tokenizer.render_chat(chat, tools=[]):
                return form
        _arguments_to_text(calling)
    return None


def _arguments_to_text(message: Message) -> None:
    for function in (call["function"] for call in message.get("tool_calls", ())):
        if not isinstance(function["arguments"], str):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)


def _with_calls_as_content(message: Message, model: ServedModel) -> Message:
    """For a template that would leave them out."""
    functions = [call["function"] for call in message.pop("tool_calls", ())]
    calls = [model.parser.written(own["name"], own["arguments"]) for own in functions]
    lines = filter(None, [message["content"], *calls])
    return message | {"content": "\n".join(lines)} if calls else message


def _one_call_each(messages: list[Message]) -> list[Message]:
    """A message with several calls becomes one for each, with that call's result after it.

    These templates write no ids, so only that order tells the model which result is whose.
    """
    turns: list[list[Message]] = []
    unanswered: dict[str, list[list[Message]]] = {}  # the last message's calls, by their ids
    for message in messages:
        if message["role"] == "tool" and unanswered:
            key = repr(message.get("tool_call_id"))
            key = key if key in unanswered else next(iter(unanswered))
            unanswered[key].pop(0).append(message)
            if not unanswered[key]:
                del unanswered[key]
            continue
        unanswered = {}
        for index, call in enumerate(message.get("tool_calls", ())):
            head = {"role": message["role"], "content": ""} if index else message
            turns.append([head | {"tool_calls": [call]}])
            unanswered.setdefault(repr(call.get("id")), []).append(turns[-1])
        if not unanswered:
            turns.append([message])
    return [message for turn in turns for message in turn]


def _content_apart(message: Message) -> list[Message]:
    """The content beside a call becomes a message before it."""
    if not (message.get("tool_calls") and message["content"]):
        return [message]
    return [{"role": message["role"], "content": message["content"]}, message | {"content": ""}]


def _variables(body: Conversation) -> dict[str, Any]:
    variables: dict[str, Any] = dict(body.chat_template_kwargs or {})
    for name in filter(RESERVED.fullmatch, variables):
        raise ApiError(400, f"{name} is no variable of the template.", "chat_template_kwargs")
    if body.reasoning_effort:
        variables["reasoning_effort"] = body.reasoning_effort
    if body.tools:
        variables["tools"] = [tool.model_dump(exclude_none=True) for tool in body.tools]
        check_size("tools", variables["tools"])
    return variables
