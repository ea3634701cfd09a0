"""Takes rejected drafts out of the pools."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Int

import pallas_kernels
from jaxllm.kv_cache.groups import GroupTable, map_groups
from jaxllm.kv_cache.pools import Pools
from jaxllm.kv_cache.sharding import over_heads
from jaxllm.models.execution import CacheGroup, ExecutionConfig
from pallas_kernels.backends import backend_without_triton
from pallas_kernels.kv_cache import sequence_of_rows


def keep_accepted(
    pools: tuple[Pools, ...],
    tables: Sequence[GroupTable],
    num_drafts: int,
    accepted: Int[Array, "batch most"],
    counts: Int[Array, " batch"],
    execution: ExecutionConfig,
) -> tuple[Pools, ...]:
    """Rewinds every layer. A sequence without keys is left alone.

    Summaries need nothing: they come with chains only, whose rows do not move, and one that held
    a rejected draft is incomplete again.
    """
    offsets = jnp.pad(jnp.cumsum(counts.clip(0, accepted.shape[1]), dtype=jnp.int32), (1, 0))
    owners = sequence_of_rows(offsets, accepted.size)
    indices = accepted[owners, jnp.arange(accepted.size) - offsets[owners]]

    def rewind(
        pools: tuple[Pools, ...], moves: tuple[Array, Array, Array, Array]
    ) -> tuple[Array, tuple[Pools, ...]]:
        stored_k: Any = [layer.stored_k for layer in pools]
        stored_v: Any = [layer.stored_v for layer in pools]
        if pools[0].is_latent:  # its rows are too long for the kernel's copies
            stored_k, _, lens = pallas_kernels.rewind(
                stored_k, None, *moves, num_drafts, backend="xla"
            )
        else:
            backend = backend_without_triton(execution.backend)
            stored_k, stored_v, lens = pallas_kernels.rewind(
                stored_k, stored_v, *moves, num_drafts, backend=backend
            )
        layers = zip(pools, stored_k, stored_v, strict=True)
        return lens, tuple(dataclasses.replace(p, stored_k=k, stored_v=v) for p, k, v in layers)

    def of_group(_: CacheGroup, layers: tuple[Pools, ...], table: GroupTable) -> Any:
        return over_heads(execution.parallel, rewind, layers, (*table, offsets, indices))

    return map_groups(of_group, execution.cache_groups, pools, tables)[1]
