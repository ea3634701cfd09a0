"""Batch invariance: a row's results have the same bits whatever rows are beside it.

The ops read `batch_invariant` while they are traced, as JAX's own read the precision of matmuls.
The kernels then add in one order for any shape. What lies between them is XLA's, which rounds by
how it fuses and tiles an operation, and so goes through `by_row`.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float32

from pallas_kernels import backends

TILE = 8  # the rows of each matmul that XLA runs on a CPU

batch_invariant = jax.make_user_context(default_value=False)


def by_row[T](
    function: Callable[..., T],
    *rows: Any,
    shared: tuple[Any, ...] = (),
    batch_axes: int = -1,
    height: int = 1,
) -> T:
    """`function(*rows, *shared)`, compiled apart from what comes before and after it.

    It must treat each row by itself, sum only with `row_sum`, and close over no array.

    Args:
        rows: Their first `batch_axes` are the batch, along which all but the first may broadcast.
        height: How many rows a CPU takes at a time. Only a matmul wants several, and on a GPU
            it must run in a kernel instead.
    """
    if not batch_invariant.value:
        return function(*rows, *shared)
    batch = jax.tree.leaves(rows)[0].shape[:batch_axes]

    def flat(x: Array) -> Array:
        own = x.shape[len(batch) :]
        return jnp.broadcast_to(x, (*batch, *own)).reshape(-1, *own)

    def isolated(rows: Any, shared: Any) -> T:
        rows, on_cpu = jax.tree.map(flat, rows), backends.default_device().platform == "cpu"
        found = (
            _in_tiles(function, height, rows, shared)
            if on_cpu or height > 1
            else _fenced(function, rows, shared)
        )
        return jax.tree.map(lambda x: x.reshape(*batch, *x.shape[1:]), found)

    return differentiated_as(lambda rows, shared: function(*rows, *shared), isolated, rows, shared)


def _in_tiles[T](function: Callable[..., T], height: int, rows: Any, shared: Any) -> T:
    """Runs `function` on `height` rows at a time, so that XLA sees one shape for any batch."""
    count = len(jax.tree.leaves(rows)[0])
    rows = _padded(rows, -count % height)
    tiles = jax.tree.map(lambda x: x.reshape(-1, height, *x.shape[1:]), rows)
    found = lax.map(lambda tile: alone(function, *tile, *shared), tiles)
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:count], found)


def alone[T](function: Callable[..., T], *args: Any) -> T:
    """As a branch that is always taken, which XLA compiles the same way in any program."""
    assert backends.default_device().platform == "cpu", "on a GPU, XLA chooses matmuls by timing"
    function = jax.jit(function)  # so that it is traced once
    zeros = functools.partial(jax.tree.map, jnp.zeros_like, function.eval_shape(*args))
    return lax.cond(lax.optimization_barrier(True), function, lambda *_: zeros(), *args)


def _fenced[T](function: Callable[..., T], rows: Any, shared: Any) -> T:
    """A loop would leave a GPU idle. There, only the sums depend on the number of rows, unless
    there is just one, whose factors XLA would take for scalars and reorder."""
    count = len(jax.tree.leaves(rows)[0])
    rows, shared = lax.optimization_barrier((_padded(rows, int(count == 1)), shared))
    return jax.tree.map(lambda x: x[:count], lax.optimization_barrier(function(*rows, *shared)))


def _padded[T](rows: T, extra: int) -> T:
    return jax.tree.map(lambda x: jnp.pad(x, [(0, extra), *[(0, 0)] * (x.ndim - 1)]), rows)


def row_sum(
    terms: Float32[Array, "*rows n"], greatest: float | None = None
) -> Float32[Array, "*rows 1"]:
    """Of terms that are not negative. `greatest` is each row's greatest, if that is known.

    For invariance, the terms are cut into integer digits, whose sums are the same in any order.
    Every product is by a power of two, so a fused multiply-add rounds no differently.
    """
    if not batch_invariant.value:
        return terms.sum(axis=-1, keepdims=True)
    carry = terms.shape[-1].bit_length()
    width = 30 - carry  # of a digit, in bits. The first has one more.
    peak = terms.max(axis=-1, keepdims=True) if greatest is None else jnp.float32(greatest)
    exponent = jnp.clip(peak.view(jnp.int32) >> 23, 1, 253)  # as float32 stores it
    rest, total = terms * ((254 - exponent) << 23).view(jnp.float32), jnp.float32(0)
    for place in range(1, math.ceil((21 + carry) / width) + 1):
        digits = jnp.floor(rest := rest * 2.0**width)
        sums = digits.astype(jnp.int32).sum(axis=-1, keepdims=True, dtype=jnp.int32)
        rest, total = rest - digits, total + sums.astype(jnp.float32) * 2.0 ** (-width * place)
    finite = jnp.isfinite(terms).all(axis=-1, keepdims=True)
    return jnp.where(finite, total * (exponent << 23).view(jnp.float32), jnp.nan)


def differentiated_as[T](usual: Callable[..., T], invariant: Callable[..., T], *args: Any) -> T:
    """`invariant(*args)`, with the derivatives of `usual(*args)`.

    The values then keep their bits under `grad`. Of `usual`, only what a derivative needs is run.
    """
    values = invariant(*lax.stop_gradient(args))
    with batch_invariant(False):
        return jax.tree.map(with_tangent_of, usual(*args), values)


@jax.custom_jvp
def with_tangent_of(usual: Array, value: Array) -> Array:
    return value


@with_tangent_of.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return with_tangent_of(*primals), tangents[0]
