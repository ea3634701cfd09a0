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
from jaxllm.kv_cache.batch import Sequences
from jaxllm.kv_cache.groups import GroupSpec
from jaxllm.kv_cache.layer_cache import LayerCache
from jaxllm.kv_cache.paged_cache import Layers, PagedCache, over_heads
from jaxllm.kv_cache.spec import CacheSpec
from jaxllm.programs.program import Compilation, Program
from jaxllm.sparse.inputs import HEADS, LOWEST, CachedPrompt
from pallas_kernels.backends import Backend
from pallas_kernels.kv_cache import gather_pages, write_pages
from pallas_kernels.promotion import standard_promotion

SLOTS_AT_ONCE = 40_000  # that a cut scores, summed over layers


class Moves(NamedTuple):
    """The sequences to evict from a cache group: where each one is, and where its survivors go."""

    page_table: Int[Array, "*batch width"]
    kv_lens: Int[Array, " *batch"]
    num_tokens: Int[Array, " *batch"]  # with those that earlier evictions dropped
    query_buffer: Int[Array, " *batch"]  # which holds its last queries
    new_page_table: Int[Array, "*batch new_width"]


class _Survivors(NamedTuple):
    k: Shaped[Array, "*batch pages kv_heads page_size d"]
    v: Shaped[Array, "*batch pages kv_heads page_size d"]
    positions: Int[Array, "*batch kv_heads budget"]


def evict_prompts[C: PagedCache](
    cache: C, moves: Sequence[Moves | None], new_pools: bool = False
) -> C:
    """Evicts whole prompts. Outside a trace it donates the cache.

    It makes a call for each layer, so that the layers of a cache group share one compilation.

    Args:
        moves: Those of each group, or None if the group does not evict.
        new_pools: The survivors get pools that hold just `new_page_table`, and the old ones go.
    """

    def of_group(group: GroupSpec, layers: Layers, moves: Moves) -> list[LayerCache]:
        evict = functools.partial(evict_layer, spec=cache.spec, group=group, new_pools=new_pools)
        return [evict(layer, n, moves) for layer, n in zip(layers, group.layers, strict=True)]

    return cache.map_groups(of_group, moves)


def eviction_programs(cache: PagedCache, moves: Sequence[Moves | None]) -> list[Compilation]:
    """Those that `evict_prompts` calls."""
    return [
        evict_layer.compilation(
            cache.pools[group.layers[0]], 0, own, spec=cache.spec, group=group, new_pools=False
        )
        for group, own in zip(cache.spec.groups, moves, strict=True)
        if group.layers and own
    ]


@functools.partial(Program, donate_argnames="layer")
@jax.named_scope("eviction")
@standard_promotion()
def evict_layer(
    layer: LayerCache,
    index: Int[Array, ""] | int,
    moves: Moves,
    *,
    spec: CacheSpec,
    group: GroupSpec,
    new_pools: bool,
) -> LayerCache:
    def move(group: GroupSpec, layers: Layers, given: tuple[Array, Moves]) -> Layers:
        (layer,), (index, moves) = layers, given
        kept = lax.map(functools.partial(_survivors, spec, group, layers, index[None]), moves)
        if new_pools:
            pages = moves.new_page_table.size
            layer = layer.map_pages(lambda x: jnp.zeros_like(x, shape=(pages, *x.shape[1:])))
        return _stored((layer,), kept, moves, group.backend)

    return over_heads(spec.parallel, move, group, (layer,), (jnp.asarray(index), moves))[0]


