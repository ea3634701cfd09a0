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
from jaxllm.parallel.tensor_parallel import TensorParallel
from jaxllm.sparse.inputs import HEADS, LOWEST, CachedPrompt
from jaxllm.sparse.policy import Policy
from pallas_kernels.backends import Backend
from pallas_kernels.kv_cache import gather_pages, write_pages
from pallas_kernels.promotion import standard_promotion

SLOTS_AT_ONCE = 40_000  # that a cut scores, summed over layers


class Sequences(NamedTuple):
    """Those to evict: where each one is, and where its survivors go."""

    page_table: Int[Array, "*batch width"]
    kv_lens: Int[Array, " *batch"]
    num_tokens: Int[Array, " *batch"]  # with those that earlier evictions dropped
    buffer_index: Int[Array, " *batch"]  # which of the pools' buffers holds its last queries
    new_page_table: Int[Array, "*batch new_width"]


class _Survivors(NamedTuple):
    k: Shaped[Array, "*batch pages kv_heads page_size d"]
    v: Shaped[Array, "*batch pages kv_heads page_size d"]
    positions: Int[Array, "*batch kv_heads budget"]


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
    parallel = execution.parallel

    def move(shard: tuple[Pools], layer: Array, prompts: Sequences) -> Any:
        (pools,) = shard
        survivors = functools.partial(_survivors, policy, parallel, budget, shard, layer[None])
        kept = lax.map(survivors, prompts)
        if new_pages is not None:
            pools = pools.map_pages(lambda x: jnp.zeros_like(x, shape=(new_pages, *x.shape[1:])))
        return None, _stored((pools,), kept, prompts, execution.backend)

    return over_heads(parallel, move, (pools,), jnp.asarray(layer), prompts)[1][0]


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
    parallel = execution.parallel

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
                    kept += _survivors(policy, parallel, budget, *some, sequence)
                return _stored(layers, kept, sequence, execution.backend)

            return None, lax.fori_loop(0, full.sum(), one, layers)

        full = table.kv_lens >= budget + policy.evict_every
        sequences = Sequences(*table, num_tokens, buffer_index, table.page_table)
        _, layers = over_heads(parallel, cut, layers, sequences, full)
        return jnp.where(full, budget, table.kv_lens), layers

    return map_groups(of_group, execution.cache_groups, pools, tables)


def _survivors(
    policy: Policy,
    parallel: TensorParallel,
    budget: int,
    layers: Sequence[Pools],
    numbers: Int[Array, " layers"],
    sequence: Sequences,
) -> list[_Survivors]:
    """What each KV head of each layer keeps of one sequence, in order and as it is stored.

    A sequence within the budget keeps all its tokens. The rows after them mean nothing.
    """
    length, (_, heads, page_size, _) = sequence.kv_lens, layers[0].stored_k.shape
    slots = jnp.arange(len(sequence.page_table) * page_size)

    def choose(held: tuple[Array, ...], layer: Array, head: Array) -> tuple[Array, Array]:
        keys, values, queries, positions = held
        prompt = CachedPrompt(keys, values, queries, length, layer, head, positions, parallel)
        # The window comes first, and padding last: NaN sorts last, and equals keep their order.
        # Clamped, an infinite score cannot take the window's place.
        ranks = jnp.maximum(-policy.rank_tokens(prompt), LOWEST)
        ranks = jnp.where(slots < length - len(queries), ranks, -jnp.inf)
        order = jnp.argsort(jnp.where(slots < length, ranks, jnp.nan)).astype(jnp.int32)
        kept = jnp.sort(order[:budget])
        kept = jnp.pad(kept, (0, -len(kept) % page_size), "edge")
        within_budget = kept.take(jnp.arange(budget), mode="clip")  # the table may be narrower
        return kept.reshape(-1, page_size), positions[within_budget]

    each = [_held(pools, policy.window_size, sequence) for pools in layers]
    stacked = tuple(jnp.stack(arrays) for arrays in zip(*each, strict=True))
    over_kv_heads = jax.vmap(choose, (0, None, 0), out_axes=(1, 0), axis_name=HEADS)
    head_numbers = parallel.shard_index() * heads + jnp.arange(heads)
    kept, positions = jax.vmap(over_kv_heads, (0, 0, None))(stacked, numbers, head_numbers)

    def read(
        pools: Pools, kept: Int[Array, "pages kv_heads page_size"], positions: Array
    ) -> _Survivors:
        where = sequence.page_table[kept // page_size], jnp.arange(heads)[:, None], kept % page_size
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


def _stored(
    layers: tuple[Pools, ...], kept: list[_Survivors], sequences: Sequences, backend: Backend
) -> tuple[Pools, ...]:
    """Writes each layer's survivors of one sequence, or of a batch, from slot 0 on."""
    k, v, positions = zip(*kept, strict=True)
    (*_, pages, heads, page_size, d), budget = k[0].shape, positions[0].shape[-1]
    slots = jnp.arange(pages * page_size)
    slot_mapping = sequences.new_page_table[..., slots // page_size] * page_size + slots % page_size
    in_use = slots < jnp.minimum(sequences.kv_lens, budget)[..., None]
    slot_mapping = jnp.where(in_use, slot_mapping, -1).reshape(-1, page_size)
    k, v = jax.tree.map(lambda x: x.reshape(-1, heads, page_size, d), (k, v))
    layers = write.store_pages(layers, k, v, slot_mapping, backend)
    if layers[0].kept_positions is None:
        return layers
    # A query buffer's positions are written as one page.
    old: list[Any] = [pools.kept_positions for pools in layers]
    new = [x.reshape(-1, heads, budget) for x in positions]
    written = write_pages(old, new, sequences.buffer_index.ravel(), backend=backend)
    pairs = zip(layers, written, strict=True)
    return tuple(dataclasses.replace(pools, kept_positions=x) for pools, x in pairs)
