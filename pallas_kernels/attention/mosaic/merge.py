"""Merges the splits of a decode in one kernel, where XLA would take three.

Grid: one warpgroup for each run of a sequence's rows that has a multiple of 128 values. Every
thread works out the weights of those rows for itself, so the threads share nothing.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Float32

from pallas_kernels.attention.mosaic.uneven_splits import Part, UnevenSplits
from pallas_kernels.mosaic.launch import make_kernel
from pallas_kernels.mosaic.pages import Ref, Scalar, div, rem

THREADS = 128
MOST_SPLITS = 72  # a thread holds a value of each
AT_ONCE = 4  # parts that a thread holds, where their number is not known beforehand
MOST_ROWS = 4  # in a run of such parts

type Values = Float32[Array, " width"]


def mergeable_height(height: int, d: int) -> int:
    """The fewest rows, from `height` up, that hold whole runs."""
    return height + -height % (math.lcm(d, THREADS) // d)


def can_merge(splits: int, height: int, d: int) -> bool:
    return splits <= MOST_SPLITS and mergeable_height(height, d) == height


def merge_splits(
    outs: Float32[Array, "batch splits heads tiles padded d"],
    lses: Float32[Array, "batch splits heads tiles 64"],
    height: int,
    q_len: int,
    dtype: np.dtype,
    interpret: bool,
) -> Float[Array, "batch heads tiles height d"]:
    """If each token has whole runs, it stores token after token, so that the transpose here
    cancels the caller's."""
    batch, splits, heads, tiles, _, d = outs.shape
    width = math.lcm(d, THREADS)
    tokens = q_len if tiles == 1 and height * d % (q_len * width) == 0 == height % q_len else 1

    def kernel(run: _Run, outs_ref: Ref, lses_ref: Ref, merged_ref: Ref) -> None:
        lses = [run.of_rows(lses_ref.at[run.sequence, split]) for split in range(splits)]
        outs = [run.load(outs_ref.at[run.sequence, split]) for split in range(splits)]
        run.store(merged_ref, _Sum.empty().add(outs, lses).out())

    shape = (batch, tokens, heads * tiles, height // tokens, d)
    inputs = (x.reshape(batch, splits, heads * tiles, -1) for x in (outs, lses))
    (merged,) = _launch(kernel, shape, width, [dtype], interpret)(*inputs)
    return merged.swapaxes(1, 2).reshape(batch, heads, tiles, height, d)


def merge_uneven_splits(
    outs: Float32[Array, "partials heads tiles padded d"],
    lses: Float32[Array, "splits heads tiles 64"],
    splits: UnevenSplits,
    sinks: Float32[Array, "heads tiles 64"] | None,
    height: int,
    member_rows: int,
    whole_tiles: bool,
    dtype: np.dtype,
    return_lse: bool,
    interpret: bool,
) -> list[Array]:
    """The output, as `[batch, heads, tiles, height, d]`, and on request its LSE.

    With `whole_tiles`, the outputs lie as the LSEs do: by split, a member below the other.
    """
    (_, heads, tiles, _, d), batch = outs.shape, len(splits.parts)

    def kernel(run: _Run, outs_ref: Ref, lses_ref: Ref, *refs: Ref) -> None:
        parts_ref, counts_ref, sinks_ref, merged_ref, *lse_ref = refs
        count = counts_ref[run.sequence]

        def add(lap: Scalar, so_far: _Sum) -> _Sum:
            """Beyond its parts, it reads the last one again and gives it no weight."""
            outs, lses = [], []
            for nth in (lap * AT_ONCE + i for i in range(AT_ONCE)):
                own = parts_ref.at[run.sequence, jnp.minimum(nth, count - 1)]
                part = Part(*(own[i] for i in range(len(Part._fields))))
                row = part.member * member_rows
                index, first_row = (part.split, row) if whole_tiles else (part.partial, 0)
                outs.append(run.load(outs_ref.at[index], first_row))
                lse = run.of_rows(lses_ref.at[part.split], row)
                lses.append(lse + jnp.where(nth < count, jnp.float32(0), jnp.float32(-jnp.inf)))
            return so_far.add(outs, lses)

        zeros = run.zeros()
        first = _Sum._make(zeros + field for field in _Sum.empty())
        if sinks_ref is not None:
            first = first.add([zeros], [run.of_rows(sinks_ref)])
        merged = lax.fori_loop(jnp.int32(0), div(count + (AT_ONCE - 1), AT_ONCE), add, first)
        run.store(merged_ref, merged.out())
        for ref in lse_ref:
            run.store(ref, merged.peak + jnp.log(merged.weight))

    least = math.lcm(d, THREADS) // d
    rows = max(n for n in range(least, max(MOST_ROWS, least) + 1, least) if height % n == 0)
    types = [dtype] + [np.dtype("float32")] * return_lse
    out, *lse = _launch(kernel, (batch, 1, heads * tiles, height, d), rows * d, types, interpret)(
        *(x.reshape(len(x), heads * tiles, -1) for x in (outs, lses)),
        splits.parts,
        splits.num_parts,
        None if sinks is None else sinks.reshape(heads * tiles, -1),
    )
    shape = (batch, heads, tiles, height, d)
    return [out.reshape(shape), *(x.reshape(shape)[..., 0] for x in lse)]


class _Sum(NamedTuple):
    """Outputs, weighted by the exponents of their LSEs less the greatest."""

    peak: Values | float
    weight: Values | float
    weighted: Values | float

    @classmethod
    def empty(cls) -> Self:
        return cls(float(np.finfo(np.float32).min), 0.0, 0.0)

    def add(self, outs: Sequence[Values], lses: Sequence[Values | Scalar]) -> "_Sum":
        peak = functools.reduce(jnp.maximum, lses, self.peak)
        rescale, *weights = (jnp.exp(lse - peak) for lse in (self.peak, *lses))
        weighted = sum(weight * out for weight, out in zip(weights, outs, strict=True))
        return _Sum(peak, self.weight * rescale + sum(weights), self.weighted * rescale + weighted)

    def out(self) -> Values:
        return self.weighted / jnp.maximum(self.weight, 1)  # it is less only if nothing saw a key


class _Run:
    """Inside a kernel: this block's `width` values, of one tile of one sequence."""

    def __init__(self, d: int, width: int, runs_in_a_tile: int) -> None:
        self.d, self.width, self.sequence = d, width, lax.axis_index("sequence")
        self.tile, self.index = (f(lax.axis_index("run"), runs_in_a_tile) for f in (div, rem))
        self.layout = plgpu.Layout.WG_STRIDED((width,), vec_size=math.gcd(width // THREADS, 4))

    def zeros(self) -> Values:
        return plgpu.layout_cast(jnp.zeros(self.width, jnp.float32), self.layout)

    def load(self, tiles: Ref, first_row: Scalar | int = 0) -> Values:
        own = tiles.at[self.tile, pl.ds(first_row * self.d + self.index * self.width, self.width)]
        return plgpu.load(own, layout=self.layout, optimized=False)

    def store(self, ref: Ref, values: Values) -> None:
        token, index = (f(self.index, ref.shape[3] // self.width) for f in (div, rem))
        own = pl.ds(index * self.width, self.width)
        ref[self.sequence, token, self.tile, own] = values.astype(ref.dtype)

    def of_rows(self, tiles: Ref, first_row: Scalar | int = 0) -> Values | Scalar:
        """Repeats a number of each row for all its values."""
        rows = self.width // self.d
        found, *others = (tiles[self.tile, first_row + self.index * rows + i] for i in range(rows))
        channels = plgpu.broadcasted_iota(jnp.int32, (self.width,), 0, layout=self.layout)
        for row, other in enumerate(others, 1):
            found = jnp.where(channels < row * self.d, found, other)
        return found


def _launch(
    kernel: Callable[..., None],
    shape: tuple[int, int, int, int, int],
    width: int,
    types: Sequence[np.dtype],
    interpret: bool,
) -> Callable[..., list[Array]]:
    batch, tokens, tiles, rows, d = shape
    runs = tokens * rows * d // width
    return make_kernel(
        lambda *refs: kernel(_Run(d, width, runs), *refs),
        out_type=[jax.ShapeDtypeStruct((*shape[:3], rows * d), dtype) for dtype in types],
        grid=(batch, tiles * runs),
        grid_names=("sequence", "run"),
        name="paged_decode_merge",
        interpret=interpret,
    )
