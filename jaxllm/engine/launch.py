"""What the host launches on the device: several steps that only decode, or one step in two halves.

A step that reads prompts runs in halves, so that all its sizes share one compiled sampler. So does
a step with a constrained request. Its mask depends on its last token, which the host learns only
while the model runs.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int

from jaxllm.core.state import Model, State
from jaxllm.core.step import (
    Chunks,
    Counts,
    ModelOutput,
    StepOutput,
    execute_model,
    sample_tokens,
    step,
)
from jaxllm.core.wants import Wants
from jaxllm.engine.buckets import Bucket
from jaxllm.engine.limits import MAX_STEPS, Limits
from jaxllm.engine.request import Request
from jaxllm.engine.state_group import Snapshots
from jaxllm.kv_cache.paged_cache import Caches
from jaxllm.layers.logprobs import Scores
from jaxllm.sampling.sampler import Drawn
from pallas_kernels.promotion import standard_promotion

type Rows = Int[Array | np.ndarray, " rows"]  # each request's, in the device's state


class Inputs(NamedTuple):
    rows: Rows
    chunks: Chunks | None = None  # of a step that reads prompts
    num_steps: Int[Array | np.ndarray, ""] | None = None  # the most, for `decode_steps`


class DeviceOutput(NamedTuple):
    """What each request has gained."""

    drawn: Drawn  # [rows, most]
    counts: Int[Array, "6 rows"]  # the sums of the `Counts`; each array costs the host time
    prompt_scores: Scores | None = None


def inputs_of(
    bucket: Bucket, limits: Limits, work: dict[Request, int], num_steps: int, snapshots: Snapshots
) -> Inputs:
    """`work` has each request's number of tokens."""
    rows = padded([request.row for request in work], bucket.rows, fill=limits.max_batch_size)
    if bucket.tokens:
        counts = padded(list(work.values()), bucket.rows)
        taken = None
        if limits.recurrent and limits.prefix_cache:
            each = [snapshots.get(request, (-1, 0)) for request in work]
            taken = np.array(each + [(-1, 0)] * (bucket.rows - len(each)), np.int32).T
        return Inputs(rows, Chunks(counts, bucket.tokens, with_decodes=True, snapshots=taken))
    return Inputs(rows, num_steps=None if bucket.in_halves else np.array(num_steps, np.int32))


def no_inputs(bucket: Bucket, limits: Limits) -> Inputs:
    return inputs_of(bucket, limits, {}, 1, {})


def padded(values: Sequence[Any], size: int, fill: int = 0) -> Int[np.ndarray, " size"]:
    return np.array([*values, *[fill] * (size - len(values))], np.int32)


@standard_promotion()
def decode_steps(
    model: Model, caches: Caches, held: State, inputs: Inputs, *, wants: Wants
) -> tuple[Caches, State, DeviceOutput]:
    def one_step(state: State) -> tuple[State, DeviceOutput]:
        state, output = step(model, state, wants)
        return state, _for_the_host(output)

    state, output = _several_steps(one_step, _taken(caches, held, inputs.rows), inputs.num_steps)
    return state.caches, _put_back(held, inputs.rows, state), output


@standard_promotion()
def model_half(
    model: Model, caches: Caches, held: State, inputs: Inputs, *, wants: Wants
) -> tuple[Caches, tuple[ModelOutput, Scores | None]]:
    """The prompts' scores come apart, since their shape is the only one that follows the tokens."""
    state, outputs = execute_model(model, _taken(caches, held, inputs.rows), inputs.chunks, wants)
    return state.caches, (dataclasses.replace(outputs, prompt_scores=None), outputs.prompt_scores)


@standard_promotion()
def sampler_half(
    logits_processor: jax.tree_util.Partial | None,
    caches: Caches,
    held: State,
    rows: Rows,
    outputs: ModelOutput,
    masks: Int[Array | np.ndarray, "rows words"] | None,
    *,
    top_logprobs: int,
) -> tuple[Caches, State, DeviceOutput]:
    state, wants = _taken(caches, held, rows), Wants(top_logprobs)
    state, output = sample_tokens(state, outputs, wants, logits_processor, masks)
    return state.caches, _put_back(held, rows, state), _for_the_host(output)


def _taken(caches: Caches, held: State, rows: Rows) -> State:
    return State(caches, held.tokens, held.requests.take(rows))


def _put_back(held: State, rows: Rows, state: State) -> State:
    changed = {
        name: getattr(held.requests, name).at[rows].set(getattr(state.requests, name))
        for name in ("length", "max_length", "num_computed", "num_evicted")
    }
    return State((), state.tokens, held.requests._replace(**changed))


def _for_the_host(output: StepOutput) -> DeviceOutput:
    return DeviceOutput(output.drawn, jnp.stack(output.counts, dtype=jnp.int32))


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
    nothing = DeviceOutput(jax.tree.map(room, like.drawn), jnp.zeros_like(like.counts))
    return lax.while_loop(goes_on, add_step, (jnp.int32(0), state, nothing))[1:]


def _appended(before: DeviceOutput, new: DeviceOutput) -> DeviceOutput:
    """It gathers, since scatters share no kernel. What follows a row's tokens means nothing."""

    def append(whole: Array, part: Array) -> Array:
        level = jnp.arange(whole.shape[1]) - Counts(*before.counts).tokens[:, None]
        level = level.reshape(level.shape + (1,) * (part.ndim - 2))
        return jnp.where(level >= 0, jnp.take_along_axis(part, level, axis=1, mode="clip"), whole)

    drawn = jax.tree.map(append, before.drawn, new.drawn)
    return DeviceOutput(drawn, before.counts + new.counts)
