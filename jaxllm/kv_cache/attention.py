"""The `attend` that the model is handed when it runs on a paged cache."""

import dataclasses
from typing import Any, Self

import flax.struct
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

import pallas_kernels
from jaxllm.kv_cache import write
from jaxllm.kv_cache.batch import Batch
from jaxllm.kv_cache.groups import GroupSpec, Latent
from jaxllm.kv_cache.layer_cache import LayerCache
from jaxllm.kv_cache.spec import query_type
from jaxllm.layers.fused_qkv import FusedQKV
from jaxllm.sparse.inputs import Candidates
from jaxllm.sparse.policy import Policy
from pallas_kernels.attention import split_mixed_batch
from pallas_kernels.backends import Backend, backend_without_triton

type Options = dict[str, Any]  # the layer's, for the kernels


@flax.struct.dataclass
class PagedAttention:
    """Writes a layer's new keys and values, then attends. Where the layer has summaries, a decode
    reads only the slots that `policy` selects.

    All writes come first, so a sequence can read pages that another one fills in the same step.
    """

    batch: Batch
    backend: Backend = flax.struct.field(pytree_node=False)
    selection_backend: Backend = flax.struct.field(pytree_node=False)
    policy: Policy | None = flax.struct.field(pytree_node=False)
    cascade: Any = None  # the plan by which its layers read shared pages once

    def planned(
        self, group: GroupSpec, layer: LayerCache, q_heads: int, q_dtype: DTypeLike
    ) -> Self:
        """With a plan for all the group's layers, if their decodes can share pages."""
        batch, lens = self.batch, self.batch.table.kv_lens
        decodes = batch.decode_only or batch.decodes is not None
        if not (decodes and batch.sequences.cascade and group.cascades):
            return self
        q = jnp.zeros((len(lens), batch.nodes, q_heads, group.head_dim), q_dtype)
        lens = lens if batch.decodes is None else jnp.where(batch.decodes, lens, 0)
        pool = layer.k[:, 0] if isinstance(group, Latent) else layer.k
        plan = pallas_kernels.plan_cascade(
            q, pool, batch.decode_table(layer.page_size), lens, backend=self.backend
        )
        return dataclasses.replace(self, cascade=plan)

    def __call__(
        self, qkv: FusedQKV, layer: LayerCache
    ) -> tuple[Float[Array, "tokens q_heads d"], LayerCache]:
        batch, page_table = self.batch, self.batch.table.page_table
        with jax.named_scope("cache_write"):
            q, layer = write.append(layer, qkv, batch.slot_mapping(layer.page_size), self.backend)
            layer = write.keep_queries(layer, q, batch)
        k_scale, v_scale = (1, 1) if layer.scales is None else layer.scales
        scaled = (q * k_scale).astype(query_type(q.dtype, layer.dtype))
        options: Options = {n: getattr(qkv, n) for n in ("logits_soft_cap", "sinks", "score_mod")}
        dense = {"window_left": qkv.window_left, "backend": self.backend, **options}

        def prefill(q_starts: Int[Array, " batch+1"], kv_lens: Int[Array, " batch"]) -> Array:
            where = page_table, kv_lens, q_starts
            return pallas_kernels.paged_prefill(scaled, layer.k, layer.v, *where, **dense)

        def decode(q: Float[Array, "batch nodes heads d"], kv_lens: Int[Array, " batch"]) -> Array:
            if layer.summaries is not None:
                return self._select(q, layer, kv_lens, options)
            inputs = q, layer.k, layer.v, batch.decode_table(layer.page_size), kv_lens
            if self.cascade is None:
                return pallas_kernels.paged_decode(*inputs, mask=tree_mask(batch), **dense)
            return pallas_kernels.cascade_decode(
                *inputs, mask=tree_mask(batch), plan=self.cascade, **dense
            )

        out = attend_by_kind(batch, scaled, prefill, decode)
        return (out * v_scale).astype(q.dtype), layer

    def _select(
        self,
        q: Float[Array, "batch nodes heads d"],
        layer: LayerCache,
        kv_lens: Int[Array, " batch"],
        options: Options,
    ) -> Float[Array, "batch nodes heads d"]:
        """Each token of a chain selects for itself, as if those after it were not there."""
        policy, nodes, rows = self.policy, q.shape[1], q.reshape(-1, *q.shape[2:])
        assert policy and policy.topk and layer.summaries is not None
        table = self.batch.table.page_table[:, : self.batch.sequences.selection_width]
        table, backend = table.repeat(nodes, axis=0), backend_without_triton(self.selection_backend)
        kv_lens = (kv_lens[:, None] + jnp.arange(1 - nodes, 1)).ravel().clip(0)
        counts = jnp.maximum(kv_lens - 1, 0) // policy.page_size
        scores = policy.rank_summaries(rows, Candidates(layer.summaries, table, counts, backend))
        k = min(policy.topk - 1, scores.shape[2])
        return pallas_kernels.sparse_decode(
            rows,
            layer.k,
            layer.v,
            table,
            kv_lens,
            pallas_kernels.top_k(scores, counts, k, backend=backend),
            summary_size=policy.page_size,
            backend=self.selection_backend,
            **options,
        ).reshape(q.shape)


def attend_by_kind(
    batch: Batch, q: Float[Array, "tokens heads d"], prefill: Any, decode: Any
) -> Float[Array, "tokens heads value_d"]:
    """Gives the prompts and the decodes each to their function, as `split_mixed_batch` takes it."""
    kv_lens = batch.table.kv_lens
    if batch.decode_only:
        out = decode(q.reshape(len(kv_lens), -1, *q.shape[1:]), kv_lens)
        return out.reshape(len(q), *out.shape[2:])
    if batch.decodes is None:
        return prefill(batch.q_starts, kv_lens)
    return split_mixed_batch(q, batch.q_starts, kv_lens, batch.decodes, prefill, decode)


def tree_mask(batch: Batch) -> Array | None:
    count = len(batch.prompt_lens)
    return None if batch.tree is None else jnp.broadcast_to(batch.tree, (count, *batch.tree.shape))
