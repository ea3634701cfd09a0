"""Counts the sampled requests whose logprobs change with their company, in bfloat16.

python benchmarks/invariance.py MODEL [--requests 1000] [--new-tokens 64] [--default]

With `--default` it runs without `batch_invariant`.
"""

import argparse
import inspect
import time
from typing import Any

import jax
import numpy as np

import jaxllm

STEM, LONGEST = 130, 320  # tokens with which half of the prompts begin, and of any prompt
TEMPERATURE = 0.8


def prompts_of(params: jaxllm.Params, count: int) -> list[list[int]]:
    """Pieces of a real text, of lognormal lengths."""
    assert params.tokenizer
    rng, text = np.random.default_rng(0), params.tokenizer.encode(inspect.getsource(argparse))
    lengths = rng.lognormal(np.log(40), 0.9, count).clip(1, LONGEST - STEM).astype(int)
    starts = rng.integers(len(text) - LONGEST, size=count)
    pieces = (text[start : start + n] for start, n in zip(starts, lengths, strict=True))
    return [text[: STEM * (index % 2)] + piece for index, piece in enumerate(pieces)]


def in_engines(params: jaxllm.Params, prompts: list[list[int]], new: int, invariant: bool) -> None:
    sampling = [
        jaxllm.Sampling(
            max_new_tokens=new, temperature=TEMPERATURE, top_p=0.95, seed=seed, logprobs=True
        )
        for seed in range(len(prompts))
    ]
    pages = 3 * (LONGEST + new) // 64
    mixes: dict[str, dict[str, Any]] = {
        "alone": {"max_batch_size": 1, "prefix_cache": False},
        "together": {},
        "in chunks, in a small pool": {"max_num_tokens": 64, "num_pages": pages},
        "with drafts": {"max_batch_size": 24, "draft": jaxllm.NGram(3), "steps_per_launch": 4},
    }
    expected: dict[int, Any] = {}
    for number, (name, options) in enumerate(mixes.items()):
        engine = jaxllm.Engine(
            params, max_seq_len=LONGEST + new, batch_invariant=invariant, **options
        )
        order: list[int] = np.random.default_rng(number).permutation(len(prompts)).tolist()
        start = time.perf_counter()
        done = engine.generate([prompts[i] for i in order], sampling=[sampling[i] for i in order])
        found = {i: (one.token_ids, one.logprobs) for i, one in zip(order, done, strict=True)}
        expected, stats = expected or found, engine.stats
        print(
            f"{name}: {sum(found[i] != expected[i] for i in order)} of {len(done)} differ "
            f"({stats.preemptions} preemptions, {stats.prefix_hit_tokens} cached tokens, "
            f"{stats.accepted_tokens} accepted drafts, {time.perf_counter() - start:.0f} s)"
        )
        engine.sleep()


def in_score(params: jaxllm.Params, prompts: list[list[int]], new: int, invariant: bool) -> None:
    tokens = np.array([prompt + [0] * (LONGEST - len(prompt)) for prompt in prompts])
    both: dict[str, Any] = {"temperature": TEMPERATURE, "batch_invariant": invariant}
    inputs = tokens, np.array(list(map(len, prompts))), jax.random.key(0)
    out = jaxllm.rollout(params, *inputs, max_new_tokens=new, max_batch_size=200, **both)

    def total(params: jaxllm.Params, out: jaxllm.Rollout) -> tuple[Any, Any]:
        texts, starts = (out.sequences, out.sequence_lengths), out.prompt_lengths
        scores = jaxllm.score(params, *texts, prompt_lengths=starts, max_num_tokens=2048, **both)
        return scores.sum(), scores

    gaps = abs(jax.jit(jax.grad(total, has_aux=True))(params, out)[1] - out.sequence_logprobs)
    differ = gaps.any(axis=1).sum()
    print(
        f"score under grad: {differ} of {len(gaps)} differ from rollout, by up to {gaps.max():.2g}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--requests", type=int, default=1000)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--default", action="store_true")
    args = parser.parse_args()
    params = jaxllm.load(args.model, dtype="bfloat16")
    for run in (in_engines, in_score):
        run(params, prompts_of(params, args.requests), args.new_tokens, not args.default)


if __name__ == "__main__":
    main()
