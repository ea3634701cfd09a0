"""Takes rejected drafts out of the cache."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Int

import pallas_kernels
from jaxllm.kv_cache import recurrent
from jaxllm.kv_cache.batch import GroupTable
from jaxllm.kv_cache.groups import GroupSpec, Latent
from jaxllm.kv_cache.paged_cache import Layers, PagedCache
from pallas_kernels.backends import backend_without_triton
from pallas_kernels.kv_cache import sequence_of_rows


def keep_accepted[C: PagedCache](
    cache: C,
    tables: Sequence[GroupTable],
    num_drafts: int,
    accepted: Int[Array, "batch most"],
    counts: Int[Array, " batch"],
) -> C:
    """Moves the accepted drafts into place in every layer. A sequence without keys is left alone.

    Summaries need nothing: they come with chains only, whose rows do not move, and one that held
    a rejected draft is incomplete again.
    """
    offsets = jnp.pad(jnp.cumsum(counts.clip(0, accepted.shape[1]), dtype=jnp.int32), (1, 0))
    owners = sequence_of_rows(offsets, accepted.size)
    indices = accepted[owners, jnp.arange(accepted.size) - offsets[owners]]

    def rewind(
        group: GroupSpec, layers: Layers, moves: tuple[Array, Array, Array, Array]
    ) -> Layers:
        k: Any = [layer.stored_k for layer in layers]
        v: Any = [layer.stored_v for layer in layers]
        if isinstance(group, Latent):  # its rows are too long for the kernel's copies
            k, _, _ = pallas_kernels.rewind(k, None, *moves, num_drafts, backend="xla")
        else:
            backend = backend_without_triton(group.backend)
            k, v, _ = pallas_kernels.rewind(k, v, *moves, num_drafts, backend=backend)
        moved = zip(layers, k, v, strict=True)
        return tuple(dataclasses.replace(old, stored_k=k, stored_v=v) for old, k, v in moved)

    groups = zip(cache.spec.groups, tables, strict=True)
    moves = [None if g is cache.spec.recurrent else (*t, offsets, indices) for g, t in groups]
    return recurrent.accepted(cache.map_shards(rewind, moves), counts)
