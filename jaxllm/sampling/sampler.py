"""Draws tokens on the device. A stage that no row asks for is skipped, and so takes no time."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int

from jaxllm.layers import logprobs
from jaxllm.layers.logprobs import Scores
from jaxllm.sampling.adjustments import History, Logits, adjusted, processed
from jaxllm.sampling.metadata import ADJUSTMENTS, FILTERS, SamplingMetadata, cond
from pallas_kernels.backends import Backend
from pallas_kernels.invariance import row_sum
from pallas_kernels.sampling import thresholds

FLAT = 1e-4  # logits within this range, after the temperature, count as equally likely in top-p

type _Column = Float32[Array, " rows"]


class Drawn(NamedTuple):
    tokens: Int[Array, "*rows"]
    scores: Scores  # before the filters


class Distribution(NamedTuple):
    """Logits after the adjustments and the temperature, each row's greatest being 0."""

    scaled: Logits
    filtered: Logits  # the same, with -inf for the tokens that cannot be drawn


def scored(scaled: Logits, tokens: Int[Array, " rows"], top: int, entropy: bool = False) -> Drawn:
    return Drawn(tokens, logprobs.scores_of(scaled, tokens, top, entropy))


def greedy(logits: Logits, top: int) -> Drawn:
    return scored(logprobs.shifted(logits), logits.argmax(axis=1).astype(jnp.int32), top)


def distribution(
    logits: Logits, sampling: SamplingMetadata, history: History, backend: Backend
) -> Distribution:
    """Applies the adjustments, the temperature and the filters. A greedy row keeps one token.

    Each row of `sampling` may serve several neighbouring rows of the logits.
    """
    nodes = len(logits) // len(sampling.sample)

    def plain() -> Logits:
        return _shifted(processed(logits, history))

    def with_adjustments() -> Logits:
        each = sampling.repeated(nodes)  # before the branch, each array would take a kernel
        return _shifted(processed(adjusted(logits, each, history), history))

    shifted = cond(sampling.asks_for(*ADJUSTMENTS), with_adjustments, plain)
    sampling = sampling.repeated(nodes)
    likeliest = jnp.arange(shifted.shape[1]) == shifted.argmax(axis=1, keepdims=True)
    kept = sampling.asks_for(*FILTERS) is False or _kept(shifted, sampling, backend)
    kept = jnp.where(sampling.get("temperature")[:, None] == 0, likeliest, kept)
    scaled = logprobs.tempered(shifted, sampling.get("temperature"))
    return Distribution(scaled, jnp.where(kept, scaled, -jnp.inf))


def noise(sampling: SamplingMetadata, positions: Int[Array, " rows"], vocab_size: int) -> Logits:
    """Gumbel noise for the tokens at these positions. The argmax of logits plus this is a draw.

    Nothing depends on the row itself, so a request draws alike anywhere, and a drafter can add the
    very noise that the target will.
    """
    keys = jax.random.wrap_key_data(sampling.seed, impl="threefry2x32")
    for part in (sampling.sample, positions, jnp.zeros_like(positions)):  # the 0 keeps seeds' texts
        keys = jax.vmap(jax.random.fold_in)(keys, part)
    return jax.vmap(lambda key: jax.random.gumbel(key, (vocab_size,), jnp.float32))(keys)


def _shifted(logits: Logits) -> Logits:
    """The logits less each row's greatest. The filters compare these with thresholds found among
    them, so XLA must not compute them a second time, with other rounding."""
    return lax.optimization_barrier(logprobs.shifted(logits))


def _kept(
    shifted: Logits, sampling: SamplingMetadata, backend: Backend
) -> Bool[Array, "rows vocab"]:
    """Top-k, then top-p of what is left, then min-p. A tie with the last token kept is kept too.

    A high temperature rounds different logits to one probability. So top-k looks at the
    logits before the temperature, and where all probabilities are alike, top-p becomes a top-k.
    """
    vocab, temperature = shifted.shape[1], sampling.get("temperature")

    def sort_keys() -> Logits:  # in the order of the logits, and from 0 to 1, as the search needs
        return 1 / (1 - shifted)

    def probabilities(least_key: _Column) -> Logits:  # relative to the greatest
        scaled = logprobs.tempered(shifted, temperature)
        return jnp.where(sort_keys() >= least_key[:, None], jnp.exp(scaled), 0)

    def none() -> _Column:
        return jnp.zeros_like(temperature)

    def least_key_and_probability() -> tuple[_Column, _Column]:
        top_k, top_p, min_p = map(sampling.get, FILTERS)
        top_k = jnp.where(top_k > 0, jnp.minimum(top_k, vocab), vocab)
        flat = shifted.min(axis=1) > -FLAT * temperature
        top_k, top_p = jnp.where(flat, jnp.ceil(top_p * top_k), top_k), jnp.where(flat, 1, top_p)

        def top_k_threshold() -> _Column:
            count = jnp.where(top_k < vocab, top_k, jnp.inf)
            return thresholds(sort_keys(), count, True, backend=backend)

        def top_p_threshold() -> _Column:
            left = probabilities(least_key)
            enough = jnp.where(top_p < 1, top_p * row_sum(left)[:, 0], jnp.inf)
            return thresholds(left, enough, False, backend=backend)

        least_key = lax.cond((top_k < vocab).any(), top_k_threshold, none)
        return least_key, jnp.maximum(lax.cond((top_p < 1).any(), top_p_threshold, none), min_p)

    asked = sampling.asks_for(*FILTERS)
    least_key, least = cond(asked, least_key_and_probability, lambda: (none(), none()))
    return (sort_keys() >= least_key[:, None]) & (probabilities(least_key) >= least[:, None])
