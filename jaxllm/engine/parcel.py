"""Sends a step's host arrays to the device in one copy."""

import math
from typing import Any

import flax.struct
import jax
import numpy as np
from jaxtyping import Array, Int32


@flax.struct.dataclass
class Parcel:
    """A pytree of 32-bit arrays, end to end.

    A copy of any size takes the host a tenth of a millisecond, and the GPU waits for each in turn.
    """

    words: Int32[Array | np.ndarray, " words"]
    tree: Any = flax.struct.field(pytree_node=False)
    leaves: tuple[tuple[tuple[int, ...], np.dtype], ...] = flax.struct.field(pytree_node=False)

    @classmethod
    def of(cls, contents: Any) -> "Parcel":
        arrays, tree = jax.tree.flatten(contents)
        assert all(x.dtype.itemsize == 4 for x in arrays)
        words = np.concatenate([x.ravel().view(np.int32) for x in arrays])
        return cls(words, tree, tuple((x.shape, x.dtype) for x in arrays))

    def open(self) -> Any:
        ends = np.cumsum([math.prod(shape) for shape, _ in self.leaves])
        arrays = (
            self.words[end - math.prod(shape) : end].view(dtype).reshape(shape)
            for end, (shape, dtype) in zip(ends, self.leaves, strict=True)
        )
        return self.tree.unflatten(arrays)
