"""RoPE and the cache write in one kernel, which changes the pools in place.

Grid: (token, KV head), one warpgroup each. Its rows pass through shared memory, between margins of
half a row, so that each channel's partner can be read half a row before or after it. Mosaic puts a
barrier around that store. No two blocks write one slot.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.mosaic.launch import indivisible, launch_options
from pallas_kernels.mosaic.pages import Ref, div, rem
from pallas_kernels.slots import Pool


@jax.jit(static_argnames="interpret")
def rope_and_append(
    fused: Float[Array, "tokens kv_heads group+2 d"],
    cos: Float32[Array, "tokens d/2"],
    sin: Float32[Array, "tokens d/2"],
    k_pages: Pool,
    v_pages: Pool,
    slot_mapping: Int[Array, " tokens"],
    *,
    interpret: bool,
) -> tuple[Float[Array, "tokens q_heads d"], Pool, Pool]:
    """A token's slot is `page * page_size + row`. One outside the pools writes nothing."""
    tokens, kv_heads, rows, d = fused.shape
    cos_sin = jnp.concatenate([cos, cos, -sin, sin], axis=1).reshape(tokens, 2, d)
    kernel = plgpu.kernel(
        _kernel,
        out_type=jax.ShapeDtypeStruct((tokens, kv_heads, rows - 2, d), fused.dtype),
        scratch_types=[plgpu.SMEM(((rows + 1) * d,), fused.dtype)],
        grid=(tokens * kv_heads,),
        grid_names=("block",),
        **launch_options("rope_and_append", interpret),
    )

    @indivisible
    def run(k_pages: Pool, v_pages: Pool, *inputs: Array) -> tuple[Array, Pool, Pool]:
        k_ref, v_ref = jax.new_ref(k_pages), jax.new_ref(v_pages)
        q = kernel(*inputs, k_ref, v_ref)
        return q.reshape(tokens, -1, d), jax.freeze(k_ref), jax.freeze(v_ref)

    return run(k_pages, v_pages, fused.reshape(tokens, kv_heads, rows * d), cos_sin, slot_mapping)


def _kernel(
    fused_ref: Ref,
    cos_sin_ref: Ref,
    slot_mapping_ref: Ref,
    k_ref: Ref,
    v_ref: Ref,
    q_ref: Ref,
    held: Ref,
) -> None:
    (pages, kv_heads, page_size, d), group = k_ref.shape, q_ref.shape[2]
    block, half = lax.axis_index("block"), d // 2
    token, head = div(block, kv_heads), rem(block, kv_heads)
    layout = plgpu.Layout.WG_STRIDED((d,), vec_size=d // 128)

    def load(ref: Ref) -> Float[Array, " d"]:
        return plgpu.load(ref, layout=layout, optimized=False)

    target, cos, sin = slot_mapping_ref[token], *(load(cos_sin_ref.at[token, i]) for i in range(2))
    held[pl.ds(half, (group + 2) * d)] = fused_ref[token, head]
    leads = plgpu.broadcasted_iota(jnp.int32, (d,), 0, layout=layout) < half

    def rotated(row: int) -> Float[Array, " d"]:
        before, own, after = (load(held.at[pl.ds(row * d + i * half, d)]) for i in range(3))
        return (own * cos + jnp.where(leads, after, before) * sin).astype(own.dtype)

    @pl.when((target >= 0) & (target < pages * page_size))
    def _write() -> None:
        slot = div(target, page_size), head, rem(target, page_size)
        k_ref[slot] = rotated(group)
        v_ref[slot] = load(held.at[pl.ds((group + 1) * d + half, d)])

    for row in range(group):
        q_ref[token, head, row] = rotated(row)
