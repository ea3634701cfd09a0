"""Groups the tokens by expert, into tiles of equal height that each belong to one expert."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

HEIGHTS = (8, 16, 32, 64, 128)
RUN = 512  # choices that are compared with each other, which takes less time than a sort

_sum = functools.partial(jnp.sum, dtype=jnp.int32)  # also in 64-bit mode


class Tiles(NamedTuple):
    experts: Int[Array, " tiles"]  # -1 for a tile that is not in use
    tokens: Int[Array, "tiles height"]  # the token in each row; any token in a row of padding
    rows: Int[Array, "tokens k"]  # where each token's results lie among all tiles' rows


def plan_tiles(chosen: Int[Array, "tokens k"], num_experts: int, fixed: bool = False) -> Tiles:
    """There are enough tiles for any choice, so no token is dropped. -1 chooses no expert.

    With `fixed`, their height does not follow the number of tokens.
    """
    tokens, k = chosen.shape
    # Twice an expert's mean load, so that most experts need one tile and are read once.
    wanted = 0 if fixed else 2 * chosen.size / num_experts
    height = next((h for h in HEIGHTS if h >= wanted), HEIGHTS[-1])
    if tokens == 1:
        rows = jnp.arange(k, dtype=jnp.int32) * HEIGHTS[0]
        return Tiles(chosen[0], jnp.zeros((k, HEIGHTS[0]), jnp.int32), rows[None])

    count, experts = min(RUN, chosen.size), jnp.arange(num_experts)
    runs = jnp.pad(chosen.ravel(), (0, -chosen.size % count), constant_values=-1).reshape(-1, count)
    loads = _sum(runs[:, None] == experts[:, None], axis=2)  # of each expert in each run
    own_tiles = -(-_sum(loads, axis=0) // height)
    first_tiles = _sum(jnp.where(experts < experts[:, None], own_tiles, 0), axis=1)

    # A choice's row follows those of its expert from the runs before, and from earlier in its own.
    first_rows = first_tiles * height + jnp.cumsum(loads, axis=0, dtype=jnp.int32) - loads
    earlier = (runs[:, None] == runs[:, :, None]) & jnp.tri(count, k=-1, dtype=bool)
    rows = jnp.take_along_axis(first_rows, runs, axis=1, mode="clip") + _sum(earlier, axis=2)

    # At worst, each expert in use pads its last tile by all rows but one.
    most = (chosen.size + min(num_experts, chosen.size) * (height - 1)) // height
    tile = jnp.arange(most, dtype=jnp.int32)
    owners = _sum(first_tiles <= tile[:, None], axis=1) - 1
    targets = jnp.where(runs < 0, most * height, rows).ravel()
    sources = jnp.arange(runs.size, dtype=jnp.int32) // k
    held = jnp.zeros(most * height, jnp.int32).at[targets].set(sources, mode="drop")
    return Tiles(
        experts=jnp.where(tile < _sum(own_tiles), owners, -1),
        tokens=held.reshape(most, height),
        rows=rows.ravel()[: chosen.size].reshape(tokens, k),
    )
