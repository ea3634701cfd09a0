"""An eviction policy of your own: attention, weighted by how large a token's value is.

Compare it with others: jaxllm eval MODEL --policy dense --policy examples/own_policy.py:policy
"""

import argparse

import jax.numpy as jnp
from jaxtyping import Array, Float

import jaxllm


def weighted_attention(prompt: jaxllm.CachedPrompt) -> Float[Array, " n"]:
    votes = prompt.attention().sum(axis=(0, 1)) * jnp.linalg.norm(prompt.values, axis=1)
    return jnp.convolve(votes, jnp.ones(15), mode="same")  # a fact spans several tokens


policy = jaxllm.SparsePolicy(weighted_attention, prompt_budget=96, window_size=16)

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    params = jaxllm.load(parser.parse_args().model)
    filler = "The river runs past the hills. " * 30
    prompt = f"{filler}The code for the harbour is 4817. {filler}\nThe code for the harbour is"
    for name, sparse in (("dense", None), ("ours", policy)):
        engine = jaxllm.Engine(params, sparse=sparse, max_batch_size=1, max_seq_len=2048)
        engine.add(prompt, max_new_tokens=6)
        text, pages = "", 0
        while engine.busy:
            if updates := engine.step():
                text, pages = text + updates[0].text, engine.stats.pages_in_use or pages
        print(f"{name}: {text!r}, from {pages} pages")