def tokens_until_eviction(spec: CacheSpec, sequences: Sequences) -> Int[Array, " batch"]:
    """Under `evict_every`, how many more each sequence takes before any layer is cut."""
    pairs = zip(spec.groups, sequences.tables, strict=True)
    left = (g.budget + g.evict_every - t.kv_lens for g, t in pairs if g.budget and g.evict_every)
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

    def cut(group: GroupSpec, layers: Layers, given: tuple[Moves, Bool[Array, " batch"]]) -> Layers:
        (moves, full), numbers = given, jnp.array(group.layers)
        at_once = max(SLOTS_AT_ONCE // (moves.page_table.shape[1] * group.page_size), 1)
        (rows,) = jnp.nonzero(full, size=len(full))

        def one(index: Int[Array, ""], layers: Layers) -> Layers:
            sequence, kept = jax.tree.map(lambda field: field[rows[index]], moves), []
            for first in range(0, len(layers), at_once):
                some = layers[first : first + at_once], numbers[first : first + at_once]
                kept += _survivors(cache.spec, group, *some, sequence)
            return _stored(layers, kept, sequence, group.backend)

        return lax.fori_loop(0, full.sum(), one, layers)

    assert sequences.query_buffer is not None
    each, lost = list[Any](), []
    for group, table in zip(cache.spec.groups, sequences.tables, strict=True):
        excess = table.kv_lens - (group.budget or table.kv_lens)
        full = excess >= (group.evict_every or 1)
        moves = Moves(*table, sequences.num_tokens, sequences.query_buffer, table.page_table)
        each.append((moves, full) if group.evict_every else None)
        lost.append(jnp.where(full, excess, 0))
    return cache.map_shards(cut, each), lost


def _survivors(
    spec: CacheSpec,
    group: GroupSpec,
    layers: Sequence[LayerCache],
    numbers: Int[Array, " layers"],
    sequence: Moves,
) -> list[_Survivors]:
    """What each KV head of each layer keeps of one sequence, in order and as it is stored.

    A sequence within the budget keeps all its tokens. The rows after them mean nothing.
    """
    policy, parallel, budget = spec.policy, spec.parallel, group.budget
    assert policy and budget
    length, (_, heads, page_size, _) = sequence.kv_lens, layers[0].stored_k.shape
    slots = jnp.arange(len(sequence.page_table) * page_size)

    def choose(held: tuple[Array, ...], index: Array, head: Array) -> tuple[Array, Array]:
        keys, values, queries, positions = held
        prompt = CachedPrompt(keys, values, queries, length, index, head, positions, parallel)
        # The window comes first, and padding last: NaN sorts last, and equals keep their order.
        # Clamped, an infinite score cannot take the window's place.
        ranks = jnp.maximum(-policy.rank_tokens(prompt), LOWEST)
        ranks = jnp.where(slots < length - len(queries), ranks, -jnp.inf)
        order = jnp.argsort(jnp.where(slots < length, ranks, jnp.nan)).astype(jnp.int32)
        kept = jnp.sort(order[:budget])
        kept = jnp.pad(kept, (0, -len(kept) % page_size), "edge")
        within_budget = kept.take(jnp.arange(budget), mode="clip")  # the table may be narrower
        return kept.reshape(-1, page_size), positions[within_budget]

    each = [_held(layer, policy.window_size, sequence) for layer in layers]
    stacked = tuple(jnp.stack(arrays) for arrays in zip(*each, strict=True))
    over_kv_heads = jax.vmap(choose, (0, None, 0), out_axes=(1, 0), axis_name=HEADS)
    head_numbers = parallel.shard_index() * heads + jnp.arange(heads)
    kept, positions = jax.vmap(over_kv_heads, (0, 0, None))(stacked, numbers, head_numbers)

    def read(
        layer: LayerCache, kept: Int[Array, "pages kv_heads page_size"], positions: Array
    ) -> _Survivors:
        where = sequence.page_table[kept // page_size], jnp.arange(heads)[:, None], kept % page_size
        # If XLA fused this read into the write that follows, it would copy the whole pool.
        k, v = lax.optimization_barrier((layer.stored_k[where], layer.stored_v[where]))
        return _Survivors(k, v, positions)

    return list(map(read, layers, kept, positions))


def _held(layer: LayerCache, window_size: int, sequence: Moves) -> tuple[Array, ...]:
    """The keys, values, queries and positions of a `CachedPrompt`, for each KV head."""
    assert layer.query_buffers is not None
    table, length, num_tokens, buffer, _ = sequence
    _, heads, page_size, d = layer.stored_k.shape
    slots, ring = jnp.arange(len(table) * page_size), layer.query_buffers[buffer]
    queries = ring[(num_tokens + jnp.arange(-window_size, 0)) % len(ring)]

    def real(pool: Array, which: int) -> Float[Array, "kv_heads n d"]:
        found = gather_pages(pool, table[None])[0].astype(jnp.float32)
        found *= 1 if layer.scales is None else layer.scales[which]
        return jnp.where(slots[:, None] < length, found, 0).astype(ring.dtype)

    # The tokens since the last eviction follow each other, up to the newest.
    positions = jnp.broadcast_to(slots + num_tokens - length, (heads, len(slots))).astype(jnp.int32)
    if layer.kept_positions is not None:
        kept = layer.kept_positions[buffer]
        was_kept = (num_tokens > length) & (slots < kept.shape[1])
        positions = jnp.where(was_kept, kept.take(slots, axis=1, mode="clip"), positions)
    groups = queries.reshape(window_size, heads, ring.shape[1] // heads, d).swapaxes(0, 1)
    return real(layer.k, 0), real(layer.v, 1), groups, positions


def _stored(layers: Layers, kept: list[_Survivors], sequences: Moves, backend: Backend) -> Layers:
    """Writes each layer's survivors of one sequence, or of a batch, from slot 0 on."""
    (*_, pages, _, page_size, _), budget = kept[0].k.shape, kept[0].positions.shape[-1]
    slots = jnp.arange(pages * page_size)
    slot_mapping = sequences.new_page_table[..., slots // page_size] * page_size + slots % page_size
    in_use = slots < jnp.minimum(sequences.kv_lens, budget)[..., None]
    slot_mapping = jnp.where(in_use, slot_mapping, -1).ravel()

    def written(layers: Layers, where: Int[Array, " n"], **new: Any) -> Layers:
        """Replaces pages of these arrays, which are alike, in all layers with one call."""
        old = [getattr(layer, name) for name in new for layer in layers]
        flat = [x.reshape(-1, *old[0].shape[1:]) for arrays in new.values() for x in arrays]
        found: Any = write_pages(old, flat, where, backend=backend)
        each = (dict(zip(new, found[n :: len(layers)], strict=True)) for n in range(len(layers)))
        return tuple(dataclasses.replace(x, **own) for x, own in zip(layers, each, strict=True))

    k, v, positions = zip(*kept, strict=True)
    layers = written(layers, slot_mapping[::page_size] // page_size, stored_k=k, stored_v=v)
    if layers[0].kept_positions is not None:  # a query buffer's positions count as one page
        layers = written(layers, sequences.query_buffer.ravel(), kept_positions=positions)
    return tuple(write.summarised(layer, slot_mapping) for layer in layers)
