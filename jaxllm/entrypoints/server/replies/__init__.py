"""How models write their reasoning and their tool calls, with a parser for each format."""

from jaxllm.entrypoints.server.replies.harmony import CHANNEL, MESSAGE, Harmony
from jaxllm.entrypoints.server.replies.hermes import CALL, Hermes
from jaxllm.entrypoints.server.replies.llama3 import PYTHON_TAG, Llama3
from jaxllm.entrypoints.server.replies.parser import ReplyParser
from jaxllm.entrypoints.server.replies.qwen3_coder import Qwen3Coder

FORMATS: dict[str | None, type[ReplyParser]] = {
    None: ReplyParser,
    "hermes": Hermes,
    "llama3": Llama3,
    "qwen3_coder": Qwen3Coder,
    "harmony": Harmony,
}


def tool_format_of(template: str) -> str | None:
    if CHANNEL in template and MESSAGE in template:
        return "harmony"
    if "<arg_key>" in template:  # GLM's format, which has the tags of Hermes around other text
        return None
    if CALL in template:
        return "qwen3_coder" if "<function=" in template else "hermes"
    return "llama3" if '"parameters"' in template or PYTHON_TAG in template else None
