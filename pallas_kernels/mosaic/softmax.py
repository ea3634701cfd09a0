"""The online softmax of one warpgroup, over 64 rows held in registers."""

import math
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int, Shaped

from pallas_kernels.slots import visible

ROWS = 64  # the height of a wgmma
LOG2_E = math.log2(math.e)
# A finite first peak keeps `score - peak` from being inf - inf in a row that sees nothing.
FLOOR = -1e30


def iota(shape: tuple[int, int], axis: int) -> Int[Array, "rows columns"]:
    return plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)


def zeros(columns: int) -> Float[Array, "rows columns"]:
    return plgpu.layout_cast(jnp.zeros((ROWS, columns), jnp.float32), plgpu.Layout.WGMMA)


def load_column(ref: Any) -> Shaped[Array, " rows"]:
    """A value for each row, from global memory."""
    return plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)


def scale_rows(
    x: Float[Array, "rows columns"], factors: Float[Array, " rows"]
) -> Float[Array, "rows columns"]:
    return x * lax.broadcast_in_dim(factors, x.shape, [0])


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
    shape = (scores.shape[0], scores.shape[1])
    query = lax.div(iota(shape, 0) + first_row, jnp.int32(group)) + lead
    return jnp.where(visible(query, iota(shape, 1), window_left), scores, -jnp.inf)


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

    peak: Float[Array, " rows"]
    total: Float[Array, " rows"]

    @classmethod
    def empty(cls) -> Self:
        def full(value: float) -> Float[Array, " rows"]:
            column = jnp.full((ROWS,), value, jnp.float32)
            return plgpu.layout_cast(column, plgpu.Layout.WGMMA.reduce(1))

        return cls(full(FLOOR), full(0.0))

    def add(
        self, scores: Float[Array, "rows block"], scale: float
    ) -> tuple["Softmax", Float[Array, "rows block"], Float[Array, " rows"]]:
        """Returns the new state, the block's weights, and the decay of everything before it."""
        scale *= LOG2_E
        peak = jnp.maximum(self.peak, scores.max(axis=1) * scale)
        weights = jnp.exp2(scores * scale - lax.broadcast_in_dim(peak, scores.shape, [0]))
        decay = jnp.exp2(self.peak - peak)
        return Softmax(peak, self.total * decay + weights.sum(axis=1)), weights, decay

    def normalise(self, out: Float[Array, "rows d"]) -> Float[Array, "rows d"]:
        return scale_rows(out, 1 / self._divisor())

    def log2_total(self) -> Float[Array, " rows"]:
        """The denominator's logarithm; near `FLOOR` for a row that saw nothing."""
        return self.peak + jnp.log(self._divisor()) * LOG2_E

    def _divisor(self) -> Float[Array, " rows"]:
        # A row that saw a key has a total near 1 or above; the others divide zeros.
        return jnp.maximum(self.total, 1e-20)
