"""Rows as other tools write them. OpenAI's are read, and those of training sets are explained."""

import json
from typing import Any

from jaxllm import arguments
from jaxllm.prompt_files.fields import unique

OPENAI_FIELDS = ("custom_id", "method", "url", "body")
OPENAI_NAMES = {"max_tokens": "max_new_tokens", "max_completion_tokens": "max_new_tokens"}
OPENAI_IGNORED = ("model", "user", "metadata", "store", "stream", "service_tier")
OPENAI_DEFAULTS = {
    "echo": False,
    "tool_choice": "auto",
    "response_format": {"type": "text"},
}
SHAREGPT = (
    'as ShareGPT writes it; write {"messages": [{"role": "user", "content": "..."}]}, with the '
    "roles user and assistant in place of human and gpt"
)


def from_openai(fields: dict[str, Any]) -> dict[str, Any]:
    """The request's body, under our names. Whatever would change the result is kept."""
    url, body = fields.get("url", "/completions"), fields["body"]
    if not str(url).rstrip("/").endswith("/completions"):
        raise ValueError(
            f"url must be /v1/chat/completions or /v1/completions, not {arguments.brief(url)}"
        )
    pairs = [(name, value) for name, value in fields.items() if name not in OPENAI_FIELDS]
    for name, value in body.items():
        if name in OPENAI_IGNORED or value in (None, OPENAI_DEFAULTS.get(name)):
            continue
        if name == "response_format" and (schema := _schema(value)) is not None:
            pairs.append(("json_schema", schema))
            continue
        if name in OPENAI_DEFAULTS:
            only = json.dumps(OPENAI_DEFAULTS[name])
            raise ValueError(f"jaxllm does not support {name}; leave it out, or make it {only}")
        is_list = name == "prompt" and isinstance(value, list)
        if is_list and any(isinstance(item, str | list) for item in value):
            raise ValueError("prompt lists several prompts; give each a row of its own")
        pairs.append(("token_ids" if is_list else OPENAI_NAMES.get(name, name), value))
    return unique(pairs)


def _schema(response_format: Any) -> Any:
    match response_format:
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            return schema
    return None


def explain_training_row(fields: dict[str, Any]) -> None:
    """Raises if a row that has no prompt is from a training set, which needs converting."""
    names = {name.lower() for name in fields}
    if "conversations" in names:
        raise ValueError(f"the row has conversations, {SHAREGPT}")
    if "instruction" in names:
        raise ValueError(
            "the row has an instruction, as Alpaca writes it; join the instruction and the input "
            'into "prompt", or into the content of a user\'s message'
        )


def explain_training_chat(prompt: str | list[Any]) -> None:
    """Raises if a prompt is a chat with ShareGPT's roles."""
    if isinstance(prompt, str):
        return
    for message in (item for item in prompt if isinstance(item, dict)):
        speaker = message.get("role", message.get("from"))
        if str(speaker).strip().lower() in ("human", "gpt") or {"from", "value"} <= message.keys():
            raise ValueError(f"a message is from {arguments.brief(speaker)}, {SHAREGPT}")
