"""Scores a cached context by letting the model repeat it. Nothing is written to the cache."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Float, Float32, Int

import pallas_kernels
from jaxllm.kv_cache.groups import PAGE_SIZE
from jaxllm.kv_cache.layer_cache import LayerCache
from jaxllm.kv_cache.paged_cache import Layers, PagedCache
from jaxllm.kv_cache.spec import CacheSpec, query_type
from jaxllm.kv_cache.survivors import Moves
from jaxllm.layers.execution import ExecutionConfig
from jaxllm.layers.fused_qkv import FusedQKV
from jaxllm.models.params import Params
from jaxllm.models.sharding import as_shard, run_model, specs
from jaxllm.programs.program import Program
from jaxllm.sparse.reconstruction import Reconstruction
from pallas_kernels.backends import Backend
from pallas_kernels.promotion import standard_promotion

TILE = 128  # the matmul kernels take a few rows, or a multiple of this

type TokenScores = tuple[Float32[Array, "*batch kv_heads slots"], ...]  # of each layer


class _Chunk(NamedTuple):
    """One pass of the model, as a layer sees it."""

    page_table: Int[Array, " width"]
    kv_len: Int[Array, ""]
    num_queries: Int[Array, ""]
    slots: Int[Array, " scored"]  # the sinks, and then the chunk
    num_slots: Int[Array, ""]


@Program
@jax.named_scope("reconstruction")
@standard_promotion()
def reconstruction_scores(
    params: Params,
    cache: PagedCache,
    tokens: Int[Array, "texts length"],
    text_rows: Int[Array, " batch"],
    moves: tuple[Moves, ...],
) -> TokenScores:
    """`moves` has each cache group's sequences, and `text_rows` their rows of `tokens`. The
    repetition starts at the position `num_tokens`."""

    def on_shard(
        params: Params, pools: Layers, tokens: Array, rows: tuple[Any, ...]
    ) -> TokenScores:
        def of_row(row: tuple[Any, ...]) -> TokenScores:
            return _of_sequence(as_shard(params), cache.spec, pools, tokens[row[0]], row[1:])

        return tuple(parallel.all_gather(x, axis=1) for x in lax.map(of_row, rows))

    parallel = cache.spec.parallel
    weights, layout = (specs(params), cache.partition_specs()) if params.mesh else (P(), P())
    arguments = params, cache.pools, tokens, (text_rows, *moves)
    return parallel.run(on_shard, arguments, (weights, layout, P(), P()), P())


def _of_sequence(
    params: Params,
    spec: CacheSpec,
    pools: Layers,
    text: Int[Array, " length"],
    moves: tuple[Moves, ...],
) -> TokenScores:
    assert spec.policy and spec.policy.reconstruction
    asked = spec.policy.reconstruction
    table, length, position, *_ = moves[0]
    size, before = len(table) * pools[0].page_size, np.array(asked.before, np.int32)
    step = min(asked.chunk_size, size)
    has_before = (text.take(np.arange(len(before)), mode="clip") == before).all()
    first = jnp.where(has_before, len(before), 0)
    groups = {n: index for index, group in enumerate(spec.groups) for n in group.layers}

    def one_pass(index: Int[Array, ""], scores: TokenScores) -> TokenScores:
        start = first + index * step
        count, sinks = jnp.minimum(length - start, step), jnp.minimum(asked.sinks, start)
        tokens, lead = _repetition(asked, text, start, step, index == 0)
        places = jnp.arange(-(-(asked.sinks + step) // PAGE_SIZE) * PAGE_SIZE)
        slots = jnp.where(places < sinks, places, start + places - sinks)
        states = [
            (layer, _Chunk(moves[groups[n]].page_table, length, lead + count, slots, sinks + count))
            for n, layer in enumerate(pools)
        ]
        attend = jax.tree_util.Partial(_attends_with(spec.groups[0].backend))
        where = position + jnp.arange(len(tokens), dtype=jnp.int32), position
        execution = ExecutionConfig(spec.backend, spec.parallel)
        _, found = run_model(params, execution, tokens, *where, attend, states)
        targets = jnp.where((places >= sinks) & (places < sinks + count), slots, size)
        return tuple(
            old.at[:, targets].set(new, mode="drop") for old, new in zip(scores, found, strict=True)
        )

    is_cut = spec.groups[-1].evicted(length) > 0  # in the group with the least budget
    none = (jnp.zeros((pools[0].stored_k.shape[1], size), jnp.float32),) * len(pools)
    return lax.fori_loop(0, is_cut * -((first - length) // step), one_pass, none)


def _repetition(
    asked: Reconstruction, text: Int[Array, " length"], start: Array, step: int, is_first: Array
) -> tuple[Int[Array, " tokens"], Int[Array, ""]]:
    """An instruction and the chunk from `start` on, and the instruction's length."""
    overlap = min(asked.overlap, step)
    earlier = text.take(start + jnp.arange(-overlap, 0), mode="clip")
    ids = functools.partial(jnp.array, dtype=jnp.int32)
    leads = (
        jnp.concatenate([ids(asked.instruction), ids(asked.after)]),
        jnp.concatenate([ids(asked.continuation), earlier, ids(asked.after)]),
    )
    size = max(map(len, leads)) + step
    places = jnp.arange(size if size < TILE else size + -size % TILE)
    lead = jnp.where(is_first, len(leads[0]), len(leads[1]))
    first, later = (jnp.pad(x, (0, len(places) - len(x))) for x in leads)
    chunk = text.take(start + places - lead, mode="clip")
    return jnp.where(places < lead, jnp.where(is_first, first, later), chunk), lead


