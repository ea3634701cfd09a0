"""Trains a drafter on a model's own conversations, and times it on prompts that it has not seen.

It needs Optax (pip install optax), and its defaults need a GPU. This trial takes a few minutes on a
CPU, and is too short to learn much:

python examples/train_drafter.py HuggingFaceTB/SmolLM2-135M-Instruct --texts 32 --length 16 \
  --updates 5
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxllm
from jaxllm.drafters import LearnedDrafter

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
parser.add_argument("--kind", default="dspark")
parser.add_argument("--texts", type=int, default=8192)
parser.add_argument("--length", type=int, default=384)
parser.add_argument("--updates", type=int, default=3000)
parser.add_argument("--save", help="a folder for the drafter")
args = parser.parse_args()

BATCH, ANCHORS, DRAFTS = 32, 64, 3
TASKS = ["Explain {} to a child.", "Write a short story about {}.", "List five facts about {}."]
TASKS += ["Write a Python function that has to do with {}."]
UNSEEN = [task.format(x) for task in TASKS for x in ("tides", "chess", "inflation", "bees")]

params = jaxllm.load(args.model)
if (tokenizer := params.tokenizer) is None:
    raise SystemExit(f"{args.model} has no tokenizer.json")
# A chat that stops where the user would begin makes the model write both sides.
opening = tokenizer.render_chat([{"role": "user", "content": "@"}])
start = tokenizer.encode(opening[: opening.index("@")], add_special_tokens=False)
asked = jaxllm.Sampling(max_new_tokens=args.length, temperature=0.9, ignore_eos=True)
done = jaxllm.generate(params, [start] * args.texts, sampling=asked)  # one seed would give one text
texts = np.array([start + one.token_ids for one in done])

layers = 1 if args.kind == "eagle3" else 2
drafter = jaxllm.drafters.init(
    params, jax.random.key(0), kind=args.kind, num_drafts=DRAFTS, num_layers=layers
)
schedule = optax.warmup_cosine_decay_schedule(0, 2e-3, args.updates // 20, args.updates)
optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule, b2=0.95))


@jax.jit(donate_argnames=("drafter", "state"))
def update(
    params: jaxllm.Params,
    drafter: LearnedDrafter,
    state: optax.OptState,
    tokens: jax.Array,
    anchors: jax.Array,
) -> tuple[LearnedDrafter, optax.OptState, jax.Array]:
    """The drafter learns the model's distributions, and not only the tokens that it drew."""
    where = jnp.arange(len(tokens))[:, None, None], anchors[..., None] + jnp.arange(DRAFTS)
    wanted = jax.nn.softmax(jaxllm.forward(params, tokens)[where])

    def loss(drafter: LearnedDrafter) -> jax.Array:
        logits = jaxllm.drafters.logits(params, drafter, tokens, anchors)
        return optax.softmax_cross_entropy(logits, wanted).mean()

    value, gradient = jax.value_and_grad(loss)(drafter)
    changes, state = optimizer.update(gradient, state, drafter)
    return optax.apply_updates(drafter, changes), state, value


state, rng = optimizer.init(drafter), np.random.default_rng(0)
for step in range(args.updates):
    tokens = texts[rng.integers(len(texts), size=BATCH)]
    anchors = rng.integers(len(start), texts.shape[1] - DRAFTS, (BATCH, ANCHORS))
    drafter, state, loss = update(params, drafter, state, tokens, anchors)
    if step % 200 == 0:
        print(f"update {step:5}  loss {loss:.3f}", flush=True)
if args.save:
    jaxllm.drafters.save(drafter, args.save, target=args.model)

chats = [[{"role": "user", "content": prompt}] for prompt in UNSEEN]
for batch in (1, len(chats)):
    seconds = []
    for draft in (None, drafter):
        engine = jaxllm.Engine(params, draft=draft, max_batch_size=batch, num_pages=256)
        for _ in range(2):  # the first call compiles
            began = time.perf_counter()
            engine.generate(chats, max_new_tokens=args.length // 2, temperature=0)
        seconds.append(time.perf_counter() - began)
    gained = 1 + engine.stats.accepted_tokens * DRAFTS / engine.stats.drafted_tokens
    print(
        f"batch {batch}: {gained:.2f} tokens a round, {seconds[0] / seconds[1]:.2f} times as fast"
    )
