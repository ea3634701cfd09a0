"""Writes to a layer's pools. A slot mapping has each token's `page * page_size + row`, or -1."""

import dataclasses
from collections.abc import Sequence

from jaxtyping import Array, Float, Int, Shaped

from jaxllm.kv_cache.pools import Pools
from jaxllm.models.fused_qkv import FusedQKV
from pallas_kernels.backends import Backend
from pallas_kernels.kv_cache import rope_and_append, write_pages
from pallas_kernels.sparse import write_summaries


def append(
    pools: Pools, qkv: FusedQKV, slot_mapping: Int[Array, " tokens"], backend: Backend
) -> tuple[Float[Array, "tokens q_heads d"], Pools]:
    """Writes a step's keys and values, and returns its queries. Both have RoPE applied."""
    q, k, v = rope_and_append(
        qkv.fused,
        *qkv.rotate,
        pools.stored_k,
        pools.stored_v,
        slot_mapping,
        dtype=pools.dtype,
        norms=qkv.norms,
        scales=pools.scales,
        backend=backend,
    )
    return q, _summarised(dataclasses.replace(pools, stored_k=k, stored_v=v), slot_mapping)


def store_pages(
    layers: Sequence[Pools],
    k: Sequence[Shaped[Array, "n kv_heads page_size d"]],
    v: Sequence[Shaped[Array, "n kv_heads page_size d"]],
    slot_mapping: Int[Array, "n page_size"],
    backend: Backend,
) -> tuple[Pools, ...]:
    """Writes pages of keys and values that are already in their stored form, to each of `layers`.

    Each row of `slot_mapping` is one page, which is skipped if its first slot is -1. A -1 further
    on only keeps a summary from being written.
    """
    pools = [*(layer.stored_k for layer in layers), *(layer.stored_v for layer in layers)]
    pages = slot_mapping[:, 0] // layers[0].page_size
    pools = write_pages(pools, [*k, *v], pages, backend=backend)
    written = (
        dataclasses.replace(layer, stored_k=pools[index], stored_v=pools[len(layers) + index])
        for index, layer in enumerate(layers)
    )
    return tuple(_summarised(layer, slot_mapping.ravel()) for layer in written)


def _summarised(pools: Pools, slot_mapping: Int[Array, " tokens"]) -> Pools:
    """Adds the summaries that these slots complete, if the pools have summaries."""
    if pools.stored_summaries is None or pools.summary_dtype is None:
        return pools
    types = {"dtype": pools.dtype, "summary_dtype": pools.summary_dtype}
    summaries = write_summaries(pools.stored_summaries, pools.stored_k, slot_mapping, **types)
    return dataclasses.replace(pools, stored_summaries=summaries)
