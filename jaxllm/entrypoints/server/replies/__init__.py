"""How models write their reasoning and their tool calls, with a parser for each format."""

from jaxllm.entrypoints.server.replies import (
    gemma4,
    glm4_moe,
    harmony,
    hermes,
    lfm2,
    llama3,
    mistral,
    qwen3_coder,
)
from jaxllm.entrypoints.server.replies.parser import ReplyParser

FORMATS: dict[str | None, type[ReplyParser]] = {
    None: ReplyParser,
    "hermes": hermes.Hermes,
    "llama3": llama3.Llama3,
    "qwen3_coder": qwen3_coder.Qwen3Coder,
    "harmony": harmony.Harmony,
    "glm4_moe": glm4_moe.Glm4Moe,
    "gemma4": gemma4.Gemma4,
    "lfm2": lfm2.Lfm2,
    "mistral": mistral.Mistral,
}
# A template has the first format of which it shows each text.
SIGNS = [
    ("harmony", [harmony.CHANNEL, harmony.MESSAGE]),
    ("gemma4", [gemma4.CALL]),
    ("mistral", [mistral.CALL, mistral.ARGS]),
    ("glm4_moe", [glm4_moe.ARG_KEY]),
    ("qwen3_coder", [hermes.CALL, "<function="]),
    ("hermes", [hermes.CALL]),
    ("lfm2", [lfm2.CALLS]),
    ("lfm2", ["<|im_start|>", "List of tools: "]),  # its older templates write no calls
    ("llama3", [llama3.PYTHON_TAG]),
    ("llama3", ['"parameters"']),
]


def tool_format_of(template: str) -> str | None:
    return next((name for name, texts in SIGNS if all(text in template for text in texts)), None)
