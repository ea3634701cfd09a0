"""Policies that keep the tokens which many queries have attended to."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Float32

from jaxllm.sparse.inputs import CachedPrompt
from jaxllm.sparse.policy import Budget, EvictionOnly
from jaxllm.sparse.reconstruction import Reconstruction


@dataclasses.dataclass(frozen=True, kw_only=True)
class H2O(EvictionOnly):
    """Keeps the window, and the tokens with the most attention from all queries so far."""

    window_size: int = 32
    accumulate = "sum"
    _least_window = 0

    def rank_tokens(self, prompt: CachedPrompt) -> Float32[Array, " n"]:
        return prompt.scores


@dataclasses.dataclass(frozen=True, kw_only=True)
class KVzip(EvictionOnly):
    """Keeps the tokens that the model needs in order to repeat its context."""

    prompt_budget: Budget = 0.25
    adaptive_heads: bool = True
    reconstruction: Reconstruction = dataclasses.field(default_factory=Reconstruction)
    window_size = 0
    head_floor = 0
    _least_window = 0

    def rank_tokens(self, prompt: CachedPrompt) -> Float32[Array, " n"]:
        return jnp.where(prompt.positions < self.reconstruction.sinks, jnp.inf, prompt.scores)
