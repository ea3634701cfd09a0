"""From a row of logits to the logprobs of a given token and of the likeliest few."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32, Int

from pallas_kernels.invariance import by_row, row_sum

BLOCK = 128

type _Logits = Float32[Array, "rows vocab"]


class TopLogprobs(NamedTuple):
    """The likeliest first."""

    logprobs: Float32[Array, "*rows k"]
    tokens: Int[Array, "*rows k"]


class Scores(NamedTuple):
    logprobs: Float32[Array, "*tokens"]  # NaN for a target outside the vocabulary
    entropy: Float32[Array, "*tokens"] | None
    top: TopLogprobs | None


def shifted(logits: _Logits) -> _Logits:
    return logits - logits.max(axis=1, keepdims=True)


def tempered(logits: _Logits, temperature: Float32[Array, "#rows"]) -> _Logits:
    """A greedy row's temperature counts as 1."""
    return by_row(jnp.divide, logits, jnp.where(temperature == 0, 1, temperature)[:, None])


def scores_of(scaled: _Logits, tokens: Int[Array, " rows"], top: int, entropy: bool) -> Scores:
    """The logprobs of `tokens` and of the `top` likeliest. Each row's greatest logit must be 0."""
    total, best = by_row(lambda x: jnp.log(row_sum(jnp.exp(x), greatest=1)), scaled), None
    if top:
        values, likeliest = greatest(scaled, top)
        best = TopLogprobs(values - total, likeliest)
    spread = by_row(_entropy, scaled, total) if entropy else None
    chosen = jnp.take_along_axis(scaled, tokens[:, None], axis=1, wrap_negative_indices=False)
    return Scores((chosen - total)[:, 0], spread, best)


def _entropy(scaled: _Logits, total: Float32[Array, "rows 1"]) -> Float32[Array, " rows"]:
    return (total + row_sum(jnp.exp(scaled - total) * -scaled))[:, 0]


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
