"""Exact top-k in XLA."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int


@jax.jit(static_argnames="k")
def top_k(
    ranks: Int[Array, "batch heads n"], counts: Int[Array, " batch"], *, k: int
) -> Int[Array, "batch heads k"]:
    """`lax.top_k` prefers the lower index, and whatever lies past `counts` sorts last."""
    best = jnp.sort(lax.top_k(ranks, min(k, ranks.shape[2]))[1])
    best = jnp.where(best < counts[:, None, None], best, -1)
    return jnp.pad(best, ((0, 0), (0, 0), (0, k - best.shape[2])), constant_values=-1)
