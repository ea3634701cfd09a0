"""Norms and RoPE in registers, for one token and up to four of its KV heads.

A warp takes one KV head's rows, and a thread holds the same channels of each run of `pairs`. So it
has each channel's partner, and a norm's sum stays within the warp.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32

from pallas_kernels.gemm import Norm
from pallas_kernels.mosaic.pages import Ref, Scalar, div, rem
from pallas_kernels.mosaic.softmax import scale_rows

WARPS, LANES = 4, 32
VECTOR = 4  # the most float32 values that a thread loads or stores at once

type Row = Float[Array, "heads d"]  # the same one of each KV head


class HeadRows(NamedTuple):
    kv_heads: int
    pairs: int

    @property
    def heads(self) -> int:
        """Of a thread block."""
        return math.gcd(self.kv_heads, WARPS)

    @property
    def layout(self) -> Any:
        return _warp_for_each_row(self.heads, min(self.pairs, LANES * VECTOR))

    def blocks(self, tokens: int) -> int:
        return tokens * self.kv_heads // self.heads

    def own(self) -> tuple[Scalar, pl.Slice]:
        """This block's token and heads."""
        first = lax.axis_index("block") * self.heads
        return div(first, self.kv_heads), pl.ds(rem(first, self.kv_heads), self.heads)

    def load(self, ref: Ref) -> Row:
        return plgpu.load(ref, layout=self.layout, optimized=False)

    def for_all_heads(self, ref: Ref) -> Float32[Array, "heads n"]:
        values = plgpu.load(ref, layout=self.layout.reduce(0), optimized=False)
        return lax.broadcast_in_dim(values.astype(jnp.float32), (self.heads, len(values)), [1])

    def gain(self, norm: Norm) -> Row:
        return dataclasses.replace(norm, scale=self.for_all_heads(norm.scale)).gain

    def normed(self, rows: list[Row], norm: Norm) -> list[Row]:
        """In float32."""
        gain, wide = self.gain(norm), (row.astype(jnp.float32) for row in rows)
        return [scale_rows(x, norm_factors(x, norm)) * gain for x in wide]

    def normed_and_rotated(
        self, rows: list[Row], norm: Norm | None, cos_ref: Ref, sin_ref: Ref
    ) -> list[Row]:
        """In their own type."""
        cos, sin = self.for_all_heads(cos_ref), self.for_all_heads(sin_ref)
        wide = self.normed(rows, norm) if norm else [row.astype(jnp.float32) for row in rows]
        return [rotated(x, cos, sin).astype(rows[0].dtype) for x in wide]


def norm_factors(x: Row, norm: Norm) -> Float32[Array, " heads"]:
    return lax.rsqrt((x * x).sum(axis=1) / x.shape[1] + norm.epsilon)


def rotated(x: Row, cos: Array, sin: Array) -> Row:
    pairs = cos.shape[1]
    a, b = x[:, :pairs], x[:, pairs : 2 * pairs]
    rest = [x[:, 2 * pairs :]] if x.shape[1] > 2 * pairs else []
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin, *rest], axis=1)


def _warp_for_each_row(rows: int, columns: int) -> Any:
    """A thread has at least two columns. Warps and lanes that are left over repeat the work."""

    def along(axis: int, used: int, total: int) -> tuple[Any, ...]:
        return (plgpu.Replicated(total // used),) * (used < total) + (axis,) * (used > 1)

    vector = max(columns // LANES, 2)
    tiling = plgpu.Tiling(((rows, columns), (vector,)))  # the axes are row, lane and vector
    warps, lanes = along(-3, rows, WARPS), along(-2, columns // vector, LANES)
    return plgpu.Layout.TILED(tiling, warp_dims=warps, lane_dims=lanes, vector_dim=-1)
