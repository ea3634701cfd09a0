"""A greedy decoder of your own, as one compiled function on the functional core."""

import argparse

import jax
import numpy as np
from jaxtyping import Array, Int

import jaxllm

STEPS = 24

type Carry = tuple[Array, jaxllm.KVCache]


@jax.jit
def decode(
    params: jaxllm.Params, tokens: Int[Array, "batch length"], lengths: Int[Array, " batch"]
) -> Int[Array, "batch steps"]:
    def step(carry: Carry, _: None) -> tuple[Carry, Int[Array, " batch"]]:
        logits, cache = carry
        chosen = logits.argmax(axis=-1)
        return jaxllm.decode_step(params, cache, chosen), chosen

    cache = jaxllm.KVCache.create(params, len(tokens), max_len=tokens.shape[1] + STEPS)
    return jax.lax.scan(step, jaxllm.prefill(params, cache, tokens, lengths), length=STEPS)[1].T


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
params = jaxllm.load(parser.parse_args().model)
assert params.tokenizer is not None

prompts = ["The capital of France is", "One, two,"]
ids = [params.tokenizer.encode(prompt) for prompt in prompts]
lengths = np.array([len(row) for row in ids])
padded = np.array([row + [0] * (lengths.max() - len(row)) for row in ids])
for prompt, row in zip(prompts, decode(params, padded, lengths).tolist(), strict=True):
    print(repr(prompt + params.tokenizer.decode(row)))
