"""Paged decode in XLA: all sequences advance through their blocks together."""

import jax
from jaxtyping import Array, Float

from pallas_kernels.operands import Attended, Keys, Rule
from pallas_kernels.slots import Tree
from pallas_kernels.xla.blocks import attend


@jax.jit
def paged_decode(
    q: Float[Array, "batch q_len q_heads d"], keys: Keys, tree: Tree | None, rule: Rule
) -> Attended:
    keys = keys.bounded()
    return attend(q, keys, keys.lens - q.shape[1], rule, tree)
