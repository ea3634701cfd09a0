"""Chat messages to text, through a checkpoint's template and transformers' renderer."""

import functools
import itertools
import logging
import re
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import tokenizers

from jaxllm import arguments

type Message = Mapping[str, Any]

# A template that reads a list of parts loops over the content, or takes its first item.
READS_PARTS = re.compile(r"""\bfor\s+\w+\s+in\s[^%]*content|content['"\]]*\[0\][.\[]""")

INSTRUCTIONS = ("system", "developer")  # roles
MARKER = re.compile(r"jaxllm-(\d+)-message")

_importing = threading.Lock()


def render(
    templates: Mapping[str, str], messages: Sequence[Message], variables: Mapping[str, Any]
) -> str:
    """With tools, the template named `tool_use` is taken if there is one, unless the
    variable `chat_template` names another.

    Many templates leave out a message whose role they do not expect in its place. Leading
    instructions are then joined, and any other such message is an error.
    """
    options = {"add_generation_prompt": not variables.get("continue_final_message"), **variables}
    usual = (
        "tool_use" if options.get("tools") is not None and "tool_use" in templates else "default"
    )
    chosen = options.pop("chat_template", None)
    if chosen is not None:
        arguments.choice("chat_template", chosen, templates)
    if (template := templates.get(chosen or usual)) is None:
        raise ValueError("this checkpoint has no chat template; pass the prompt as text")
    if options.get("tools") and "tools" not in template:
        warnings.warn(
            "The chat template ignores tools, so the model cannot see them.", stacklevel=3
        )
    if _left_out(template, messages, options):
        messages = join_instructions(messages)
        if lost := _left_out(template, messages, options):
            raise ValueError(
                f"the chat template would leave out the {arguments.brief(lost['role'])} message "
                f"{arguments.brief(lost.get('content'))}; it takes no such role, or not there"
            )
    return _apply(template, messages, options)


def join_instructions(messages: Sequence[Message]) -> list[Message]:
    """The leading system and developer messages become one system message."""
    leading = list(itertools.takewhile(lambda own: own.get("role") in INSTRUCTIONS, messages))
    if not leading:
        return list(messages)
    joined = {**leading[0], "role": "system"}
    if len(leading) > 1:
        joined["content"] = "\n\n".join(with_plain_content(own)["content"] for own in leading)
    return [joined, *messages[len(leading) :]]


def with_plain_content(message: Message) -> Message:
    """Text parts become lines of one string, as in vLLM."""
    parts = message.get("content") if isinstance(message, Mapping) else None
    if isinstance(parts, list | tuple) and all(map(_is_text, parts)):
        return {**message, "content": "\n".join(part["text"] for part in parts)}
    return message


def check_messages(messages: Sequence[Any]) -> None:
    for index, message in enumerate(messages):
        fields = message if isinstance(message, Mapping) else {}
        content = fields.get("content")
        has_content = isinstance(content, str | list | tuple) or "tool_calls" in fields
        if not (isinstance(fields.get("role"), str) and has_content):
            raise ValueError(f"message {index} needs a 'role' and a 'content', both strings")
        if isinstance(content, list | tuple):
            for part in (part for part in content if not _is_text(part)):
                raise ValueError(
                    f"message {index} has the part {arguments.brief(part)}, and jaxllm reads only "
                    "text parts, as in {'type': 'text', 'text': 'Hello'}"
                )


def from_transformers(name: str) -> Any:
    """Imports a class when it is first needed, since that takes seconds."""

    def not_about_torch(record: logging.LogRecord) -> bool:
        return "PyTorch" not in record.getMessage()

    logger = logging.getLogger("transformers")
    with _importing:  # its lazy modules are not safe to load from several threads
        logger.addFilter(not_about_torch)
        try:
            import transformers

            return getattr(transformers, name)
        finally:
            logger.removeFilter(not_about_torch)


@functools.cache
def renderer() -> Any:
    empty = tokenizers.Tokenizer(tokenizers.models.BPE())
    return from_transformers("PreTrainedTokenizerFast")(tokenizer_object=empty)


def _apply(template: str, messages: Sequence[Message], options: Mapping[str, Any]) -> str:
    import jinja2

    if not READS_PARTS.search(template):
        messages = [with_plain_content(message) for message in messages]
    try:
        return renderer().apply_chat_template(
            list(messages), chat_template=template, tokenize=False, **options
        )
    except (jinja2.TemplateError, TypeError, LookupError, ArithmeticError) as error:
        raise ValueError(f"the chat template refuses these messages: {error}") from error


def _left_out(
    template: str, messages: Sequence[Message], options: Mapping[str, Any]
) -> Message | None:
    """Renders the chat with a marker for the text of each message in doubt, and looks for those."""
    sure = ("user", "assistant", "tool") if "tool" in template else ("user", "assistant")
    marked = {
        index: _marked(message, f"jaxllm-{index}-message")
        for index, message in enumerate(messages)
        if isinstance(message, Mapping) and message.get("content")
        if message.get("role") not in sure and (index, message.get("role")) != (0, "system")
    }
    if not marked:
        return None
    text = _apply(template, [marked.get(i, own) for i, own in enumerate(messages)], options)
    lost = marked.keys() - set(map(int, MARKER.findall(text)))
    return messages[min(lost)] if lost else None


def _marked(message: Message, marker: str) -> Message:
    is_text = isinstance(message["content"], str)
    return {**message, "content": marker if is_text else [{"type": "text", "text": marker}]}


def _is_text(part: Any) -> bool:
    fields = part if isinstance(part, Mapping) else {}
    return fields.get("type") == "text" and isinstance(fields.get("text"), str)
