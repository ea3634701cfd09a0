"""Writes eviction.json: what kvpress keeps, and what transformers gives under the matching masks.

It needs `pip install torch kvpress==0.5.5`.
"""

import json
import types
from pathlib import Path
from unittest import mock

import kvpress
import numpy as np
import torch
import transformers

HERE = Path(__file__).parent
LENGTH, CONTEXT, BUDGET = 48, 40, 24
PRESSES = {
    "keynorm": kvpress.KnormPress(0.5),
    "tova": kvpress.TOVAPress(0.5),
    "streamingllm": kvpress.StreamingLLMPress(0.5, n_sink=3),
    "snapkv": kvpress.SnapKVPress(0.5, window_size=4, kernel_size=3),
    "pyramidkv": kvpress.PyramidKVPress(0.5, window_size=4, kernel_size=3, beta=2),
}

torch.set_grad_enabled(False)
folder = HERE / "models/qwen2"
model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
tokens = torch.tensor(np.load(folder / "expected.npz")["tokens"])[None, :LENGTH]


def keys():
    return [layer.keys[0] for layer in model(tokens, use_cache=True).past_key_values.layers]


def kept(press):
    """For each layer and KV head, where its surviving keys lie in the dense cache."""
    with press(model):
        survivors = keys()
    pairs = zip(survivors, keys(), strict=True)
    return [torch.cdist(some, every).argmin(2).sort().values.tolist() for some, every in pairs]


def greedy(prompt_len, count, budget, sinks, every):
    def cut(held):
        return held[:sinks] + held[sinks - budget :]

    text, held = tokens[0, :prompt_len].tolist(), []
    mask = torch.full((prompt_len + count,) * 2, -torch.inf)
    for position in range(prompt_len + count - 1):
        held.append(position)
        mask[position, held] = 0
        if position >= prompt_len - 1:
            seen = mask[None, None, : position + 1, : position + 1]
            text.append(
                model(torch.tensor([text]), attention_mask=seen).logits[0, -1].argmax().item()
            )
            if len(held) >= budget + (1 if position == prompt_len - 1 else every):
                held = cut(held)
    return text[prompt_len:]


def as_a_tokenizer(before):
    """Each text that KVzip encodes has the ids that tests/sparse/test_adaptive.py gives it."""
    ids = {"\n\nRepeat the previous context exactly.": [7, 8, 9], "<": before, ">": [3], "\n": [3]}
    return types.SimpleNamespace(
        chat_template=before or None,
        apply_chat_template=lambda messages, **_: f"<{messages[0]['content']}>",
        encode=lambda text, **_: torch.tensor(
            [ids.get(text, [10, 11] if text else [])], dtype=torch.long
        ),
    )


def masked(press, before=()):
    """What each head keeps of the context, and the logprobs of the tokens after it."""
    tokenizer = mock.patch("transformers.AutoTokenizer.from_pretrained")
    with tokenizer as load:
        load.return_value = as_a_tokenizer(list(before))
        with press(model):
            cache = transformers.DynamicCache()
            model.model(input_ids=tokens[:, :CONTEXT], past_key_values=cache)
    config, kept, hooks = model.config, [], []
    for layer in model.model.layers:
        _, heads, slots = layer.self_attn.masked_key_indices
        layer.self_attn.masked_key_indices = None
        mask = torch.full((config.num_key_value_heads, LENGTH, LENGTH), -torch.inf).triu(1)
        mask[heads, CONTEXT:, slots] = -torch.inf
        kept.append([row[-1, :CONTEXT].isfinite().nonzero()[:, 0].tolist() for row in mask])
        mask = mask.repeat_interleave(layer.self_attn.num_key_value_groups, 0)[None]
        hooks.append(
            layer.self_attn.register_forward_pre_hook(
                lambda _, args, named, mask=mask: (args, named | {"attention_mask": mask}),
                with_kwargs=True,
            )
        )
    logprobs = model(tokens).logits[0, CONTEXT:-1].log_softmax(1)
    for hook in hooks:
        hook.remove()
    return {
        "kept": kept,
        "logprobs": logprobs.gather(1, tokens[0, CONTEXT + 1 :, None])[:, 0].tolist(),
    }


found = {
    "kept": {name: kept(press) for name, press in PRESSES.items()},
    "greedy": {length: greedy(length, 40, budget=12, sinks=2, every=5) for length in (3, 20)},
    "adaptive": {
        "snapkv": masked(
            kvpress.AdaKVPress(kvpress.SnapKVPress(0.5, window_size=4, kernel_size=3))
        ),
        "keynorm": masked(kvpress.AdaKVPress(kvpress.KnormPress(0.75))),
        "kvzip": masked(kvpress.KVzipPress(0.5, layerwise=True)),
        "kvzip in chunks": masked(
            kvpress.KVzipPress(0.75, layerwise=True, chunk_size=12), tokens[0, :6].tolist()
        ),
    },
}
(HERE / "eviction.json").write_text(json.dumps(found) + "\n")
