"""Writes to a layer's pages. A slot mapping has each token's `page * page_size + row`, or -1."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxllm.kv_cache.batch import Batch
from jaxllm.kv_cache.layer_cache import LayerCache
from jaxllm.layers.fused_qkv import FusedQKV
from pallas_kernels.backends import Backend
from pallas_kernels.kv_cache import rope_and_append
from pallas_kernels.sparse import write_summaries


def append(
    layer: LayerCache,
    qkv: FusedQKV,
    slot_mapping: Int[Array, " tokens"],
    backend: Backend,
    q_len: int = 1,
) -> tuple[Float[Array, "tokens q_heads d"], LayerCache]:
    """Writes a step's keys and values, and returns its queries. Both have RoPE applied."""
    q, k, v = rope_and_append(
        qkv.fused,
        *qkv.rotate,
        layer.stored_k,
        layer.stored_v,
        slot_mapping,
        dtype=layer.dtype,
        norms=qkv.norms,
        scales=layer.scales,
        q_len=q_len,
        backend=backend,
    )
    return q, summarised(dataclasses.replace(layer, stored_k=k, stored_v=v), slot_mapping)


def keep_queries(
    layer: LayerCache, q: Float[Array, "tokens q_heads d"], batch: Batch
) -> LayerCache:
    """Leaves each sequence's last queries in its buffer, if the layer has any."""
    if (buffers := layer.query_buffers) is None or batch.sequences.query_buffer is None:
        return layer
    flat, places = buffers.reshape(-1, *q.shape[1:]), batch.query_buffer_mapping(buffers.shape[1])
    flat = flat.at[jnp.where(places < 0, len(flat), places)].set(
        q, mode="drop", unique_indices=True
    )
    return dataclasses.replace(layer, query_buffers=flat.reshape(buffers.shape))


def summarised(layer: LayerCache, slot_mapping: Int[Array, " tokens"]) -> LayerCache:
    """Adds the summaries that these slots complete, if the layer has summaries."""
    if layer.stored_summaries is None or layer.summary_dtype is None:
        return layer
    types = {"dtype": layer.dtype, "summary_dtype": layer.summary_dtype}
    summaries = write_summaries(layer.stored_summaries, layer.stored_k, slot_mapping, **types)
    return dataclasses.replace(layer, stored_summaries=summaries)
