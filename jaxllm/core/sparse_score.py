"""The logprobs that generation under a sparse policy gives to a known text."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float32, Int

from jaxllm.core import steps
from jaxllm.core.chunked_prefill import prefill_in_chunks
from jaxllm.kv_cache.cache import KVCache
from jaxllm.models.params import Params, cast
from jaxllm.models.shards import over_rows
from jaxllm.sparse.policy import Policy
from pallas_kernels.backends import Backend


@jax.jit(static_argnames=("policy", "dtype", "backend"))
def sparse_score(
    params: Params,
    rows: Any,
    temperature: Float32[Array, ""],
    policy: Policy,
    dtype: np.dtype | None,
    backend: Backend,
) -> tuple[Array, ...]:
    """Prefills each row's prompt, and then feeds it its other tokens one decode step at a time.

    Returns the logprobs, the entropies, and whether each token was the likeliest.
    """

    def run(params: Params, rows: Any, temperature: Float32[Array, ""]) -> Any:
        params, (tokens, lengths, prompt_lengths) = cast(params, dtype), rows
        batch, length = tokens.shape
        lengths = lengths.clip(0, length)
        # Without a prompt, the first token is one, since nothing comes before it to predict it.
        starts = jnp.minimum(1 if prompt_lengths is None else prompt_lengths.clip(1), lengths)
        cache = KVCache.create(params, batch, length, sparse=policy, backend=backend)
        outputs, cache = prefill_in_chunks(params, cache, tokens, starts)
        each = jnp.arange(batch)

        def step(index: Int[Array, ""], state: tuple[steps.Outputs, KVCache, Any]) -> Any:
            ((logits, _), cache, scores), positions = state, starts + index
            ended, following = positions >= lengths, tokens[each, positions]
            logprobs = jax.nn.log_softmax(logits / jnp.where(temperature == 0, 1, temperature))
            entropy = -(jnp.exp(logprobs) * logprobs).sum(axis=1)
            new = logprobs[each, following], entropy, logits.argmax(axis=1) == following
            columns = jnp.where(ended, length, positions - 1)
            scores = jax.tree.map(lambda x, y: x.at[each, columns].set(y, mode="drop"), scores, new)
            cache = dataclasses.replace(cache, overflowed=ended)  # such a row appends nothing
            return *steps.decode(params, cache, jnp.where(ended, 0, following)), scores

        scores = tuple(jnp.zeros((batch, length - 1), t) for t in ("float32", "float32", "bool"))
        return lax.fori_loop(0, (lengths - starts).max(), step, (outputs, cache, scores))[2]

    found = over_rows(run, lax.stop_gradient(params), rows, lax.stop_gradient(temperature))
    return *_without_gradient(found[:2], (params, temperature)), found[2]


@jax.custom_vjp
def _without_gradient[T](results: T, inputs: Any) -> T:
    """A gradient that would flow from the results to the inputs is an error, rather than zeros."""
    return results


def _refuse(*_: Any) -> Any:
    raise TypeError(
        "score has no gradient under a sparse policy; leave out sparse=, or put "
        "jax.lax.stop_gradient around the result"
    )


_without_gradient.defvjp(lambda results, _: (results, None), _refuse)
