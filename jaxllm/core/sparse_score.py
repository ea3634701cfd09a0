"""The logprobs that generation under a sparse policy gives to a known text."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float32

from jaxllm.core.extra_results import ExtraResults
from jaxllm.core.rollout_loop import Ending, Plan, Prompts, SamplerSettings, run_samples
from jaxllm.core.state import Model
from jaxllm.core.wants import Wants
from jaxllm.models.params import Params, cast
from jaxllm.models.sharding import over_rows
from jaxllm.programs.program import Program
from jaxllm.sparse.policy import Policy, PolicyArrays
from pallas_kernels.backends import Backend


@Program
def sparse_score(
    params: Params,
    rows: Any,
    temperature: Float32[Array, ""],
    policy_arrays: PolicyArrays,
    *,
    extras: ExtraResults,
    policy: Policy,
    dtype: np.dtype | None,
    backend: Backend,
) -> tuple[Array, ...]:
    """A rollout that is given each token after the prompt, in place of drawing it."""

    def run(params: Params, rows: Any, temperature: Float32[Array, ""], arrays: Any) -> Any:
        tokens, lengths, prompt_lengths = rows
        (batch, width), lengths = tokens.shape, lengths.clip(0, tokens.shape[1])
        # Without a prompt, the first token is one, since nothing comes before it to predict it.
        starts = jnp.ones_like(lengths) if prompt_lengths is None else prompt_lengths.clip(1)
        starts, seeds = jnp.where(starts < lengths, starts, 0), jnp.zeros((batch, 2), jnp.uint32)
        forced = Wants(top_logprobs=extras.top, teacher_forcing=True)
        _, generated = run_samples(
            Plan(max(width - 1, 1), forced, sparse=policy, backend=backend),
            Model(cast(params, dtype), policy_arrays=arrays),
            Prompts(tokens, starts, lengths, starts, seeds),
            1 if prompt_lengths is None else width,
            SamplerSettings({"temperature": temperature}, {}),
        )
        ending, columns = Ending(*generated.endings), jnp.arange(1, width) - starts[:, None]
        wanted = (columns >= 0) & (columns < jnp.where(starts > 0, lengths - starts, 0)[:, None])
        lost = (ending.failed[:, None] > 0) & (columns >= ending.length[:, None])

        def masked(x: Array) -> Array:
            known, failed = (jnp.expand_dims(y, range(2, x.ndim)) for y in (wanted, lost))
            nothing = x.dtype.type(jnp.nan if x.dtype == jnp.float32 else 0)
            return jnp.where(known, jnp.where(failed, nothing, x), x.dtype.type(0))

        where = jnp.arange(batch)[:, None], columns.clip(0)
        scores = jax.tree.map(lambda x: x[where], generated.scores)
        return jax.tree.map(masked, extras.results(scores, tokens[:, 1:]))

    inputs = params, temperature, policy_arrays
    params, *others = lax.stop_gradient(inputs)
    return _without_gradient(over_rows(run, params, rows, *others), inputs)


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
