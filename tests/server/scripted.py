"""The routes' translations without an engine: a test says what the model writes."""

import json

import tokenizers

import jaxllm
from jaxllm.entrypoints.server.bodies import validate
from jaxllm.entrypoints.server.chat import Chat
from jaxllm.entrypoints.server.protocol import ChatRequest
from jaxllm.entrypoints.server.replies import tool_format_of
from jaxllm.entrypoints.server.served import ServedModel
from jaxllm.outputs import Completion, Update
from jaxllm.text.detokenizer import Detokenizer
from jaxllm.text.tokenizer import Tokenizer
from tests import models

HELLO = [{"role": "user", "content": "Hello"}]
SPECIAL = ["<s>", "</s>", "<|im_end|>", "<|start|>", "<|channel|>", "<|constrain|>"]
SPECIAL += ["<|message|>", "<|end|>", "<|call|>", "<|return|>"]
SPECIAL += ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|tool_response>"]
SPECIAL += ["<|tool_call_start|>", "<|tool_call_end|>", "<|observation|>"]
SPECIAL += ["[THINK]", "[/THINK]", "[TOOL_CALLS]", "[ARGS]"]
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
ADDED += ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]
WORDS = ["cat", " cat", " dog", "Hm", "Yes"]


def tokenizer_json(sentencepiece):
    """A token for each byte and for a few words, as in Llama 2 or as in GPT-2."""
    space = "▁" if sentencepiece else "Ġ"
    words = [word.replace(" ", space) for word in WORDS]
    merges = list(dict.fromkeys((w[:at], w[at]) for w in words for at in range(1, len(w))))
    merges.sort(key=lambda pair: pair[0][0] != space)
    if sentencepiece:
        letters = [f"<0x{byte:02X}>" for byte in range(256)] + sorted(set("".join(words)))
    else:
        letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocab = {token: index for index, token in enumerate([*letters, *map("".join, merges)])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges, byte_fallback=sentencepiece))
    core.add_special_tokens(SPECIAL)
    core.add_tokens(ADDED)
    decoders, normalizers = tokenizers.decoders, tokenizers.normalizers
    if sentencepiece:
        steps = [normalizers.Prepend(space), normalizers.Replace(" ", space)]
        core.normalizer = normalizers.Sequence(steps)
        steps = [decoders.Replace(space, " "), decoders.ByteFallback(), decoders.Fuse()]
        core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
        core.post_processor = tokenizers.processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", core.token_to_id("<s>"))]
        )
    else:
        core.normalizer = normalizers.NFC()
        core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        core.decoder = decoders.ByteLevel()
        core.post_processor = tokenizers.processors.ByteLevel(trim_offsets=True)
    return core.to_str().encode()


def model_with(template=models.TEMPLATE, sentencepiece=False):
    settings = json.dumps({"eos_token": "</s>", "chat_template": template}).encode()
    files = {"tokenizer.json": tokenizer_json(sentencepiece), "tokenizer_config.json": settings}
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = jaxllm.Config(vocab_size=320, num_attention_heads=1, **sizes)
    params = models.abstract(config).replace(tokenizer=Tokenizer(files))
    return ServedModel("tiny", params, 4096, tool_format_of(template))


def chat(model, messages=HELLO, **fields):
    return Chat(validate(ChatRequest, {"messages": messages} | fields), model)


def prompt_of(model, *args, **fields):
    (prompt,) = chat(model, *args, **fields).prompts
    return model.tokenizer.decode(prompt, skip_special_tokens=False)


def ids(model, text):
    return model.tokenizer.encode(text, add_special_tokens=False)


def updates(model, route, tokens, size):
    """What the engine would report for these tokens and an end token, `size` at a time. The
    logprob of each is minus its index."""
    (prompt,), tokens = route.prompts, [*tokens, model.tokenizer.eos_token_id]
    detokenizer = Detokenizer(model.decoder(route.sampling), prompt, route.sampling.stop or ())
    logprobs, sent = [-float(index) for index in range(len(tokens))], ""
    for at in range(0, len(tokens), size):
        final = at + size >= len(tokens)
        detokenizer.extend(tokens[:-1][at : at + size], final)
        text = detokenizer.certain_text()
        done = Completion(
            text=text,
            token_ids=tokens,
            prompt_token_ids=prompt,
            finish_reason="stop",
            logprobs=logprobs,
            prompt_logprobs=[0.0] * (len(prompt) - 1) if route.sampling.prompt_logprobs else None,
        )
        yield Update(
            request_id=0,
            sample=0,
            text=text.removeprefix(sent),
            token_ids=tokens[at : at + size],
            logprobs=logprobs[at : at + size],
            completion=done if final else None,
        )
        sent = text


def reply(model, route, tokens):
    (update,) = updates(model, route, tokens, size=len(tokens) + 1)
    return route.whole(0, update)


def chunks(model, route, tokens, size=1):
    found = (route.chunk(0, update) for update in updates(model, route, tokens, size))
    return list(filter(None, found))
