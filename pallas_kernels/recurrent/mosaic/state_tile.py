"""The 64 rows of one head's state that a thread block holds in its registers."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32

from pallas_kernels.mosaic import softmax
from pallas_kernels.mosaic.launch import as_one_op, make_kernel
from pallas_kernels.mosaic.pages import Ref, Scalar, div, rem
from pallas_kernels.mosaic.softmax import ROWS
from pallas_kernels.recurrent.operands import States


class StateTile(NamedTuple):
    pool: Ref
    head: Scalar
    rows: pl.Slice  # the value's channels

    def in_packed(self, key_heads: int) -> tuple[Scalar, pl.Slice]:
        """Where `Tokens.packed` has its values: the key head, and the channels."""
        heads, value_d, d = self.pool.shape[1:]
        key_head, member = (f(self.head, heads // key_heads) for f in (div, rem))
        return key_head, pl.ds(
            pl.multiple_of(2 * d + member * value_d + self.rows.start, ROWS), ROWS
        )

    def read(self, slot: Scalar) -> Float32[Array, "rows d"]:
        def load() -> Array:
            tile = self.pool.at[slot, self.head, self.rows]
            return plgpu.load(tile, layout=plgpu.Layout.WGMMA, optimized=False)

        return lax.cond(slot >= 0, load, lambda: softmax.zeros(self.pool.shape[3]))

    def write(self, slot: Scalar, state: Float32[Array, "rows d"]) -> None:
        @pl.when(slot >= 0)
        def _() -> None:
            self.pool[slot, self.head, self.rows] = state


def over_tiles(
    body: Callable[..., None], batch: int, operands: Any, states: States, **options: Any
) -> tuple[Array, States]:
    """Runs `body(sequence, tile, operands, out)` for each tile of each sequence's state, which
    changes in place."""
    heads, parts = states.shape[1], states.shape[2] // ROWS

    def with_tile(operands: Any, pool: Ref, out: Ref, **scratch: Any) -> None:
        block = lax.axis_index("block")
        rows = pl.ds(pl.multiple_of(rem(block, parts) * ROWS, ROWS), ROWS)
        tile = StateTile(pool, rem(div(block, parts), heads), rows)
        body(div(block, parts * heads), tile, operands, out, **scratch)

    kernel = make_kernel(with_tile, grid=(batch * heads * parts,), grid_names=("block",), **options)

    @as_one_op
    def run(operands: Any, states: States) -> tuple[Array, States]:
        pool = jax.new_ref(states)
        return kernel(operands, pool), jax.freeze(pool)

    return run(operands, jnp.asarray(states))
