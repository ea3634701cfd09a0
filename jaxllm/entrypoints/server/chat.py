"""/v1/chat/completions: from a request to a prompt, and from the engine's updates to choices."""

import contextlib
import json
import re
from typing import Any

from jaxllm.chat_template import check_messages
from jaxllm.engine.constraints import vocabulary
from jaxllm.engine.outputs import Update
from jaxllm.entrypoints.server import replies
from jaxllm.entrypoints.server.errors import ApiError
from jaxllm.entrypoints.server.protocol import ChatRequest, Tool, check_size
from jaxllm.grammars.grammar import EXACT, JSON_STYLE
from jaxllm.models.params import Params
from jaxllm.sampling.options import Sampling

# Arguments of transformers' renderer, as opposed to variables of the template.
RESERVED = re.compile(
    "self|messages|chat_template|tokenize.*|tools|documents|padding|truncation|max_length|return_.*"
)


class Chat:
    prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(
        self, body: ChatRequest, params: Params, format: replies.ToolFormat | None
    ) -> None:
        assert params.tokenizer is not None
        self._body, self._vocabulary = body, vocabulary(params)
        self._tools = {tool.function.name: tool.function for tool in body.tools or ()}
        if self._tools and format is None:
            raise ApiError(
                400, "The model's form of tool calls is unknown; see --tool-format.", "tools"
            )
        self._format = format if self._tools and body.tool_choice != "none" else None
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        options = self._with_calls(body.options())
        options["max_new_tokens"] = body.max_completion_tokens or body.max_tokens
        options |= {"logprobs": body.logprobs, "top_logprobs": body.top_logprobs}
        if params.tokenizer.special_ids(replies.TAGS):  # the parser has to see them
            options.setdefault("skip_special_tokens", False)
        variables = _variables(body)
        self.sampling = Sampling(**options, chat_template_kwargs=variables)

        ignores_calls = "tool_calls" not in (params.tokenizer.tool_template or "")
        self.prompts = [_messages(body, format if ignores_calls else None)]
        prompt = params.tokenizer.render_chat(self.prompts[0], **variables)
        thinking = True if prompt.rstrip().endswith(replies.THINK) else None
        thinking = False if self.sampling.constraint else thinking
        self._parsers = [
            replies.ReplyParser(thinking, self._format, self._tools) for _ in range(body.n or 1)
        ]
        self._begun: set[int] = set()

    def chunk(self, index: int, update: Update) -> dict[str, Any] | None:
        parser, done = self._parsers[index], update.completion
        delta = parser.feed(update.text, final=bool(done))
        if self._body.parallel_tool_calls is False and (calls := delta.pop("tool_calls", None)):
            delta |= {"tool_calls": calls[:1]} if calls[0]["index"] == 0 else {}
        if index not in self._begun:
            self._begun.add(index)
            delta["role"] = "assistant"
        logprobs = {"content": self._logprobs(update)} if self._body.logprobs else None
        reason: str | None = done.finish_reason if done else None
        reason = "tool_calls" if reason == "stop" and parser.num_calls else reason
        choice = {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}
        return choice if delta or logprobs or done else None

    def whole(self, index: int, update: Update) -> dict[str, Any]:
        choice = self.chunk(index, update) or {}
        message = choice.pop("delta")
        for call in message.get("tool_calls", ()):
            del call["index"]
        empty = {"content": None if "tool_calls" in message else "", "refusal": None}
        return choice | {"message": empty | message}

    def _with_calls(self, options: dict[str, Any]) -> dict[str, Any]:
        """Gives them a grammar if the model must call a tool, or may call one in place of JSON."""
        choice = self._body.tool_choice
        required = choice not in (None, "auto", "none")
        names = [choice.function.name] if isinstance(choice, Tool) else list(self._tools)
        if required and not (names and self._tools.keys() >= set(names)):
            raise ApiError(
                400, "tool_choice asks for a tool that tools does not list.", "tool_choice"
            )
        if self._format is None:
            return options
        for name in options.keys() & {"regex", "choices", "grammar"}:
            raise ApiError(400, f"With {name}, the model cannot call a tool.", name)
        if (answer := options.pop("json_schema", None)) is None and not required:
            return options
        style = {"x-guidance": JSON_STYLE | EXACT}
        none = {"properties": {}, "additionalProperties": False}
        schemas = {
            n: (self._tools[n].parameters or none) | {"type": "object"} | style for n in names
        }
        tags = {tag: self._vocabulary.tokenize_str(tag, parse_special=True) for tag in replies.TAGS}
        special = {
            tag: ids[0] for tag, ids in tags.items() if self._vocabulary.is_special_token(ids[0])
        }
        several = not isinstance(choice, Tool) and self._body.parallel_tool_calls is not False
        or_json = None if required else answer | style
        grammar = replies.tool_grammar(self._format, schemas, several, special, or_json)
        return options | {"grammar": grammar}

    def _logprobs(self, update: Update) -> list[dict[str, Any]]:
        def entry(token: int, logprob: float) -> dict[str, Any]:
            spelt = self._vocabulary.decode_bytes([token])
            return {
                "token": spelt.decode(errors="replace"),
                "logprob": logprob,
                "bytes": list(spelt),
            }

        tops = update.top_logprobs or [{}] * len(update.token_ids)
        return [
            entry(token, logprob) | {"top_logprobs": [entry(*pair) for pair in top.items()]}
            for token, logprob, top in zip(
                update.token_ids, update.logprobs or (), tops, strict=True
            )
        ]


def _messages(body: ChatRequest, into_content: replies.ToolFormat | None) -> list[dict[str, Any]]:
    """As templates want them: a call's arguments are an object, and a developer is the system.

    For a template that would leave earlier calls out, they are written into the content.
    """
    messages = [{name: x for name, x in own.items() if x is not None} for own in body.messages]
    check_messages(messages)
    for message in messages:
        message.setdefault("content", "")
        message["role"] = "system" if message["role"] == "developer" else message["role"]
        calls = message.get("tool_calls", [])
        if not isinstance(calls, list) or not all(
            isinstance(_function(call), dict) for call in calls
        ):
            raise ApiError(
                400, "tool_calls must list objects that each have a function.", "messages"
            )
        for function in map(_function, calls):
            # Arguments that are not JSON reach the template as they are.
            with contextlib.suppress(KeyError, TypeError, ValueError):
                function["arguments"] = json.loads(function["arguments"])
            if into_content and isinstance(message["content"], str):
                call = replies.written(
                    into_content, function.get("name"), function.get("arguments")
                )
                message["content"] = "\n".join(filter(None, [message["content"], call]))
    return messages


def _function(call: Any) -> Any:
    return call.get("function") if isinstance(call, dict) else None


def _variables(body: ChatRequest) -> dict[str, Any]:
    variables: dict[str, Any] = dict(body.chat_template_kwargs or {})
    for name in filter(RESERVED.fullmatch, variables):
        raise ApiError(400, f"{name} is no variable of the template.", "chat_template_kwargs")
    if body.reasoning_effort:
        variables["reasoning_effort"] = body.reasoning_effort
    if body.tools:
        variables["tools"] = [tool.model_dump(exclude_none=True) for tool in body.tools]
        check_size("tools", variables["tools"])
    return variables
