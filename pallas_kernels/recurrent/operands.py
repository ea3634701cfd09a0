"""What the ops of the gated delta rule hand to a backend."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Float32

CHUNK = 64  # tokens whose corrections are solved for together
EPSILON = 1e-6  # under the root of a query's or a key's norm

type States = Float32[Array, "slots v_heads value_d d"]


class Tokens(NamedTuple):
    q: Float[Array, "*tokens k_heads d"]
    k: Float[Array, "*tokens k_heads d"]
    v: Float[Array, "*tokens v_heads value_d"]
    log_decay: Float32[Array, "*tokens v_heads"]
    beta: Float32[Array, "*tokens v_heads"]

    def packed(self) -> Float[Array, "*tokens k_heads width"]:
        """Each key head's query, key and values. If they were split from such an array, XLA takes
        that as it is."""
        return jnp.concatenate([self.q, self.k, self.v.reshape(*self.q.shape[:-1], -1)], axis=-1)


def most_chunks(tokens: int, sequences: int) -> int:
    """That the Mosaic kernels hold for a call. A snapshot cuts a sequence into two parts. Each may
    begin up to 8 rows early, to be aligned, and end with a chunk that is nearly empty."""
    return min((tokens + 2 * sequences * (CHUNK + 8)) // CHUNK, tokens)
