"""Checks of the core's array arguments. Values are checked whenever they are not traced."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int


def concrete(*arrays: Any) -> bool:
    return not any(isinstance(array, jax.core.Tracer) for array in arrays)


def integers(name: str, value: Any, **axes: int | None) -> Int[Array, "..."]:
    """`value` as int32, with one axis per keyword, of that size unless it is None."""
    known = concrete(*jax.tree.leaves(value))
    try:
        array: Any = np.asarray(value) if known else jnp.asarray(value)
    except ValueError:
        raise ValueError(f"the rows of {name} differ in length; pad them on the right") from None
    fits = array.ndim == len(axes) and array.size > 0
    if not fits or any(n not in (None, m) for n, m in zip(axes.values(), array.shape, strict=True)):
        wanted = ", ".join(
            axis if size is None else f"{axis}={size}" for axis, size in axes.items()
        )
        raise ValueError(f"{name} must be [{wanted}] and not empty, but its shape is {array.shape}")
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, not {array.dtype}")
    if known and (array.astype(np.int32) != array).any():
        raise ValueError(f"{name} holds a number beyond the range of int32")
    return array.astype(np.int32)


def check_tokens(
    tokens: Int[Array, "*shape"], vocab_size: int, used: Bool[Array, "*shape"] | bool = True
) -> None:
    if not concrete(tokens, used):
        return
    ids = np.asarray(tokens)
    if len(wrong := np.argwhere(((ids < 0) | (ids >= vocab_size)) & np.asarray(used))):
        raise ValueError(
            f"tokens{wrong[0].tolist()} is {ids[tuple(wrong[0])]}, "
            f"outside the vocabulary of {vocab_size}"
        )
