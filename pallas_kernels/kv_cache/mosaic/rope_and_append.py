"""Any norms of the heads, RoPE and the cache write in one kernel, which changes the pools in place.

Grid: (token, up to four KV heads), one warpgroup each. No two blocks write one slot.
"""

import jax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.gemm import Norm
from pallas_kernels.kv_cache.mosaic.head_rows import HeadRows
from pallas_kernels.mosaic.launch import as_one_op, make_kernel
from pallas_kernels.mosaic.pages import Ref, div, rem
from pallas_kernels.slots import Pool


@jax.jit(static_argnames="interpret")
def rope_and_append(
    fused: Float[Array, "tokens kv_heads group+2 d"],
    norms: tuple[Norm, ...] | None,
    cos: Float32[Array, "tokens pairs"],
    sin: Float32[Array, "tokens pairs"],
    k_pages: Pool,
    v_pages: Pool,
    slot_mapping: Int[Array, " tokens"],
    *,
    interpret: bool,
) -> tuple[Float[Array, "tokens q_heads d"], Pool, Pool]:
    """A token's slot is `page * page_size + row`. One outside the pools writes nothing."""
    tokens, kv_heads, rows, d = fused.shape
    kernel = make_kernel(
        _kernel,
        out_type=jax.ShapeDtypeStruct((tokens, kv_heads, rows - 2, d), fused.dtype),
        grid=(HeadRows(kv_heads, cos.shape[1]).blocks(tokens),),
        grid_names=("block",),
        name="rope_and_append",
        interpret=interpret,
    )

    @as_one_op
    def run(k_pages: Pool, v_pages: Pool, *inputs: Array) -> tuple[Array, Pool, Pool]:
        k_ref, v_ref = jax.new_ref(k_pages), jax.new_ref(v_pages)
        q = kernel(*inputs, k_ref, v_ref)
        return q.reshape(tokens, -1, d), jax.freeze(k_ref), jax.freeze(v_ref)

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
    (pages, kv_heads, page_size, _), group = k_ref.shape, q_ref.shape[2]
    token, heads = (rows := HeadRows(kv_heads, cos_ref.shape[1])).own()
    # All loads come before the first store, so that they are in flight together.
    *plain, value = (rows.load(fused_ref.at[token, heads, row]) for row in range(group + 2))
    cos, sin = rows.for_all_heads(cos_ref.at[token]), rows.for_all_heads(sin_ref.at[token])
    target = slot_mapping_ref[token]
    *queries, key = rows.queries_and_key(plain, norms, cos, sin)
    if norms and norms[2:]:
        value = rows.normed([value], norms[2])[0].astype(value.dtype)
    for row, query in enumerate(queries):
        q_ref[token, heads, row] = query

    @pl.when((target >= 0) & (target < pages * page_size))
    def _write() -> None:
        slot = div(target, page_size), heads, rem(target, page_size)
        k_ref[slot], v_ref[slot] = key, value
