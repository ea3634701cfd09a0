"""Latent attention on a paged cache, which holds one row for each token.

A decode attends to the rows themselves, with the key's matrix absorbed into its query. That takes
more than three times the arithmetic, which a prompt cannot afford. So a prompt's keys and values
are expanded, and so are those of the rows that are cached before it, `SPAN` at a time.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int

import pallas_kernels
from jaxllm.kv_cache.batch import Batch
from jaxllm.kv_cache.format import query_type
from jaxllm.kv_cache.pools import Pools
from jaxllm.models.latent import LatentHeads
from pallas_kernels.backends import Backend
from pallas_kernels.kv_cache import saturate, sequence_of_rows, write_slots

SPAN = 4096

type _Out = Float[Array, "tokens heads value_d"]


def attend(heads: LatentHeads, pools: Pools, batch: Batch, backend: Backend) -> tuple[_Out, Pools]:
    """A row has one scale, which is that of the keys."""
    scale = 1 if pools.scales is None else pools.scales[0]
    slots = batch.slot_mapping(pools.page_size)
    with jax.named_scope("cache_write"):
        stored = saturate(heads.rows.astype(jnp.float32) / scale, pools.dtype)
        pools = dataclasses.replace(
            pools, stored_k=write_slots(pools.stored_k, stored[:, None], slots)
        )

    def decode(q: Float[Array, "batch nodes heads d"], kv_lens: Int[Array, " batch"]) -> Array:
        tree = batch.tree
        latent = pallas_kernels.mla_decode(
            (heads.absorbed(q) * scale).astype(query_type(q.dtype, pools.dtype)),
            pools.k[:, 0],
            batch.page_table,
            kv_lens,
            scale=q.shape[3] ** -0.5,
            value_size=heads.to_values.shape[2],
            mask=None if tree is None else jnp.broadcast_to(tree, (len(q), *tree.shape)),
            backend=backend,
        )
        return heads.values_of((latent * scale).astype(q.dtype))

    if batch.decode_only:
        out = decode(heads.q.reshape(len(batch.kv_lens), -1, *heads.q.shape[1:]), batch.kv_lens)
        return out.reshape(len(heads.q), *out.shape[2:]), pools
    starts, counts = batch.q_starts, jnp.diff(batch.q_starts)
    single = counts == 1
    out = _prefill(
        heads, pools, batch, slots, jnp.where(counts > 1, batch.kv_lens - counts, 0), backend
    )
    decoded = decode(heads.q[starts[:-1], None], jnp.where(single, batch.kv_lens, 0))
    return out.at[jnp.where(single, starts[:-1], len(out))].set(decoded[:, 0], mode="drop"), pools


def _prefill(
    heads: LatentHeads,
    pools: Pools,
    batch: Batch,
    slots: Int[Array, " tokens"],
    cached: Int[Array, " batch"],
    backend: Backend,
) -> _Out:
    """Attends to the new tokens, and then to the `cached` ones of all sequences laid end to end."""
    size, cached_starts = pools.page_size, jnp.pad(jnp.cumsum(cached, dtype=jnp.int32), (1, 0))
    # A sequence with rows costs the kernel a tile. So the decodes that lead the batch get none.
    leading_decodes = jnp.cumprod(jnp.diff(batch.q_starts) == 1).sum()
    q_starts = jnp.maximum(batch.q_starts, leading_decodes)
    span = min(SPAN, batch.page_table.size * size)

    def over(
        slots: Int[Array, " keys"], starts: Int[Array, " batch+1"], causal: bool
    ) -> tuple[_Out, Array]:
        rows = pools.stored_k.reshape(-1, heads.rows.shape[1]).at[slots].get(mode="clip")
        rows = rows.view(pools.dtype).astype(jnp.float32) * (
            1 if pools.scales is None else pools.scales[0]
        )
        k, v = heads.expanded(rows.astype(heads.q.dtype))
        return pallas_kernels.ragged_attention(
            heads.q, k, v, q_starts, starts, causal=causal, return_lse=True, backend=backend
        )

    def add(
        index: Int[Array, ""], found: tuple[_Out, Float32[Array, "tokens heads"]]
    ) -> tuple[_Out, Array]:
        starts = cached_starts - index * span  # of each sequence's keys, within this span
        sequences = sequence_of_rows(starts, span)
        positions = jnp.arange(span) - starts[sequences]
        slots = batch.page_table[sequences, positions // size] * size + positions % size
        more = over(slots, starts.clip(0, span), causal=False)
        return pallas_kernels.merge_attention(*zip(found, more, strict=True))

    return lax.fori_loop(0, -(-cached_starts[-1] // span), add, over(slots, q_starts, causal=True))[
        0
    ]
