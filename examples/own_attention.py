"""Learns how fast each head's attention fades with distance, and then generates with that."""

import argparse

import jax
import jax.numpy as jnp

import jaxllm


def fading(rates: jax.Array, score: jax.Array, *where: jax.Array) -> jax.Array:
    layer, head, query, key = where
    return score - rates[layer, head] * jnp.log(1.0 + query - key)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
params = jaxllm.load(parser.parse_args().model)
assert params.tokenizer is not None

ids = params.tokenizer.encode("The capital of France is far from Rome, and near Lille.")
loss = jax.jit(jax.value_and_grad(lambda p: -jaxllm.score(p, [ids], [len(ids)]).mean()))
rates = jnp.zeros((params.config.num_hidden_layers, params.config.num_attention_heads))
for _ in range(20):
    params = params.with_score_mod(jax.tree_util.Partial(fading, rates))
    value, gradient = loss(params)
    rates -= 2 * gradient.score_mod.args[0]
    print(f"loss {value:.2f}")
prompt = "The capital of France is"
print(prompt + jaxllm.generate(params, prompt, max_new_tokens=12)[0].text)
