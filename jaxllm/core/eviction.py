"""Eviction from the core's cache, whose rows each own a fixed range of pages."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxllm.kv_cache import eviction
from jaxllm.kv_cache.cache import (
    KVCache,
    check_cache,
    evicts_again,
    execution_of,
    groups_of,
    max_slots,
    tables_of,
    usual_slots,
    with_tables,
)
from jaxllm.kv_cache.groups import GroupTable, map_groups
from jaxllm.kv_cache.pools import Pools
from jaxllm.kv_cache.sharding import over_heads
from jaxllm.models.execution import CacheGroup
from pallas_kernels.promotion import standard_promotion


@standard_promotion()
def evict(cache: KVCache) -> KVCache:
    """The cache of the tokens that the policy keeps, as a final `prefill` would return it.

    `cache` stays valid, so it can keep a conversation's whole history for the next turn.
    """
    check_cache(cache)
    if not cache.awaits_eviction:
        raise ValueError(
            "the cache has nothing to evict: it needs a policy with a prompt_budget, and a prompt "
            "that was prefilled with final=False"
        )
    return _evict(cache)


@jax.jit
def _evict(cache: KVCache) -> KVCache:
    policy, batch = cache.sparse, cache.batch_size
    assert policy is not None
    new = dataclasses.replace(cache, _evicted=True)

    def of_group(group: CacheGroup, layers: tuple[Pools, ...], slots: int) -> Any:
        if group.windowed:
            return tables_of(cache)[-1], layers
        budget, table = group.budget, _own_pages(cache, slots)
        assert budget is not None
        prompts = eviction.Sequences(*tables_of(cache)[0], cache.kv_lens, jnp.arange(batch), table)

        @jax.jit  # one trace for all layers
        def moved(layer: Int[Array, ""], pools: Pools) -> Pools:
            how = policy, execution_of(cache), budget
            pools = eviction.evict_layer(*how, pools, layer, prompts, new_pages=table.size)
            return pools if policy.evict_every else dataclasses.replace(pools, query_buffers=None)

        kv_lens = jnp.minimum(cache.kv_lens, budget)
        return GroupTable(table, kv_lens), tuple(map(moved, group.layers, layers))

    slots = usual_slots(new) if policy.evict_every else max_slots(new)
    tables, pools = map_groups(of_group, groups_of(new), cache.pools, slots)
    return with_tables(new, tables, pools=pools)


def evict_when_full(cache: KVCache) -> KVCache:
    """Does what `evict_every` asks, if the policy has it. No shape changes."""
    if cache.sparse is None or not evicts_again(cache):
        return cache
    tables, rows = tables_of(cache), jnp.arange(cache.batch_size)
    num_tokens = cache.positions - cache._skipped
    kv_lens, pools = eviction.evict_when_full(
        cache.sparse, execution_of(cache), cache.pools, tables, num_tokens, rows
    )
    cut = [table._replace(kv_lens=lens) for table, lens in zip(tables, kv_lens, strict=True)]
    return with_tables(cache, cut, pools=pools)


@jax.jit(static_argnames="more")
def before_a_turn(cache: KVCache, more: int) -> KVCache:
    """Under `evict_every` a row has little room beyond its budget, so a later turn adds some."""
    return _resized(cache, [slots + more for slots in max_slots(cache)])


@jax.jit
def after_a_turn(cache: KVCache) -> KVCache:
    """Evicts, and gives the cache the shapes that it had before the turn."""
    return _resized(evict_when_full(cache), usual_slots(cache))


def _own_pages(cache: KVCache, slots: int) -> Int[Array, "batch width"]:
    width = -(-slots // cache.pools[0].page_size)
    pages = jnp.arange(cache.batch_size * width, dtype=jnp.int32)
    return cache._parallel.place(pages.reshape(cache.batch_size, width))


def _resized(cache: KVCache, slots: list[int]) -> KVCache:
    def of_group(group: CacheGroup, layers: tuple[Pools, ...], item: tuple[GroupTable, int]) -> Any:
        if group.windowed:
            return item[0], layers
        old, new = item[0], _own_pages(cache, item[1])
        # Pages beyond the old ones start as copies of the last, and hold no slot that is in use.
        sources = old.page_table.take(jnp.arange(new.shape[1]), axis=1, mode="clip").ravel()

        def copy(layers: tuple[Pools, ...], sources: Array) -> Any:
            return None, tuple(layer.map_pages(lambda pool: pool[sources]) for layer in layers)

        return old._replace(page_table=new), over_heads(cache._parallel, copy, layers, sources)[1]

    each = list(zip(tables_of(cache), slots, strict=True))
    tables, pools = map_groups(of_group, groups_of(cache), cache.pools, each)
    return with_tables(cache, tables, pools=pools)
