"""Counts the experts that a decode step reads, with the random weights of `beside_vllm.py`.

python benchmarks/experts.py jaxllm|vllm

Random weights may route all tokens alike, and an engine would then have less to read.
"""

import argparse
from typing import Any
from unittest import mock

import numpy as np
from beside_vllm import MODELS, load_jaxllm, load_vllm

import jaxllm
import pallas_kernels

MODEL, BATCH, PROMPT, STEPS = MODELS["qwen3-30b-a3b"], 64, 1024, 257


def in_jaxllm(prompts: list[list[int]]) -> list[int]:
    import jax

    counts, route = [], pallas_kernels.route

    def recorded(logits: jax.Array, *args: Any, **options: Any) -> Any:
        weights, chosen = route(logits, *args, **options)
        if len(chosen) == BATCH:
            jax.debug.callback(lambda x: counts.append(len(np.unique(x))), chosen)
        return weights, chosen

    params = load_jaxllm(MODEL)
    with mock.patch.object(pallas_kernels, "route", recorded):
        jaxllm.generate(params, prompts, max_new_tokens=STEPS, temperature=0, ignore_eos=True)
    jax.effects_barrier()
    return counts


def in_vllm(prompts: list[list[int]]) -> list[int]:
    llm = load_vllm(MODEL, enable_return_routed_experts=True, enforce_eager=True)
    import vllm

    asked = vllm.SamplingParams(max_tokens=STEPS, temperature=0, ignore_eos=True)
    outputs = llm.generate([{"prompt_token_ids": p} for p in prompts], asked, use_tqdm=False)
    chosen = np.stack([output.outputs[0].routed_experts[PROMPT:] for output in outputs])
    return [len(np.unique(chosen[:, step, layer])) for step, layer in np.ndindex(chosen.shape[1:3])]


if __name__ == "__main__":
    engines = {"jaxllm": in_jaxllm, "vllm": in_vllm}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=engines)
    prompts = np.random.default_rng(0).integers(MODEL.config.vocab_size, size=(BATCH, PROMPT))
    counts = engines[parser.parse_args().engine](prompts.tolist())
    print(f"A layer of a step of {BATCH} tokens uses {np.mean(counts):.1f} experts on average.")
