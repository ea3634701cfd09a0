"""The peer of `jaxllm bench llama-3.1-8b` at batch 1: transformers, compiled, on a static cache.

It needs torch and a GPU: python benchmarks/transformers_gpu.py
"""

import statistics
import time
from typing import Any

import torch
import transformers

import jaxllm
from jaxllm.checkpoint.hf_config import to_hf

PROMPT_LEN, NEW_TOKENS = 1024, 128


def random_model() -> Any:
    config = transformers.AutoConfig.for_model(**to_hf(jaxllm.Config.named("llama-3.1-8b")))
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.generation_config.update(eos_token_id=None, cache_implementation="static")
    return model.eval()


def seconds(model: Any, new_tokens: int) -> float:
    ids = torch.randint(model.config.vocab_size, (1, PROMPT_LEN), device="cuda")
    start = time.perf_counter()
    out = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens)
    if out.cpu().shape != (1, PROMPT_LEN + new_tokens):
        raise AssertionError("the output was cut short")
    return time.perf_counter() - start


def report(model: Any) -> None:
    whole = statistics.median(seconds(model, NEW_TOKENS) for _ in range(3))
    print(f"transformers {transformers.__version__}: {NEW_TOKENS / whole:.1f} tokens/s a call")


if __name__ == "__main__":
    peer = random_model()
    seconds(peer, NEW_TOKENS)
    report(peer)
