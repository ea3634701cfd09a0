"""Sampling settings as arrays with a value per row, so that changing them compiles nothing."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, Int, UInt32

from jaxllm.inputs import concrete
from jaxllm.sampling.options import check_option

# The values with which the numeric options do nothing, and the temperature of greedy decoding.
NEUTRAL = {
    "temperature": 0.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "min_new_tokens": 0,
    "num_biases": 0,
    "num_begin_biases": 0,
}
FILTERS = ("top_k", "top_p", "min_p")  # these never change which token is the likeliest
ADJUSTMENTS = tuple(name for name in NEUTRAL if name not in ("temperature", *FILTERS))


class SamplingMetadata(NamedTuple):
    temperature: Float32[Array, " rows"]  # 0 is greedy
    top_k: Int[Array, " rows"]  # 0 keeps every token
    top_p: Float32[Array, " rows"]
    min_p: Float32[Array, " rows"]
    repetition_penalty: Float32[Array, " rows"]
    presence_penalty: Float32[Array, " rows"]
    frequency_penalty: Float32[Array, " rows"]
    min_new_tokens: Int[Array, " rows"]
    num_biases: Int[Array, " rows"]  # how many entries of `bias_ids` and `bias_values` count
    num_begin_biases: Int[Array, " rows"]  # the last of those, which hold for the first token only
    bias_ids: Int[Array, "rows biases"]
    bias_values: Float32[Array, "rows biases"]
    end_tokens: Int[Array, "rows ends"]  # padded with -1
    seed: UInt32[Array, "rows 2"]
    sample: Int[Array, " rows"]  # which of a prompt's n samples this is

    def asks_for(self, *names: str) -> Bool[Array, ""]:
        """Whether any row has any of these options."""
        asking = (getattr(self, name) != NEUTRAL[name] for name in names)
        return functools.reduce(jnp.logical_or, asking).any()


def as_setting(name: str, value: Any) -> Float32[Array | np.ndarray, ""]:
    """A numeric option of `Sampling` as an array. Its value is checked unless it is traced."""
    if isinstance(value, jax.Array | np.ndarray):
        if value.ndim:
            raise ValueError(f"{name} must be one number, but its shape is {value.shape}")
        if not concrete(value):
            check_option(name, np.ones((), value.dtype).item())  # its type, at least
            return value.astype(jnp.float32)
        value = value.item()
    return np.asarray(check_option(name, value), np.float32)
