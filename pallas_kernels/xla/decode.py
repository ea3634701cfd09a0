"""Paged decode in XLA: all sequences advance through their blocks together."""

import jax
from jaxtyping import Array, Float, Int

from pallas_kernels.slots import Tree, usable_lens
from pallas_kernels.xla.blocks import attend


@jax.jit(static_argnames=("scale", "window_left"))
def paged_decode(
    q: Float[Array, "batch q_len q_heads d"],
    k_pages: Float[Array, "pages kv_heads page_size d"],
    v_pages: Float[Array, "pages kv_heads page_size d"],
    page_table: Int[Array, "batch width"],
    kv_lens: Int[Array, " batch"],
    tree: Tree | None = None,
    *,
    scale: float,
    window_left: int,
) -> Float[Array, "batch q_len q_heads d"]:
    kv_lens = usable_lens(kv_lens, page_table, k_pages.shape[2])
    first_slots = kv_lens - q.shape[1]
    return attend(q, k_pages, v_pages, page_table, first_slots, kv_lens, scale, window_left, tree)
