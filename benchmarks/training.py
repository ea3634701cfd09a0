"""Times the gradient of the logprobs for all weights, beside transformers under `torch.compile`.

XLA_PYTHON_CLIENT_PREALLOCATE=false python benchmarks/training.py [PART...]

It needs a GPU. The part `torch` needs torch, and `grpo` Optax.
"""

import argparse
import dataclasses
import functools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

import jaxllm
from jaxllm.checkpoint.hf_config import to_hf

CONFIG, KEY = jaxllm.Config.named("qwen3-1.7b"), jax.random.key(0)
UNEVEN = np.random.default_rng(3).lognormal(np.log(480), 0.8, 32).clip(16, 2048).astype(int)
TORCH_ROWS = 8  # at a time. Its gradients add up over them.


class Batch(NamedTuple):
    lengths: np.ndarray
    width: int
    prompt_len: int = 0
    options: tuple[tuple[str, Any], ...] = ()

    def tokens(self) -> np.ndarray:
        tokens = np.random.default_rng(0).integers(1000, size=(len(self.lengths), self.width))
        tokens[:, : self.prompt_len] = tokens[::8, : self.prompt_len].repeat(8, axis=0)
        return tokens

    def report(self, name: str, run: Callable[[], Any]) -> None:
        first, *later = (seconds(run) for _ in range(6))
        tokens, spent = (self.lengths - self.prompt_len).sum(), statistics.median(later)
        print(
            f"{name}: {tokens:,} tokens in {spent * 1e3:.0f} ms, {tokens / spent:,.0f} a second; "
            f"the first call took {first:.0f} s",
            flush=True,
        )


BATCHES = {
    "full": Batch(np.full(8, 2048), 2048),
    "uneven": Batch(UNEVEN, 2048, options=(("max_num_tokens", 4096),)),
    "groups": Batch(np.full(32, 2304), 2304, 2048, (("max_num_tokens", 16384), ("n", 8))),
}


def seconds(run: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(run())
    return time.perf_counter() - start


def gradient(batch: Batch, summed: bool = True, **options: Any) -> Any:
    """A jitted function of the weights, the tokens and the lengths."""
    options |= dict(batch.options, prompt_lengths=np.full(len(batch.lengths), batch.prompt_len))

    def loss(params: jaxllm.Params, tokens: Any, lengths: Any) -> Any:
        if summed:
            return jaxllm.score(params, tokens, lengths, loss=lambda x: -x, **options)
        return -jaxllm.score(params, tokens, lengths, **options).sum()

    return jax.jit(jax.grad(loss))


def time_gradient(name: str, params: jaxllm.Params, batch: Batch, **options: Any) -> None:
    inputs = params, batch.tokens(), batch.lengths
    batch.report(name, functools.partial(gradient(batch, **options), *inputs))


def dense() -> None:
    params = jaxllm.init(CONFIG, KEY)
    for name, batch in BATCHES.items():
        time_gradient(name, params, batch)
        if batch.options:
            time_gradient(f"{name}, without loss=", params, batch, summed=False)


def invariant() -> None:
    params = jaxllm.init(CONFIG, KEY)
    for name, batch in BATCHES.items():
        time_gradient(f"{name}, batch_invariant", params, batch, batch_invariant=True)


def experts() -> None:
    """Four layers of Qwen3-30B-A3B. XLA's loop over the tiles is what `"cudnn"` goes with."""
    config = dataclasses.replace(jaxllm.Config.named("qwen3-30b-a3b"), num_hidden_layers=4)
    for backend in ("mosaic", "cudnn"):
        params, batch = jaxllm.init(config, KEY), BATCHES["full"]
        time_gradient(f"experts, {backend}", params, batch, backend=backend)


def grpo() -> None:
    """24 prompts of 256 tokens, with 8 samples that end after about 330. Adam, in float32."""
    import optax

    params, optimizer = jaxllm.init(CONFIG, KEY, dtype="float32"), optax.adam(1e-6)
    prompts = np.random.default_rng(0).integers(1000, size=(24, 256))
    both: Any = {"n": 8, "dtype": "bfloat16"}
    ends = range(CONFIG.vocab_size // 330)
    options = {"max_new_tokens": 1536, "stop_token_ids": ends, "max_batch_size": 192, **both}

    @jax.jit(donate_argnums=(0, 1))
    def update(params: jaxllm.Params, state: Any, out: jaxllm.Rollout) -> Any:
        advantages = jax.nn.standardize(out.lengths.reshape(-1, 8), axis=1).reshape(-1, 1)
        terms = functools.partial(jax.numpy.multiply, -advantages * out.loss_mask)
        inputs = out.sequences, out.sequence_lengths
        found = jax.grad(jaxllm.score)(params, *inputs, max_num_tokens=8192, loss=terms, **both)
        changes, state = optimizer.update(found, state)
        return optax.apply_updates(params, changes), state

    state = optimizer.init(params)
    for _ in range(2):
        start = time.perf_counter()
        out = jax.block_until_ready(
            jaxllm.rollout(params, prompts, np.full(24, 256), KEY, **options)
        )
        middle = time.perf_counter()
        params, state = jax.block_until_ready(update(params, state, out))
        print(
            f"GRPO on {out.lengths.sum():,} generated tokens: the rollout takes "
            f"{middle - start:.2f} s, and the gradient and Adam {time.perf_counter() - middle:.2f}",
            flush=True,
        )


def peer() -> None:
    """Each layer and the loss are compiled. It computes logits only for the scored tokens."""
    import torch
    import transformers

    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model(**to_hf(CONFIG))
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    for layer in model.model.layers:
        layer.compile(dynamic=False)

    @torch.compile(dynamic=False)
    def loss(hidden: Any, targets: Any) -> Any:
        logits = model.lm_head(hidden).float().flatten(0, 1)
        return torch.nn.functional.cross_entropy(logits, targets.flatten(), reduction="sum")

    def run(tokens: Any, first: int) -> None:
        model.zero_grad()
        for rows in tokens.split(TORCH_ROWS):
            hidden = model.model(rows, use_cache=False).last_hidden_state
            loss(hidden[:, first:], rows.roll(-1, 1)[:, first:]).backward()
        torch.cuda.synchronize()

    for name in ("full", "groups"):
        batch = BATCHES[name]
        tokens = torch.tensor(batch.tokens(), device="cuda")
        batch.report(f"{name}, torch", functools.partial(run, tokens, batch.prompt_len))


PARTS = {"dense": dense, "invariant": invariant, "torch": peer, "experts": experts, "grpo": grpo}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parts = parser.parse_args().parts or list(PARTS)
    if len(parts) == 1:
        return PARTS[parts[0]]()
    for part in parts:  # each has the GPU's memory to itself
        subprocess.run([sys.executable, __file__, part], check=True)


if __name__ == "__main__":
    main()
