"""Latent attention on a paged cache, which holds one row for each token.

A decode attends to the rows themselves, with the key's matrix absorbed into its query. That takes
more than three times the arithmetic, which a prompt cannot afford. So a prompt's keys and values
are expanded, and so are those of the rows that are cached before it, `SPAN` at a time.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int

import pallas_kernels
from jaxllm.kv_cache.attention import attend_by_kind, tree_mask
from jaxllm.kv_cache.batch import Batch
from jaxllm.kv_cache.layer_cache import LayerCache
from jaxllm.kv_cache.spec import query_type
from jaxllm.layers.latent import LatentHeads
from pallas_kernels.backends import Backend
from pallas_kernels.kv_cache import saturate, sequence_of_rows, write_slots

SPAN = 4096

type _Out = Float[Array, "tokens heads value_d"]


def attend(
    heads: LatentHeads, layer: LayerCache, batch: Batch, backend: Backend, cascade: Any
) -> tuple[_Out, LayerCache]:
    """A row has one scale, which is that of the keys."""
    scale = layer.scale(0)
    slots = batch.slot_mapping(layer.page_size)
    with jax.named_scope("cache_write"):
        stored = saturate(heads.rows.astype(jnp.float32) / scale, layer.dtype)
        layer = dataclasses.replace(
            layer, stored_k=write_slots(layer.stored_k, stored[:, None], slots)
        )

    def decode(q: Float[Array, "batch nodes heads d"], kv_lens: Int[Array, " batch"]) -> Array:
        latent = pallas_kernels.mla_decode(
            (heads.absorbed(q) * scale).astype(query_type(q.dtype, layer.dtype)),
            layer.k[:, 0],
            batch.decode_table(layer.page_size),
            kv_lens,
            scale=q.shape[3] ** -0.5,
            value_size=heads.to_values.shape[2],
            plan=cascade,
            mask=tree_mask(batch),
            score_mod=heads.score_mod,
            backend=backend,
        )
        return heads.values_of((latent * scale).astype(q.dtype))

    def prefill(q_starts: Int[Array, " batch+1"], kv_lens: Int[Array, " batch"]) -> _Out:
        cached = jnp.maximum(kv_lens - jnp.diff(q_starts), 0) * (jnp.diff(q_starts) > 0)
        return _prefill(heads, layer, batch.table.page_table, q_starts, slots, cached, backend)

    return attend_by_kind(batch, heads.q, prefill, decode), layer


def _prefill(
    heads: LatentHeads,
    layer: LayerCache,
    page_table: Int[Array, "batch width"],
    q_starts: Int[Array, " batch+1"],
    slots: Int[Array, " tokens"],
    cached: Int[Array, " batch"],
    backend: Backend,
) -> _Out:
    """Attends to the new tokens, and then to the `cached` ones of all sequences laid end to end."""
    size, cached_starts = layer.page_size, jnp.pad(jnp.cumsum(cached, dtype=jnp.int32), (1, 0))
    span = min(SPAN, page_table.size * size)

    def over(
        slots: Int[Array, " keys"],
        starts: Int[Array, " batch+1"],
        first_keys: Int[Array, " batch"],
        causal: bool,
    ) -> tuple[_Out, Array]:
        rows = layer.stored_k.reshape(-1, heads.rows.shape[1]).at[slots].get(mode="clip")
        rows = rows.view(layer.dtype).astype(jnp.float32) * layer.scale(0)
        k, v = heads.expanded(rows.astype(heads.q.dtype))
        options: Any = {"causal": causal, "return_lse": True, "backend": backend}
        if heads.score_mod:
            options |= {"score_mod": heads.score_mod, "first_slots": (cached, first_keys)}
        return pallas_kernels.ragged_attention(heads.q, k, v, q_starts, starts, **options)

    def add(
        index: Int[Array, ""], found: tuple[_Out, Float32[Array, "tokens heads"]]
    ) -> tuple[_Out, Array]:
        starts = cached_starts - index * span  # of each sequence's keys, within this span
        sequences = sequence_of_rows(starts, span)
        positions = jnp.arange(span) - starts[sequences]
        slots = page_table[sequences, positions // size] * size + positions % size
        more = over(slots, starts.clip(0, span), jnp.maximum(-starts[:-1], 0), causal=False)
        return pallas_kernels.merge_attention(*zip(found, more, strict=True))

    own = over(slots, q_starts, cached, causal=True)
    return lax.fori_loop(0, -(-cached_starts[-1] // span), add, own)[0]
