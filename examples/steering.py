"""Steers a model by adding a vector to one layer's output: the difference between two texts."""

import argparse

import jax
import numpy as np

import jaxllm

PROMPT = "I went to the new restaurant yesterday, and"
HAPPY = "It was wonderful, delightful and amazing. I loved it and I am so happy."
SAD = "It was terrible, miserable and disgusting. I hated it and I am so angry."

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
params = jaxllm.load(parser.parse_args().model)
layer = params.config.num_hidden_layers // 2 - 1


def mean_output(text: str) -> jax.Array:
    """A layer's output is the next one's input. The first token's is unlike all others."""
    assert params.tokenizer is not None
    _, hidden = jaxllm.forward(
        params, np.array([params.tokenizer.encode(text)]), return_hidden=True
    )
    return hidden[layer + 1][0, 1:].mean(axis=0)


def add(vector: jax.Array, hidden: jax.Array, positions: jax.Array) -> jax.Array:
    return hidden + vector * (positions > 0)[..., None]


direction = mean_output(HAPPY) - mean_output(SAD)
for strength in (-1.5, 0.0, 1.5):  # the vector is an argument, so only the first call compiles
    steered = params.with_hooks({layer: jax.tree_util.Partial(add, strength * direction)})
    print(f"{strength:+}: {jaxllm.generate(steered, PROMPT, max_new_tokens=20)[0].text!r}")
