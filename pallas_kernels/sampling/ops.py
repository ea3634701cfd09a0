"""Where top-k and top-p cut a row, found without a sort."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32

from pallas_kernels.backends import Backend, Unsupported
from pallas_kernels.dispatch import implementation


def thresholds(
    values: Float32[Array, "rows n"],
    target: Float32[Array, " rows"],
    by_count: Bool[Array, ""] | bool,
    *,
    backend: Backend,
) -> Float32[Array, " rows"]:
    """Each row's greatest value such that those from it up reach `target`, in number or in sum.

    It is 0 if none do. The values lie from 0 to 1, and so order like their low 30 bits. The
    answer is found a few bits at a time, with one pass over the row for each few.
    """
    run = implementation("sampling.thresholds", backend, Unsupported(), values)
    return run(values, jnp.maximum(target, jnp.finfo(jnp.float32).tiny), jnp.asarray(by_count))
