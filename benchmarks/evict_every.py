"""Eviction while decoding, on random Llama-3.1-8B weights. Needs a GPU of 80 GB.

It times a step with and without the evictions, and the throughput beside dense attention's.

XLA_CLIENT_MEM_FRACTION=0.95 python benchmarks/evict_every.py
"""

import gc
import time
from typing import Any

import jax
import numpy as np

import jaxllm

BATCH, BUDGET, EVERY, NEW_TOKENS = 128, 1024, 128, 4096
POLICY = jaxllm.SnapKV(prompt_budget=BUDGET, evict_every=EVERY, kernel_size=15)


def run(params: jaxllm.Params, prompt_len: int, new_tokens: int, **options: Any) -> float:
    """Prints the throughput and the pages, and returns the mean seconds of a full batch's step."""
    gc.collect()  # the engine before this one must have freed its pool
    sizes = {"max_batch_size": BATCH, "max_seq_len": BUDGET + NEW_TOKENS, "kv_cache_fraction": 0.95}
    engine, rng = jaxllm.Engine(params, **sizes, **options), np.random.default_rng(0)
    engine.warmup()
    for count in (20, new_tokens):  # the first round compiles the eviction of prompts
        for prompt in rng.integers(params.config.vocab_size, size=(BATCH, prompt_len)).tolist():
            engine.add(prompt, max_new_tokens=count)
        start, marks = time.perf_counter(), []
        while engine.busy:
            if len(engine.step(max_steps=None)) == BATCH:
                marks.append((time.perf_counter(), engine.stats))
    rate = BATCH * new_tokens / (time.perf_counter() - start)
    (begun, first), (ended, last) = marks[2], marks[-2]
    step, pages = (ended - begun) / (last.steps - first.steps), [s.pages_in_use for _, s in marks]
    print(
        f"{options or 'dense'}, {prompt_len} + {new_tokens} tokens: {step * 1e3:.2f} ms a step, "
        f"{rate:.0f} output tokens/s, {engine.stats.preemptions} preemptions; "
        "pages after a tenth, a half and all of the steps with a full batch: "
        f"{pages[len(pages) // 10]}, {pages[len(pages) // 2]}, {pages[-2]}",
        flush=True,
    )
    return step


if __name__ == "__main__":
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    weights = jaxllm.init(jaxllm.Config.named("llama-3.1-8b"), jax.random.key(0))
    evicting = run(weights, BUDGET, NEW_TOKENS, sparse=POLICY)
    # Dense steps over the lengths between two evictions read as many keys.
    same_keys = run(weights, BUDGET, EVERY)
    print(f"Evicting adds {evicting / same_keys - 1:.1%} to the mean step.")
    run(weights, BUDGET, NEW_TOKENS)
