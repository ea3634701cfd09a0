"""Moves the tokens that a policy keeps to the first slots of their sequence.

A prompt's pages may be shared, so its survivors go to fresh pages, a layer at a time. From then on
the sequence's pages are its own, and `evict_every` cuts it in place.
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int

from jaxllm.kv_cache import write
from jaxllm.kv_cache.batch import Sequences
from jaxllm.kv_cache.groups import GroupSpec
from jaxllm.kv_cache.layer_cache import LayerCache
from jaxllm.kv_cache.paged_cache import Caches, Layers, PagedCache, over_heads
from jaxllm.kv_cache.spec import CacheSpec
from jaxllm.kv_cache.survivors import Moves, Rank, Survivors, survivors
from jaxllm.kv_cache.token_scores import observe_decodes
from jaxllm.programs.program import Compilation, Program
from jaxllm.sparse.policy import PolicyArrays
from pallas_kernels.kv_cache import write_pages
from pallas_kernels.promotion import standard_promotion

SLOTS_AT_ONCE = 40_000  # that a cut scores, summed over layers

type LayerScores = Sequence[Float32[Array, "batch kv_heads slots"] | None]


def evict_prompts[C: PagedCache](
    cache: C,
    moves: Sequence[Moves | None],
    scores: LayerScores | None = None,
    ranked: bool = False,
    new_pools: bool = False,
) -> C:
    """Evicts whole prompts. Outside a trace it donates the cache.

    It makes a call for each layer, so that the layers of a cache group share one compilation.

    Args:
        moves: Those of each group, or None if the group does not evict.
        scores: Each layer's, for the policy to rank the tokens by, unless they are `ranked`.
        new_pools: The survivors get pools that hold just `new_page_table`, and the old ones go.
    """

    def of_group(group: GroupSpec, layers: Layers, moves: Moves) -> list[LayerCache]:
        static = {"spec": cache.spec, "group": group, "ranked": ranked, "new_pools": new_pools}
        return [
            evict_layer(layer, n, _with(moves, scores, n), cache.policy_arrays, **static)
            for layer, n in zip(layers, group.layers, strict=True)
        ]

    return cache.map_groups(of_group, moves)


def evict_all(caches: Caches, moves: Sequence[Moves | None], scores: LayerScores | None) -> Caches:
    """The `scores` are for the target's cache, and not for a draft model's."""
    return tuple(evict_prompts(c, moves, None if n else scores) for n, c in enumerate(caches))


def eviction_programs(
    cache: PagedCache, moves: Sequence[Moves | None], scores: LayerScores | None = None
) -> list[Compilation]:
    """Those that `evict_prompts` calls by default."""
    static = {"ranked": False, "new_pools": False}
    return [
        evict_layer.compilation(
            *(cache.pools[n], 0, _with(own, scores, n), cache.policy_arrays),
            **{"spec": cache.spec, "group": group, **static},
        )
        for group, own in zip(cache.spec.groups, moves, strict=True)
        for n in group.layers[:1]
        if own
    ]


@functools.partial(Program, donate_argnames="layer")
@jax.named_scope("eviction")
@standard_promotion()
def evict_layer(
    layer: LayerCache,
    index: Int[Array, ""] | int,
    moves: Moves,
    policy_arrays: PolicyArrays,
    *,
    spec: CacheSpec,
    group: GroupSpec,
    ranked: bool,
    new_pools: bool,
) -> LayerCache:
    def move(group: GroupSpec, layers: Layers, given: tuple[Array, Moves, PolicyArrays]) -> Layers:
        (layer,), (index, moves, arrays) = layers, given
        rank = operator.attrgetter("scores") if ranked else _rank(spec, arrays)
        choose = functools.partial(survivors, rank, spec.parallel, group, layers, index[None])
        kept = lax.map(choose, moves)
        if new_pools:
            pages = moves.new_page_table.size
            layer = layer.map_pages(lambda x: jnp.zeros_like(x, shape=(pages, *x.shape[1:])))
        return _stored(group, (layer,), kept, moves)

    given = jnp.asarray(index), moves, policy_arrays
    return over_heads(spec.parallel, move, group, (layer,), given)[0]


def tokens_until_eviction(spec: CacheSpec, sequences: Sequences) -> Int[Array, " batch"]:
    """Under `evict_every`, how many more each sequence takes before any layer is cut."""
    pairs = zip(spec.groups, sequences.tables, strict=True)
    left = (g.budget_of(0) + g.evict_every - t.kv_lens for g, t in pairs if g.evict_every)
    return functools.reduce(jnp.minimum, left)


@jax.named_scope("eviction")
def evict_when_full[C: PagedCache](
    cache: C, sequences: Sequences
) -> tuple[C, list[Int[Array, " batch"]]]:
    """Cuts to its budget whatever holds `evict_every` slots beyond it. It also returns how many
    tokens each sequence has lost in each cache group.

    Sequences are cut one at a time, each in as many layers of a cache group at once as memory
    allows, since a small kernel takes as long to start as to run.
    """

    def cut(
        group: GroupSpec, layers: Layers, given: tuple[Moves, Bool[Array, " batch"], Any]
    ) -> Layers:
        (moves, full, arrays), numbers = given, jnp.array(group.layers)
        at_once = max(SLOTS_AT_ONCE // (moves.page_table.shape[1] * group.page_size), 1)
        (rows,) = jnp.nonzero(full, size=len(full))

        def one(index: Int[Array, ""], layers: Layers) -> Layers:
            sequence, kept = jax.tree.map(lambda field: field[rows[index]], moves), []
            for first in range(0, len(layers), at_once):
                some = layers[first : first + at_once], numbers[first : first + at_once]
                kept += survivors(_rank(spec, arrays), spec.parallel, group, *some, sequence)
            return _stored(group, layers, kept, sequence)

        return lax.fori_loop(0, full.sum(), one, layers)

    assert sequences.query_buffer is not None
    cache, spec, each, lost = observe_decodes(cache, sequences), cache.spec, list[Any](), []
    for group, table in zip(cache.spec.groups, sequences.tables, strict=True):
        excess = group.evicted(table.kv_lens)
        full = excess >= (group.evict_every or 1)
        moves = Moves(*table, sequences.num_tokens, sequences.query_buffer, table.page_table)
        each.append((moves, full, cache.policy_arrays) if group.evict_every else None)
        lost.append(jnp.where(full, excess, 0))
    return cache.map_shards(cut, each), lost


def _rank(spec: CacheSpec, arrays: PolicyArrays) -> Rank:
    policy = spec.policy_with(arrays)
    assert policy
    return policy.rank_tokens


def _with(moves: Moves, scores: LayerScores | None, layer: int) -> Moves:
    return moves._replace(scores=scores[layer] if scores else None)


def _stored(group: GroupSpec, layers: Layers, kept: list[Survivors], sequences: Moves) -> Layers:
    """Writes each layer's survivors of one sequence, or of a batch, from the first page on."""
    entries, lengths = jnp.arange(kept[0]["stored_k"].shape[-4]), sequences.kv_lens[..., None]
    in_use = entries < group.pages(group.kept(lengths) + group.slack(lengths))
    in_use &= entries < sequences.new_page_table.shape[-1]
    pages = jnp.where(
        in_use, sequences.new_page_table.take(entries, axis=-1, mode="clip"), -1
    ).ravel()

    def written(layers: Layers, *names: str) -> Layers:
        """Replaces pages of these arrays, which are alike, in all layers with one call."""
        old = [getattr(layer, name) for name in names for layer in layers]
        new = [own[name].reshape(-1, *old[0].shape[1:]) for name in names for own in kept]
        found: Any = write_pages(old, new, pages, backend=group.backend)
        each = (dict(zip(names, found[n :: len(layers)], strict=True)) for n in range(len(layers)))
        return tuple(dataclasses.replace(x, **own) for x, own in zip(layers, each, strict=True))

    layers = written(layers, "stored_k", "stored_v")
    for name in sorted(kept[0].keys() - {"stored_k", "stored_v"}):
        layers = written(layers, name)
    slots = pages[:, None] * group.page_size + jnp.arange(group.page_size)
    slot_mapping = jnp.where(pages[:, None] < 0, -1, slots).ravel()
    return tuple(write.summarised(layer, slot_mapping) for layer in layers)
