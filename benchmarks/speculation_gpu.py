"""What a round of speculation costs, on random Llama-3.1-8B weights and a Hopper GPU.

Random weights give no true acceptance rate, and no figure here depends on one.

python benchmarks/speculation_gpu.py [DRAFTER...]
"""

import argparse
import functools
import gc
import itertools
import statistics
import time
from collections.abc import Callable

import jax
import numpy as np

import jaxllm

CONTEXT, NEW_TOKENS, BATCHES, KEY = 1024, 256, (1, 8, 32, 256), jax.random.key(0)
DRAFTERS: dict[str, Callable[[jaxllm.Params], jaxllm.Drafter]] = {
    "dflash": functools.partial(jaxllm.drafters.init, key=KEY, kind="dflash"),
    "dspark": functools.partial(jaxllm.drafters.init, key=KEY, kind="dspark"),
    "eagle3": functools.partial(
        jaxllm.drafters.init, key=KEY, kind="eagle3", token_ids=range(32_000)
    ),
    "ngram": lambda params: jaxllm.NGram(7),
}


def round_seconds(engine: jaxllm.Engine, batch: int) -> float:
    """The median over the launches that serve all requests, at temperature 1."""
    for prompt in np.random.default_rng(batch).integers(1000, size=(batch, CONTEXT)):
        engine.add(prompt.tolist(), max_new_tokens=NEW_TOKENS, temperature=1)
    marks = []
    while engine.busy:
        if len(engine.step(max_steps=None)) == batch:
            marks.append((time.perf_counter(), engine.stats.steps))
    pairs = itertools.pairwise(marks[:24])  # so that the contexts have grown little
    return statistics.median((b - a) / (y - x) for (a, x), (b, y) in pairs if y > x)


def rounds(params: jaxllm.Params, draft: jaxllm.Drafter | None) -> list[float]:
    gc.collect()  # the engine before this one must have freed its pool
    sizes = {"max_batch_size": max(BATCHES), "max_seq_len": 2 * CONTEXT}
    engine = jaxllm.Engine(params, draft=draft, num_pages=21 * max(BATCHES), **sizes)
    round_seconds(engine, max(BATCHES))  # it compiles every size
    return [round_seconds(engine, batch) for batch in BATCHES]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("drafters", nargs="*", help=", ".join(DRAFTERS))
    names = parser.parse_args().drafters or DRAFTERS
    params = jaxllm.init(jaxllm.Config.named("llama-3.1-8b"), KEY)
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, batches of {BATCHES}")
    plain = rounds(params, None)
    print("a plain step:", ", ".join(f"{x * 1e3:.2f} ms" for x in plain), flush=True)
    for name in names:
        each = zip(rounds(params, DRAFTERS[name](params).astype(params.dtype)), plain, strict=True)
        print(f"{name}:", ", ".join(f"{x * 1e3:.2f} ms ({x / y:.2f})" for x, y in each), flush=True)


if __name__ == "__main__":
    main()
