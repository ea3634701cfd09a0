"""What changes the model's logits before the temperature: biases, penalties and a processor."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int

from jaxllm import arguments
from jaxllm.sampling.metadata import SamplingMetadata, cond
from pallas_kernels.invariance import by_row

type Logits = Float32[Array, "rows vocab"]


class Progress(NamedTuple):
    """What a `logits_processor` knows of its sequence.

    Attributes:
        token: The latest token, which the logits follow.
        position: Its index in the text, the prompt included.
        num_generated: How many tokens have been generated so far.
    """

    token: Int[Array, "*rows"]
    position: Int[Array, "*rows"]
    num_generated: Int[Array, "*rows"]


class History(NamedTuple):
    """The texts that the rows of logits go on from.

    Attributes:
        counts: How often each token occurs in them, or with True in their generated part. It is a
            function, since only the penalties need the answer.
        processor: The caller's function of one row's logits and its `Progress`.
    """

    progress: Progress
    counts: Callable[[bool], Int[Array, "rows vocab"]]
    processor: jax.tree_util.Partial | None = None


def adjusted(logits: Logits, sampling: SamplingMetadata, history: History) -> Logits:
    """In the order of transformers and vLLM. A stage that no row asks for is skipped."""
    rows, vocab = jnp.arange(len(logits))[:, None], logits.shape[1]
    num_generated = history.progress.num_generated[:, None]

    def setting(name: str) -> Float32[Array, "rows 1"]:
        return sampling.get(name)[:, None]

    def biased(logits: Logits) -> Logits:
        count = setting("num_biases") - (num_generated > 0) * setting("num_begin_biases")
        ids = jnp.where(jnp.arange(sampling.bias_ids.shape[1]) < count, sampling.bias_ids, vocab)
        early = num_generated < setting("min_new_tokens")
        ends = jnp.where(early & (sampling.end_tokens >= 0), sampling.end_tokens, vocab)
        logits = logits.at[rows, ids].add(sampling.bias_values, mode="drop")
        return logits.at[rows, ends].set(-jnp.inf, mode="drop")

    def less_repetition(logits: Logits) -> Logits:
        factor = jnp.where(history.counts(False) > 0, setting("repetition_penalty"), 1)
        return jnp.where(logits > 0, logits / factor, logits * factor)

    def less_presence_and_frequency(logits: Logits) -> Logits:
        penalties = setting("frequency_penalty"), setting("presence_penalty")
        return by_row(_penalized, logits, history.counts(True), *penalties)

    for asked, stage in (
        (sampling.asks_for("num_biases", "min_new_tokens"), biased),
        (sampling.asks_for("repetition_penalty"), less_repetition),
        (sampling.asks_for("presence_penalty", "frequency_penalty"), less_presence_and_frequency),
    ):
        logits = cond(
            asked, functools.partial(stage, logits), functools.partial(jnp.asarray, logits)
        )
    return logits


def _penalized(logits: Logits, counts: Array, frequency: Array, presence: Array) -> Logits:
    return logits - counts * frequency - (counts > 0) * presence


def processed(logits: Logits, history: History) -> Logits:
    if history.processor is None:
        return logits
    found = jax.vmap(history.processor)(logits, history.progress)
    if (shape := getattr(found, "shape", (None,))[1:]) != logits.shape[1:]:
        raise ValueError(f"logits_processor must return {logits.shape[1]} logits, not {shape}")
    return jnp.minimum(found.astype(jnp.float32), 1e30)  # so that infinity forces a token


def checked_processor(processor: Any) -> jax.tree_util.Partial | None:
    """As a pytree, so that the arrays that a `Partial` holds can change without compiling."""
    if processor is None or isinstance(processor, jax.tree_util.Partial):
        return processor
    if not callable(processor):
        raise arguments.WrongType(
            f"logits_processor must be a function, not {arguments.brief(processor)}"
        )
    return jax.tree_util.Partial(processor)


def token_counts(
    tokens: Int[Array, "rows width"], counted: Bool[Array, "rows width"], vocab_size: int
) -> Int[Array, "rows vocab"]:
    """How often each row has each token, where `counted` is set."""
    rows = jnp.arange(len(tokens))[:, None]
    none = jnp.zeros((len(tokens), vocab_size), jnp.int32)
    return none.at[rows, jnp.where(counted, tokens, vocab_size)].add(1, mode="drop")
