"""The score that a policy keeps beside each token, until the token's sequence is cut.

A prompt's attention joins the scores as it is prefilled. The queries of decoded tokens wait in
their buffer, and are added many at a time, so that a decode step reads its keys only once.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int

import pallas_kernels
from jaxllm.kv_cache import heads
from jaxllm.kv_cache.batch import Batch, GroupTable, Sequences
from jaxllm.kv_cache.groups import GroupSpec
from jaxllm.kv_cache.layer_cache import LayerCache
from jaxllm.kv_cache.paged_cache import Layers, PagedCache
from jaxllm.kv_cache.spec import query_type
from pallas_kernels.backends import Backend
from pallas_kernels.kv_cache import write_slots


def written(
    layer: LayerCache,
    scores: Float32[Array, "tokens kv_heads"],
    slot_mapping: Int[Array, " tokens"],
) -> LayerCache:
    assert layer.scores is not None
    return dataclasses.replace(
        layer, scores=write_slots(layer.scores, scores[..., None], slot_mapping)
    )


def accumulated(
    layer: LayerCache,
    q: Float[Array, "tokens q_heads d"],
    table: GroupTable,
    q_starts: Int[Array, " batch+1"],
    lse: Float32[Array, "tokens q_heads"] | None,
    reduce: Any,
    backend: Backend,
) -> LayerCache:
    """`q` is as the kernels take it, with the scale of fp8 keys."""
    assert layer.scores is not None
    new = pallas_kernels.received_attention(
        q, layer.k, *table, q_starts, lse=lse, reduce=reduce, backend=backend
    )
    combine = jnp.add if reduce == "sum" else jnp.maximum
    return dataclasses.replace(layer, scores=combine(layer.scores, new[..., None]))


def with_prompts_observed(layer: LayerCache, batch: Batch) -> LayerCache:
    """Notes that the queries of this batch's prompts are not among those that wait."""
    if (counts := layer.num_observed) is None or batch.decode_only:
        return layer
    sequences = batch.sequences
    assert sequences.query_buffer is not None
    prompts = sequences.active & (jnp.diff(batch.q_starts) > 0)
    prompts &= True if batch.decodes is None else ~batch.decodes
    buffers = jnp.where(prompts, sequences.query_buffer, len(counts))
    counts = counts.at[buffers].set(sequences.num_tokens, mode="drop")
    return dataclasses.replace(layer, num_observed=counts)


def observe_decodes[C: PagedCache](cache: C, sequences: Sequences, always: bool = False) -> C:
    """Adds the waiting queries of each sequence whose cut is due, or whose buffer is full."""
    policy = cache.spec.policy
    if not (policy and policy.accumulate and policy.evict_every):
        return cache
    assert sequences.query_buffer is not None

    def of_group(group: GroupSpec, layers: Layers, rows: tuple[Any, ...]) -> Layers:
        (table, active, num_tokens, buffers), observed = rows, layers[0].num_observed
        assert observed is not None and group.evict_every
        waiting = num_tokens - observed[buffers]
        due: Bool[Array, " batch"] = group.evicted(table.kv_lens) >= group.evict_every
        due = active & (waiting > 0) & (due | (waiting >= group.evict_every) | always)
        (order,) = jnp.nonzero(due, size=len(due))

        def one(index: Int[Array, ""], layers: Layers) -> Layers:
            row = order[index]
            own = GroupTable(*(x[row] for x in table)), num_tokens[row], waiting[row], buffers[row]
            return tuple(
                _observed(layer, *own, policy.accumulate, group.backend) for layer in layers
            )

        return lax.fori_loop(0, due.sum(), one, layers)

    shared = sequences.active, sequences.num_tokens, sequences.query_buffer
    pairs = zip(cache.spec.groups, sequences.tables, strict=True)
    return cache.map_shards(of_group, [(t, *shared) if g.budget else None for g, t in pairs])


def _observed(
    layer: LayerCache,
    table: GroupTable,
    num_tokens: Int[Array, ""],
    waiting: Int[Array, ""],
    buffer: Int[Array, ""],
    reduce: Any,
    backend: Backend,
) -> LayerCache:
    """Of one sequence, as if its waiting tokens were prefilled again."""
    assert layer.query_buffers is not None and layer.num_observed is not None
    ring, kv_heads = layer.query_buffers[buffer], layer.stored_k.shape[1]
    q = ring[(num_tokens - waiting + jnp.arange(len(ring))) % len(ring)]
    q = (q * layer.scale(0)).astype(query_type(q.dtype, layer.dtype))
    counts, none = layer.num_observed.at[buffer].set(num_tokens), jnp.zeros(1, jnp.int32)
    rows = GroupTable(table.page_table[None], table.kv_lens[None])
    batch = Batch.prefill(
        Sequences((rows,), none, num_tokens[None], none == 0, None).advanced(-waiting),
        waiting[None],
        len(ring),
        lambda owners, _: owners,
        none,
    )
    if layer.head_lens is not None:
        batch = heads.split_batch(batch, heads.lens_of(layer, rows.page_table), layer.page_size)
        q, layer = heads.split(q, kv_heads), layer.with_heads(1)
    layer = accumulated(layer, q, batch.table, batch.q_starts, None, reduce, backend)
    return dataclasses.replace(layer.with_heads(kv_heads), num_observed=counts)
