"""Eviction from a `KVCache`, whose rows each own a fixed range of pages."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxllm.core.checks import check_cache, check_model
from jaxllm.inputs import concrete
from jaxllm.kv_cache import eviction
from jaxllm.kv_cache.batch import GroupTable
from jaxllm.kv_cache.cache import (
    KVCache,
    decode_slots,
    max_slots,
    own_table,
    pages_for,
    with_copied_pages,
)
from jaxllm.kv_cache.groups import GroupSpec
from jaxllm.kv_cache.paged_cache import Layers
from jaxllm.kv_cache.reconstruction import reconstruction_scores
from jaxllm.kv_cache.survivors import Moves
from jaxllm.kv_cache.token_scores import observe_decodes
from jaxllm.models.params import Params, without_text
from pallas_kernels.promotion import standard_promotion


@standard_promotion()
def evict(
    cache: KVCache,
    *,
    scores: Float[Array | np.ndarray, "#layers #batch #kv_heads slots"] | None = None,
    params: Params | None = None,
) -> KVCache:
    """The cache of the tokens that the policy keeps, as a final `prefill` would return it.

    `cache` stays valid, so it can keep a conversation's whole history for the next turn.

    Args:
        scores: They rank the tokens, in place of the policy's own. Its window is still kept.
        params: The model, which a policy with a reconstruction runs.
    """
    check_cache(cache)
    if not cache.awaits_eviction:
        raise ValueError(
            "the cache has nothing to evict: it needs a policy with a prompt_budget, and a prompt "
            "that was prefilled with final=False"
        )
    if scores is not None:
        return _evict(cache, _checked_scores(cache, scores), ranked=True)
    if cache._prompts is None:
        return _evict(cache, None, ranked=False)
    if params is None:
        raise ValueError("this policy runs the model to score the tokens, so evict needs params=")
    check_model(params, cache)
    rows = jnp.arange(cache.batch_size)
    moves = tuple(Moves(*table, cache.positions, rows, rows) for table in cache.tables)
    found = reconstruction_scores(without_text(params), cache, cache._prompts, rows, moves)
    return _evict(cache, found, ranked=False)


def _checked_scores(cache: KVCache, scores: Any) -> tuple[Array, ...]:
    """Each layer's."""
    config, scores = cache.spec.config, jnp.asarray(scores, jnp.float32)
    wanted = config.num_hidden_layers, cache.batch_size, cache.spec.groups[0].kv_heads
    fits = all(n in (1, m) for n, m in zip(scores.shape[-2::-1], wanted[::-1], strict=False))
    if not (fits and 1 <= scores.ndim <= 4 and scores.size):
        raise ValueError(
            f"scores must broadcast to [layers, batch, kv_heads, tokens], where the first three "
            f"are {wanted}, but their shape is {scores.shape}"
        )
    if concrete(cache.kv_lens) and (longest := np.max(cache.kv_lens)) > scores.shape[-1]:
        raise ValueError(f"scores has {scores.shape[-1]} columns, but a row holds {longest} tokens")
    return tuple(jnp.broadcast_to(scores, (*wanted, scores.shape[-1])))


@jax.jit(static_argnames="ranked")
def _evict(cache: KVCache, scores: tuple[Array, ...] | None, ranked: bool) -> KVCache:
    if scores:  # a traced row that is longer than they are
        too_long = cache.kv_lens > scores[0].shape[-1]
        cache = dataclasses.replace(cache, overflowed=cache.overflowed | too_long)
    tables, moves, rows = [], list[Moves | None](), jnp.arange(cache.batch_size)
    for group, table in zip(cache.spec.groups, cache.tables, strict=True):
        new = own_table(
            cache.spec, group, len(rows), pages_for(cache, group, decode_slots(cache, group))
        )
        moves.append(Moves(*table, table.kv_lens, rows, new) if group.budget else None)
        tables.append(GroupTable(new, group.kept(table.kv_lens)))
    cache = eviction.evict_prompts(cache, moves, scores, ranked, new_pools=True)
    if not cache.spec.evict_every:
        cache = cache.map_groups(_without_scores, moves)
    return cache.with_tables(tables, _evicted=True, _prompts=None)


def _without_scores(_: GroupSpec, layers: Layers, __: Moves) -> Layers:
    return tuple(dataclasses.replace(layer, query_buffers=None, scores=None) for layer in layers)


def with_prompts(cache: KVCache, tokens: Int[Array, "batch length"]) -> KVCache:
    """Keeps the tokens that come next, for a policy that reconstructs them."""
    if cache._prompts is None:
        return cache
    columns = cache.kv_lens[:, None] + jnp.arange(tokens.shape[1])
    where = jnp.arange(len(tokens))[:, None], columns
    return dataclasses.replace(cache, _prompts=cache._prompts.at[where].set(tokens, mode="drop"))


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
    cache = observe_decodes(cache, cache.sequences(), always=True)  # the turn takes their buffer
    return _resized(cache, [slots + more for slots in max_slots(cache)])


@jax.jit
def evict_and_shrink(cache: KVCache) -> KVCache:
    """Gives the cache the shapes that it had before it grew."""
    return _resized(evict_when_full(cache), [decode_slots(cache, g) for g in cache.spec.groups])


def _resized(cache: KVCache, slots: list[int]) -> KVCache:
    widths = [
        pages_for(cache, g, n) if g.budget else None
        for g, n in zip(cache.spec.groups, slots, strict=True)
    ]
    return with_copied_pages(cache, jnp.arange(cache.batch_size), widths)
