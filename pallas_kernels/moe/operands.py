"""What `fused_experts` hands to a backend."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from pallas_kernels.gemm.weight import Weight
from pallas_kernels.invariance import by_row
from pallas_kernels.moe.tiles import Tiles


class Matrices(NamedTuple):
    """One for each expert."""

    weight: Weight
    bias: Float[Array, "experts ..."] | None = None


class Choices(NamedTuple):
    weights: Float[Array, "tokens k"]
    held: Bool[Array, "tokens k"]  # whether the expert is among the given ones
    tiles: Tiles

    def combined(self, rows: Float[Array, "tiles height width"]) -> Float[Array, "tokens width"]:
        """Each token's weighted sum. It reads no tile that is not in use, which a kernel leaves
        unwritten. It goes term by term, because XLA is slow at a gather inside a reduction."""
        places, rows = self.tiles.rows, rows.reshape(-1, rows.shape[2])
        return by_row(_weighted_sum, places, self.held, self.weights, shared=(rows,))


def _weighted_sum(places: Array, held: Array, weights: Array, rows: Array) -> Array:
    terms = (
        jnp.where(is_held[:, None], rows.at[own].get(mode="clip"), 0).astype(jnp.float32)
        * weight[:, None]
        for own, is_held, weight in zip(places.T, held.T, weights.T, strict=True)
    )
    return functools.reduce(jnp.add, terms).astype(rows.dtype)
