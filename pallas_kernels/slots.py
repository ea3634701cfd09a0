"""Which slots a query sees. Every backend calls these, inside its kernels too."""

from typing import NamedTuple, Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int


def usable_lens(
    kv_lens: Int[Array, " batch"], page_table: Int[Array, "batch width"], page_size: int
) -> Int[Array, " batch"]:
    """Lengths cut to what the table can address, so that no lookup leaves it."""
    return jnp.clip(kv_lens.astype(jnp.int32), 0, page_table.shape[1] * page_size)


def first_visible(query_slot: Int[Array, "*shape"], window_left: int) -> Int[Array, "*shape"]:
    if window_left < 0:
        return jnp.zeros_like(query_slot)
    return jnp.maximum(query_slot - window_left, 0)


def visible(
    query_slot: Int[Array, "*#shape"], key_slot: Int[Array, "*#shape"], window_left: int
) -> Bool[Array, "*shape"]:
    causal = key_slot <= query_slot
    return causal if window_left < 0 else causal & (key_slot >= query_slot - window_left)


class Tree(NamedTuple):
    """Which new tokens each new token sees, the window considered, and where it stands."""

    mask: Bool[Array, "batch q_len q_len"]
    depths: Int[Array, "batch q_len"]

    @classmethod
    def of(cls, mask: Bool[Array, "batch q_len q_len"], window_left: int) -> Self:
        depths = jnp.maximum(jnp.sum(mask, axis=2, dtype=jnp.int32) - 1, 0)
        return cls(
            mask & (depths[:, None] >= first_visible(depths, window_left)[..., None]), depths
        )
