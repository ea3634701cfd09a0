"""Learns how fast each head's attention fades with distance, and then generates with that."""

import sys

import jax
import jax.numpy as jnp

import jaxllm


def fading(rates: jax.Array, score: jax.Array, *where: jax.Array) -> jax.Array:
    layer, head, query, key = where
    return score - rates[layer, head] * jnp.log(1.0 + query - key)


model = jaxllm.load(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct")
ids = model.tokenizer.encode("The capital of France is far from Rome, and near Lille.")  # type: ignore[union-attr]
loss = jax.jit(jax.value_and_grad(lambda p: -jaxllm.score(p, [ids], [len(ids)]).mean()))
rates = jnp.zeros((model.config.num_hidden_layers, model.config.num_attention_heads))
for _ in range(20):
    value, gradient = loss(model := model.with_score_mod(jax.tree_util.Partial(fading, rates)))
    rates -= 2 * gradient.score_mod.args[0]
    print(f"loss {value:.2f}")
prompt = "The capital of France is"
print(prompt + jaxllm.generate(model, prompt, max_new_tokens=12)[0].text)