@functools.cache
def _attends_with(backend: Backend) -> functools.partial:
    return functools.partial(_attend, backend)


def _attend(
    backend: Backend, qkv: FusedQKV, state: tuple[LayerCache, _Chunk]
) -> tuple[Float[Array, "tokens q_heads d"], Float32[Array, "kv_heads scored"]]:
    """Attends to the whole context and to the repetition. Its new state is the chunk's scores."""
    (layer, chunk), (q, k, v) = state, qkv.apart(backend)
    k_scale, v_scale = layer.scale(0), layer.scale(1)
    scaled = (q * k_scale).astype(query_type(q.dtype, layer.dtype))
    starts = jnp.stack([0, chunk.num_queries]).astype(jnp.int32)
    options: Any = {"logits_soft_cap": qkv.logits_soft_cap, "return_lse": True, "backend": backend}
    cross: Any = functools.partial(pallas_kernels.paged_prefill, scaled, causal=False, **options)
    context = chunk.page_table[None], chunk.kv_len[None], starts
    old, old_lse = cross(layer.k, layer.v, *context, sinks=qkv.sinks, out_dtype=q.dtype)
    new, new_lse = pallas_kernels.ragged_attention(q, k, v, starts, starts, **options)
    out, _ = pallas_kernels.merge_attention(
        [(old * v_scale).astype(q.dtype), new], [old_lse, new_lse]
    )

    pages = chunk.page_table.take(chunk.slots // layer.page_size, mode="clip")
    keys = layer.stored_k[pages, :, chunk.slots % layer.page_size].view(layer.dtype)
    keys = keys.reshape(-1, PAGE_SIZE, *keys.shape[1:]).swapaxes(1, 2)
    scored = jnp.arange(len(keys), dtype=jnp.int32)[None], chunk.num_slots[None], starts
    lse = jnp.logaddexp(cross(keys, keys, *scored)[1], new_lse)
    received = pallas_kernels.received_attention(
        scaled, keys, *scored, reduce="max", lse=lse, causal=False, backend=backend
    )
    return out, received.swapaxes(0, 1).reshape(keys.shape[1], -1)
