"""How the persistent kernels, prefill and its backward pass, share out tiles and store them.

A job is a pair of a tile and a head. XLA lists the tiles, longest first, and the thread blocks take
the jobs in serpentine order, which evens out their loads.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.attention.tiles import FEW, Tiles, count_up_to
from pallas_kernels.backends import multiprocessors
from pallas_kernels.mosaic import softmax
from pallas_kernels.mosaic.pages import (
    STRIP,
    TILE_ROWS,
    Ref,
    Scalar,
    channels,
    div,
    operand,
    rem,
    strips,
)
from pallas_kernels.mosaic.softmax import ROWS

RefUnion = getattr(pl, "RefUnion", None) or plgpu.RefUnion  # JAX 0.12.2 moved it


class Job(NamedTuple):
    head: Scalar
    place: Scalar  # of the tile, in the schedule
    lap: Scalar  # the jobs that this thread block has done before
    fills: Scalar  # and their steps
    first: Scalar  # the row at which the first step's block begins
    steps: Scalar
    tile: Tiles


class Schedule(NamedTuple):
    entries: Int[Array, "tiles fields"]
    used: Int[Array, " 1"]  # how many of them are real

    @classmethod
    def longest_first(
        cls, tiles: Tiles, count: Scalar, first: Int[Array, " tiles"], steps: Int[Array, " tiles"]
    ) -> tuple[Self, Int[Array, " tiles"]]:
        """With each tile's place."""
        tile = jnp.arange(len(steps))
        cost = jnp.where(tile < count, steps, 0)
        if len(steps) <= FEW:
            ahead = (cost > cost[:, None]) | ((cost == cost[:, None]) & (tile < tile[:, None]))
            places = ahead.sum(axis=1, dtype=jnp.int32)
            order = (places == tile[:, None]).argmax(axis=1)
        else:
            order = jnp.argsort(-cost)
            places = jnp.argsort(order).astype(jnp.int32)
        return cls(jnp.stack([first, steps, *tiles], axis=1)[order], count[None]), places

    def thread_blocks(self, heads: int, interpret: bool) -> int:
        """The interpreter takes the register references of two blocks for one, and sees a race."""
        return 1 if interpret else min(multiprocessors(), len(self.entries) * heads)

    def for_each_job(
        self, heads: int, grid: int, body: Callable[[Job], None]
    ) -> tuple[Scalar, Scalar]:
        """Inside a kernel: runs this thread block's jobs, and counts them and their steps."""
        block, jobs = lax.axis_index("block"), self.used[0] * heads

        def index(lap: Scalar) -> Scalar:
            return lap * grid + jnp.where(rem(lap, 2) == 0, block, grid - 1 - block)

        def visit(lap: Scalar, fills: Scalar) -> Scalar:
            place, head = div(index(lap), heads), rem(index(lap), heads)
            first, steps, *tile = (self.entries[place, i] for i in range(self.entries.shape[1]))
            body(Job(head, place, lap, fills, first, steps, Tiles(*tile)))
            return fills + steps

        laps = div(jobs, grid) + (index(div(jobs, grid)) < jobs).astype(jnp.int32)
        return laps, lax.fori_loop(jnp.int32(0), laps, visit, jnp.int32(0))


def by_token(
    values: Float32[Array, "places heads consumers rows"],
    tiles: Tiles,
    count: Scalar,
    places: Int[Array, " tiles"],
    tokens: int,
) -> Float32[Array, "tokens heads"]:
    """Gives each token the value that its tile has for its row."""
    rows, real = jnp.arange(tokens), jnp.arange(len(places)) < count
    owner = count_up_to(jnp.where(real, tiles.stop, tokens), rows)
    return values.reshape(*values.shape[:2], -1)[places[owner], :, rows - tiles.row[owner]]


def padded_rows(x: Float[Array, "tokens heads d"], height: int) -> Float[Array, "rows heads d"]:
    """To a number that can be copied in tiles of this height."""
    return jnp.pad(x, ((0, max(-len(x) % TILE_ROWS, height - len(x))), (0, 0), (0, 0)))


def stored_size(d: int) -> int:
    """An output row's width, padded because a copy must start at a multiple of 128 bytes."""
    return pl.cdiv(d, 64) * 64


def staging(consumers: int, d: int, dtype: DTypeLike) -> list[Any]:
    """For each consumer's output. The same memory serves as plain rows, which can leave one by
    one, and as tiles, which are faster to write."""
    strip = (ROWS, math.gcd(stored_size(d), STRIP * 2 // jnp.dtype(dtype).itemsize)), dtype
    return [RefUnion(plgpu.SMEM(*strip), operand(*strip)) for _ in range(consumers)]


def store(
    buffers: Sequence[Ref], job: Job, out: Float[Array, "rows d"], out_ref: Ref, wide: bool = False
) -> None:
    """Writes this consumer's part of a job's output: its rows, or if `wide` its channels."""
    out, warpgroup = out.astype(out_ref.dtype), lax.axis_index("warpgroup")
    if padding := stored_size(out.shape[1]) - out.shape[1]:
        out = jnp.concatenate([out, softmax.zeros(padding).astype(out.dtype)], axis=1)
    for consumer, buffer in enumerate(buffers):
        write = functools.partial(_store_strip, buffer, job.tile, 0 if wide else consumer * ROWS)
        own = channels(out_ref.at[:, job.head], consumer, out.shape[1])
        for strip, target in strips(out, own, buffer[0].shape[1]):
            pl.when(warpgroup == consumer)(functools.partial(write, strip, target))


def _store_strip(
    buffer: Ref, tile: Tiles, offset: int, out: Float[Array, "rows d"], out_ref: Ref
) -> None:
    """Writes the rows that the tile owns: all at once, or one by one at a sequence's ends."""
    (in_rows, in_tiles), row = buffer, pl.multiple_of(tile.row + offset, TILE_ROWS)
    start, stop = jnp.maximum(tile.start, row), jnp.minimum(tile.stop, row + ROWS)

    def stage(into: Ref) -> None:
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)  # the job before may still be leaving
        into[...] = out
        plgpu.commit_smem()

    @pl.when(stop - start == ROWS)
    def _whole() -> None:
        stage(in_tiles)
        plgpu.copy_smem_to_gmem(in_tiles, out_ref.at[pl.ds(row, ROWS)])

    @pl.when((start < stop) & (stop - start < ROWS))
    def _part() -> None:
        stage(in_rows)

        @pl.loop(start, stop)
        def _(owned: Scalar) -> None:
            source = in_rows.at[pl.ds(owned - row, 1)]
            plgpu.copy_smem_to_gmem(source, out_ref.at[pl.ds(owned, 1)])
