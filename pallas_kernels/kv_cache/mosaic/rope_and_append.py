"""Any norms of the heads, RoPE and the cache write in one kernel, which changes the pools in place.

Grid: (token, up to four KV heads), one warpgroup each. No two blocks write one slot.
"""

from typing import Any

import jax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.gemm import Norm
from pallas_kernels.kv_cache.mosaic.head_rows import WARPS, HeadRows
from pallas_kernels.mosaic.launch import as_one_op, make_kernel
from pallas_kernels.mosaic.pages import Ref, div, rem
from pallas_kernels.slots import Pool


@jax.jit(static_argnames=("q_len", "interpret"))
def rope_and_append(
    fused: Float[Array, "tokens kv_heads group+2 d"],
    norms: tuple[Norm, ...] | None,
    cos: Float32[Array, "tokens pairs"],
    sin: Float32[Array, "tokens pairs"],
    k_pages: Pool,
    v_pages: Pool,
    slot_mapping: Int[Array, " tokens"],
    *,
    q_len: int = 1,
    interpret: bool,
) -> tuple[Float[Array, "tokens q_heads d"], Pool, Pool]:
    """A token's slot is `page * page_size + row`. One outside the pools writes nothing.

    It stores the queries as a decode of `q_len` tokens reads them, so that the transpose here
    cancels that one's.
    """
    tokens, kv_heads, rows, d = fused.shape
    q_shape = tokens // q_len, kv_heads, q_len, rows - 2, d
    kernel = make_kernel(
        _kernel,
        out_type=jax.ShapeDtypeStruct(q_shape, fused.dtype),
        grid=(HeadRows(kv_heads, cos.shape[1]).blocks(tokens),),
        grid_names=("block",),
        name="rope_and_append",
        interpret=interpret,
    )

    @as_one_op
    def run(k_pages: Pool, v_pages: Pool, *inputs: Array) -> tuple[Array, Pool, Pool]:
        k_ref, v_ref = jax.new_ref(k_pages), jax.new_ref(v_pages)
        q = kernel(*inputs, k_ref, v_ref)
        return q.swapaxes(1, 2).reshape(tokens, -1, d), jax.freeze(k_ref), jax.freeze(v_ref)

    return run(k_pages, v_pages, fused, norms, cos, sin, slot_mapping)


def _kernel(
    fused_ref: Ref,
    norms: tuple[Norm, ...] | None,
    cos_ref: Ref,
    sin_ref: Ref,
    slot_mapping_ref: Ref,
    k_ref: Ref,
    v_ref: Ref,
    q_ref: Ref,
) -> None:
    (pages, kv_heads, page_size, _), (q_len, group) = k_ref.shape, q_ref.shape[2:4]
    token, heads = (rows := HeadRows(kv_heads, cos_ref.shape[1])).own()
    q_rows, places = rows, list[Any]((heads, row) for row in range(group))
    if rows.heads == 1 and group % WARPS == 0:  # the warps would be idle, so they share the queries
        q_rows = rows._replace(kv_heads=WARPS)
        places = [(heads.start, pl.ds(row, WARPS)) for row in range(0, group, WARPS)]
    # All loads come before the first store, so that they are in flight together.
    queries = [q_rows.load(fused_ref.at[token, *place]) for place in places]
    key, value = (rows.load(fused_ref.at[token, heads, row]) for row in (group, group + 1))
    target, angles = slot_mapping_ref[token], (cos_ref.at[token], sin_ref.at[token])
    q_norm, k_norm, *v_norm = norms or (None, None)
    queries = q_rows.normed_and_rotated(queries, q_norm, *angles)
    (key,) = rows.normed_and_rotated([key], k_norm, *angles)
    for norm in filter(None, v_norm):
        value = rows.normed([value], norm)[0].astype(value.dtype)
    for (head, row), query in zip(places, queries, strict=True):
        q_ref[div(token, q_len), head, rem(token, q_len), row] = query

    @pl.when((target >= 0) & (target < pages * page_size))
    def _write() -> None:
        slot = div(target, page_size), heads, rem(target, page_size)
        k_ref[slot], v_ref[slot] = key, value
