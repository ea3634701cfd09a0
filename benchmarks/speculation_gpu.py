"""What a round of speculation costs, on random Llama-3.1-8B weights and a Hopper GPU.

Random weights give no true acceptance rate, and no figure here depends on one.

python benchmarks/speculation_gpu.py [DRAFTER...] [--vllm]

With `--vllm` it times vLLM instead, on the same shapes and at batch 1.
"""

import argparse
import functools
import gc
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from beside_vllm import MODELS, load_vllm

import jaxllm
from jaxllm.checkpoint import drafter_config

CONTEXT, NEW_TOKENS, BATCHES = 1024, 256, (1, 8, 32, 256)
MODEL = MODELS["llama-3.1-8b"]
DRAFTERS: dict[str, Callable[[jaxllm.Params, Any], jaxllm.Drafter]] = {
    "dflash": functools.partial(jaxllm.drafters.init, kind="dflash"),
    "dspark": functools.partial(jaxllm.drafters.init, kind="dspark"),
    "eagle3": functools.partial(jaxllm.drafters.init, kind="eagle3", token_ids=range(32_000)),
    "ngram": lambda params, key: jaxllm.NGram(7),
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


def vllm_with(name: str) -> Any:
    """Only the drafter's config is written, and JAX takes no memory for that."""

    def made() -> Any:
        key = jax.random.key(0)
        return DRAFTERS[name](jaxllm.init(MODEL.config, key), key)

    with tempfile.TemporaryDirectory() as folder:
        config = drafter_config.to_json(drafter := jax.eval_shape(made), None)
        (Path(folder) / "config.json").write_text(json.dumps(config))
        draft = {"model": folder, "method": name, "num_speculative_tokens": drafter.num_drafts}
        return load_vllm(MODEL, speculative_config=draft, disable_log_stats=False)


def vllm_round_seconds(llm: Any) -> float:
    """A call's time, less that for its first token, over the rounds that vLLM counted."""
    import vllm

    def call(tokens: int) -> tuple[float, int]:
        prompt = {"prompt_token_ids": np.random.default_rng().integers(1000, size=CONTEXT).tolist()}
        asked = vllm.SamplingParams(max_tokens=tokens, temperature=1, ignore_eos=True)
        start = time.perf_counter()
        llm.generate(prompt, asked, use_tqdm=False)
        spent, metrics = time.perf_counter() - start, llm.get_metrics()
        return spent, sum(one.value for one in metrics if one.name.endswith("decode_num_drafts"))

    pairs = [(call(1), call(NEW_TOKENS)) for _ in range(3)]
    return statistics.median((b - a) / (y - x) for (a, x), (b, y) in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("drafters", nargs="*", help=", ".join(DRAFTERS))
    parser.add_argument("--vllm", action="store_true")
    args = parser.parse_args()
    if unknown := set(args.drafters) - set(DRAFTERS):
        parser.error(f"there is no drafter {min(unknown)!r}")
    if args.vllm:
        if len(args.drafters) != 1 or args.drafters == ["ngram"]:
            parser.error("--vllm takes one learned drafter")
        jax.config.update("jax_platforms", "cpu")
        print(f"vLLM's round: {vllm_round_seconds(vllm_with(*args.drafters)) * 1e3:.2f} ms")
        return
    params = jaxllm.init(MODEL.config, key := jax.random.key(0))
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, batches of {BATCHES}")
    plain = rounds(params, None)
    print("a plain step:", ", ".join(f"{x * 1e3:.2f} ms" for x in plain), flush=True)
    for name in args.drafters or DRAFTERS:
        drafter = DRAFTERS[name](params, key).astype(params.dtype)
        each = zip(rounds(params, drafter), plain, strict=True)
        print(f"{name}:", ", ".join(f"{x * 1e3:.2f} ms ({x / y:.2f})" for x, y in each), flush=True)


if __name__ == "__main__":
    main()
