"""The online softmax of one warpgroup, over 64 rows held in registers."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int, Shaped

from pallas_kernels.masks import visible

ROWS = 64  # the height of a wgmma
WIDEST = 256  # the channels of an output that one warpgroup's registers hold
LOG2_E = math.log2(math.e)
# A finite first maximum keeps `score - row_max` from being inf - inf in a row that sees nothing.
LOWEST_MAX = -1e30


def iota(shape: tuple[int, int], axis: int) -> Int[Array, "rows columns"]:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)


def indices(
    row: Any, column: Any, width: int
) -> tuple[Int[Array, "rows block"], Int[Array, "rows block"]]:
    """Of each score, counted from these. A wider iota would be hoisted, and fill the registers."""
    rows, columns = (iota((ROWS, 8), axis) for axis in (0, 1))
    strips = [(rows + row, columns + column + offset) for offset in range(0, width, 8)]
    return jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), *strips)


def zeros(columns: int) -> Float[Array, "rows columns"]:
    return plgpu.layout_cast(jnp.zeros((ROWS, columns), jnp.float32), plgpu.Layout.WGMMA)


def load_column(ref: Any) -> Shaped[Array, " rows"]:
    """A value for each row."""
    return plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)


def load_row(ref: Any, shape: tuple[int, ...]) -> Shaped[Array, "rows columns"]:
    """A value for each column, repeated down the rows."""
    values = plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)
    return lax.broadcast_in_dim(values, shape, [1])


def scale_rows(
    x: Float[Array, "rows columns"], factors: Float[Array, " rows"]
) -> Float[Array, "rows columns"]:
    return x * lax.broadcast_in_dim(factors, x.shape, [0])


def scores_of(
    q: Any, keys: Any, meanwhile: Callable[[], None] = lambda: None
) -> Float[Array, "rows block"]:
    """A block's unscaled scores. Its keys have been read when it returns."""

    def matmul(acc: Any) -> Float[Array, "rows block"]:
        plgpu.wgmma(acc, q, keys.transpose((1, 0)))
        meanwhile()
        return acc[...]

    return pl.run_scoped(matmul, plgpu.ACC((ROWS, keys.shape[0]), jnp.float32))


def accumulate_values(
    out: Float[Array, "rows d"],
    rescale: Float[Array, " rows"],
    weights: Float[Array, "rows block"],
    values: Any,
    meanwhile: Callable[[], None] = lambda: None,
) -> Float[Array, "rows d"]:
    """Adds a block's weighted values to the output. They have been read when it returns."""

    def matmul(acc: Any) -> None:
        plgpu.wgmma(acc, weights.astype(values.dtype), values)
        meanwhile()

    return pl.run_state(matmul)(plgpu.ACC.init(scale_rows(out, rescale)))


def mask_from(
    scores: Float[Array, "rows block"], stop: Int[Array, ""]
) -> Float[Array, "rows block"]:
    return jnp.where(iota((scores.shape[0], scores.shape[1]), 1) < stop, scores, -jnp.inf)


def mask_before(
    scores: Float[Array, "rows block"], start: Int[Array, ""]
) -> Float[Array, "rows block"]:
    return jnp.where(iota((scores.shape[0], scores.shape[1]), 1) >= start, scores, -jnp.inf)


def column(value: float | Float[Array, ""]) -> Float[Array, " rows"]:
    return plgpu.layout_cast(jnp.full((ROWS,), value, jnp.float32), plgpu.Layout.WGMMA.reduce(1))


def mask(
    scores: Float[Array, "rows block"],
    lead: Int[Array, ""],
    window_left: int,
    group: int = 1,
    first_row: Int[Array, ""] | int = 0,
) -> Float[Array, "rows block"]:
    """Hides the keys that a row must not see.

    Row r sits `lead + (first_row + r) // group` slots after the block's first key.
    """
    query, key = slots_of(scores, lead, group, first_row)
    return jnp.where(visible(query, key, window_left), scores, -jnp.inf)


def slots_of(
    scores: Array, lead: Int[Array, ""], group: int, first_row: Int[Array, ""] | int
) -> tuple[Int[Array, "rows block"], Int[Array, "rows block"]]:
    """Those of each score's query and key, counted from the block's first key."""
    shape = (scores.shape[0], scores.shape[1])
    return lax.div(iota(shape, 0) + first_row, jnp.int32(group)) + lead, iota(shape, 1)


def mask_tree(
    scores: Float[Array, "rows block"],
    lead: Int[Array, ""],
    window_left: int,
    depths: Int[Array, " rows"],
    *words: Int[Array, " rows"],
) -> Float[Array, "rows block"]:
    """Like `mask`, where a row sees the keys from `lead` on only if its words have their bits."""
    shape = (scores.shape[0], scores.shape[1])
    new = iota(shape, 1) - lead
    seen = (new < 0) & visible(lax.broadcast_in_dim(depths, shape, [0]), new, window_left)
    for index, word in enumerate(words):
        bit = (lax.broadcast_in_dim(word, shape, [0]) >> (new & 31)) & 1
        seen |= (new >> 5 == index) & (bit == 1)
    return jnp.where(seen, scores, -jnp.inf)


class Softmax(NamedTuple):
    """Each row's greatest scaled score so far, in base 2, and its sum of weights."""

    row_max: Float[Array, " rows"]
    row_sum: Float[Array, " rows"]

    @classmethod
    def empty(cls) -> Self:
        return cls(column(LOWEST_MAX), column(0.0))

    @classmethod
    def of_sinks(cls, sinks: Float[Array, " rows"]) -> Self:
        """A sink is a first key that has no value."""
        row_max = jnp.maximum(sinks * LOG2_E, LOWEST_MAX)
        return cls(row_max, jnp.where(row_max > LOWEST_MAX, column(1.0), column(0.0)))

    def add(
        self, scores: Float[Array, "rows block"], scale: float | Float[Array, ""]
    ) -> tuple["Softmax", Float[Array, "rows block"], Float[Array, " rows"]]:
        """Returns the new state, the block's weights, and the factor that rescales earlier ones."""
        scale = scale * LOG2_E
        row_max = jnp.maximum(self.row_max, scores.max(axis=1) * scale)
        weights = jnp.exp2(scores * scale - lax.broadcast_in_dim(row_max, scores.shape, [0]))
        rescale = jnp.exp2(self.row_max - row_max)
        return Softmax(row_max, self.row_sum * rescale + weights.sum(axis=1)), weights, rescale

    def normalise(
        self, out: Float[Array, "rows d"], out_scale: float | Float[Array, ""]
    ) -> Float[Array, "rows d"]:
        # A row that saw a key has a sum near 1 or above; the others divide zeros.
        return scale_rows(out, 1 / jnp.maximum(self.row_sum, 1e-20) * out_scale)

    def lse(self) -> Float[Array, " rows"]:
        # It has one product. In `a * b + c * d`, kernels would differ in which becomes an FMA.
        return (self.row_max + jnp.log2(self.row_sum)) * (1 / LOG2_E)
