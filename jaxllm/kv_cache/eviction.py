"""Moves the tokens that a policy keeps to the first slots of their sequence.

A prompt's pages may be shared, so its survivors go to fresh pages, a layer at a time. From then on
the sequence's pages are its own, and `evict_every` cuts it in place.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, Shaped

from jaxllm.kv_cache import write
from jaxllm.kv_cache.groups import GroupTable, map_groups
from jaxllm.kv_cache.pools import Pools
from jaxllm.kv_cache.sharding import over_heads
from jaxllm.models.execution import CacheGroup, ExecutionConfig
from jaxllm.sparse.inputs import HEADS, LOWEST, CachedPrompt
from jaxllm.sparse.policy import Policy
from pallas_kernels.backends import backend_without_triton
from pallas_kernels.kv_cache import gather_pages
from pallas_kernels.promotion import standard_promotion
from pallas_kernels.sparse import top_k

SLOTS_AT_ONCE = 40_000  # that a cut scores, summed over layers


class Sequences(NamedTuple):
    """Those to evict: where each one is, and where its survivors go."""

    page_table: Int[Array, "*batch width"]
    kv_lens: Int[Array, " *batch"]
    num_tokens: Int[Array, " *batch"]  # with those that earlier evictions dropped
    buffer_index: Int[Array, " *batch"]  # which of the pools' buffers holds its last queries
    new_page_table: Int[Array, "*batch new_width"]


class _Survivors(NamedTuple):
    k: Shaped[Array, "*batch kept kv_heads d"]
    v: Shaped[Array, "*batch kept kv_heads d"]
    positions: Int[Array, "*batch kv_heads kept"]


@jax.named_scope("eviction")
@standard_promotion()
def evict_layer(
    policy: Policy,
    execution: ExecutionConfig,
    budget: int,
    pools: Pools,
    layer: Int[Array, ""] | int,
    prompts: Sequences,
    new_pages: int | None = None,
) -> Pools:
    """Evicts whole prompts from one layer.

    Args:
        new_pages: The size of new pools for the survivors. By default they stay in `pools`.
    """

    def move(shard: tuple[Pools], layer: Array, prompts: Sequences) -> tuple[None, tuple[Pools]]:
        (pools,) = shard
        survivors = functools.partial(_survivors, policy, execution, budget, shard, layer[None])
        (kept,) = lax.map(survivors, prompts)
        if new_pages is not None:
            pools = pools.map_pages(lambda x: jnp.zeros_like(x, shape=(new_pages, *x.shape[1:])))
        return None, (_stored(pools, kept, prompts),)

    return over_heads(execution.parallel, move, (pools,), jnp.asarray(layer), prompts)[1][0]


@jax.named_scope("eviction")
def evict_when_full(
    policy: Policy,
    execution: ExecutionConfig,
    pools: tuple[Pools, ...],
    tables: Sequence[GroupTable],
    num_tokens: Int[Array, " batch"],
    buffer_index: Int[Array, " batch"],
) -> tuple[tuple[Int[Array, " batch"], ...], tuple[Pools, ...]]:
    """Cuts to its budget whatever holds `evict_every` slots beyond it, and returns the new lengths.

    Sequences are cut one at a time, each in as many layers of a cache group at once as memory
    allows, since a small kernel takes as long to start as to run.
    """

    def of_group(group: CacheGroup, layers: tuple[Pools, ...], table: GroupTable) -> Any:
        budget, numbers = group.budget, jnp.array(group.layers)
        if group.windowed:
            return table.kv_lens, layers
        assert budget and policy.evict_every
        at_once = max(SLOTS_AT_ONCE // (table.page_table.shape[1] * layers[0].page_size), 1)

        def cut(layers: tuple[Pools, ...], all_: Sequences, full: Bool[Array, " batch"]) -> Any:
            (rows,) = jnp.nonzero(full, size=len(full))

            def one(index: Int[Array, ""], layers: tuple[Pools, ...]) -> tuple[Pools, ...]:
                sequence = jax.tree.map(lambda field: field[rows[index]], all_)
                kept = []
                for first in range(0, len(layers), at_once):
                    some = layers[first : first + at_once], numbers[first : first + at_once]
                    kept += _survivors(policy, execution, budget, *some, sequence)
                return tuple(map(_stored, layers, kept, [sequence] * len(layers)))

            return None, lax.fori_loop(0, full.sum(), one, layers)

        full = table.kv_lens >= budget + policy.evict_every
        sequences = Sequences(*table, num_tokens, buffer_index, table.page_table)
        _, layers = over_heads(execution.parallel, cut, layers, sequences, full)
        return jnp.where(full, budget, table.kv_lens), layers

    return map_groups(of_group, execution.cache_groups, pools, tables)


def _survivors(
    policy: Policy,
    execution: ExecutionConfig,
    budget: int,
    layers: Sequence[Pools],
    numbers: Int[Array, " layers"],
    sequence: Sequences,
) -> list[_Survivors]:
    """What each KV head of each layer keeps of one sequence, in order and as it is stored.

    A sequence within the budget keeps all its tokens, and padding follows them.
    """
    length, (_, heads, page_size, _) = sequence.kv_lens, layers[0].stored_k.shape
    slots, parallel = jnp.arange(len(sequence.page_table) * page_size), execution.parallel

    def rank(held: tuple[Array, ...], layer: Array, head: Array) -> Float[Array, " n"]:
        keys, values, queries, positions = held
        prompt = CachedPrompt(keys, values, queries, length, layer, head, positions, parallel)
        # Once they are finite, the policy's scores lie below the window's and above NaN.
        scores = jnp.clip(policy.rank_tokens(prompt), LOWEST, -LOWEST)
        return jnp.where(slots < length - len(queries), scores, jnp.inf)

    each = [_held(pools, policy.window_size, sequence) for pools in layers]
    stacked = tuple(jnp.stack(arrays) for arrays in zip(*each, strict=True))
    over_kv_heads = jax.vmap(rank, (0, None, 0), axis_name=HEADS)
    head_numbers = parallel.shard_index() * heads + jnp.arange(heads)
    scores = jax.vmap(over_kv_heads, (0, 0, None))(stacked, numbers, head_numbers)
    # Otherwise XLA lays out the policy's arrays to suit the kernel, and transposes the largest.
    scores = lax.optimization_barrier(scores.ravel()).reshape(scores.shape)
    first, backend = slots[:budget], backend_without_triton(execution.backend)
    kept = top_k(scores, jnp.full(len(layers), length), len(first), backend=backend)
    kept = jnp.where(kept < 0, first, kept)
    positions = jnp.take_along_axis(stacked[-1], kept, axis=2, mode="clip")

    def read(pools: Pools, kept: Int[Array, "kv_heads kept"], positions: Array) -> _Survivors:
        where = sequence.page_table[kept.T // page_size], jnp.arange(heads), kept.T % page_size
        # If XLA fused this read into the write that follows, it would copy the whole pool.
        k, v = lax.optimization_barrier((pools.stored_k[where], pools.stored_v[where]))
        return _Survivors(k, v, positions)

    return list(map(read, layers, kept, positions))


def _held(pools: Pools, window_size: int, sequence: Sequences) -> tuple[Array, ...]:
    """The keys, values, queries and positions of a `CachedPrompt`, for each KV head."""
    assert pools.query_buffers is not None
    table, length, num_tokens, buffer, _ = sequence
    _, heads, page_size, d = pools.stored_k.shape
    slots, ring = jnp.arange(len(table) * page_size), pools.query_buffers[buffer]
    queries = ring[(num_tokens + jnp.arange(-window_size, 0)) % len(ring)]

    def real(pool: Array, which: int) -> Float[Array, "kv_heads n d"]:
        found = gather_pages(pool, table[None])[0].astype(jnp.float32)
        found *= 1 if pools.scales is None else pools.scales[which]
        return jnp.where(slots[:, None] < length, found, 0).astype(ring.dtype)

    # The tokens since the last eviction follow each other, up to the newest.
    positions = jnp.broadcast_to(slots + num_tokens - length, (heads, len(slots)))
    if pools.kept_positions is not None:
        kept = pools.kept_positions[buffer]
        was_kept = (num_tokens > length) & (slots < kept.shape[1])
        positions = jnp.where(was_kept, kept.take(slots, axis=1, mode="clip"), positions)
    groups = queries.reshape(window_size, heads, ring.shape[1] // heads, d).swapaxes(0, 1)
    return real(pools.k, 0), real(pools.v, 1), groups, positions


def _stored(pools: Pools, kept: _Survivors, sequences: Sequences) -> Pools:
    """Writes the survivors of one sequence, or of a batch, from slot 0 on."""
    slots = jnp.arange(kept.positions.shape[-1])
    pages = sequences.new_page_table[..., slots // pools.page_size]
    slot_mapping = pages * pools.page_size + slots % pools.page_size
    slot_mapping = jnp.where(slots < sequences.kv_lens[..., None], slot_mapping, -1).ravel()
    k, v = (x.reshape(-1, *x.shape[-2:]) for x in (kept.k, kept.v))
    if pools.kept_positions is not None:
        positions = pools.kept_positions.at[sequences.buffer_index, :, : len(slots)]
        pools = dataclasses.replace(pools, kept_positions=positions.set(kept.positions))
    return write.store(pools, k, v, slot_mapping)
