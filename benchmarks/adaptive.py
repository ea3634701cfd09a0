"""Adaptive heads and `evict_at`, on random Llama-3.1-8B weights. Needs a GPU of 80 GB.

XLA_CLIENT_MEM_FRACTION=0.95 python benchmarks/adaptive.py
"""

import gc
import time
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float
from sparse import decode_step, prompts

import jaxllm

BATCH, BUDGET, CONTEXT, QUESTION, ANSWER = 64, 2048, 32768, 32, 257
PAGE_MIB = 8  # 64 slots of all layers
SHARES = (3, 1.5, 1, 0.75, 0.625, 0.5, 0.375, 0.25)  # of the mean, that each head keeps


def skewed(prompt: jaxllm.CachedPrompt) -> Float[Array, " n"]:
    """Each layer has another order of its heads."""
    share = jnp.array(SHARES)[(prompt.head + prompt.layer) % len(SHARES)]
    return (prompt.slots - prompt.length) / share


def steps(params: jaxllm.Params) -> None:
    found = []
    for adaptive in (False, True):
        gc.collect()  # the engine before this one must have freed its pool
        policy = jaxllm.SparsePolicy(skewed, prompt_budget=BUDGET, adaptive_heads=adaptive)
        engine = jaxllm.Engine(params, sparse=policy, max_batch_size=BATCH, max_seq_len=4 * BUDGET)
        found.append(decode_step(engine, BATCH, 3 * BUDGET + 256, new_tokens=192))
        print(f"adaptive_heads={adaptive}: {found[-1][0] * 1e3:.2f} ms, {found[-1][1]} pages each")
        del engine
    print(f"Adaptive heads add {found[1][0] / found[0][0] - 1:.1%} to a step.", flush=True)


def questions(params: jaxllm.Params, sparse: Any) -> None:
    gc.collect()
    engine = jaxllm.Engine(params, sparse=sparse, max_batch_size=BATCH, max_seq_len=CONTEXT + 512)
    for _ in range(2):  # the first round compiles
        (context,), pages, start = prompts(engine, 1, CONTEXT), 0, time.perf_counter()
        for question in prompts(engine, BATCH, QUESTION):
            engine.add(context + question, max_new_tokens=ANSWER, evict_at=sparse and CONTEXT)
        while engine.busy:
            engine.step(max_steps=None, stream_interval=ANSWER)
            pages = engine.stats.pages_in_use or pages
    print(
        f"{sparse or 'dense'}: {time.perf_counter() - start:.2f} s, {pages * PAGE_MIB} MiB at the "
        f"end, {engine.stats.peak_pages * PAGE_MIB} MiB at the peak",
        flush=True,
    )


if __name__ == "__main__":
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    weights = jaxllm.init(jaxllm.Config.named("llama-3.1-8b"), jax.random.key(0))
    steps(weights)
    repeat = jaxllm.Reconstruction(instruction=[1] * 7, continuation=[2] * 13)
    for policy in (
        None,
        jaxllm.SnapKV(prompt_budget=0.125),
        jaxllm.H2O(prompt_budget=0.125, adaptive_heads=True),
        jaxllm.KVzip(prompt_budget=0.125, reconstruction=repeat),
    ):
        questions(weights, policy)
