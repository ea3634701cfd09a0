"""Sampling settings as arrays with a value per row, so that changing them compiles nothing."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float32, Int, UInt32

from jaxllm.inputs import concrete
from jaxllm.sampling import options

# Beside the numeric options: how many of a row's biases count, and how many of those, at their end,
# hold only for the first token.
NEUTRAL = options.NEUTRAL | {"num_biases": 0, "num_begin_biases": 0}
FILTERS = ("top_k", "top_p", "min_p")  # these never change which token is the likeliest
ADJUSTMENTS = tuple(name for name in NEUTRAL if name not in ("temperature", *FILTERS))

type Condition = Bool[Array, ""] | bool


class SamplingMetadata(NamedTuple):
    settings: dict[str, Float32[Array, " rows"]]  # nothing is compiled for one that is left out
    bias_ids: Int[Array, "rows biases"]
    bias_values: Float32[Array, "rows biases"]
    end_tokens: Int[Array, "rows ends"]  # padded with -1
    seed: UInt32[Array, "rows 2"]
    sample: Int[Array, " rows"]  # which of a prompt's n samples this is

    def get(self, name: str) -> Float32[Array, " rows"]:
        if name in self.settings:
            return self.settings[name]
        return jnp.full(len(self.sample), NEUTRAL[name], jnp.float32)

    def repeated(self, times: int) -> "SamplingMetadata":
        return jax.tree.map(lambda x: x.repeat(times, axis=0), self)

    def asks_for(self, *names: str) -> Condition:
        """Whether any row has any of these options."""
        asking = [self.settings[name] != NEUTRAL[name] for name in names if name in self.settings]
        return bool(asking) and functools.reduce(operator.or_, asking).any()


def cond[T](asked: Condition, then: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """Like `lax.cond`, but it traces only one branch if the answer is known."""
    if isinstance(asked, bool):
        return then() if asked else otherwise()
    return lax.cond(asked, then, otherwise)


def as_setting(name: str, value: Any) -> Float32[Array | np.ndarray, ""]:
    """A numeric option of `Sampling` as an array. Its value is checked unless it is traced."""
    if isinstance(value, jax.Array | np.ndarray):
        if value.ndim:
            raise ValueError(f"{name} must be one number, but its shape is {value.shape}")
        if not concrete(value):
            options.check_option(name, np.ones((), value.dtype).item())  # its type, at least
            return value.astype(jnp.float32)
        value = value.item()
    return np.asarray(in_float32(options.check_option(name, value)), np.float32)


def in_float32(value: float) -> float:
    """A tiny positive setting must not round to 0."""
    return max(value, 1e-30) if value > 0 else value
