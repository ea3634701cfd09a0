"""Any norms of the heads, RoPE and the cache write in one kernel, which changes the pools in place.

Grid: (token, up to four KV heads), one warpgroup each. A warp takes one KV head's rows, and a
thread holds the same channels of both halves of a row. So it has each channel's partner, and a
norm's sum stays within the warp. No two blocks write one slot.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.gemm import Norm
from pallas_kernels.mosaic.launch import as_one_op, make_kernel
from pallas_kernels.mosaic.pages import Ref, div, rem
from pallas_kernels.mosaic.softmax import scale_rows
from pallas_kernels.slots import Pool

WARPS, LANES = 4, 32

type _Row = Float[Array, "heads d"]  # the same one of each KV head


@jax.jit(static_argnames="interpret")
def rope_and_append(
    fused: Float[Array, "tokens kv_heads group+2 d"],
    norms: tuple[Norm, Norm] | None,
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
    kernel = make_kernel(
        _kernel,
        out_type=jax.ShapeDtypeStruct((tokens, kv_heads, rows - 2, d), fused.dtype),
        grid=(tokens * kv_heads // math.gcd(kv_heads, WARPS),),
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
    norms: tuple[Norm, Norm] | None,
    cos_ref: Ref,
    sin_ref: Ref,
    slot_mapping_ref: Ref,
    k_ref: Ref,
    v_ref: Ref,
    q_ref: Ref,
) -> None:
    (pages, kv_heads, page_size, d), group = k_ref.shape, q_ref.shape[2]
    count = math.gcd(kv_heads, WARPS)
    first, layout = lax.axis_index("block") * count, _warp_for_each_row(count, d // 2)
    token, heads = div(first, kv_heads), pl.ds(rem(first, kv_heads), count)

    def load(row: int) -> _Row:
        return plgpu.load(fused_ref.at[token, heads, row], layout=layout, optimized=False)

    def for_all_heads(ref: Ref) -> Float32[Array, "heads n"]:
        values = plgpu.load(ref, layout=layout.reduce(0), optimized=False)
        return lax.broadcast_in_dim(values.astype(jnp.float32), (count, len(values)), [1])

    def normalized(rows: list[_Row], norm: Norm) -> list[_Row]:
        gain, wide = for_all_heads(norm.scale) + norm.offset, (x.astype(jnp.float32) for x in rows)
        return [
            scale_rows(x, lax.rsqrt((x * x).sum(axis=1) / d + norm.epsilon)) * gain for x in wide
        ]

    def rotated(row: _Row) -> _Row:
        a, b = (x.astype(jnp.float32) for x in (row[:, : d // 2], row[:, d // 2 :]))
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=1).astype(q_ref.dtype)

    # All loads come before the first store, so that they are in flight together.
    *queries, key, value = map(load, range(group + 2))
    cos, sin = for_all_heads(cos_ref.at[token]), for_all_heads(sin_ref.at[token])
    target = slot_mapping_ref[token]
    if norms:
        queries, (key,) = normalized(queries, norms[0]), normalized([key], norms[1])
    for row, query in enumerate(queries):
        q_ref[token, heads, row] = rotated(query)

    @pl.when((target >= 0) & (target < pages * page_size))
    def _write() -> None:
        slot = div(target, page_size), heads, rem(target, page_size)
        k_ref[slot], v_ref[slot] = rotated(key), value


def _warp_for_each_row(rows: int, columns: int) -> Any:
    """A thread has at least two columns. Warps and lanes that are left over repeat the work."""

    def along(axis: int, used: int, total: int) -> tuple[Any, ...]:
        return (plgpu.Replicated(total // used),) * (used < total) + (axis,) * (used > 1)

    vector = max(columns // LANES, 2)
    tiling = plgpu.Tiling(((rows, columns), (vector,)))  # the axes are row, lane and vector
    warps, lanes = along(-3, rows, WARPS), along(-2, columns // vector, LANES)
    return plgpu.Layout.TILED(tiling, warp_dims=warps, lane_dims=lanes, vector_dim=-1)
