"""Sends a step's host arrays to the device in one copy."""

import math
from typing import Any

import flax.struct
import jax
import numpy as np
from jaxtyping import Array, Int32

# Each array starts at a multiple of 256 bytes. XLA may hand a kernel a slice where it lies, and
# Mosaic takes no other address.
ALIGNMENT = 64

type _Leaves = tuple[tuple[tuple[int, ...], np.dtype], ...]  # shapes and types


@flax.struct.dataclass
class Parcel:
    """A pytree of 32-bit arrays, laid out in one.

    A copy of any size takes the host a tenth of a millisecond, and the GPU waits for each in turn.
    """

    words: Int32[Array | np.ndarray, " words"]
    tree: Any = flax.struct.field(pytree_node=False)
    leaves: _Leaves = flax.struct.field(pytree_node=False)

    @classmethod
    def of(cls, contents: Any) -> "Parcel":
        arrays, tree = jax.tree.flatten(contents)
        assert all(x.dtype.itemsize == 4 for x in arrays)
        leaves = tuple((x.shape, x.dtype) for x in arrays)
        spans = _spans(leaves)
        words = np.zeros(spans[-1].stop, np.int32)
        for span, x in zip(spans, arrays, strict=True):
            words[span] = x.ravel().view(np.int32)
        return cls(words, tree, leaves)

    def open(self) -> Any:
        return self.tree.unflatten(
            self.words[span].view(dtype).reshape(shape)
            for span, (shape, dtype) in zip(_spans(self.leaves), self.leaves, strict=True)
        )


def _spans(leaves: _Leaves) -> list[slice]:
    spans, start = [], 0
    for shape, _ in leaves:
        size = math.prod(shape)
        spans.append(slice(start, start + size))
        start += size + -size % ALIGNMENT
    return spans
