"""Policies that look at no key, for comparison."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32

from jaxllm.sparse.inputs import CachedPrompt
from jaxllm.sparse.policy import EvictionOnly


@dataclasses.dataclass(frozen=True, kw_only=True)
class StreamingLLM(EvictionOnly):
    """Keeps a prompt's first `sinks` tokens and its most recent ones.

    Like every policy, it evicts once: generated tokens are all kept.
    """

    prompt_budget: int = 2048
    sinks: int = 4
    window_size = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._integers("sinks", least=0)
        if self.prompt_budget is not None and self.sinks >= self.prompt_budget:
            raise ValueError(
                f"prompt_budget ({self.prompt_budget}) must be more than sinks ({self.sinks})"
            )

    def rank_tokens(self, prompt: CachedPrompt) -> Float32[Array, " n"]:
        return jnp.where(prompt.positions < self.sinks, jnp.inf, prompt.positions)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RandomEviction(EvictionOnly):
    """Keeps the window, and other tokens drawn anew for each layer and KV head."""

    prompt_budget: int = 2048
    window_size: int = 32
    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._integers("seed", least=0)

    def rank_tokens(self, prompt: CachedPrompt) -> Float32[Array, " n"]:
        key = jax.random.key(self.seed)
        for part in (prompt.layer, prompt.head):
            key = jax.random.fold_in(key, part)
        # A key for each position, so that the draws do not depend on the padding.
        return jax.vmap(lambda p: jax.random.uniform(jax.random.fold_in(key, p)))(prompt.positions)
