"""Teaches a model to write in capitals with GRPO. A whole update is one compiled function,
and each device takes a share of the prompts.

It needs Optax: pip install optax
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray

import jaxllm

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--updates", type=int, default=20)
parser.add_argument("--learning-rate", type=float, default=1e-4)
args = parser.parse_args()

PROMPTS = ["The sign on the door said:", "Headline:", "She shouted,", "The password is"]
SAMPLES, NEW_TOKENS = 8, 8
COMPUTE = "float32" if jax.default_backend() == "cpu" else "bfloat16"

mesh = jax.make_mesh((jax.device_count(), 1), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
params = jaxllm.load(args.model, dtype="float32", mesh=mesh)  # the master weights
if (tokenizer := params.tokenizer) is None:
    raise SystemExit(f"{args.model} has no tokenizer.json")
ids = [tokenizer.encode(prompt) for prompt in PROMPTS]
lengths = np.array([len(row) for row in ids])
prompts = np.array([row + [0] * (lengths.max() - len(row)) for row in ids])
capitals = jnp.array([tokenizer.decode([i]).isupper() for i in range(params.config.vocab_size)])
optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(args.learning_rate))


@jax.jit(donate_argnames=("params", "state"))
def update(
    params: jaxllm.Params, state: optax.OptState, key: PRNGKeyArray
) -> tuple[jaxllm.Params, optax.OptState, Float[Array, ""], jaxllm.Rollout]:
    out = jaxllm.rollout(
        params, prompts, lengths, key, max_new_tokens=NEW_TOKENS, n=SAMPLES, dtype=COMPUTE
    )
    generated = jnp.arange(NEW_TOKENS) < out.lengths[:, None]
    rewards = (capitals[out.tokens] & generated).mean(axis=1).reshape(-1, SAMPLES)
    advantages = jax.nn.standardize(rewards, axis=1).reshape(-1, 1)  # within each prompt's group

    def loss(logprobs: Float[Array, "rows length"]) -> Float[Array, "rows length"]:
        """The samples come from these very weights, so no ratio needs clipping."""
        return -advantages * logprobs * out.loss_mask / out.lengths.sum()

    texts = out.sequences, out.sequence_lengths
    gradient = jax.grad(jaxllm.score)(
        params, *texts, loss=loss, n=SAMPLES, max_num_tokens=256, dtype=COMPUTE
    )
    changes, state = optimizer.update(gradient, state)
    return optax.apply_updates(params, changes), state, rewards.mean(), out


state = jax.device_put(optimizer.init(params), jax.NamedSharding(mesh, jax.P()))
for step in range(args.updates):
    params, state, reward, out = update(params, state, jax.random.key(step))
    text = PROMPTS[0] + tokenizer.decode(out.tokens[0].tolist()[: int(out.lengths[0])])
    print(f"update {step + 1:3}  reward {reward:.3f}  {text!r}", flush=True)
