"""Cuts weights along their outputs or their inputs, whatever their format."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped

from jaxllm.quant import leaves
from pallas_kernels.gemm import QuantizedWeight, Weight


def slices_of_outputs(weight: Weight, height: int) -> Weight:
    """Slices of `height` rows, stacked for `lax.map`. Zeros fill up the last one."""
    count = -(-weight.shape[0] // height)

    def cut(x: Array, axis: int) -> Array:
        x = jnp.moveaxis(x, axis, 0)
        x = jnp.pad(x, [(0, count * height - len(x)), *[(0, 0)] * (x.ndim - 1)])
        return jnp.moveaxis(x.reshape(count, height, *x.shape[1:]), 1, axis % x.ndim + 1)

    if not isinstance(weight, QuantizedWeight):
        return cut(weight, 0)
    scales, zeros = jax.tree.map(lambda x: cut(x, -1), (weight.scales, weight.zeros))
    order = jax.tree.map(lambda x: jnp.tile(x, (count, 1)), weight.order)
    return QuantizedWeight(cut(weight.values, 0), scales, zeros, order, weight.round_activations)


def own_inputs(
    x: Float[Array, "*tokens shard"], weight: Weight, all_gather: Callable[[Array, int], Array]
) -> tuple[Float[Array, "*tokens shard"], Weight]:
    """The inputs that a device's shard of a matrix's columns multiplies.

    Those are the device's own, unless the columns were sorted into groups before they were cut.
    """
    if not isinstance(weight, QuantizedWeight) or weight.order is None:
        return x, weight
    return all_gather(x, -1)[..., weight.order], dataclasses.replace(weight, order=None)


def with_whole_groups[A: Shaped[Array, "groups outputs"]](by_group: A, num_shards: int) -> A:
    """Repeats scales or zero points, so that no group lies across two shards of the inputs."""
    times = num_shards // math.gcd(len(by_group), num_shards)
    return by_group.repeat(times, axis=0) if times > 1 else by_group


def without_repeats(flat: dict[str, Array], num_shards: int) -> dict[str, Array]:
    """Undoes `with_whole_groups`, so that a saved model does not depend on its mesh."""
    flat = dict(flat)
    for name, matrix in leaves.matrices(flat).items():
        if matrix.group_size and len(matrix.shape) == 2 and num_shards > 1:
            names = [n for n in (name + leaves.SCALES, name + leaves.ZEROS) if n in flat]
            rows = np.hstack([np.asarray(flat[n], np.float32) for n in names])
            starts = np.flatnonzero((rows[1:] != rows[:-1]).any(axis=1)) + 1
            times = math.gcd(num_shards, len(rows), *starts)
            flat |= {n: jnp.asarray(np.asarray(flat[n])[::times]) for n in names}
    return flat
