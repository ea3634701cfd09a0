"""The `attend` that the model is handed when it runs on a paged cache."""

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int

import pallas_kernels
from jaxllm.kv_cache import heads, token_scores, write
from jaxllm.kv_cache.batch import Batch, GroupTable
from jaxllm.kv_cache.layer_cache import LayerCache
from jaxllm.kv_cache.spec import CacheSpec, query_type
from jaxllm.layers.fused_qkv import FusedQKV
from jaxllm.sparse.inputs import Candidates
from jaxllm.sparse.policy import Policy, PolicyArrays
from pallas_kernels.attention import split_mixed_batch
from pallas_kernels.backends import Backend, backend_without_triton
from pallas_kernels.invariance import by_row

type Options = dict[str, Any]  # the layer's, for the kernels


@flax.struct.dataclass
class PagedAttention:
    """Writes a layer's new keys and values, then attends. Where the layer has summaries, a decode
    reads only the slots that `policy` selects.

    All writes come first, so a sequence can read pages that another one fills in the same step.
    A layer that shares another's keys and values writes nothing.
    """

    batch: Batch
    backend: Backend = flax.struct.field(pytree_node=False)
    selection_backend: Backend = flax.struct.field(pytree_node=False)
    spec: CacheSpec = flax.struct.field(pytree_node=False)
    policy_arrays: PolicyArrays
    topk: int | None = flax.struct.field(pytree_node=False, default=None)
    layer_index: Int[Array, ""] | None = None  # for a policy that reads hidden states
    cascade: Any = None  # one of `plans`
    only_last_rows: bool = flax.struct.field(pytree_node=False, default=False)  # the rest get zeros

    @property
    def policy(self) -> Policy | None:
        return self.spec.policy_with(self.policy_arrays)

    def plans(self, layers: Sequence[LayerCache], q_heads: int) -> list[Any]:
        """For each of a group's layers, the plan by which its decodes read shared pages once.

        Layers whose heads have their own lengths each need another. One call makes them all, since
        that takes dozens of small kernels.
        """
        batch, first = self.batch, layers[0]
        if not (batch.sequences.cascade and (batch.decode_only or batch.decodes is not None)):
            return [None] * len(layers)
        if first.head_lens is None:
            return [self._plan(batch, first, q_heads)] * len(layers)

        def of_layer(lens: Int[Array, "batch heads 2"]) -> Any:
            own = heads.split_batch(batch, lens, first.page_size)
            return self._plan(own, first.with_heads(1), q_heads // lens.shape[1])

        lens = jnp.stack([heads.lens_of(layer, batch.table.page_table) for layer in layers])
        plans = jax.vmap(of_layer)(lens)
        return [jax.tree.map(operator.itemgetter(n), plans) for n in range(len(layers))]

    def _plan(self, batch: Batch, layer: LayerCache, q_heads: int) -> Any:
        lens, spec = batch.table.kv_lens, self.spec
        shape = len(lens), batch.nodes, q_heads, layer.stored_k.shape[3]
        q = jnp.zeros(shape, query_type(spec.model_dtype, spec.dtype))
        lens = lens if batch.decodes is None else jnp.where(batch.decodes, lens, 0)
        pool = layer.k[:, 0] if spec.config.latent else layer.k
        table = batch.decode_table(layer.page_size)
        return pallas_kernels.plan_cascade(q, pool, table, lens, backend=self.backend)

    def __call__(
        self, qkv: FusedQKV, layer: LayerCache
    ) -> tuple[Float[Array, "tokens q_heads d"], LayerCache]:
        scores, count = self._first_scores(qkv, layer), layer.stored_k.shape[1]
        if layer.head_lens is None:
            q, out, layer = self._attend(qkv, scores, layer)
        else:
            lens = heads.lens_of(layer, self.batch.table.page_table)
            own = dataclasses.replace(
                self, batch=heads.split_batch(self.batch, lens, layer.page_size)
            )
            scores = None if scores is None else heads.split(scores, count)
            q, out, layer = own._attend(heads.split_qkv(qkv), scores, layer.with_heads(1))
            q, out, layer = heads.join(q, count), heads.join(out, count), layer.with_heads(count)
        with jax.named_scope("cache_write"):
            layer = write.keep_queries(layer, q, self.batch)
        return out, token_scores.with_prompts_observed(layer, self.batch)

    def _first_scores(
        self, qkv: FusedQKV, layer: LayerCache
    ) -> Float32[Array, "tokens kv_heads"] | None:
        """None if no cut could read them. A later prompt may find a reply's pages in the prefix
        cache, unless its policy accumulates."""
        policy, (tokens, count) = self.policy, qkv.fused.shape[:2]
        if policy is None or layer.scores is None or qkv.shared:
            return None
        if self.batch.decode_only and policy.accumulate and not policy.evict_every:
            return None
        if not policy.score_hidden:
            return jnp.zeros((tokens, count), jnp.float32)
        assert qkv.hidden is not None and self.layer_index is not None
        every = policy.score_hidden(qkv.hidden, self.layer_index).astype(jnp.float32)
        return every[:, self.spec.parallel.shard_index() * count + jnp.arange(count)]

    def _attend(
        self, qkv: FusedQKV, scores: Float32[Array, "tokens kv_heads"] | None, layer: LayerCache
    ) -> tuple[Float[Array, "tokens q_heads d"], Float[Array, "tokens q_heads d"], LayerCache]:
        """Returns the queries too."""
        batch, page_table = self.batch, self.batch.table.page_table
        with jax.named_scope("cache_write"):
            slot_mapping = batch.slot_mapping(layer.page_size)
            if qkv.shared:
                q = qkv.apart(backend_without_triton(self.backend))[0]
            else:
                q_len = batch.nodes if batch.decode_only and layer.summaries is None else 1
                q, layer = write.append(layer, qkv, slot_mapping, self.backend, q_len)
            layer = layer if scores is None else token_scores.written(layer, scores, slot_mapping)
        k_scale, v_scale = (None, None) if layer.scales is None else layer.scales
        scaled = _times(q, k_scale, query_type(q.dtype, layer.dtype))
        options: Options = {n: getattr(qkv, n) for n in ("logits_soft_cap", "sinks", "score_mod")}
        dense = {"window_left": qkv.window_left, "backend": self.backend, **options}
        reduce = scores is not None and self.spec.policy and self.spec.policy.accumulate

        def prefill(q_starts: Int[Array, " batch+1"], kv_lens: Int[Array, " batch"]) -> Array:
            nonlocal layer
            inputs = scaled, layer.k, layer.v, page_table, kv_lens, q_starts
            if not reduce:
                return pallas_kernels.paged_prefill(*inputs, **dense)
            assert batch.sequences.query_buffer is not None
            out, lse = pallas_kernels.paged_prefill(*inputs, return_lse=True, **dense)
            # A policy's scores know nothing of soft caps and sinks.
            lse = lse if all(option is None for option in options.values()) else None
            table = GroupTable(page_table, jnp.where(batch.sequences.query_buffer < 0, 0, kv_lens))
            layer = token_scores.accumulated(
                layer, scaled, table, q_starts, lse, reduce, self.backend
            )
            return out

        def decode(q: Float[Array, "batch nodes heads d"], kv_lens: Int[Array, " batch"]) -> Array:
            if layer.summaries is not None:
                return self._select(q, layer, kv_lens, options)
            inputs = q, layer.k, layer.v, batch.decode_table(layer.page_size), kv_lens
            if self.cascade is None:
                return pallas_kernels.paged_decode(*inputs, mask=tree_mask(batch), **dense)
            return pallas_kernels.cascade_decode(
                *inputs, mask=tree_mask(batch), plan=self.cascade, **dense
            )

        if self.only_last_rows:
            out = _decode_last_rows(batch, scaled, decode)
        else:
            out = attend_by_kind(batch, scaled, prefill, decode)
        return q, _times(out, v_scale, q.dtype), layer

    def _select(
        self,
        q: Float[Array, "batch nodes heads d"],
        layer: LayerCache,
        kv_lens: Int[Array, " batch"],
        options: Options,
    ) -> Float[Array, "batch nodes heads d"]:
        """Each token of a chain selects for itself, as if those after it were not there."""
        policy, nodes, rows = self.policy, q.shape[1], q.reshape(-1, *q.shape[2:])
        assert policy and self.topk and layer.summaries is not None
        table = self.batch.table.page_table[:, : self.batch.sequences.decode_width]
        table, backend = table.repeat(nodes, axis=0), backend_without_triton(self.selection_backend)
        kv_lens = (kv_lens[:, None] + jnp.arange(1 - nodes, 1)).ravel().clip(0)
        counts = jnp.maximum(kv_lens - 1, 0) // policy.page_size
        scores = policy.rank_summaries(rows, Candidates(layer.summaries, table, counts, backend))
        k = min(self.topk - 1, scores.shape[2])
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


def _times(x: Array, scale: Float32[Array, ""] | None, dtype: np.dtype) -> Array:
    if scale is None and x.dtype == dtype:
        return x
    return by_row(lambda x, y: (x * y).astype(dtype), x, shared=(1 if scale is None else scale,))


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


def _decode_last_rows(
    batch: Batch, q: Float[Array, "tokens heads d"], decode: Any
) -> Float[Array, "tokens heads d"]:
    """A sequence's last token sees all its keys, as a decode does."""
    has_rows = jnp.diff(batch.q_starts) > 0
    out = decode(q[batch.last_rows, None], jnp.where(has_rows, batch.table.kv_lens, 0))[:, 0]
    rows = jnp.where(has_rows, batch.last_rows, len(q))
    return jnp.zeros((len(q), *out.shape[1:]), out.dtype).at[rows].set(out, mode="drop")


def tree_mask(batch: Batch) -> Array | None:
    count = len(batch.prompt_lens)
    return None if batch.tree is None else jnp.broadcast_to(batch.tree, (count, *batch.tree.shape))
