"""The logprobs that generation under a sparse policy gives to a known text."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float32

from jaxllm.core.rollout_loop import Ending, Plan, Prompts, SamplerSettings, run_samples
from jaxllm.core.state import Model
from jaxllm.core.wants import Wants
from jaxllm.models.params import Params, cast
from jaxllm.models.sharding import over_rows
from jaxllm.programs.program import Program
from jaxllm.sparse.policy import Policy
from pallas_kernels.backends import Backend


@Program
def sparse_score(
    params: Params,
    rows: Any,
    temperature: Float32[Array, ""],
    *,
    policy: Policy,
    dtype: np.dtype | None,
    backend: Backend,
) -> tuple[Array, ...]:
    """A rollout that is given each token after the prompt, in place of drawing it.

    Returns the logprobs, the entropies, and whether each token was the likeliest.
    """

    def run(params: Params, rows: Any, temperature: Float32[Array, ""]) -> Any:
        tokens, lengths, prompt_lengths = rows
        (batch, width), lengths = tokens.shape, lengths.clip(0, tokens.shape[1])
        # Without a prompt, the first token is one, since nothing comes before it to predict it.
        starts = jnp.ones_like(lengths) if prompt_lengths is None else prompt_lengths.clip(1)
        starts, seeds = jnp.where(starts < lengths, starts, 0), jnp.zeros((batch, 2), jnp.uint32)
        wants = Wants(top_logprobs=1, teacher_forcing=True)
        _, generated = run_samples(
            Plan(max(width - 1, 1), wants, sparse=policy, backend=backend),
            Model(cast(params, dtype)),
            Prompts(tokens, starts, lengths, starts, seeds),
            1 if prompt_lengths is None else width,
            SamplerSettings({"temperature": temperature}, {}),
        )
        (logprobs, entropy, top), ending = generated.scores, Ending(*generated.endings)
        assert top is not None and entropy is not None
        columns = jnp.arange(1, width) - starts[:, None]
        wanted = (columns >= 0) & (columns < jnp.where(starts > 0, lengths - starts, 0)[:, None])
        logprobs, entropy, likeliest = (
            jnp.take_along_axis(x, columns.clip(0), axis=1)
            for x in (logprobs, entropy, top.tokens[..., 0])
        )
        lost = (ending.failed[:, None] > 0) & (columns >= ending.length[:, None])
        numbers = (jnp.where(wanted, jnp.where(lost, jnp.nan, x), 0) for x in (logprobs, entropy))
        return *numbers, wanted & ~lost & (likeliest == tokens[:, 1:])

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
