"""Brings blocks of a sequence's slots from a paged pool into shared memory."""

import dataclasses
import functools
import itertools
import math
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels.mosaic.softmax import ROWS, WIDEST, iota

type Ref = Any  # Pallas has no public type that covers references and their views
type Scalar = Int[Array, ""]

TILE_ROWS = 8  # copies to and from an operand buffer start at multiples of this
LONGEST_COPY = 256  # along any axis of a buffer of plain rows
STRIP = 128  # a wider buffer of plain rows takes room, and JAX 0.12.1 never infers its layout


def operand(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
    """A shared-memory buffer, laid out for wgmma."""
    itemsize = jnp.dtype(dtype).itemsize
    swizzle = math.gcd(128, shape[-1] * itemsize)
    tiling = plgpu.TilingTransform((TILE_ROWS, swizzle // itemsize))  # type: ignore[abstract]
    swizzling = plgpu.SwizzleTransform(swizzle)  # type: ignore[abstract]
    return plgpu.SMEM(shape, dtype, transforms=(tiling, swizzling))


def strips(out: Float[Array, "rows d"], ref: Ref, width: int = STRIP) -> list[tuple[Array, Ref]]:
    """Cuts an output, and the last axis of its target, into the widths that are staged at once."""
    if out.shape[1] <= width:
        return [(out, ref)]
    firsts = range(0, out.shape[1], width)
    return [(out[:, i : i + width], channels(ref, i // width, width)) for i in firsts]


def channels(ref: Ref, part: Scalar | int, width: int) -> Ref:
    """One of the equal parts of a reference's last axis."""
    if width == ref.shape[-1]:
        return ref
    first = part * width if isinstance(part, int) else pl.multiple_of(part * width, width)
    return ref.at[*(slice(None),) * (len(ref.shape) - 1), pl.ds(first, width)]


def is_fp8(pool: Ref) -> bool:
    return pool.dtype.itemsize == 1


def copied_rows(count: int) -> int:
    """The height of a copy to an operand buffer. If its source is shorter than 8, zeros follow."""
    return pl.cdiv(count, TILE_ROWS) * TILE_ROWS


def top_rows(count: int, index: Scalar) -> pl.Slice:
    """Such a copy's source. Pallas lets a slice pass the end only if its start is traced."""
    return pl.ds(0 if count % TILE_ROWS == 0 else index * 0, copied_rows(count))


def row_tiles(rows: Float[Array, "batch heads rows d"]) -> Float[Array, "batch heads tiles _ d"]:
    """Cuts rows into the tiles of a wgmma, padded to a height that can be copied."""
    batch, heads, count, d = rows.shape
    tiles, height = pl.cdiv(count, ROWS), copied_rows(min(count, ROWS))
    height = count if count < TILE_ROWS else height
    rows = jnp.pad(rows, ((0, 0), (0, 0), (0, tiles * height - count), (0, 0)))
    return rows.reshape(batch, heads, tiles, height, d)


def unpack(source: Ref, target: Ref, tiled: bool = True) -> None:
    """Moves a block into an operand buffer, a few registers at a time, and widens fp8."""
    height, d = source.shape
    width = d if d <= WIDEST else STRIP
    for row, channel in itertools.product(range(0, height, ROWS), range(0, d, width)):
        part = pl.ds(row, ROWS), pl.ds(channel, width)
        # Each thread takes eight neighbours, so that loads and stores are wide.
        values = plgpu.load(source.at[part], layout=plgpu.Layout.WGMMA_UPCAST_4X, optimized=tiled)
        target[part] = values.astype(target.dtype)
    plgpu.commit_smem()


def load_vector(ref: Ref, vector: int = 4) -> Float[Array, " size"]:
    """In float32, spread over all threads. Each loads up to `vector` values at once."""
    layout = plgpu.Layout.WG_STRIDED(ref.shape, vec_size=math.gcd(ref.shape[0] // 128, vector))
    return plgpu.load(ref, layout=layout, optimized=False).astype(jnp.float32)


def div(x: Scalar, y: int) -> Scalar:
    """Division of a value that is not negative, without the sign fix-up of `//`."""
    return lax.div(x, jnp.int32(y))


def rem(x: Scalar, y: int) -> Scalar:
    return lax.rem(x, jnp.int32(y))


def split_range(count: Scalar, split: Scalar, splits: int) -> tuple[Scalar, Scalar]:
    """The first of a split's blocks, and how many it takes."""
    first = div(count * split, splits)
    return first, div(count * (split + 1), splits) - first


@dataclasses.dataclass(frozen=True)
class Blocks:
    """A block of `size` slots arrives as runs, each within one page and one copy."""

    size: int
    page_size: int
    pages: int
    layout: str = "HND"
    longest_run: int | None = None  # by default, the block's size

    @property
    def run(self) -> int:
        return math.gcd(self.longest_run or self.size, self.page_size)

    @property
    def tiled(self) -> bool:
        """Whether runs can be copied straight into the layout that wgmma reads."""
        return self.run % TILE_ROWS == 0

    def needs_unpacking(self, pool: Ref) -> bool:
        return is_fp8(pool) or not self.tiled

    def ring(self, stages: int, pool: Ref) -> Any:
        """The buffers that blocks arrive in."""
        return (operand if self.tiled else plgpu.SMEM)(
            (stages, self.size, pool.shape[3]), pool.dtype
        )

    def barriers(self, stages: int) -> plgpu.Barrier:
        """One barrier per stage, which completes when a whole block has arrived."""
        return plgpu.Barrier(num_arrivals=self.size // self.run, num_barriers=stages)

    def align(self, slot: Scalar) -> Scalar:
        """Where a block must start to hold `slot` and touch no earlier page."""
        return div(slot, self.run) * self.run

    def count(self, start: Scalar, stop: Scalar) -> Scalar:
        return div(jnp.maximum(stop - start, 0) + (self.size - 1), self.size)

    def locate(self, table: Ref, start: Scalar, kv_len: Scalar) -> list[tuple[Scalar, Scalar]]:
        """Each run's page and first row. Runs past the end repeat the sequence's last one."""
        last = self.align(jnp.maximum(kv_len - 1, 0))
        slots = [jnp.minimum(start + offset, last) for offset in range(0, self.size, self.run)]
        pages = [table[div(slot, self.page_size)] for slot in slots]
        return [
            (jnp.minimum(jnp.maximum(page, 0), self.pages - 1), rem(slot, self.page_size))
            for page, slot in zip(pages, slots, strict=True)
        ]

    def fetch(
        self, pool: Ref, head: Scalar, runs: list[tuple[Scalar, Scalar]], into: Ref, barrier: Ref
    ) -> None:
        for index, (page, row) in enumerate(runs):
            rows = pl.ds(pl.multiple_of(row, self.run), self.run)
            target = into.at[pl.ds(index * self.run, self.run)]
            source = (
                pool.at[page, head, rows] if self.layout == "HND" else pool.at[page, rows, head]
            )
            plgpu.copy_gmem_to_smem(source, target, barrier)


def clear_tail(values: Ref, live: Scalar) -> None:
    """Zeroes a block's rows from `live` on: they may hold NaN, which a zero weight lets through."""
    for first in range(0, values.shape[0], ROWS):
        pl.when(live < first + ROWS)(functools.partial(_clear, values, first, lax.lt, live))


def clear_head(values: Ref, start: Scalar) -> None:
    """Likewise, the rows before `start`."""
    for first in range(0, values.shape[0], ROWS):
        pl.when(start > first)(functools.partial(_clear, values, first, lax.ge, start))


def _clear(values: Ref, first: int, keeps: Any, bound: Scalar) -> None:
    part = values.at[pl.ds(first, ROWS)]
    keep = keeps(iota(part.shape, 0), bound - first)
    part[...] = jnp.where(keep, part[...], jnp.zeros(part.shape, part.dtype))
    plgpu.commit_smem()
