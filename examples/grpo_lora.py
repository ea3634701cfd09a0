"""GRPO on a LoRA adapter. An engine samples, and plain Python computes the reward from the text.

It needs Optax: pip install optax
"""

import argparse
from typing import Any

import jax
import numpy as np
import optax

import jaxllm
from jaxllm.lora import Adapter

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--updates", type=int, default=30)
parser.add_argument("--learning-rate", type=float, default=1e-3)
parser.add_argument("--quantize", help="the base model's format, such as int4")
parser.add_argument("--save", help="a folder for the adapter")
parser.add_argument("--beta", type=float, default=0, help="the weight of the KL from the base")
args = parser.parse_args()

PROMPTS = ["The sign on the door said:", "Headline:", "She shouted,", "The password is"]
SAMPLES, NEW_TOKENS = 8, 8


def reward(text: str) -> float:
    """The share of capital letters."""
    return sum(map(str.isupper, text)) / max(len(text), NEW_TOKENS)


base = jaxllm.load(args.model, quantize=args.quantize)
optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(args.learning_rate))


@jax.jit
def update(
    base: jaxllm.Params,
    adapter: Adapter,
    state: optax.OptState,
    out: jaxllm.Rollout,
    rewards: jax.Array,
) -> tuple[Adapter, optax.OptState]:
    advantages = jax.nn.standardize(rewards.reshape(-1, SAMPLES), axis=1).reshape(-1, 1)

    texts = out.sequences, out.sequence_lengths
    options: Any = {"n": SAMPLES, "max_num_tokens": 512}
    shares = out.loss_mask / out.lengths.sum()

    def loss(adapter: Adapter) -> jax.Array:
        """The samples come from this very adapter, so no ratio needs clipping."""
        params = base.with_adapter(adapter)
        total = jaxllm.score(params, *texts, loss=lambda x: -advantages * shares * x, **options)
        if args.beta:
            total += args.beta * jaxllm.kl_divergence(
                params, base, *texts, loss=lambda x: shares * x, **options
            )
        return total

    changes, state = optimizer.update(jax.grad(loss)(adapter), state)
    return optax.apply_updates(adapter, changes), state


adapter = jaxllm.lora.init(base, jax.random.key(0), rank=8, alpha=16)
state = optimizer.init(adapter)
engine = jaxllm.Engine(base.with_adapter(adapter), max_batch_size=32, max_seq_len=64)
sampling = jaxllm.Sampling(max_new_tokens=NEW_TOKENS, n=SAMPLES, temperature=1, logprobs=True)
for step in range(args.updates):
    done = engine.generate(PROMPTS, sampling=sampling, seed=step)
    out = jaxllm.Rollout.from_completions(done, max_new_tokens=NEW_TOKENS)
    rewards = np.array([reward(one.text) for one in done], np.float32)
    adapter, state = update(base, adapter, state, out, rewards)
    # With keep_cache, any request that was still running would go on from its old keys and values.
    engine.update_params(base.with_adapter(adapter), keep_cache=True)
    print(f"update {step + 1:3}  reward {rewards.mean():.3f}  {done[0].text!r}", flush=True)
if args.save:
    jaxllm.lora.save(adapter, args.save)
