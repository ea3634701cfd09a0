"""The order in which `top_k` takes scores, on every backend."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int

LEAST, MOST = -(2**31), 2**31 - 1
INFINITY = 0x7F800000  # its bits


def ranks_of(
    scores: Float32[Array, "*shape"], candidate: Bool[Array, "*#shape"]
) -> Int[Array, "*shape"]:
    """Integers that order like the scores, with NaN as minus infinity.

    An entry that is not a candidate gets `LEAST`, which is below every score's rank.
    """
    bits = lax.bitcast_convert_type(scores, jnp.int32)
    sizes = bits & MOST
    ranks = jnp.where(sizes > INFINITY, -INFINITY, jnp.where(bits < 0, -sizes, sizes))
    return jnp.where(candidate, ranks, LEAST)
