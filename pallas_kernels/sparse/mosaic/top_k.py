"""Exact top-k without a sort.

Grid: (sequence, head, tile of 64 results), one warpgroup each, which reads its scores as integer
ranks. It bisects for a threshold that exactly k ranks reach, by counting those that reach each
trial; if a tie stands in the way, it then bisects for the last index that the tie may supply.

Mosaic has no indexed vector stores, so the winners are then collected without one. Up to 32
ranks become a word of bits, and result j finds the word that holds winner j by comparing j with
the running counts. Shared memory only turns columns into rows, and Mosaic puts a barrier around
each of those stores.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float32, Int

from pallas_kernels.mosaic.launch import make_kernel
from pallas_kernels.mosaic.pages import Ref, Scalar, div
from pallas_kernels.mosaic.softmax import ROWS, iota
from pallas_kernels.sparse.ranks import LEAST, MOST, ranks_of

SPAN = 8192  # the most ranks that are counted at a time
# Winners are packed into words of this many bits. A chunk is 64 words.
FEWEST_BITS, MOST_BITS = 8, 32
SQUARE = (ROWS, ROWS)

type _Column = Int[Array, " rows"]
type _Bracket = tuple[Scalar, Scalar, Scalar]

_sum = functools.partial(jnp.sum, dtype=jnp.int32)  # also in 64-bit mode


@jax.jit(static_argnames=("k", "interpret"))
def top_k(
    scores: Float32[Array, "batch heads n"],
    counts: Int[Array, " batch"],
    *,
    k: int,
    interpret: bool,
) -> Int[Array, "batch heads k"]:
    batch, heads, n = scores.shape
    # Padding costs an XLA kernel. A power of two from 512 up, as the engine uses, needs none.
    span = min(max(pl.next_power_of_2(n), ROWS * FEWEST_BITS), SPAN)
    bits = min(span // ROWS, MOST_BITS)
    scores = jnp.pad(scores, ((0, 0), (0, 0), (0, -n % span)))
    spans, chunks = (scores.reshape(batch, heads, -1, *size) for size in ((span,), (ROWS, bits)))
    grid = (batch, heads, pl.cdiv(k, ROWS))
    out = make_kernel(
        functools.partial(_kernel, k),
        out_type=jax.ShapeDtypeStruct((*grid, ROWS), jnp.int32),
        scratch_types=[plgpu.SMEM((ROWS,), jnp.int32)],
        grid=grid,
        grid_names=("sequence", "head", "tile"),
        name="top_k",
        interpret=interpret,
        reduces_across_warps=True,
    )(spans, chunks, counts)
    return out.reshape(batch, heads, -1)[:, :, :k]


def _kernel(
    k: int, spans_ref: Ref, chunks_ref: Ref, counts_ref: Ref, out_ref: Ref, scratch: Ref
) -> None:
    """The same scores come in two shapes: one that is quick to count, and one to collect."""
    sequence, head, tile = map(lax.axis_index, ("sequence", "head", "tile"))
    count, span, bits = counts_ref[sequence], spans_ref.shape[3], chunks_ref.shape[4]
    wanted, flat = jnp.minimum(count, k), plgpu.Layout.WG_STRIDED((span,), vec_size=4)

    def read(index: Scalar | int) -> tuple[Int[Array, " span"], Int[Array, " span"]]:
        """A span's ranks, and their distances from the end."""
        scores = plgpu.load(spans_ref.at[sequence, head, index], layout=flat, optimized=False)
        from_end = count - index * span - plgpu.broadcasted_iota(jnp.int32, (span,), 0, layout=flat)
        return ranks_of(scores, from_end > 0), from_end

    first_span = read(0)  # it stays in registers

    def fold[T](combine: Callable[[T, Array, Array], T], start: T) -> T:
        """Over the spans in use."""
        state, spans = combine(start, *first_span), div(count + (span - 1), span)
        if spans_ref.shape[2] == 1:
            return state
        return lax.fori_loop(1, spans, lambda index, state: combine(state, *read(index)), state)

    def extend(bounds: tuple[Scalar, Scalar], ranks: Array, _: Array) -> tuple[Scalar, Scalar]:
        least = jnp.where(ranks == LEAST, MOST, ranks).min()
        return jnp.minimum(bounds[0], least), jnp.maximum(bounds[1], ranks.max())

    def reaching(trial: Scalar) -> Scalar:
        return fold(lambda n, ranks, _: n + _sum((ranks >= trial).astype(jnp.int32)), jnp.int32(0))

    def winning(late: Scalar) -> Scalar:
        return fold(lambda n, *found: n + _sum(_wins(threshold, late, *found)), jnp.int32(0))

    least, greatest = fold(extend, (jnp.int32(MOST), jnp.int32(LEAST)))
    threshold, _, winners = _bisect(reaching, wanted, (least, greatest + 1, count))
    late, *_ = _bisect(winning, wanted, (jnp.int32(0), count + 1, winners))

    def wins(chunk: Scalar) -> Int[Array, "rows bits"]:
        source, shape = chunks_ref.at[sequence, head, chunk], (ROWS, bits)
        scores = plgpu.load(source, layout=plgpu.Layout.WGMMA, optimized=False)
        from_end = count - (chunk * ROWS + iota(shape, 0)) * bits - iota(shape, 1)
        return _wins(threshold, late, ranks_of(scores, from_end > 0), from_end)

    chunks = div(count + (ROWS * bits - 1), ROWS * bits)
    out_ref[sequence, head, tile] = _collect(wins, bits, chunks, tile * ROWS, scratch)


