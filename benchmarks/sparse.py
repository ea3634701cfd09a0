"""RocketKV at its default settings beside dense attention, on random Llama-3.1-8B weights.

XLA_CLIENT_MEM_FRACTION=0.95 python benchmarks/sparse.py
"""

import gc
import itertools
import statistics
import time
from typing import Any

import jax
import numpy as np

import jaxllm
from jaxllm.engine.options import EngineOptions

LONG, BATCH = 32768, 8
# Requests, and the tokens in and out of each. Twelve long ones fill 80 GB under dense attention.
WORKLOADS = [(48, 16384, 1024), (12, LONG, 4096)]
OPTIONS: dict[str, Any] = {
    "max_batch_size": 48,
    "max_seq_len": LONG + 4096,
    "kv_cache_fraction": 0.95,
    "page_size": 64,
}
rng = np.random.default_rng(0)


def prompts(engine: jaxllm.Engine, count: int, length: int) -> list[list[int]]:
    return rng.integers(engine.params.config.vocab_size, size=(count, length)).tolist()


def second_token(engine: jaxllm.Engine) -> float:
    """The first token is drawn before eviction, so the wait for it could hide that cost."""
    (prompt,) = prompts(engine, 1, LONG)
    start = time.perf_counter()
    engine.add(prompt, max_new_tokens=2)
    while engine.busy:
        engine.step()
    return time.perf_counter() - start


def decode_step(
    engine: jaxllm.Engine, batch: int, length: int, new_tokens: int = 96, **asked: Any
) -> tuple[float, float]:
    """The median seconds of a step that serves all sequences, and the pages that each holds."""
    for prompt in prompts(engine, batch, length):
        engine.add(prompt, max_new_tokens=new_tokens, **asked)
    marks = []
    while engine.busy:
        if len(engine.step(max_steps=None)) == batch:
            marks.append((time.perf_counter(), engine.stats))
    steps = [
        (b - a) / n for (a, x), (b, y) in itertools.pairwise(marks) if (n := y.steps - x.steps)
    ]
    return statistics.median(steps), marks[0][1].pages_in_use / batch


def throughput(engine: jaxllm.Engine, requests: int, length: int, output: int) -> float:
    """Output tokens/s."""
    work = prompts(engine, requests, length)
    start = time.perf_counter()
    results = engine.generate(work, max_new_tokens=output)
    seconds = time.perf_counter() - start
    if any(len(result.token_ids) != output for result in results) or engine.stats.pages_in_use:
        raise AssertionError(f"a request was cut short, or a page leaked: {engine.stats}")
    return requests * output / seconds


def measure(params: jaxllm.Params, sparse: jaxllm.RocketKV | None) -> dict[str, float]:
    gc.collect()  # the engine before this one must have freed its pool
    engine = jaxllm.Engine(params, sparse=sparse, **OPTIONS)
    page_bytes = (
        OPTIONS["page_size"] * EngineOptions(sparse=sparse).cache_specs(params)[0].bytes_per_slot
    )
    step, pages = decode_step(engine, BATCH, LONG)
    found = {
        "ms a decode step": step * 1e3,
        "MiB held by a sequence": pages * page_bytes / 2**20,
        "ms to the second token": statistics.median(second_token(engine) for _ in range(3)) * 1e3,
    }
    print(sparse or "dense", found, flush=True)
    for work in WORKLOADS:
        name = "output tokens/s, {} requests of {} in and {} out".format(*work)
        throughput(engine, *work)  # it compiles
        found[name] = throughput(engine, *work)
        print(f"{name}: {found[name]:.0f}", engine.stats, flush=True)
    return found


def compare(params: jaxllm.Params) -> None:
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    sparse, dense = measure(params, jaxllm.RocketKV()), measure(params, None)
    for name, value in dense.items():
        ours = sparse[name]
        print(f"{name}: dense {value:.2f}, RocketKV {ours:.2f}, ratio {value / ours:.3f}")


if __name__ == "__main__":
    compare(jaxllm.init(jaxllm.Config.named("llama-3.1-8b"), jax.random.key(0)))
