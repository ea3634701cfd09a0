"""The bodies of requests. A field that is not listed here is refused, unless it is null."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, create_model, model_validator

from jaxllm.entrypoints.server.errors import ApiError
from jaxllm.sampling.options import CONSTRAINTS, OPTIONS

MAX_CHOICES = 128  # of one request: its prompts times n
MAX_MESSAGES = 4096
MAX_GRAMMAR_BYTES = 2**16  # of a schema, a regex, a list of choices, a grammar, or the tools
# Sampling options that OpenAI's API spells otherwise. The others have fields of their own names.
RENAMED = {"max_new_tokens", "min_new_tokens", "logprobs", "top_logprobs", "json_schema"}
RENAMED |= {"prompt_logprobs", "prompt_logprobs_from"}
SAME_NAMES = [name for name, option in OPTIONS.items() if option.kind and name not in RENAMED]


def without_nulls(fields: Any) -> Any:
    """A null is an absent field."""
    if not isinstance(fields, dict):
        return fields
    return {name: value for name, value in fields.items() if value is not None}


type Stop = Annotated[str, Field(max_length=256)]
type Items[T] = Annotated[list[T], Field(fail_fast=True)]  # or each item would have its own error
type Fields[T] = Annotated[dict[str, T], Field(max_length=1024), BeforeValidator(without_nulls)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        return without_nulls(fields)


class Request(Body):
    model: str | None = None


class StreamOptions(Body):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class JsonSchema(Body):
    name: str | None = None
    description: str | None = None
    definition: dict[str, Any] = Field(default_factory=dict, alias="schema")
    strict: bool | None = None


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


def _field(name: str) -> Any:
    kind: Any = OPTIONS[name].kind
    return (Items[kind] if OPTIONS[name].repeated else kind) | None, None


SamplingFields: Any = create_model(
    "SamplingFields", __base__=Request, **{name: _field(name) for name in SAME_NAMES}
)


class Generation(SamplingFields):
    """What both routes that generate take. A sampling option is listed only to narrow its range."""

    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = Field(None, ge=1, le=MAX_CHOICES)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: Fields[Annotated[float, Field(ge=-100, le=100)]] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] | None = None
    response_format: ResponseFormat | None = None
    user: str | None = None
    # Beyond OpenAI's reference:
    top_k: int | None = Field(None, ge=-1)  # in vLLM, -1 is off
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    min_tokens: int | None = Field(None, ge=0)
    stop_token_ids: list[int] | None = Field(None, max_length=256)
    return_token_ids: bool | None = None
    cache_salt: str | None = Field(None, min_length=1, max_length=1024)

    def options(self) -> dict[str, Any]:
        """Those of `Sampling`."""
        options = {name: getattr(self, name) for name in SAME_NAMES}
        options |= {"stop": self.stop or None, "min_new_tokens": self.min_tokens}
        options["logit_bias"] = self.logit_bias
        options["top_k"] = self.top_k and max(self.top_k, 0)
        options["seed"] = self.seed and self.seed % 2**64
        options["top_p"] = None if self.top_p is None else max(self.top_p, 1e-9)
        match self.response_format:
            case ResponseFormat(type="json_object"):
                options["json_schema"] = {"type": "object"}
            case ResponseFormat(type="json_schema", json_schema=schema):
                if schema is None:
                    raise ApiError(400, "This type needs a json_schema.", "response_format")
                options["json_schema"] = schema.definition
        for name in CONSTRAINTS:
            check_size(name, options.get(name))
        return {name: value for name, value in options.items() if value is not None}


class CompletionRequest(Generation):
    prompt: str | Items[str] | Items[int] | Items[Items[int]]
    max_tokens: int = Field(16, ge=0)
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool | None = None
    best_of: Literal[1] | None = None
    suffix: Literal[""] | None = None


class Function(Body):
    name: str = Field(pattern=r"^[a-zA-Z0-9_.-]{1,64}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Body):
    type: Literal["function"]
    function: Function


class ToolSubset(Body):
    mode: Literal["auto", "required"]
    tools: Items[Tool]


class AllowedTools(Body):
    type: Literal["allowed_tools"]
    allowed_tools: ToolSubset


class Conversation(Request):
    """What goes to the chat template."""

    messages: Items[dict[str, Any]] = Field(min_length=1, max_length=MAX_MESSAGES)
    tools: Items[Tool] | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: Fields[bool | int | str] | None = None


class ChatRequest(Generation, Conversation):
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    tool_choice: Literal["none", "auto", "required"] | Tool | AllowedTools | None = None
    parallel_tool_calls: bool | None = None
    # These change no result.
    modalities: Items[Literal["text"]] | None = None
    store: bool | None = None
    metadata: Fields[str] | None = None
    service_tier: str | None = None
    prediction: Fields[Any] | None = None
    prompt_cache_key: str | None = None
    prompt_cache_options: Fields[Any] | None = None
    prompt_cache_retention: str | None = None
    safety_identifier: str | None = None


class TokenizeText(Request):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(Conversation):
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    add_special_tokens: bool = False
    return_token_strs: bool = False


class DetokenizeRequest(Request):
    tokens: Items[int]


def check_size(name: str, value: Any) -> None:
    if (size := len(json.dumps(value))) > MAX_GRAMMAR_BYTES:
        raise ApiError(
            400, f"{name} takes {size} bytes, and the limit is {MAX_GRAMMAR_BYTES}.", name
        )
