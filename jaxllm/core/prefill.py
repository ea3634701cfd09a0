"""Appends padded rows of tokens to a `KVCache`. It is pure, so it runs inside `jit` and `scan`."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxllm import inputs
from jaxllm.core import eviction
from jaxllm.core.checks import check_model, check_room, with_overflow
from jaxllm.core.outputs import Outputs, Result, ResultWithHidden, result, run_for_outputs
from jaxllm.inputs import integers, padded_rows, positions_of
from jaxllm.kv_cache.batch import Batch
from jaxllm.kv_cache.cache import KVCache, advanced, longest_step
from jaxllm.models.params import Params
from pallas_kernels.promotion import standard_promotion


class _Options(TypedDict, total=False):
    positions: Any
    final: bool
    total_lengths: Any
    inputs_embeds: Any


@overload
def prefill(
    params: Params,
    cache: KVCache,
    tokens: Any,
    lengths: Any,
    *,
    hidden_layers: tuple[()] = (),
    **options: Unpack[_Options],
) -> Result: ...
@overload
def prefill(
    params: Params,
    cache: KVCache,
    tokens: Any,
    lengths: Any,
    *,
    hidden_layers: Sequence[int],
    **options: Unpack[_Options],
) -> ResultWithHidden: ...
@standard_promotion()
def prefill(
    params: Params,
    cache: KVCache,
    tokens: Int[Array | np.ndarray, "batch length"] | None,
    lengths: Int[Array | np.ndarray, " batch"],
    *,
    positions: Int[Array | np.ndarray, "batch length"] | None = None,
    final: bool = True,
    total_lengths: Int[Array | np.ndarray, " batch"] | None = None,
    inputs_embeds: Float[Array, "batch length hidden"] | None = None,
    hidden_layers: Sequence[int] = (),
) -> Result | ResultWithHidden:
    """Appends `tokens[b, :lengths[b]]` to each row. Returns the logits after them, and the cache.

    A row of length 0 appends nothing, and its logits are zeros.

    Args:
        positions: Each token's position for RoPE, if they do not go on from `cache.positions`.
            Later steps count on from a row's last one.
        final: False for a chunk that is not the last of its prompt. With a policy that evicts,
            the first final chunk does so, and the cache's arrays change their shapes. Under
            `evict_every`, a later final chunk evicts again and keeps the shapes.
        total_lengths: The whole prompts' lengths. With `dynamic` or `longrope` RoPE, every
            chunk that is not final needs them.
        inputs_embeds: The first layer's input, in place of `tokens`.
        hidden_layers: Indices into the hidden states of `forward`. Those come as a third result.
    """
    check_model(params, cache)
    config, given = params.config, None
    if inputs_embeds is not None:
        if cache._prompts is not None:
            raise ValueError(
                "this policy repeats the prompt's tokens, so it takes no inputs_embeds"
            )
        given = inputs.embeddings(tokens, inputs_embeds, config.hidden_size, cache.batch_size)
        tokens = np.zeros(given.shape[:2], np.int32)
    tokens, lengths = padded_rows(tokens, lengths, config.vocab_size, cache.batch_size)
    layers = inputs.hidden_layers(hidden_layers, config.num_hidden_layers)
    positions = positions_of(tokens, positions, lengths)
    if cache.evicts_again:
        cache = eviction.grow(cache, tokens.shape[1])
    check_room(cache, lengths)
    if total_lengths is not None:
        total_lengths = integers("total_lengths", total_lengths, batch=cache.batch_size)
    elif params.config.rope.follows_length and not final:
        raise ValueError(
            f"{params.config.rope.rope_type} RoPE depends on the whole prompt's length: "
            "pass total_lengths with final=False"
        )
    rows = tokens if given is None else given, lengths, positions, total_lengths
    outputs, cache = _prefill_in_passes(params, cache, *rows, layers)
    if final and cache.evicts_again:
        cache = eviction.evict_and_shrink(cache)
    elif final and cache.awaits_eviction:
        cache = eviction.evict(cache, params=params)
    return result(outputs, cache)


@jax.jit(static_argnames="layers")
def _prefill_in_passes(
    params: Params,
    cache: KVCache,
    tokens: Int[Array, "batch length"],
    lengths: Int[Array, " batch"],
    positions: Int[Array, "batch length"] | None,
    total_lengths: Int[Array, " batch"] | None,
    layers: tuple[int, ...],
) -> tuple[Outputs, KVCache]:
    """Each pass takes no more columns than the cache allows."""
    given = tokens, lengths, positions, total_lengths
    tokens, lengths, positions, total_lengths = cache.spec.parallel.place(given)
    batch, length = tokens.shape[:2]
    cache = with_overflow(eviction.with_prompts(cache, tokens), lengths.clip(0, length))
    lengths = jnp.where(cache.overflowed, 0, lengths.clip(0, length))
    if total_lengths is None:
        total_lengths = _after(cache, lengths, positions).positions
    passes = -(-length // (longest_step(cache) or length))
    if passes == 1:
        return _prefill(params, cache, tokens, lengths, positions, total_lengths, layers)
    width = -(-length // passes)

    def one_pass(index: Int[Array, ""], state: tuple[Outputs, KVCache]) -> tuple[Outputs, KVCache]:
        before, cache = state
        columns, left = index * width + jnp.arange(width), (lengths - index * width).clip(0, width)
        own = jax.tree.map(lambda x: x.take(columns, axis=1, mode="clip"), (tokens, positions))
        new, cache = _prefill(params, cache, own[0], left, own[1], total_lengths, layers)
        hidden = jax.tree.map(
            lambda x, y: x.at[:, columns].set(y, mode="drop"), before.hidden, new.hidden
        )
        return Outputs(jnp.where(left[:, None] > 0, new.logits, before.logits), hidden), cache

    hidden = (jnp.zeros((batch, length, params.config.hidden_size), params.dtype),) * len(layers)
    none = Outputs(jnp.zeros((batch, params.config.vocab_size), jnp.float32), hidden)
    return lax.fori_loop(0, -(-lengths.max() // width), one_pass, (none, cache))


def _prefill(
    params: Params,
    cache: KVCache,
    tokens: Int[Array, "batch length"],
    lengths: Int[Array, " batch"],
    positions: Int[Array, "batch length"] | None,
    total_lengths: Int[Array, " batch"],
    layers: tuple[int, ...],
) -> tuple[Outputs, KVCache]:
    size, columns = len(tokens) * tokens.shape[1], jnp.arange(tokens.shape[1])
    batch = Batch.prefill(cache.sequences(), lengths, size, lambda *at: tokens[at], total_lengths)
    if positions is not None:
        given = positions[batch.owners, batch.counting_back_from(lengths)]
        batch = dataclasses.replace(batch, positions=given)

    def padded(hidden: Float[Array, "tokens hidden"]) -> Float[Array, "batch length hidden"]:
        real = (columns < lengths[:, None])[..., None]
        return jnp.where(real, hidden[batch.q_starts[:-1, None] + columns], 0)

    (logits, hidden), cache = run_for_outputs(params, cache, batch, lengths > 0, layers)
    return Outputs(logits, tuple(map(padded, hidden))), _after(cache, lengths, positions)


def _after(
    cache: KVCache, lengths: Int[Array, " batch"], positions: Int[Array, "batch length"] | None
) -> KVCache:
    """Counts the new tokens. Each row that took any goes on from the position of its last."""
    cache = advanced(cache, lengths)
    if positions is None:
        return cache
    last = positions[jnp.arange(len(lengths)), lengths - 1]
    jump = jnp.where(lengths > 0, last + 1 - cache.positions, 0)
    return dataclasses.replace(
        cache, positions=cache.positions + jump, _skipped=cache._skipped + jump
    )
