"""Paged decode in XLA: all sequences advance through their blocks together."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.attention.operands import Attended, AttentionConfig, PagedKV
from pallas_kernels.attention.xla.blocks import attend
from pallas_kernels.attention.xla.prefill import paged_prefill
from pallas_kernels.masks import Tree


@jax.jit
def paged_decode(
    q: Float[Array, "batch q_len q_heads d"],
    keys: PagedKV,
    tree: Tree | None,
    config: AttentionConfig,
) -> Attended:
    if config.batch_invariant:  # as a prefill, whose tiles have one shape
        assert tree is None, "a tree's keys do not lie where those of its path would"
        starts = jnp.arange(len(q) + 1) * q.shape[1]
        found = paged_prefill(q.reshape(-1, *q.shape[2:]), keys, starts, config)
        return jax.tree.map(lambda x: x.reshape(*q.shape[:2], *x.shape[1:]), found)
    keys = keys.as_pools()
    return attend(q, keys, keys.lens - q.shape[1], config, tree)
