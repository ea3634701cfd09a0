"""Times `rollout` beside `generate`, and measures how far its logprobs lie from those of `score`.

python benchmarks/rollout.py [--shape qwen3-1.7b] [--real MODEL] [VARIANT...]
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import jaxllm

PROMPTS, SAMPLES, MEAN_TOKENS, MOST_TOKENS = 24, 8, 330, 1536
PROMPT_LEN = 257  # so that `generate` finds all but the last token of a prompt in its prefix cache
KEY = jax.random.key(0)
# The options of both functions, and whether `rollout` is called inside a `jit` without options.
VARIANTS: dict[str, tuple[dict[str, Any], bool]] = {
    "direct": ({}, False),
    "jit": ({}, True),
    "top-p": ({"top_p": 0.95}, False),
    "top-p-jit": ({"top_p": 0.95}, True),
    "refill": ({"max_batch_size": 64}, False),
    "refill-jit": ({"max_batch_size": 64}, True),
}


def gap(params: jaxllm.Params, out: jaxllm.Rollout) -> str:
    """Over the first eight rows of a rollout at temperature 1."""
    out = jax.tree.map(lambda x: np.asarray(x)[:8], out)
    scores = jaxllm.score(params, out.sequences, out.sequence_lengths)
    errors = np.abs(scores - out.sequence_logprobs)[out.loss_mask]
    if not errors.mean() < 0.25:  # a token drawn from unrelated logits is off by more than 1
        raise ArithmeticError(f"rollout and score differ by {errors.mean():.3g} on average")
    return f"the gap to score is {errors.mean():.4f} on average, {errors.max():.3f} at most"


def real_gap(source: str) -> str:
    params = jaxllm.load(source, dtype="bfloat16")
    options: dict[str, Any] = {"max_new_tokens": 256, "n": 16, "ignore_eos": True}
    out = jaxllm.rollout(params, np.array([[1]]), np.array([1]), KEY, **options)
    return f"{source}: {gap(params, out)}"


def compiled_rollout(
    params: jaxllm.Params, prompts: np.ndarray, variant: str
) -> Callable[[], jaxllm.Rollout]:
    """Enough tokens are end tokens for a random model's samples to have the mean length."""
    options, own_jit = VARIANTS[variant]
    ends = range(params.config.vocab_size // MEAN_TOKENS)
    rollout = functools.partial(
        jaxllm.rollout, max_new_tokens=MOST_TOKENS, n=SAMPLES, stop_token_ids=ends, **options
    )
    arguments = params, prompts, np.full(PROMPTS, PROMPT_LEN), KEY
    run = functools.partial(jax.jit(rollout) if own_jit else rollout, *arguments)
    print(f"{variant}: the first call took {seconds(run):.0f} s", flush=True)
    return run


def same_work(
    params: jaxllm.Params, prompts: np.ndarray, lengths: list[int], variant: str
) -> Callable[[], Any]:
    """`generate` is told each sample's length, so that both functions do the same work."""
    each = [jaxllm.Sampling(max_new_tokens=length) for length in lengths]
    samples, options = prompts.repeat(SAMPLES, axis=0).tolist(), VARIANTS[variant][0]
    return lambda: jaxllm.generate(params, samples, sampling=each, temperature=1, **options)


def seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", help=", ".join(VARIANTS))
    parser.add_argument("--shape", default="qwen3-1.7b")
    parser.add_argument("--real", help="a checkpoint, for the gap with trained weights")
    args = parser.parse_args()
    params, variants = jaxllm.init(jaxllm.Config.named(args.shape), KEY), args.variants or VARIANTS
    print(f"{args.shape} on {jax.devices()[0].device_kind}, JAX {jax.__version__}", flush=True)
    prompts = np.random.default_rng(0).integers(
        params.config.vocab_size, size=(PROMPTS, PROMPT_LEN)
    )
    for variant in variants:
        rollout = compiled_rollout(params, prompts, variant)
        lengths = (out := rollout()).lengths.tolist()
        generate = same_work(params, prompts, lengths, variant)
        generate()
        ours, theirs = (
            sum(lengths) / statistics.median(seconds(run) for _ in range(2))
            for run in (rollout, generate)
        )
        print(
            f"{variant}: rollout {ours:,.0f} and generate {theirs:,.0f} tokens/s, a ratio of "
            f"{ours / theirs:.3f}; {statistics.mean(lengths):.0f} tokens on average, and at most "
            f"{max(lengths)}",
            flush=True,
        )
    print(f"{args.shape}: {gap(params, out)}")
    if args.real:
        print(real_gap(args.real))


if __name__ == "__main__":
    main()
