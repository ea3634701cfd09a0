"""A policy of your own that keeps evicting, so that a long reply fits in a small cache."""

import argparse

import jax

import jaxllm


def attended_or_recent(held: jaxllm.CachedPrompt) -> jax.Array:
    age = held.positions[held.length - 1] - held.positions
    return held.attention().mean(axis=(0, 1)) + 0.01 * 0.99**age


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
params = jaxllm.load(parser.parse_args().model)

policy = jaxllm.SparsePolicy(attended_or_recent, prompt_budget=48, window_size=8, evict_every=16)
engine = jaxllm.Engine(params, sparse=policy, max_batch_size=1, page_size=16, num_pages=5)
sampling = jaxllm.Sampling(max_new_tokens=200, ignore_eos=True, temperature=0.7, seed=0)
prompt = "Once upon a time"
(done,) = engine.generate([prompt], sampling=sampling)
print(prompt + done.text)
print(f"{len(done.token_ids)} tokens in {engine.stats.peak_pages} pages of 16")
