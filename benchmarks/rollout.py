"""Times `rollout` beside `generate`, and measures how far its logprobs lie from those of `score`.

python benchmarks/rollout.py [--shape llama-3.1-8b] [--real MODEL]
"""

import argparse
import concurrent.futures
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxllm

BATCH, PROMPT_LEN, NEW_TOKENS = 64, 896, 256  # a mean context of 1,024
KEY = jax.random.key(0)


def gap(params: jaxllm.Params, out: jaxllm.Rollout) -> str:
    """Over the first eight rows of a rollout at temperature 1, whose prompts are equally long."""
    out = jax.tree.map(lambda x: np.asarray(x)[:8], out)
    start = out.prompt_lengths[0]
    scores = jaxllm.score(params, out.sequences, start + out.lengths)[:, start - 1 :]
    errors = np.abs(scores - out.logprobs)[np.arange(NEW_TOKENS) < out.lengths[:, None]]
    if not errors.mean() < 0.25:  # a token drawn from unrelated logits is off by more than 1
        raise ArithmeticError(f"rollout and score differ by {errors.mean():.3g} on average")
    return f"the gap to score is {errors.mean():.4f} on average, {errors.max():.3f} at most"


def real_gap(source: str) -> str:
    params = jaxllm.load(source, dtype="bfloat16")
    options: dict[str, Any] = {"max_new_tokens": NEW_TOKENS, "n": 16, "ignore_eos": True}
    out = jaxllm.rollout(params, np.array([[1]]), np.array([1]), KEY, **options)
    return f"{source}: {gap(params, out)}"


def variants(params: jaxllm.Params) -> dict[tuple[str, int, int], Callable[[], Any]]:
    """By name, temperature and new tokens. An end token makes the loop look out for it."""
    tokens = np.random.default_rng(0).integers(params.config.vocab_size, size=(BATCH, PROMPT_LEN))
    lengths = np.full(BATCH, PROMPT_LEN)
    sizes: dict[str, Any] = {"max_seq_len": 2048, "num_pages": 2048}
    runs: dict[tuple[str, int, int], Callable[[], Any]] = {}
    for temperature, count in ((0, 1), (0, NEW_TOKENS), (1, NEW_TOKENS)):
        asked: dict[str, Any] = {"temperature": temperature, "max_new_tokens": count}
        rollout = functools.partial(jaxllm.rollout, stop_token_ids=[0], **asked)
        args = (params, tokens, lengths, KEY)
        generate = functools.partial(jaxllm.generate, params, tokens.tolist(), **asked | sizes)
        runs["generate", temperature, count] = generate
        runs["rollout", temperature, count] = functools.partial(rollout, *args)
        if not temperature:
            runs["rollout in a plain jit", 0, count] = functools.partial(jax.jit(rollout), *args)
    return runs


def seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", default="llama-3.1-8b")
    parser.add_argument("--real", help="a checkpoint, for the gap with trained weights")
    args = parser.parse_args()
    params = jaxllm.init(jaxllm.Config.named(args.shape), KEY)
    print(f"{args.shape} on {jax.devices()[0].device_kind}, JAX {jax.__version__}", flush=True)
    runs = variants(params)

    def warm(name: str) -> None:
        for key in sorted((key for key in runs if key[0] == name), reverse=True):
            found = jax.block_until_ready(runs[key]())
            if key[:2] == ("rollout", 1):
                print(f"{args.shape}: {gap(params, found)}", flush=True)

    with concurrent.futures.ThreadPoolExecutor() as pool:  # compiles side by side
        real = pool.submit(real_gap, args.real) if args.real else None
        list(pool.map(warm, {key[0] for key in runs}))
    if real:
        print(real.result())

    rounds = [{key: seconds(run) for key, run in runs.items()} for _ in range(3)]
    for name, temperature, count in sorted(key for key in runs if key[2] > 1):
        whole = statistics.median(times[name, temperature, count] for times in rounds)
        first = statistics.median(times[name, 0, 1] for times in rounds)
        print(
            f"{name}, temperature {temperature}: {BATCH * (count - 1) / (whole - first):,.0f} "
            f"tokens/s while decoding; {whole:.3f} s for the whole call"
        )


if __name__ == "__main__":
    main()
