"""Times whole `generate` calls on the CPU beside those of transformers, in float32.

It needs torch: python benchmarks/cpu.py [--peer-python PYTHON_WITH_TORCH]
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_LEN, NEW_TOKENS, BATCH_SIZES = 32, 64, (1, 8)

Tokens = list[list[int]]


def ours() -> Callable[[Tokens], Tokens]:
    import jaxllm

    params = jaxllm.load(MODEL, dtype="float32")
    options = {"sampling": jaxllm.Sampling(max_new_tokens=NEW_TOKENS, ignore_eos=True)}
    return lambda prompts: [done.token_ids for done in jaxllm.generate(params, prompts, **options)]


def theirs() -> Callable[[Tokens], Tokens]:
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    model.generation_config.eos_token_id = None

    def run(prompts: Tokens) -> Tokens:
        ids = torch.tensor(prompts)
        out = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=NEW_TOKENS)
        return out[:, PROMPT_LEN:].tolist()

    return run


def measure(run: Callable[[Tokens], Tokens], batch_size: int) -> tuple[Tokens, float]:
    """The tokens of a first, untimed call, and the median rate of three more."""
    prompts = [[500 + 997 * row + 13 * i for i in range(PROMPT_LEN)] for row in range(batch_size)]
    tokens, rates = run(prompts), []
    for _ in range(3):
        start = time.perf_counter()
        run(prompts)
        rates.append(batch_size * NEW_TOKENS / (time.perf_counter() - start))
    return tokens, statistics.median(rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--as-peer", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    run = theirs() if args.as_peer else ours()
    results = [measure(run, size) for size in BATCH_SIZES]
    if args.as_peer:
        print(json.dumps(results))
        return
    peer = json.loads(subprocess.check_output([args.peer_python, __file__, "--as-peer"]))
    for (tokens, rate), (peer_tokens, peer_rate) in zip(results, peer, strict=True):
        if tokens != peer_tokens:
            raise AssertionError("the two libraries generated different tokens")
        print(f"batch {len(tokens)}: jaxllm {rate:.1f} tokens/s, transformers {peer_rate:.1f}")


if __name__ == "__main__":
    main()
