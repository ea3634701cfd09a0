"""/v1/chat/completions: from a request to a prompt, and from the engine's updates to choices."""

import collections
from typing import Any, NamedTuple

from jaxllm.entrypoints.server.errors import ApiError
from jaxllm.entrypoints.server.messages import for_template
from jaxllm.entrypoints.server.offsets import TokenSpans, continues
from jaxllm.entrypoints.server.protocol import AllowedTools, ChatRequest, Tool
from jaxllm.entrypoints.server.replies import ReplyParser
from jaxllm.entrypoints.server.replies.rules import Rules, Schema
from jaxllm.entrypoints.server.served import ServedModel
from jaxllm.outputs import Update
from jaxllm.sampling.options import Sampling

NO_ARGUMENTS = {"properties": {}, "additionalProperties": False}
PROMPT_END = 32  # tokens, enough for any tag with which a template opens the reply


class Scored(NamedTuple):
    token: int
    logprob: float
    top: dict[int, float]


class Chat:
    prefix, kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatRequest, model: ServedModel) -> None:
        self.body, self._model, tokenizer = body, model, model.tokenizer
        if body.tools and model.tool_format is None:
            message = "The model's form of tool calls is unknown; see --tool-format."
            raise ApiError(400, message, "tools")
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true.", "top_logprobs")
        options, (tools, required) = body.options(), _callable_tools(body)
        prompt = model.encode(*for_template(body, model))
        end = tokenizer.decode(prompt[-PROMPT_END:], skip_special_tokens=False)
        header = model.parser.content_header(end)

        pattern = next((name for name in ("regex", "choices", "grammar") if name in options), None)
        if pattern and tools:
            raise ApiError(400, f"With {pattern}, the model cannot call a tool.", pattern)
        has_answer = "json_schema" in options
        constrained = bool(pattern or required or has_answer)
        if constrained:  # that holds from the first token, so the prompt has to open the content
            more = model.parser.reasoning_end(end) + (header if pattern else "")
            prompt, end = prompt + tokenizer.encode(more, add_special_tokens=False), end + more
        self._parsers = [model.parser(end, tools, constrained) for _ in range(body.n or 1)]
        if required or (has_answer and (tools or header) and not pattern):
            answer = options.pop("json_schema", None)
            several = body.parallel_tool_calls is not False and type(body.tool_choice) is not Tool
            options["grammar"] = self._parsers[0].grammar(
                Rules(tokenizer), several, None if required else answer
            )

        if tokenizer.special_ids(model.parser.TAGS):
            options["skip_special_tokens"] = False
        if (ends := tokenizer.special_ids(model.parser.END_TAGS)) and not body.ignore_eos:
            options["stop_token_ids"] = [*options.get("stop_token_ids", ()), *ends]
        self.prompts = [prompt]
        self.sampling = Sampling(
            **options,
            max_new_tokens=body.max_completion_tokens or body.max_tokens,
            logprobs=body.logprobs,
            top_logprobs=body.top_logprobs,
        )
        self._begun: set[int] = set()
        self._content_tokens: dict[int, ContentTokens] = {}

    def beside_choices(self) -> dict[str, Any]:
        """For the whole reply, or for each choice's first chunk."""
        return {"prompt_token_ids": self.prompts[0]} if self.body.return_token_ids else {}

    def chunk(self, index: int, update: Update) -> dict[str, Any] | None:
        parser, done = self._parsers[index], update.completion
        delta = parser.feed(update.text, final=bool(done))
        if self.body.parallel_tool_calls is False and (calls := delta.pop("tool_calls", None)):
            delta |= {"tool_calls": calls[:1]} if calls[0]["index"] == 0 else {}
        if index not in self._begun:
            self._begun.add(index)
            delta["role"] = "assistant"
        entries = self._logprobs(index, update) if self.body.logprobs else None
        logprobs = None if entries is None else {"content": entries}
        reason: str | None = done.finish_reason if done else None
        reason = "tool_calls" if reason == "stop" and parser.num_calls else reason
        choice = {"index": index, "delta": delta, "logprobs": logprobs, "finish_reason": reason}
        if self.body.return_token_ids:
            return choice | {"token_ids": update.token_ids}
        return choice if delta or entries or done else None

    def whole(self, index: int, update: Update) -> dict[str, Any]:
        choice = self.chunk(index, update) or {}
        message = choice.pop("delta")
        for call in message.get("tool_calls", ()):
            del call["index"]
        empty = {"content": None if "tool_calls" in message else "", "refusal": None}
        return choice | {"message": empty | message}

    def _logprobs(self, index: int, update: Update) -> list[dict[str, Any]]:
        """Of the content's tokens. To train on `token_ids`, a client needs those of them all."""

        def entry(token: int, logprob: float) -> dict[str, Any]:
            spelt = self._model.vocabulary.decode_bytes([token])
            text = spelt.decode(errors="replace")
            return {"token": text, "logprob": logprob, "bytes": list(spelt)}

        tops = update.top_logprobs or [{}] * len(update.token_ids)
        scored = list(map(Scored, update.token_ids, update.logprobs or (), tops))
        if not self.body.return_token_ids:
            if index not in self._content_tokens:
                self._content_tokens[index] = ContentTokens(
                    self._model, self.sampling, self.prompts[0]
                )
            scored = self._content_tokens[index].select(scored, self._parsers[index])
        return [
            entry(token, logprob) | {"top_logprobs": [entry(*pair) for pair in top.items()]}
            for token, logprob, top in scored
        ]


class ContentTokens:
    """Picks the tokens that have a part in a reply's content. A token waits for as long as the
    parser holds back its text."""

    def __init__(self, model: ServedModel, sampling: Sampling, prompt: list[int]) -> None:
        self._vocabulary = model.vocabulary
        self._spans = TokenSpans(model.decoder(sampling), model.vocabulary, prompt)
        self._waiting = collections.deque[tuple[range, Scored]]()

    def select(self, new: list[Scored], parser: ReplyParser) -> list[Scored]:
        for scored in new:
            span, spelt = (
                self._spans.next(scored.token),
                self._vocabulary.decode_bytes([scored.token]),
            )
            if spelt and continues(spelt[0]):
                span = range(span.start - 1, span.stop)
            if span:
                self._waiting.append((span, scored))
        content, selected = parser.content_spans, []
        while self._waiting:
            span, scored = self._waiting[0]
            while content and content[0].stop <= span.start:
                content.popleft()
            if content and content[0].start < span.stop:
                selected.append(scored)
            elif span.stop > parser.position:
                break
            self._waiting.popleft()
        return selected


def _callable_tools(body: ChatRequest) -> tuple[dict[str, Schema], bool]:
    """The arguments' schema of each tool that the model may call, and whether it must call one."""
    listed = {tool.function.name: tool.function.parameters for tool in body.tools or ()}
    match body.tool_choice:
        case Tool(function=function):
            names, required = [function.name], True
        case AllowedTools(allowed_tools=allowed):
            names = [tool.function.name for tool in allowed.tools]
            required = allowed.mode == "required"
        case mode:
            names, required = [] if mode == "none" else list(listed), mode == "required"
    if (required and not names) or not listed.keys() >= set(names):
        raise ApiError(400, "tool_choice asks for a tool that tools does not list.", "tool_choice")
    return {name: (listed[name] or NO_ARGUMENTS) | {"type": "object"} for name in names}, required
