"""Quantises a checkpoint's matrices as they are read."""

import functools
from collections.abc import Mapping

import jax
import numpy as np

from jaxllm.checkpoint.tensor_files import AT_ONCE, Tensor
from jaxllm.quant import rounding
from jaxllm.quant.leaves import VALUES
from jaxllm.quant.rounding import Quantize

CHUNK = 2**23  # weights that are held in float32 at a time


def rounded(weights: Mapping[str, Tensor], quantize: Quantize) -> dict[str, Tensor]:
    """A matrix's leaves follow each other, so reading in order rounds each matrix once."""

    @functools.lru_cache(AT_ONCE)
    def chunks(name: str) -> list[dict[str, np.ndarray]]:
        inputs = weights[name].shape[-1]
        rows, step = weights[name].read().reshape(-1, inputs), max(CHUNK // inputs, 1)
        return [
            jax.device_get(rounding.rounded(rows[first : first + step], quantize))
            for first in range(0, len(rows), step)
        ]

    def read(name: str, suffix: str, shape: tuple[int, ...]) -> np.ndarray:
        parts = [chunk[suffix] for chunk in chunks(name)]
        return np.concatenate(parts, axis=0 if suffix == VALUES else -1).reshape(shape)

    found = {}
    for name, weight in weights.items():
        if not rounding.applies_to(name, quantize):
            found[name] = weight
            continue
        matrix = jax.ShapeDtypeStruct(weight.shape, weight.dtype)
        for suffix, leaf in rounding.rounded.eval_shape(matrix, quantize).items():
            reader = functools.partial(read, name, suffix, leaf.shape)
            found[name + suffix] = Tensor(leaf.shape, leaf.dtype, reader)
    return found
