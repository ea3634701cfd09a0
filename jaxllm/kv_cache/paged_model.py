"""Runs the model on a paged cache. The core's steps and the engine's both come through here."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jaxtyping import Array

from jaxllm.kv_cache import latent_attention
from jaxllm.kv_cache.attention import PagedAttention
from jaxllm.kv_cache.batch import Batch
from jaxllm.kv_cache.pools import Pools
from jaxllm.kv_cache.sharding import over_heads
from jaxllm.kv_cache.sparse_attention import SparseAttention
from jaxllm.models.execution import CacheGroup, ExecutionConfig
from jaxllm.models.fused_qkv import FusedQKV
from jaxllm.models.latent import LatentHeads
from jaxllm.models.lm_head import LMHead
from jaxllm.models.params import Params
from jaxllm.models.shards import as_shard, run_model, specs


def run_batch(
    params: Params,
    pools: tuple[Pools, ...],
    batches: Sequence[Batch],
    execution: ExecutionConfig,
    read: Callable[[LMHead, Any], Any] = lambda head, _: head.logits(),
    given: Any = None,
) -> tuple[Any, tuple[Pools, ...]]:
    """Caches a packed batch, and returns `read(head, given)`, which each device computes alike.

    The head's logits are those after each sequence's last token or, in a batch that only decodes,
    after every token. `batches` has the batch for each cache group.
    """

    def attention(group: CacheGroup, batch: Batch) -> PagedAttention:
        if batch.sparse and not group.windowed:
            return SparseAttention(batch, execution.backend, batch.sparse)
        return PagedAttention(batch, execution.backend)

    def run(pools: tuple[Pools, ...], params: Params, batches: Any, given: Any) -> tuple[Any, Any]:
        batch, groups = batches[0], zip(execution.cache_groups, batches, strict=True)
        of_layer = {layer: attention(g, own) for g, own in groups for layer in g.layers}
        states = [(of_layer[layer], held) for layer, held in enumerate(pools)]
        rows = None if batch.decode_only else batch.last_rows
        where = batch.positions, batch.prompt_lens[batch.sequences]
        inputs = batch.tokens, *where, jax.tree_util.Partial(_attend), states, rows
        out, pools = run_model(as_shard(params), execution, *inputs)
        return read(out, given), pools

    sharded = (specs(params),) if params.mesh else ()
    return over_heads(execution.parallel, run, pools, params, batches, given, specs=sharded)


def _attend(
    qkv: FusedQKV | LatentHeads, state: tuple[PagedAttention, Pools]
) -> tuple[Array, Pools]:
    """A layer's state is its cache group's attention, and its own pools."""
    attention, pools = state
    if isinstance(qkv, LatentHeads):
        return latent_attention.attend(qkv, pools, attention.batch, attention.backend)
    return attention(qkv, pools)
