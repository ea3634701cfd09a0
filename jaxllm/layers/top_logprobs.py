"""The likeliest few tokens of a vocabulary."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int

BLOCK = 128


class TopLogprobs(NamedTuple):
    """The likeliest first."""

    logprobs: Float32[Array, "*rows k"]
    tokens: Int[Array, "*rows k"]


def greatest(
    logits: Float32[Array, "*rows vocab"], k: int
) -> tuple[Float32[Array, "*rows k"], Int[Array, "*rows k"]]:
    """Like `lax.top_k`, which may sort a whole row. The k greatest lie in the k blocks with the
    greatest maxima, so this reads the row once and sorts little. -inf fills up a short row."""
    *rows, vocab = logits.shape
    count = max(-(-vocab // BLOCK), k)
    padding = [*[(0, 0)] * len(rows), (0, count * BLOCK - vocab)]
    blocks = jnp.pad(logits, padding, constant_values=-jnp.inf).reshape(*rows, count, BLOCK)
    best = jnp.sort(lax.top_k(blocks.max(axis=-1), k)[1])  # so that the lower id wins a tie
    candidates = jnp.take_along_axis(blocks, best[..., None], axis=-2).reshape(*rows, k * BLOCK)
    values, places = lax.top_k(candidates, k)
    return values, jnp.take_along_axis(best, places // BLOCK, axis=-1) * BLOCK + places % BLOCK
