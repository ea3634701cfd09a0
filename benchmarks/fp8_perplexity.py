"""Perplexity with an fp8 cache and with fp8 weights, on the reference that ships with Python.

python benchmarks/fp8_perplexity.py [MODEL]
"""

import argparse
from pydoc_data.topics import topics

import jax
import numpy as np
from jaxtyping import Array, Float, Int

import jaxllm

WINDOWS, LENGTH = 16, 512

type Pair = tuple[Int[Array, " batch"], Int[Array, " batch"]]


@jax.jit(static_argnames="dtype")
def logprobs(
    params: jaxllm.Params, tokens: Int[Array, "batch length"], dtype: str | None
) -> Float[Array, "length-1 batch"]:
    """A token at a time, so that every prediction reads the cache as generation does."""

    def step(cache: jaxllm.KVCache, pair: Pair) -> tuple[jaxllm.KVCache, Float[Array, " batch"]]:
        logits, cache = jaxllm.decode_step(params, cache, pair[0])
        return cache, jax.nn.log_softmax(logits)[np.arange(len(tokens)), pair[1]]

    cache = jaxllm.KVCache.create(params, *tokens.shape, dtype=dtype)
    return jax.lax.scan(step, cache, (tokens.T[:-1], tokens.T[1:]))[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    source = parser.parse_args().model
    params = jaxllm.load(source)
    if params.tokenizer is None:
        parser.error("the model needs a tokenizer")
    ids = params.tokenizer.encode("\n".join(topics.values()))
    starts = np.linspace(0, len(ids) - LENGTH, WINDOWS, dtype=int)
    tokens = np.array([ids[start : start + LENGTH] for start in starts])
    plain, fp8 = (float(np.exp(-logprobs(params, tokens, t).mean())) for t in (None, "fp8"))
    print(f"perplexity: {params.dtype} cache {plain:.3f}, fp8 {fp8:.3f} ({fp8 / plain - 1:+.2%})")
    scores = jaxllm.score(jaxllm.load(source, quantize="fp8"), tokens, np.full(WINDOWS, LENGTH))
    small = float(np.exp(-scores.mean()))
    print(f"perplexity: fp8 weights {small:.3f} ({small / plain - 1:+.2%})")


if __name__ == "__main__":
    main()
