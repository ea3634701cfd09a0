"""The search for thresholds, with a pass over all rows for every two bits."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int

from pallas_kernels.invariance import row_sum


def thresholds(
    values: Float32[Array, "rows n"], target: Float32[Array, " rows"], by_count: Bool[Array, ""]
) -> Float32[Array, " rows"]:
    def try_bits(step: Int[Array, ""], found: Int[Array, " rows"]) -> Int[Array, " rows"]:
        bits, weights = lax.bitcast_convert_type(values, jnp.int32), jnp.where(by_count, 1, values)
        unit = jnp.int32(1 << 28) >> 2 * step.astype(jnp.int32)
        kept = (jnp.where(bits >= found[:, None] + n * unit, weights, 0) for n in (1, 2, 3))
        return found + unit * sum((row_sum(x)[:, 0] >= target).astype(jnp.int32) for x in kept)

    found = lax.fori_loop(0, 15, try_bits, jnp.zeros(len(values), jnp.int32))
    return lax.bitcast_convert_type(found, jnp.float32)
