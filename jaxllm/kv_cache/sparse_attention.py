"""The `attend` of a cache with a sparse policy."""

import dataclasses

import flax.struct
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

import pallas_kernels
from jaxllm.kv_cache.attention import Options, PagedAttention
from jaxllm.kv_cache.batch import SparseStep
from jaxllm.kv_cache.pools import Pools
from jaxllm.models.fused_qkv import FusedQKV
from jaxllm.sparse.inputs import Candidates
from pallas_kernels.backends import backend_without_triton


@flax.struct.dataclass
class SparseAttention(PagedAttention):
    """Prompts attend densely, and decodes select what they read. Both leave their last queries."""

    step: SparseStep

    def _append(
        self, qkv: FusedQKV, pools: Pools
    ) -> tuple[Float[Array, "tokens q_heads d"], Pools]:
        q, pools = super()._append(qkv, pools)
        return q, self._with_query_buffers(q, pools)

    def _with_query_buffers(self, q: Float[Array, "tokens q_heads d"], pools: Pools) -> Pools:
        if (buffers := pools.query_buffers) is None or self.step.buffer_index is None:
            return pools
        flat = buffers.reshape(-1, *q.shape[1:])
        places = self.batch.query_buffer_mapping(buffers.shape[1])
        flat = flat.at[jnp.where(places < 0, len(flat), places)].set(
            q, mode="drop", unique_indices=True
        )
        return dataclasses.replace(pools, query_buffers=flat.reshape(buffers.shape))

    def _mixed(
        self, q: Float[Array, "tokens q_heads d"], pools: Pools, options: Options
    ) -> Float[Array, "tokens q_heads d"]:
        if (decodes := self.step.decodes) is None:
            return super()._mixed(q, pools, options)
        batch = self.batch
        # `paged_attention` would read all of the decodes' slots, so the batch is split here.
        # The decodes lead it, and to the prefill kernel their rows are padding.
        where = batch.page_table, batch.kv_lens, jnp.maximum(batch.q_starts, decodes)
        out = pallas_kernels.paged_prefill(
            q, pools.k, pools.v, *where, backend=self.backend, **options
        )
        rows = jnp.arange(min(len(batch.kv_lens), len(q)))
        kv_lens = jnp.where(rows < decodes, batch.kv_lens[: len(rows)], 0)
        decoded = self._decode(q[: len(rows)], pools, kv_lens, options)
        # XLA makes a scatter in place, where it would copy `out` to add to a slice of it.
        return out.at[jnp.where(rows < decodes, rows, len(q))].set(decoded, mode="drop")

    def _decode(
        self,
        q: Float[Array, "rows q_heads d"],
        pools: Pools,
        kv_lens: Int[Array, " batch"],
        options: Options,
    ) -> Float[Array, "rows q_heads d"]:
        policy, summaries, backend = self.step.policy, pools.summaries, self.backend
        if self.step.decodes is None or summaries is None or policy.topk is None:
            return super()._decode(q, pools, kv_lens, options)
        # Each token of a chain selects for itself, as if those after it were not there.
        nodes = self.batch.nodes
        table = self.batch.page_table[: len(kv_lens), : self.step.width].repeat(nodes, axis=0)
        kv_lens = (kv_lens[:, None] + jnp.arange(1 - nodes, 1)).ravel().clip(0)
        counts = jnp.maximum(kv_lens - 1, 0) // policy.page_size
        scores = policy.rank_summaries(
            q, Candidates(summaries, table, counts, backend_without_triton(backend))
        )
        k = min(policy.topk - 1, scores.shape[2])
        selected = pallas_kernels.top_k(scores, counts, k, backend=backend_without_triton(backend))
        return pallas_kernels.sparse_decode(
            q,
            pools.k,
            pools.v,
            table,
            kv_lens,
            selected,
            summary_size=policy.page_size,
            logits_soft_cap=options["logits_soft_cap"],
            sinks=options["sinks"],
            backend=backend,
        )
