"""The bodies of OpenAI's requests. A field that is not listed here is refused."""

import json
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from jaxllm.entrypoints.server.errors import ApiError
from jaxllm.sampling.options import CONSTRAINTS

MAX_CHOICES = 128  # of one request: its prompts times n
MAX_GRAMMAR_BYTES = 2**16  # of a schema, a regex, a list of choices, a grammar, or the tools
SAME_NAMES = (
    *("temperature", "min_p", "repetition_penalty", "presence_penalty"),
    *("frequency_penalty", "logit_bias", "n", "stop_token_ids", "ignore_eos"),
    *("skip_special_tokens", "regex", "choices", "grammar"),
)

type Stop = Annotated[str, Field(max_length=256)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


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


class Generation(Body):
    """What both routes take."""

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = Field(None, ge=1, le=MAX_CHOICES)
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] | None = None
    seed: int | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=16)] | None = None
    response_format: ResponseFormat | None = None
    user: str | None = None
    # Beyond OpenAI's reference:
    top_k: int | None = Field(None, ge=-1)  # in vLLM, -1 is off
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    min_tokens: int | None = Field(None, ge=0)
    stop_token_ids: list[int] | None = Field(None, max_length=256)
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    regex: str | None = None
    choices: list[str] | None = None
    grammar: str | None = None

    def options(self) -> dict[str, Any]:
        """Those of `Sampling`."""
        options = {name: getattr(self, name) for name in SAME_NAMES}
        options |= {"stop": self.stop or None, "min_new_tokens": self.min_tokens}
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
    prompt: str | list[str] | list[int] | list[list[int]]
    max_tokens: int | None = Field(16, ge=0)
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


class ChatRequest(Generation):
    messages: list[dict[str, Any]] = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=20)
    tools: list[Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, bool | int | str] | None = None
    # These change no result.
    modalities: list[Literal["text"]] | None = None
    store: bool | None = None
    metadata: dict[str, str] | None = None
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    safety_identifier: str | None = None


def check_size(name: str, value: Any) -> None:
    if (size := len(json.dumps(value))) > MAX_GRAMMAR_BYTES:
        raise ApiError(
            400, f"{name} takes {size} bytes, and the limit is {MAX_GRAMMAR_BYTES}.", name
        )
