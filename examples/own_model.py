"""A small model that is no Llama, served on `pallas_kernels` alone.

It has learned positions, attention sinks, and a window in every other layer. One sequence decodes
while a second brings its prompt, in the same step.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

import pallas_kernels

VOCAB, WIDTH, LAYERS, Q_HEADS, KV_HEADS, D, PAGE_SIZE = 100, 128, 2, 4, 2, 64, 16
DTYPE = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
TABLE = np.array([[3, 0], [1, 2]])  # each sequence's pages

type Weights = dict[str, list[Array]]
type Pools = list[tuple[Array, Array]]


def random_weights(key: Array) -> Weights:
    shapes = {
        "tables": (VOCAB, WIDTH),  # of tokens, and of positions
        "qkv": (WIDTH, (Q_HEADS + 2 * KV_HEADS) * D),
        "out": (Q_HEADS * D, WIDTH),
        "sinks": (Q_HEADS,),
    }
    keys = iter(jax.random.split(key, LAYERS * len(shapes)))
    return {
        name: [jax.random.normal(next(keys), shape, DTYPE) / 10 for _ in range(LAYERS)]
        for name, shape in shapes.items()
    }


@jax.jit(donate_argnames="pools")
def step(
    weights: Weights,
    pools: Pools,
    tokens: Int[Array, " tokens"],
    positions: Int[Array, " tokens"],
    q_starts: Int[Array, " batch+1"],
    kv_lens: Int[Array, " batch"],
) -> tuple[Float[Array, "batch vocab"], Pools]:
    x, written = weights["tables"][0][tokens] + weights["tables"][1][positions], []
    for layer, (k_pages, v_pages) in enumerate(pools):
        out, k_pages, v_pages = pallas_kernels.paged_attention(
            jax.nn.standardize(x) @ weights["qkv"][layer],
            k_pages,
            v_pages,
            jnp.asarray(TABLE),
            kv_lens,
            q_starts,
            fused_qkv=True,
            sinks=weights["sinks"][layer],
            window_left=-1 if layer % 2 else 7,
        )
        x += jax.nn.gelu(out.reshape(len(x), -1) @ weights["out"][layer])
        written.append((k_pages, v_pages))
    return x[q_starts[1:] - 1] @ weights["tables"][0].T, written


def serve(weights: Weights, steps: list[list[list[int]]]) -> Float[Array, "batch vocab"]:
    """Each step lists every sequence's new tokens. Returns the logits after the last step."""
    shape = (TABLE.size, KV_HEADS, PAGE_SIZE, D)
    pools = [(jnp.zeros(shape, DTYPE), jnp.zeros(shape, DTYPE)) for _ in range(LAYERS)]
    kv_lens = np.zeros(len(TABLE), int)
    for chunks in steps:
        counts = [len(chunk) for chunk in chunks]
        tokens = np.array([token for chunk in chunks for token in chunk])
        positions = np.concatenate(
            [old + np.arange(n) for old, n in zip(kv_lens, counts, strict=True)]
        )
        kv_lens = kv_lens + counts
        logits, pools = step(weights, pools, tokens, positions, np.cumsum([0, *counts]), kv_lens)
    return logits


weights = random_weights(jax.random.key(0))
first, second = list(range(20)), list(range(50, 62))
mixed = serve(weights, [[first[:-1], []], [first[-1:], second]])
whole = serve(weights, [[first, second]])
print("next tokens:", mixed.argmax(axis=1).tolist())
print(f"greatest difference from one pass over both: {float(jnp.abs(mixed - whole).max()):.1e}")
