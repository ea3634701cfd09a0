"""The step functions. They are pure, so they run inside `jit` and `scan`."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Float32, Int

from jaxllm import inputs
from jaxllm.core import eviction
from jaxllm.inputs import check_tokens, concrete, integers, padded_rows, positions_of
from jaxllm.kv_cache.batch import Batch, NextSlots, SparseStep
from jaxllm.kv_cache.cache import (
    KVCache,
    advanced,
    check_cache,
    evicts_again,
    execution_of,
    longest_step,
    max_slots,
    tables_of,
)
from jaxllm.kv_cache.paged_model import run_batch
from jaxllm.models.lm_head import LMHead
from jaxllm.models.params import Params, check_params
from jaxllm.models.shards import tensor_parallel
from pallas_kernels.kv_cache import sequence_of_rows
from pallas_kernels.promotion import standard_promotion


class Outputs(NamedTuple):
    logits: Float32[Array, "*rows vocab"]
    hidden: tuple[Float[Array, "*tokens hidden"], ...]  # of the layers that were asked for

    def beside(self, cache: KVCache) -> Any:
        """What the public steps return."""
        return (self.logits, cache, self.hidden) if self.hidden else (self.logits, cache)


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
) -> Any:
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
        given = inputs.embeddings(tokens, inputs_embeds, config.hidden_size, cache.batch_size)
        tokens = np.zeros(given.shape[:2], np.int32)
    tokens, lengths = padded_rows(tokens, lengths, config.vocab_size, cache.batch_size)
    layers = inputs.hidden_layers(hidden_layers, config.num_hidden_layers)
    positions = positions_of(tokens, positions, lengths)
    if evicts_again(cache):
        cache = eviction.before_a_turn(cache, tokens.shape[1])
    _check_room(cache, lengths)
    if total_lengths is not None:
        total_lengths = integers("total_lengths", total_lengths, batch=cache.batch_size)
    elif params.config.rope.follows_length and not final:
        raise ValueError(
            f"{params.config.rope.rope_type} RoPE depends on the whole prompt's length: "
            "pass total_lengths with final=False"
        )
    rows = tokens if given is None else given, lengths, positions, total_lengths
    outputs, cache = prefill_in_passes(params, cache, *rows, layers)
    if final and evicts_again(cache):
        return outputs.beside(eviction.after_a_turn(cache))
    return outputs.beside(eviction.evict(cache) if final and cache.awaits_eviction else cache)


@standard_promotion()
def decode_step(
    params: Params,
    cache: KVCache,
    tokens: Int[Array | np.ndarray, " batch"],
    *,
    hidden_layers: Sequence[int] = (),
) -> Any:
    """Appends one token to each sequence, and returns what `prefill` does."""
    check_model(params, cache)
    tokens = integers("tokens", tokens, batch=cache.batch_size)
    check_tokens(tokens, params.config.vocab_size)
    check_decodable(cache, 1)
    layers = inputs.hidden_layers(hidden_layers, params.config.num_hidden_layers)
    return Outputs.beside(*decode(params, cache, tokens, layers))


@jax.jit(static_argnames="layers")
def decode(
    params: Params, cache: KVCache, tokens: Int[Array, " batch"], layers: tuple[int, ...] = ()
) -> tuple[Outputs, KVCache]:
    """`decode_step` without its checks."""
    outputs, cache = append(params, cache, tokens[:, None], None, layers)
    return jax.tree.map(lambda x: x[:, 0], outputs), eviction.evict_when_full(cache)


@jax.jit(static_argnames=("layers", "widest"))
def prefill_in_passes(
    params: Params,
    cache: KVCache,
    tokens: Int[Array, "batch length"],
    lengths: Int[Array, " batch"],
    positions: Int[Array, "batch length"] | None,
    total_lengths: Int[Array, " batch"] | None,
    layers: tuple[int, ...],
    widest: int | None = None,
) -> tuple[Outputs, KVCache]:
    """Each pass takes no more columns than `widest`, and than the cache allows. Evicts nothing."""
    given = tokens, lengths, positions, total_lengths
    tokens, lengths, positions, total_lengths = tensor_parallel(params).place(given)
    batch, length = tokens.shape[:2]
    lengths = jnp.clip(lengths, 0, length)
    passes = -(-length // min(widest or length, longest_step(cache) or length))
    if passes == 1:
        return _prefill(params, cache, tokens, lengths, positions, total_lengths, layers)
    width, (lengths, after) = -(-length // passes), _extend(cache, lengths)
    after = after if positions is None else _after_positions(after, positions, lengths)
    totals = after.positions if total_lengths is None else total_lengths

    def one_pass(index: Int[Array, ""], state: tuple[Outputs, KVCache]) -> tuple[Outputs, KVCache]:
        columns, left = index * width + jnp.arange(width), (lengths - index * width).clip(0, width)
        own = jax.tree.map(lambda x: x.take(columns, axis=1, mode="clip"), (tokens, positions))
        before, (new, cache) = (
            state[0],
            _prefill(params, state[1], own[0], left, own[1], totals, layers),
        )
        hidden = jax.tree.map(
            lambda x, y: x.at[:, columns].set(y, mode="drop"), before.hidden, new.hidden
        )
        return Outputs(jnp.where(left[:, None] > 0, new.logits, before.logits), hidden), cache

    cache = dataclasses.replace(cache, overflowed=after.overflowed)
    hidden = (jnp.zeros((batch, length, params.config.hidden_size), params.dtype),) * len(layers)
    none = Outputs(jnp.zeros((batch, params.config.vocab_size), jnp.float32), hidden)
    return lax.fori_loop(0, -(-lengths.max() // width), one_pass, (none, cache))


def _prefill(
    params: Params,
    cache: KVCache,
    tokens: Int[Array, "batch length"],
    lengths: Int[Array, " batch"],
    positions: Int[Array, "batch length"] | None,
    total_lengths: Int[Array, " batch"] | None,
    layers: tuple[int, ...],
) -> tuple[Outputs, KVCache]:
    lengths, cache = _extend(cache, lengths)
    if positions is not None:
        cache = _after_positions(cache, positions, lengths)
    q_starts = jnp.pad(jnp.cumsum(lengths, dtype=jnp.int32), (1, 0))
    rows, columns = jnp.arange(len(tokens) * tokens.shape[1]), jnp.arange(tokens.shape[1])
    sequences = sequence_of_rows(q_starts, len(rows))

    def packed(values: Array) -> Array:
        real = (rows < q_starts[-1]).reshape(-1, *[1] * (values.ndim - 2))
        return jnp.where(real, values[sequences, rows - q_starts[sequences]], 0)

    def padded(hidden: Float[Array, "tokens hidden"]) -> Float[Array, "batch length hidden"]:
        real = (columns < lengths[:, None])[..., None]
        return jnp.where(real, hidden[q_starts[:-1, None] + columns], 0)

    batch = Batch(
        tokens=packed(tokens),
        q_starts=q_starts,
        kv_lens=cache.kv_lens,
        next_positions=cache.positions,
        prompt_lens=cache.positions if total_lengths is None else total_lengths,
        page_table=cache.page_table,
        decode_only=False,
        sparse=_sparse(cache),
        given_positions=None if positions is None else packed(positions),
    )
    outputs, cache = _run(params, cache, batch.for_groups(tables_of(cache)), lengths, layers)
    return outputs._replace(hidden=tuple(map(padded, outputs.hidden))), cache


@jax.jit(static_argnames="layers")
def append(
    params: Params,
    cache: KVCache,
    tokens: Int[Array, "batch nodes"],
    parents: Int[Array, " nodes"] | None,
    layers: tuple[int, ...],
) -> tuple[Outputs, KVCache]:
    """Decodes the same number of tokens in every sequence, and evicts nothing."""
    nodes = tensor_parallel(params).place(tokens)
    lengths, extended = _extend(cache, jnp.full(len(nodes), nodes.shape[1], jnp.int32))
    sparse = _sparse(cache, decodes=jnp.int32(len(nodes)))
    next_slots = NextSlots(cache.positions, tables_of(cache), lengths > 0, sparse)
    batches = next_slots.batches(nodes, parents)
    outputs, cache = _run(params, extended, batches, lengths.repeat(nodes.shape[1]), layers)
    return jax.tree.map(lambda x: x.reshape(*tokens.shape, -1), outputs), cache


def _sparse(cache: KVCache, decodes: Int[Array, ""] | None = None) -> SparseStep | None:
    if cache.sparse is None:
        return None
    rows = jnp.arange(cache.batch_size)
    return SparseStep(cache.sparse, decodes, buffer_index=rows, skipped=cache._skipped)


def _after_positions(
    cache: KVCache, positions: Int[Array, "batch length"], lengths: Int[Array, " batch"]
) -> KVCache:
    """Each row that took tokens goes on from the position of its last."""
    last = positions[jnp.arange(len(lengths)), lengths - 1]
    jump = jnp.where(lengths > 0, last + 1 - cache.positions, 0)
    return dataclasses.replace(
        cache, positions=cache.positions + jump, _skipped=cache._skipped + jump
    )


def _extend(cache: KVCache, lengths: Int[Array, " batch"]) -> tuple[Int[Array, " batch"], KVCache]:
    """Advances the counts. A row without room takes no token and is flagged instead."""
    overflowed = cache.overflowed | (cache.positions - cache._skipped + lengths > cache.max_len)
    for table, slots in zip(tables_of(cache), max_slots(cache), strict=True):
        overflowed |= table.kv_lens + lengths > slots
    if cache.branch:
        overflowed |= cache.kv_lens + lengths > cache.branch.starts + cache.branch.room
    lengths = jnp.where(overflowed, 0, lengths)
    return lengths, advanced(cache, lengths, overflowed=overflowed)


def _run(
    params: Params,
    cache: KVCache,
    batches: Sequence[Batch],
    lengths: Int[Array, " batch"],
    layers: tuple[int, ...],
) -> tuple[Outputs, KVCache]:
    def read(head: LMHead, lengths: Int[Array, " batch"]) -> Outputs:
        logits = jnp.where(lengths[:, None] > 0, head.logits(), 0)
        return Outputs(logits, tuple(head.hidden[layer] for layer in layers))

    outputs, pools = run_batch(params, cache.pools, batches, execution_of(cache), read, lengths)
    return outputs, dataclasses.replace(cache, pools=pools)


def check_model(params: Params, cache: KVCache) -> None:
    check_params(params)
    check_cache(cache)
    config, (_, heads, _, d) = params.config, cache.pools[0].stored_k.shape
    wanted = (config.num_hidden_layers, *config.cached_shape[:2])
    if (found := (len(cache.pools), heads, d)) != wanted:
        raise ValueError(
            f"the cache was made for another model: its layers, KV heads and head size are "
            f"{found}, and this model's are {wanted}"
        )
    if cache._windowed and cache._windowed != config.windowed_layers:
        raise ValueError("the cache was made for a model with a sliding window in other layers")
    if (mesh := execution_of(cache).parallel.mesh) != params.mesh:
        raise ValueError(f"the cache was made for the mesh {mesh}, and params has {params.mesh}")


def check_decodable(cache: KVCache, count: int) -> None:
    if cache.awaits_eviction:
        raise ValueError(
            "the cache's policy evicts when the prompt is complete, and it is not yet: "
            "call prefill with final=True first"
        )
    _check_room(cache, count)


def _check_room(cache: KVCache, lengths: Int[Array, " batch"] | int) -> None:
    if cache.branch and concrete(cache.kv_lens, cache.branch.starts, lengths):
        gains = np.asarray(cache.kv_lens) + np.asarray(lengths) - np.asarray(cache.branch.starts)
        if gains.max() > cache.branch.room:
            raise ValueError(
                f"sequence {gains.argmax()} would gain {gains.max()} tokens after its fork, which "
                f"gave it room for {cache.branch.room}; fork with a larger max_new_tokens"
            )
    if concrete(cache.positions, cache._skipped, lengths):
        ends = np.asarray(cache.positions) - np.asarray(cache._skipped) + np.asarray(lengths)
        if ends.max() > cache.max_len:
            raise ValueError(
                f"sequence {ends.argmax()} would reach {ends.max()} tokens, but the cache holds "
                f"{cache.max_len}; create it with a larger max_len"
            )
    for (_, kv_lens), most in zip(tables_of(cache), max_slots(cache), strict=True):
        if concrete(kv_lens, lengths) and (slots := np.add(kv_lens, lengths)).max() > most:
            room = "max_prompt_len" if cache.awaits_eviction else "max_len - max_prompt_len"
            room = "max_drafts" if evicts_again(cache) else room
            raise ValueError(
                f"sequence {slots.argmax()} would need {slots.max()} slots, but the cache has "
                f"{most}; create it with a larger {room}"
            )
