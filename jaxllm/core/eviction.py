"""Eviction from a `KVCache`, whose rows each own a fixed range of pages."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxllm.core.checks import check_cache
from jaxllm.kv_cache import eviction
from jaxllm.kv_cache.batch import GroupTable
from jaxllm.kv_cache.cache import KVCache, decode_slots, max_slots, own_table, with_copied_pages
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
    tables, moves, rows = [], list[eviction.Moves | None](), jnp.arange(cache.batch_size)
    for group, table in zip(cache.spec.groups, cache.tables, strict=True):
        new = own_table(cache.spec, group, len(rows), group.pages(decode_slots(cache, group)))
        moves.append(eviction.Moves(*table, table.kv_lens, rows, new) if group.budget else None)
        tables.append(GroupTable(new, table.kv_lens.clip(max=group.budget)))
    pools = eviction.evict_prompts(cache, moves, new_pools=True).pools
    if not cache.spec.evict_every:
        pools = tuple(dataclasses.replace(layer, query_buffers=None) for layer in pools)
    return cache.with_tables(tables, pools=pools, _evicted=True)


def evict_when_full(cache: KVCache) -> KVCache:
    """Does what `evict_every` asks, if the policy has it. No shape changes."""
    if not cache.evicts_again:
        return cache
    cache, lost = eviction.evict_when_full(cache, cache.sequences())
    pairs = zip(cache.tables, lost, strict=True)
    return cache.with_tables([table._replace(kv_lens=table.kv_lens - n) for table, n in pairs])


@jax.jit(static_argnames="more")
def grow(cache: KVCache, more: int) -> KVCache:
    """Under `evict_every` a row has little room beyond its budget, so a later turn adds some."""
    return _resized(cache, [slots + more for slots in max_slots(cache)])


@jax.jit
def evict_and_shrink(cache: KVCache) -> KVCache:
    """Gives the cache the shapes that it had before it grew."""
    return _resized(evict_when_full(cache), [decode_slots(cache, g) for g in cache.spec.groups])


def _resized(cache: KVCache, slots: list[int]) -> KVCache:
    widths = [g.budget and g.pages(n) for g, n in zip(cache.spec.groups, slots, strict=True)]
    return with_copied_pages(cache, jnp.arange(cache.batch_size), widths)