def _wins(
    threshold: Scalar, late: Scalar, ranks: Int[Array, "*shape"], from_end: Int[Array, "*shape"]
) -> Int[Array, "*shape"]:
    """Ones for the ranks above the threshold, and for those equal to it but in the last `late`."""
    return (ranks >= threshold + (from_end <= late).astype(jnp.int32)).astype(jnp.int32)


def _bisect(winners_at: Callable[[Scalar], Scalar], wanted: Scalar, start: _Bracket) -> _Bracket:
    """A bracket is a value with enough winners, a greater one with too few, and the former's
    winners. It narrows until those are exactly `wanted`, or nothing lies between the values."""

    def unsettled(bracket: _Bracket) -> Bool[Array, ""]:
        low, high, winners = bracket
        return (winners > wanted) & (low < high - 1)

    def halve(bracket: _Bracket) -> _Bracket:
        low, high, winners = bracket
        trial = (low & high) + ((low ^ high) >> 1)  # their mean, which cannot overflow
        found = winners_at(trial)
        enough = found >= wanted
        low, winners = jnp.where(enough, trial, low), jnp.where(enough, found, winners)
        return low, jnp.where(enough, high, trial), winners

    return lax.while_loop(unsettled, halve, start)


def _collect(
    wins: Callable[[Scalar], Int[Array, "rows bits"]],
    bits: int,
    chunks: Scalar,
    first: Scalar,
    scratch: Ref,
) -> _Column:
    """The indices of 64 winners from number `first` on, and -1 where they run out."""

    def as_rows(column: _Column) -> Int[Array, "rows rows"]:
        scratch[...] = column
        row = plgpu.load(scratch, layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)
        return lax.broadcast_in_dim(row, SQUARE, [1])

    def visit(chunk: Scalar, state: tuple[_Column, ...]) -> tuple[_Column, ...]:
        """Each result's word, its first index, and how many winners precede the result's own."""
        word, start, skip = state
        ones, result, source = wins(chunk), iota(SQUARE, 0), iota(SQUARE, 1)
        words = as_rows(_sum(ones << iota((ROWS, bits), 1), axis=1))
        sizes = as_rows(_sum(ones, axis=1))
        before = as_rows(_sum(jnp.where(source < result, sizes, 0), axis=1))
        place = lax.broadcast_in_dim(skip, SQUARE, [0]) - before
        mine = (place >= 0) & (place < sizes) & lax.broadcast_in_dim(word == 0, SQUARE, [0])
        passed = _sum(jnp.where(place >= sizes, sizes, 0), axis=1)
        return (
            word + _sum(jnp.where(mine, words, 0), axis=1),
            start + _sum(jnp.where(mine, (chunk * ROWS + source) * bits, 0), axis=1),
            skip - jnp.where(word == 0, passed, 0),
        )

    skip = first + iota((ROWS, bits), 0).max(axis=1)
    none = plgpu.layout_cast(jnp.zeros(ROWS, jnp.int32), plgpu.Layout.WGMMA.reduce(1))
    word, start, skip = lax.fori_loop(0, chunks, visit, (none, none, skip))
    for dropped in range(bits - 1):
        word = jnp.where(skip > dropped, word & (word - 1), word)
    return jnp.where(word == 0, -1, start + 31 - lax.clz(word & -word))  # words are int32
