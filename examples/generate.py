"""Completes a batch of prompts, then streams a chat reply."""

import argparse

import jaxllm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
params = jaxllm.load(parser.parse_args().model)

prompts = ["The capital of France is", "def fibonacci(n):"]
for prompt, completion in zip(
    prompts, jaxllm.generate(params, prompts, max_new_tokens=32), strict=True
):
    print(f"{prompt}{completion.text}\n")

chat = [{"role": "user", "content": "Why is the sky blue?"}]
for piece in jaxllm.stream(params, chat, max_new_tokens=64, temperature=0.7, top_p=0.9, seed=0):
    print(piece, end="", flush=True)
print()
