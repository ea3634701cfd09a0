"""Runs the model on a paged cache. The core's functions and the step all come through here."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from jaxllm.kv_cache import latent_attention, recurrent
from jaxllm.kv_cache.attention import PagedAttention
from jaxllm.kv_cache.batch import Batch
from jaxllm.kv_cache.paged_cache import Layers, PagedCache
from jaxllm.kv_cache.recurrent import PagedRecurrence
from jaxllm.kv_cache.spec import CacheSpec
from jaxllm.layers.execution import ExecutionConfig
from jaxllm.layers.fused_qkv import FusedQKV
from jaxllm.layers.latent import LatentHeads
from jaxllm.layers.lm_head import LMHead
from jaxllm.layers.recurrence import Op
from jaxllm.models.params import Params
from jaxllm.models.sharding import as_shard, run_model, specs
from jaxllm.sparse.policy import PolicyArrays
from pallas_kernels.invariance import batch_invariant

type Reader = PagedAttention | PagedRecurrence


def run[C: PagedCache](
    params: Params,
    cache: C,
    batch: Batch,
    read: Callable[[LMHead, Any], Any] = lambda head, _: head.logits(),
    given: Any = None,
    only_logits: bool = False,
) -> tuple[Any, C]:
    """Caches a packed batch, and returns `read(head, given)`, which each device computes alike.

    The head's logits are those after each sequence's last token or, in a batch that only decodes,
    after every token.
    """
    spec, cache = cache.spec, recurrent.accepted(cache)
    spec.check_model(params)
    execution = ExecutionConfig(spec.backend, spec.parallel, only_logits=only_logits)

    def on_shard(
        params: Params, pools: Layers, batch: Batch, arrays: PolicyArrays, given: Any
    ) -> tuple[Any, Layers, Any]:
        shard = as_shard(params)
        *readers, last = _readers(shard, spec, pools, batch, arrays)
        if only_logits and isinstance(last, PagedAttention) and not spec.policy:
            last = dataclasses.replace(last, only_last_rows=True, cascade=None)
        states = list(zip([*readers, last], pools, strict=True))
        rows = None if batch.decode_only else batch.last_rows
        where = batch.positions, batch.prompt_lens[batch.owners]
        inputs = batch.tokens, *where, jax.tree_util.Partial(_attend), states, rows
        with batch_invariant(spec.batch_invariant):
            head, new = run_model(shard, execution, *inputs)
            found = read(head, given)
        return found, *recurrent.without_drafts(tuple(layer for _, layer in new))

    weights, layout = (specs(params), cache.partition_specs()) if params.mesh else (P(), P())
    arguments = params, cache.pools, batch, cache.policy_arrays, given
    found, pools, drafts = spec.parallel.run(
        on_shard, arguments, (weights, layout, P(), P(), P()), (P(), layout, spec.parallel.spec(0))
    )
    return found, dataclasses.replace(cache, pools=pools, drafts=drafts)


def _readers(
    params: Params, spec: CacheSpec, pools: Layers, batch: Batch, arrays: PolicyArrays
) -> list[Reader]:
    """Each layer's. One that shares another's keys and values reads them as that does."""
    readers, config = dict[int, Reader](), params.config
    for index, group in enumerate(spec.groups):
        if group is spec.recurrent:
            readers |= dict.fromkeys(
                group.layers, PagedRecurrence(batch.of_group(index), group.backend)
            )
            continue
        backends = group.backend, group.selection_backend
        if params.score_mod:  # only the ops can tell whether their kernels take it
            backends = spec.asked, spec.asked
        own = PagedAttention(batch.of_group(index), *backends, spec, arrays)
        layers, plans = [pools[n] for n in group.layers], list[Any]()
        # A plan for each of many budgets would not pay.
        if (
            layers
            and group.cascades
            and index == 0
            and not (params.score_mod or spec.batch_invariant)
        ):
            plans = own.plans(layers, config.num_attention_heads)
        for n, topk, plan in itertools.zip_longest(group.layers, group.topks, plans):
            number = jnp.int32(n) if spec.policy and spec.policy.score_hidden else None
            readers[n] = dataclasses.replace(own, topk=topk, layer_index=number, cascade=plan)
    return [readers[n if n in readers else config.kv_source(n)] for n in range(len(pools))]


def _attend(
    request: FusedQKV | LatentHeads | Op, state: tuple[Any, Any]
) -> tuple[Array, tuple[Reader, Any]]:
    """A layer's state is its reader, and its own arrays."""
    reader, layer = state
    if isinstance(request, LatentHeads):
        out, layer = latent_attention.attend(
            request, layer, reader.batch, reader.backend, reader.cascade
        )
    elif isinstance(request, FusedQKV) and request.shared:
        out, _ = reader(request, request.shared[1])
    else:
        out, layer = reader(request, layer)
    return out, (reader, layer)
