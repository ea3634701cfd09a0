"""Copies whole pages into many pools in one launch, in place. XLA takes a launch for each pool.

Grid: (pool, part of a page, page), one warpgroup each, which copies its part through registers.
Only the last axis may be longer than 65,535.
"""

import functools
import math

import jax
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Int, Shaped

from pallas_kernels.mosaic.launch import as_one_op, make_kernel
from pallas_kernels.mosaic.pages import Ref

PART = 8192  # values, at most


@jax.jit(static_argnames="interpret")
def write_pages(
    pools: list[Shaped[Array, "pages ..."]],
    new: list[Shaped[Array, "n ..."]],
    pages: Int[Array, " n"],
    *,
    interpret: bool,
) -> list[Shaped[Array, "pages ..."]]:
    shape, size = pools[0].shape, math.prod(pools[0].shape[1:])
    parts = size // math.gcd(size, PART)
    kernel = make_kernel(
        _kernel,
        out_type=(),
        grid=(len(pools), parts, len(pages)),
        grid_names=("pool", "part", "page"),
        name="write_pages",
        interpret=interpret,
    )

    @as_one_op
    def run(pools: list[Array], new: list[Array], pages: Array) -> list[Array]:
        refs = [jax.new_ref(pool.reshape(len(pool), parts, -1)) for pool in pools]
        kernel(refs, [x.reshape(len(x), parts, -1) for x in new], pages)
        return [jax.freeze(ref).reshape(shape) for ref in refs]

    return run(pools, new, pages)


def _kernel(pool_refs: list[Ref], new_refs: list[Ref], pages_ref: Ref) -> None:
    which, index, part = map(lax.axis_index, ("pool", "page", "part"))
    page = pages_ref[index]
    in_the_pool = (page >= 0) & (page < pool_refs[0].shape[0])

    def copy(pool: Ref, new: Ref) -> None:
        pool[page, part] = new[index, part]

    for number, refs in enumerate(zip(pool_refs, new_refs, strict=True)):
        pl.when(in_the_pool & (which == number))(functools.partial(copy, *refs))
