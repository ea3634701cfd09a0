"""The logsumexp of a matmul's rows, and one logit of each, without a logit leaving the registers.

Each tile of `tiled.py` leaves its maximum and its sum, which XLA joins. The backward pass computes
the logits again, a part of the rows at a time, and stores only their gradient, for two matmuls of
XLA. Or the forward pass stores each tile's weights, and the backward pass only rescales them.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.gemm.mosaic.tiled import Columns, Tile, tiled_matmul
from pallas_kernels.gemm.support import TILED_ROWS
from pallas_kernels.mosaic import softmax
from pallas_kernels.mosaic.pages import Ref
from pallas_kernels.mosaic.softmax import LOG2_E, ROWS
from pallas_kernels.promotion import standard_promotion

HALF, WIDTH = 128, 256  # of a tile
PARTS = 4  # of the rows, for the backward pass
FEWEST_ROWS = 1024  # in a part, below which adding to the matrix's gradient takes the time

type _ByRow = Float32[Array, " rows"]


class _Given(NamedTuple):
    """For each row. Only the backward pass has the last three."""

    targets: Any
    scales: Any
    lse: Any = None
    d_lse: Any = None
    d_picked: Any = None


@functools.partial(jax.custom_vjp, nondiff_argnames=("keep", "interpret"))
def matmul_logsumexp(
    x: Float[Array, "rows inputs"],
    weight: Float[Array, "outputs inputs"],
    targets: Int[Array, " rows"],
    scale: Float32[Array, ""],
    keep: bool,
    interpret: bool,
) -> tuple[_ByRow, _ByRow]:
    return _forward(x, weight, targets, scale, False, interpret)[0]


@standard_promotion()
def _forward(
    x: Array, weight: Array, targets: Array, scale: Array, keep: bool, interpret: bool
) -> tuple[tuple[_ByRow, _ByRow], Any]:
    outputs, given = len(weight), _Given(targets, jnp.full(len(x), scale))

    def finish(tile: Tile, refs: _Given, out_refs: Any) -> None:
        (stats_ref, weights_ref), own = out_refs, _rows_of(tile, refs)
        columns = softmax.indices(0, tile.number * WIDTH, WIDTH)[1]
        logits = softmax.scale_rows(tile.sums, own.scales)
        if outputs % WIDTH:
            last = tile.number == outputs // WIDTH
            logits = lax.cond(
                last, lambda x: jnp.where(columns < outputs, x, -jnp.inf), lambda x: x, logits
            )
        picked, peak = jnp.where(columns == _wide(own.targets), logits, 0.0), logits.max(axis=1)
        picked = picked.sum(axis=1)
        weights = jnp.exp2(logits * LOG2_E - _wide(peak * LOG2_E))
        for index, stat in enumerate((peak, weights.sum(axis=1), picked)):
            stats_ref[index, tile.number, pl.ds(tile.row, ROWS)] = stat
        if keep:
            _store(tile, weights, weights_ref)

    padded, (tiles, rows) = _padded((x, given), TILED_ROWS), (pl.cdiv(outputs, WIDTH), len(x))
    stats_type = jax.ShapeDtypeStruct((3, tiles, len(padded[0])), jnp.float32)
    stats, weights = _launch(
        finish, weight, padded, stats_type, keep, "matmul_logsumexp", interpret
    )
    peaks, sums, picked = stats[..., :rows]
    lse = jax.nn.logsumexp(peaks + jnp.log(sums), axis=0)
    kept = (weights[:rows], peaks) if keep else None
    return (lse, picked.sum(axis=0)), (x, weight, given._replace(lse=lse), kept)


@standard_promotion()
def _backward(keep: bool, interpret: bool, saved: Any, cotangents: Any) -> tuple[Any, ...]:
    x, weight, given, kept = saved
    scale = given.scales[0]
    given = given._replace(d_lse=cotangents[0] * scale, d_picked=cotangents[1] * scale)

    def finish(tile: Tile, refs: _Given, out_refs: Any) -> None:
        own, columns = _rows_of(tile, refs), softmax.indices(0, tile.number * WIDTH, WIDTH)[1]
        weights = jnp.exp2(tile.sums * _wide(own.scales * LOG2_E) - _wide(own.lse * LOG2_E))
        picked = jnp.where(columns == _wide(own.targets), _wide(own.d_picked), 0.0)
        _store(tile, softmax.scale_rows(weights, own.d_lse) + picked, out_refs[1])

    def add_part(d_weight: Array, part: tuple[Array, _Given]) -> tuple[Array, Array]:
        _, d_sums = _launch(finish, weight, part, None, True, "logits_gradient", interpret)
        return d_weight + d_sums.T @ part[0], d_sums @ weight

    if keep:
        (weights, peaks), columns = kept, jnp.arange(len(weight), dtype=jnp.int32)
        factors = (jnp.exp(peaks - given.lse) * given.d_lse).T.repeat(WIDTH, axis=1)[
            :, : len(weight)
        ]
        picked = jnp.where(columns == given.targets[:, None], given.d_picked[:, None], 0)
        d_sums = (weights * factors + picked).astype(x.dtype)
        d_weight, dx = d_sums.T @ x, d_sums @ weight
    else:
        count = max(min(PARTS, len(x) // FEWEST_ROWS), 1)
        parts = jax.tree.map(
            lambda y: y.reshape(count, -1, *y.shape[1:]), _padded((x, given), count * TILED_ROWS)
        )
        d_weight, dx = lax.scan(add_part, jnp.zeros_like(weight), parts)
        dx = dx.reshape(-1, x.shape[1])[: len(x)]
    return dx, d_weight, None, (dx.astype(jnp.float32) * x).sum() / scale


def _launch(
    finish: Any, weight: Array, rows: Any, stats: Any, stores: bool, name: str, interpret: bool
) -> Any:
    """Returns the stats, and what `finish` stores for each logit."""
    (x, given), columns = rows, Columns(pl.cdiv(len(weight), WIDTH), HALF, step=WIDTH, gap=HALF)
    stored = jax.ShapeDtypeStruct((len(x), pl.cdiv(len(weight), 64) * 64), x.dtype)
    out_type = stats, stored if stores else None
    stats, stored = tiled_matmul(
        finish, x, weight, given, columns, out_type=out_type, name=name, interpret=interpret
    )
    return stats, stored[:, : len(weight)] if stores else None


def _padded[T](arrays: T, multiple: int) -> T:
    return jax.tree.map(
        lambda x: jnp.pad(x, [(0, -len(x) % multiple), *[(0, 0)] * (x.ndim - 1)]), arrays
    )


def _rows_of(tile: Tile, refs: _Given) -> _Given:
    return jax.tree.map(lambda ref: softmax.load_column(ref.at[pl.ds(tile.row, ROWS)]), refs)


def _wide(column: Array) -> Array:
    return lax.broadcast_in_dim(column, (ROWS, WIDTH), [0])


def _store(tile: Tile, values: Float32[Array, "64 256"], ref: Ref) -> None:
    """A copy leaves out what lies beyond the last output."""
    for first in (0, HALF):
        tile.store(values[:, first : first + HALF], ref, tile.number * WIDTH + first)


matmul_logsumexp.defvjp(_forward, _backward)
