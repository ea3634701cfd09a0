"""RocketKV, and SnapKV, which is its first stage."""

import dataclasses

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

import pallas_kernels
from jaxllm import arguments
from jaxllm.sparse.inputs import CachedPrompt, Candidates
from jaxllm.sparse.policy import EvictionOnly, Policy


@dataclasses.dataclass(frozen=True, kw_only=True)
class RocketKV(Policy):
    """Evicts most of a long prompt, and then reads a few of the survivors at each step.

    Attributes:
        window_size: The prompt's last tokens, whose attention decides what survives.
        kernel_size: A token scores as high as the best of this many around it.
        prompt_budget: Tokens that survive, the window included. None turns eviction off.
        topr: Channels that the choice of summaries looks at.
        topk: Summaries whose tokens a step reads, the newest included. None reads all.
        page_size: Tokens in a summary. It must divide the cache's page size.
        kt_cache_dtype: The summaries' type: the model's by default, or `"fp8"`.
    """

    window_size: int = 32
    kernel_size: int = 63
    prompt_budget: int | None = 2048
    topr: int = 128
    topk: int | None = 64
    page_size: int = 4
    kt_cache_dtype: DTypeLike | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._integers("topr")
        _check_kernel(self.kernel_size)

    def rank_tokens(self, prompt: CachedPrompt) -> Float32[Array, " n"]:
        return _pooled_attention(prompt, self.kernel_size)

    def rank_summaries(
        self, q: Float[Array, "batch q_heads d"], candidates: Candidates
    ) -> Float32[Array, "batch kv_heads summaries"]:
        pages, table, counts, backend = candidates
        return pallas_kernels.score_summaries(
            q, pages, table, counts, topr=self.topr, backend=backend
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class SnapKV(EvictionOnly):
    """RocketKV's eviction, followed by dense attention over the survivors."""

    window_size: int = 32
    kernel_size: int = 63
    prompt_budget: int = 2048

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_kernel(self.kernel_size)

    def rank_tokens(self, prompt: CachedPrompt) -> Float32[Array, " n"]:
        return _pooled_attention(prompt, self.kernel_size)


def _pooled_attention(prompt: CachedPrompt, kernel_size: int) -> Float32[Array, " n"]:
    """The window's own tokens draw much attention, which must not spread to their neighbours."""
    older = prompt.positions < prompt.length - len(prompt.queries)
    votes = jnp.where(older, prompt.attention().sum(axis=(0, 1)), -jnp.inf)
    return lax.reduce_window(votes, -jnp.inf, lax.max, [kernel_size], [1], "SAME")


def _check_kernel(size: int) -> None:
    if arguments.integer("kernel_size", size) % 2 == 0:
        raise ValueError(f"kernel_size must be odd, so that it centres on a token, not {size}")
