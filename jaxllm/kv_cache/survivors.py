"""Chooses the tokens that survive a cut, and reads them. `eviction.py` decides when."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Float32, Int, Shaped

from jaxllm.kv_cache import heads
from jaxllm.kv_cache.batch import GroupTable
from jaxllm.kv_cache.groups import Adaptive, GroupSpec
from jaxllm.kv_cache.layer_cache import LayerCache
from jaxllm.parallel.tensor_parallel import TensorParallel
from jaxllm.sparse.inputs import HEADS, LOWEST, CachedPrompt
from pallas_kernels.kv_cache import gather_pages

type Rank = Callable[[CachedPrompt], Float[Array, " n"]]
type Survivors = dict[
    str, Shaped[Array, "*batch pages kv_heads _ _"]
]  # by their `LayerCache` names


class Moves(NamedTuple):
    """The sequences to evict from a cache group: where each one is, and where its survivors go."""

    page_table: Int[Array, "*batch width"]
    kv_lens: Int[Array, " *batch"]
    num_tokens: Int[Array, " *batch"]  # with those that earlier evictions dropped
    query_buffer: Int[Array, " *batch"]  # which holds its last queries
    new_page_table: Int[Array, "*batch new_width"]
    scores: Float32[Array, "*batch all_kv_heads _"] | None = None  # in place of the cached ones


class _Held(NamedTuple):
    """What a `CachedPrompt` has, for each KV head."""

    keys: Float[Array, "kv_heads n d"]
    values: Float[Array, "kv_heads n d"]
    queries: Float[Array, "kv_heads window group d"]
    length: Int[Array, " kv_heads"]
    positions: Int[Array, "kv_heads n"]
    scores: Float32[Array, "kv_heads n"] | None


def survivors(
    rank: Rank,
    parallel: TensorParallel,
    group: GroupSpec,
    layers: Sequence[LayerCache],
    numbers: Int[Array, " layers"],
    sequence: Moves,
) -> list[Survivors]:
    """The pages of what each layer keeps of one sequence, with each head's tokens in their order.

    A sequence within the budget keeps all its tokens. The rows after them mean nothing.
    """
    kv_heads, size = layers[0].stored_k.shape[1], len(sequence.page_table) * group.page_size
    own_heads = parallel.shard_index() * kv_heads + jnp.arange(kv_heads)
    budget, is_cut = group.budget_of(sequence.kv_lens), group.evicted(sequence.kv_lens) > 0
    longest = min(group.kept(size) + group.lead(size), size)  # that any head can keep

    def of_head(held: _Held, number: Array, head: Array) -> tuple[Array, Array, Array]:
        scores = rank(CachedPrompt(*held[:4], number, head, held.positions, parallel, held.scores))
        return scores, *_ordered(scores, held)

    def of_layer(held: _Held, number: Array) -> tuple[Array, Array, Array]:
        scores, ranks, order = jax.vmap(of_head, (0, None, 0), axis_name=HEADS)(
            held, number, own_heads
        )
        counts = jnp.full(kv_heads, budget)
        if isinstance(group, Adaptive):
            every = parallel.all_gather(ranks[:, :longest], axis=0)
            counts = jnp.where(
                is_cut, _divided(every, budget, group.floor(budget))[own_heads], budget
            )
        kept = jnp.sort(
            jnp.where(jnp.arange(longest) < counts[:, None], order[:, :longest], size - 1)
        )
        return (
            kept,
            counts,
            scores if held.scores is None else jnp.where(is_cut, scores, held.scores),
        )

    each = [_held(layer, group, sequence, own_heads) for layer in layers]
    found = jax.vmap(of_layer)(jax.tree.map(lambda *x: jnp.stack(x), *each), numbers)

    def read(
        layer: LayerCache, held: _Held, kept: Array, counts: Array, scores: Array
    ) -> Survivors:
        pages = group.pages(group.kept(size) + group.slack(size))
        if layer.head_lens is None:
            head, slot = jnp.arange(kv_heads)[:, None], _in_pages(kept, pages, group.page_size)
            where = sequence.page_table[slot // group.page_size], head
        else:
            head, slot = _dealt_out(kept, counts * is_cut, pages, group.page_size)
            tables = _tables(layer, sequence)[0].page_table
            where = jnp.divmod(tables[head, slot // group.page_size], kv_heads)
        # If XLA fused this read into the write that follows, it would copy the whole pool.
        k, v = lax.optimization_barrier(
            tuple(pool[*where, slot % group.page_size] for pool in (layer.stored_k, layer.stored_v))
        )
        lens = jnp.stack([counts, counts - budget], axis=1)[:, None]
        arrays = {
            "stored_k": k,
            "stored_v": v,
            "kept_positions": held.positions[head, slot][..., None],
            "scores": scores[head, slot][..., None],
            "head_lens": jnp.broadcast_to(lens, (pages, *lens.shape)),
        }
        own = {name: getattr(layer, name) for name in arrays}
        return {name: arrays[name].astype(x.dtype) for name, x in own.items() if x is not None}

    return list(map(read, layers, each, *found))


def _ordered(scores: Float[Array, " n"], held: _Held) -> tuple[Array, Array]:
    """One head's ranks from the best, which is the least, to the worst, and their slots.

    The window comes first, and padding last: NaN sorts last, and equals keep their order.
    """
    slots = jnp.arange(len(scores), dtype=jnp.int32)
    # Clamped, an infinite score cannot take the window's place, and NaN still ranks below all.
    ranks = jnp.nan_to_num(-scores.astype(jnp.float32), nan=np.inf, posinf=-LOWEST, neginf=LOWEST)
    ranks = jnp.where(slots < held.length - len(held.queries), ranks, -jnp.inf)
    return lax.sort_key_val(jnp.where(slots < held.length, ranks, jnp.nan), slots)


def _divided(
    ranks: Float32[Array, "heads n"], budget: Int[Array, ""], floor: Int[Array, ""]
) -> Int[Array, " heads"]:
    """How many of its best tokens each head keeps. The lower head wins a tie."""
    ranks = jnp.where(jnp.arange(ranks.shape[1]) < floor, -jnp.inf, ranks)
    total = len(ranks) * budget
    threshold = jnp.sort(ranks.ravel())[total - 1]
    better, tied = (ranks < threshold).sum(axis=1), (ranks == threshold).sum(axis=1)
    return better + (total - better.sum() - (tied.cumsum() - tied)).clip(0, tied)


def _in_pages(
    kept: Int[Array, "heads n"], pages: int, page_size: int
) -> Int[Array, "pages heads _"]:
    kept = kept.take(jnp.arange(pages * page_size), axis=1, mode="clip")
    return kept.reshape(len(kept), pages, page_size).swapaxes(0, 1)


def _dealt_out(
    kept: Int[Array, "heads n"], counts: Int[Array, " heads"], pages: int, page_size: int
) -> tuple[Int[Array, "pages heads 1"], Int[Array, "pages heads page_size"]]:
    """The head and the slot from which each row of the new pages comes."""
    width, shape = -(-kept.shape[1] // page_size), (pages, len(kept), -1)
    # One page more than there are stands for all those that no head reaches yet.
    targets = heads.head_tables(jnp.arange(pages + 1), counts, page_size, width)

    def placed(values: Int[Array, "heads width _"]) -> Array:
        none = jnp.zeros((pages * len(kept), values.shape[2]), jnp.int32)
        return none.at[targets].set(values.astype(jnp.int32), mode="drop").reshape(shape)

    owners = jnp.arange(len(kept)).repeat(width).reshape(-1, width, 1)
    return placed(owners), placed(_in_pages(kept, width, page_size).swapaxes(0, 1))


def _tables(layer: LayerCache, sequence: Moves) -> tuple[GroupTable, Int[Array, " heads"]]:
    lens, table = heads.lens_of(layer, sequence.page_table), GroupTable(*sequence[:2])
    return heads.of_sequence(lens, table, sequence.num_tokens, layer.page_size)


def _held(
    layer: LayerCache, group: GroupSpec, sequence: Moves, own_heads: Int[Array, " kv_heads"]
) -> _Held:
    assert layer.query_buffers is not None
    table, length, num_tokens, buffer, _, given = sequence
    _, kv_heads, page_size, d = layer.stored_k.shape
    slots, ring = jnp.arange(len(table) * page_size), layer.query_buffers[buffer]
    if layer.head_lens is None:
        tables, lens, kept = table[None], jnp.full(kv_heads, length), group.budget_of(length)
    else:
        (tables, lens), kept = _tables(layer, sequence)
        layer, kept = layer.with_heads(1), kept[:, None]

    def gathered(pool: Array) -> Shaped[Array, "kv_heads n _"]:
        return gather_pages(pool, tables).reshape(kv_heads, len(slots), -1)

    def real(pool: Array, which: int) -> Float[Array, "kv_heads n d"]:
        found = gathered(pool).astype(jnp.float32)
        found *= layer.scale(which)
        return jnp.where(slots[:, None] < lens[:, None, None], found, 0).astype(ring.dtype)

    # The tokens since the last eviction follow each other, up to the newest.
    positions = (slots + num_tokens - lens[:, None]).astype(jnp.int32)
    if layer.kept_positions is not None:
        was_kept = (num_tokens > length) & (slots < kept)
        positions = jnp.where(was_kept, gathered(layer.kept_positions)[..., 0], positions)
    scores = None if layer.scores is None else gathered(layer.scores)[..., 0]
    if given is not None:
        scores = given[own_heads].take(slots, axis=1, mode="clip")
    queries = ring[(num_tokens + jnp.arange(-group.window_size, 0)) % len(ring)]
    queries = queries.reshape(len(queries), kv_heads, ring.shape[1] // kv_heads, d).swapaxes(0, 1)
    return _Held(real(layer.k, 0), real(layer.v, 1), queries, lens, positions, scores)
