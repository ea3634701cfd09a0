"""/tokenize and /detokenize, as vLLM has them. Neither is limited by the model's context."""

from typing import Any

from jaxllm.entrypoints.server.bodies import validate
from jaxllm.entrypoints.server.errors import ApiError
from jaxllm.entrypoints.server.messages import for_template
from jaxllm.entrypoints.server.protocol import DetokenizeRequest, TokenizeChat, TokenizeText
from jaxllm.entrypoints.server.served import ServedModel


def tokenize(given: dict[str, Any], model: ServedModel) -> dict[str, Any]:
    body: TokenizeText | TokenizeChat
    if given.get("messages") is None:
        body = validate(TokenizeText, given)
        text = body.prompt
    else:
        body = validate(TokenizeChat, given)
        messages, variables = for_template(body, model)
        switches = {"add_generation_prompt", "continue_final_message"}
        variables |= body.model_dump(include=switches, exclude_none=True)
        text = model.tokenizer.render_chat(messages, **variables)
    tokens = model.tokenizer.encode(text, add_special_tokens=body.add_special_tokens)
    return {
        "count": len(tokens),
        "max_model_len": model.max_seq_len,
        "tokens": tokens,
        "token_strs": model.tokenizer.token_names(tokens) if body.return_token_strs else None,
    }


def detokenize(given: dict[str, Any], model: ServedModel) -> dict[str, Any]:
    tokens = validate(DetokenizeRequest, given).tokens
    size = max(model.tokenizer.vocab_size, model.params.config.vocab_size)
    if tokens and not 0 <= min(tokens) <= max(tokens) < size:
        raise ApiError(400, f"A token id is outside the vocabulary (0 to {size - 1}).", "tokens")
    return {"prompt": model.tokenizer.decode(tokens, skip_special_tokens=False)}
