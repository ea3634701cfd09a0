"""Compares our bfloat16 logits with those of transformers, each against its float32 ones.

It needs torch and a GPU: python benchmarks/accuracy.py MODEL
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import torch
import transformers
from jaxtyping import Float, Int

import jaxllm

PROMPT_LENS = np.array([5, 100, 257, 700])
STEPS = 64


def ours(
    params: jaxllm.Params, tokens: Int[np.ndarray, "batch length"]
) -> Float[np.ndarray, "batch steps vocab"]:
    """The logits after each prompt, and after each of the tokens that follow it."""
    cache = jaxllm.KVCache.create(params, *tokens.shape, backend="mosaic")
    logits, cache = jaxllm.prefill(params, cache, tokens, PROMPT_LENS)
    found = [logits]
    for step in range(STEPS - 1):
        following = tokens[range(len(tokens)), PROMPT_LENS + step]
        logits, cache = jaxllm.decode_step(params, cache, following)
        found.append(logits)
    return np.stack(found, axis=1)


def theirs(
    source: str, tokens: Int[np.ndarray, "batch length"], dtype: torch.dtype
) -> Float[np.ndarray, "batch steps vocab"]:
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype).cuda()
    with torch.no_grad():
        logits = model(torch.tensor(tokens).cuda()).logits.float().cpu().numpy()
    return np.stack(
        [row[n - 1 : n - 1 + STEPS] for row, n in zip(logits, PROMPT_LENS, strict=True)]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    source = parser.parse_args().model
    params = jaxllm.load(source, dtype="bfloat16")
    if params.tokenizer is None:
        parser.error("the model needs a tokenizer")
    ids = params.tokenizer.encode(
        " ".join((Path(__file__).parents[1] / "LICENSE").read_text().split())
    )
    ids = [token for token in ids if token < params.config.vocab_size]  # a model may be a cut
    tokens = np.stack([np.roll(ids, -200 * row)[: max(PROMPT_LENS) + STEPS] for row in range(4)])

    exact = theirs(source, tokens, torch.float32)
    our_error, their_error = (
        ours(params, tokens) - exact,
        theirs(source, tokens, torch.bfloat16) - exact,
    )
    print(f"{source} on {jax.devices()[0].device_kind}: bfloat16 logits against float32")
    for name, size in (
        ("rms", lambda e: np.sqrt(np.mean(e**2))),
        ("max", lambda e: np.abs(e).max()),
    ):
        a, b = size(our_error), size(their_error)
        print(f"{name} error: jaxllm {a:.4f}, transformers {b:.4f}, ratio {a / b:.2f}")


if __name__ == "__main__":
    main()
