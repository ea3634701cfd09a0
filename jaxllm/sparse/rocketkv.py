"""RocketKV: SnapKV's eviction, and then a selection in each decode step."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

import pallas_kernels
from jaxllm import arguments
from jaxllm.sparse.inputs import CachedPrompt, Candidates
from jaxllm.sparse.policy import Budget, Policy
from jaxllm.sparse.snapkv import check_kernel, pooled_attention


@dataclasses.dataclass(frozen=True, kw_only=True)
class RocketKV(Policy):
    """Evicts most of a long prompt, and then reads a few of the survivors at each step.

    Attributes:
        window_size: The prompt's last tokens, whose attention decides what survives.
        kernel_size: A token scores as high as the best of this many around it.
        prompt_budget: Tokens that survive, the window included, or their share of the prompt.
            None turns eviction off.
        evict_every: Evicts again whenever a layer holds this many tokens beyond its budget.
        adaptive_heads: A layer's KV heads share its budgets, and the best scores take them.
        topr: Channels that the choice of summaries looks at.
        topk: Summaries whose tokens a step reads, the newest included. None reads all.
        page_size: Tokens in a summary. It must divide the cache's page size.
        kt_cache_dtype: The summaries' type: the model's by default, or `"fp8"`.
    """

    window_size: int = 32
    kernel_size: int = 63
    prompt_budget: Budget | None = 2048
    evict_every: int | None = None
    adaptive_heads: bool = False
    topr: int = 128
    topk: int | Sequence[int] | None = 64
    page_size: int = 4
    kt_cache_dtype: DTypeLike | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._integers("topr")
        check_kernel(self, self.kernel_size)

    @classmethod
    def for_budget(
        cls, budget: int, *, max_seq_len: int, max_new_tokens: int, head_dim: int, **settings: Any
    ) -> Self:
        """Divides the compression between the two stages as the paper does.

        Args:
            budget: How many tokens' worth of the cache a decode step may read.
            max_seq_len: The greatest length, the `max_new_tokens` generated tokens included.
            **settings: Any others, or values in place of the computed ones.
        """
        budget, longest = (
            arguments.integer("budget", budget),
            arguments.integer("max_seq_len", max_seq_len),
        )
        new = arguments.integer("max_new_tokens", max_new_tokens, most=longest - 1)
        compression = max(1, longest / budget)
        share = min(0.2 + 0.06 * math.log2(compression), 0.8)  # that eviction takes, as an exponent
        held = max(int(longest / compression**share), min(2 * new, longest))
        left = max(1, held / budget)  # the compression that selection must bring
        # The paper's size is rounded up to a power of two, so that it divides the cache's pages.
        size = 1 if left < 2 else 1 << (math.ceil(math.sqrt(left)) - 1).bit_length()
        size = arguments.integer("page_size", settings.get("page_size", size))
        channels = arguments.integer("head_dim", head_dim) * size / left
        computed: dict[str, Any] = {
            "prompt_budget": held - new,
            "page_size": size,
            "topr": max(min(int(channels), head_dim), 1),
            "topk": max(budget // 2 // size, 1),
        }
        return cls(**computed | settings)

    def rank_tokens(self, prompt: CachedPrompt) -> Float32[Array, " n"]:
        return pooled_attention(prompt, self.kernel_size)

    def rank_summaries(
        self, q: Float[Array, "batch q_heads d"], candidates: Candidates
    ) -> Float32[Array, "batch kv_heads summaries"]:
        pages, table, counts, backend = candidates
        return pallas_kernels.score_summaries(
            q, pages, table, counts, topr=self.topr, backend=backend
        )
