"""One call from the host to the device: a step that reads prompts, or several that only decode.

A constrained request's mask depends on its last token, which the host learns only while the model
runs. So such a step takes two calls: the first returns the logits, and the second takes them back
with the masks.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxllm.core.state import Model, State
from jaxllm.core.step import Chunks, Counts, ModelOutput, execute_model, sample_tokens
from jaxllm.engine.buckets import Bucket
from jaxllm.engine.limits import MAX_STEPS
from jaxllm.kv_cache.paged_cache import Caches
from jaxllm.layers.lm_head import Scores
from jaxllm.sampling.sampler import Drawn
from pallas_kernels.promotion import standard_promotion


class Inputs(NamedTuple):
    rows: Int[Array | np.ndarray, " rows"]  # each request's, in the device's state
    num_tokens: Int[Array, " rows"] | None  # in a step that reads prompts, how many each computes
    num_steps: Int[Array | np.ndarray, ""] | None  # otherwise, the most steps to run
    outputs: ModelOutput | None = None  # for the second call
    masks: Int[Array | np.ndarray, "rows words"] | None = None


class DeviceOutput(NamedTuple):
    """What each request has gained."""

    drawn: Drawn  # [rows, most]
    counts: Int[Array, "6 rows"]  # the sums of the `Counts`; each array costs the host time
    prompt_scores: Scores | None


@standard_promotion()
def launch(
    model: Model, caches: Caches, held: State, inputs: Inputs, *, bucket: Bucket
) -> tuple[Caches, State | None, DeviceOutput | ModelOutput]:
    chunks = None
    if bucket.tokens and inputs.num_tokens is not None:  # drafts are verified apart from prompts
        chunks = Chunks(inputs.num_tokens, bucket.tokens, with_decodes=model.drafter is None)

    def first_half(state: State) -> tuple[State, ModelOutput]:
        return execute_model(model, state, chunks, bucket.wants)

    def one_step(state: State) -> tuple[State, DeviceOutput]:
        state, outputs = (state, inputs.outputs) if inputs.outputs else first_half(state)
        state, new = sample_tokens(
            state, outputs, bucket.wants, model.logits_processor, inputs.masks
        )
        counts = jnp.stack(new.counts, dtype=jnp.int32)
        return state, DeviceOutput(new.drawn, counts, outputs.prompt_scores)

    state = State(caches, held.tokens, held.requests.take(inputs.rows))
    if bucket.half == "model":
        state, outputs = first_half(state)
        return state.caches, None, outputs
    if chunks or bucket.half:
        state, output = one_step(state)
    else:
        state, output = _several_steps(one_step, state, inputs.num_steps)
    changed = {
        name: getattr(held.requests, name).at[inputs.rows].set(getattr(state.requests, name))
        for name in ("length", "max_length", "num_computed", "num_evicted")
    }
    return state.caches, State((), state.tokens, held.requests._replace(**changed)), output


def _several_steps(
    one_step: Callable[[State], tuple[State, DeviceOutput]], state: State, num_steps: Any
) -> tuple[State, DeviceOutput]:
    type Carry = tuple[Int[Array, ""], State, DeviceOutput]

    def goes_on(carry: Carry) -> Bool[Array, ""]:
        steps, state, _ = carry  # the host has counted the first step already
        return (steps == 0) | ((steps < num_steps) & state.requests.live.any())

    def add_step(carry: Carry) -> Carry:
        (steps, _, before), (state, new) = carry, one_step(carry[1])
        return steps + 1, state, _appended(before, new)

    def room(like: jax.ShapeDtypeStruct) -> Array:
        return jnp.zeros((like.shape[0], MAX_STEPS * like.shape[1], *like.shape[2:]), like.dtype)

    one_step = jax.jit(one_step)  # so that the loop does not trace it again
    like = jax.eval_shape(one_step, state)[1]
    nothing = DeviceOutput(jax.tree.map(room, like.drawn), jnp.zeros_like(like.counts), None)
    return lax.while_loop(goes_on, add_step, (jnp.int32(0), state, nothing))[1:]


def _appended(before: DeviceOutput, new: DeviceOutput) -> DeviceOutput:
    """It gathers, since scatters share no kernel. What follows a row's tokens means nothing."""

    def append(whole: Array, part: Array) -> Array:
        level = jnp.arange(whole.shape[1]) - Counts(*before.counts).tokens[:, None]
        level = level.reshape(level.shape + (1,) * (part.ndim - 2))
        return jnp.where(level >= 0, jnp.take_along_axis(part, level, axis=1, mode="clip"), whole)

    drawn = jax.tree.map(append, before.drawn, new.drawn)
    return DeviceOutput(drawn, before.counts + new.counts, None)
