"""A policy made of a researcher's own functions."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int

from jaxllm import arguments
from jaxllm.sparse.inputs import CachedPrompt, Candidates
from jaxllm.sparse.policy import Budget, Policy, Traced, checked_scores, unchecked
from jaxllm.sparse.reconstruction import Reconstruction
from pallas_kernels.kv_cache import gather_pages


@dataclasses.dataclass(frozen=True)
class SparsePolicy(Policy):
    """Evicts or selects by plain JAX functions, each written for one KV head of one sequence.

    A function may be a `jax.tree_util.Partial`, whose arrays can then change without compiling.

    Attributes:
        score_tokens: Takes a `CachedPrompt`, and returns a score for each of its rows. The
            best `prompt_budget` survive, the last `window_size` always among them.
        score_hidden: Takes a layer's input `[tokens, hidden]` and its index, and returns the
            `[tokens, kv_heads]` scores with which these tokens are cached.
        score_summaries: Takes a step's queries `[group, d]`, the summaries' least and greatest
            keys `[n, d]`, and which summaries are candidates `[n]`. It returns a score for
            each. With `topk` and without this function, RocketKV's score is used.
    """

    score_tokens: Callable[[CachedPrompt], Array] | None = None
    _: dataclasses.KW_ONLY
    prompt_budget: Budget | None = None
    evict_every: int | None = None
    window_size: int = 32
    adaptive_heads: bool = False
    score_hidden: Callable[[Array, Array], Array] | None = None
    accumulate: Literal["sum", "max"] | None = None
    reconstruction: Reconstruction | None = None
    score_summaries: Callable[[Array, Array, Array, Array], Array] | None = None
    topk: int | Sequence[int] | None = None
    page_size: int = 4
    kt_cache_dtype: DTypeLike | None = None
    _least_window = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = dict.fromkeys(("score_tokens", "score_hidden"), "prompt_budget")
        for name, size in (sizes | {"score_summaries": "topk"}).items():
            if (function := getattr(self, name)) is None:
                continue
            if not callable(function):
                raise arguments.WrongType(
                    f"{name} must be a function, not {arguments.brief(function)}"
                )
            if getattr(self, size) is None:
                raise ValueError(f"{name} needs {size}, which says how many of the best to keep")
        if self.score_tokens is None and (self.prompt_budget or not self.topk):
            raise ValueError("give score_tokens and prompt_budget to evict, or topk to select")

    def rank_tokens(self, prompt: CachedPrompt) -> Float32[Array, " n"]:
        assert self.score_tokens is not None
        return checked_scores("score_tokens", self.score_tokens(prompt), len(prompt.keys))

    def rank_summaries(
        self, q: Float[Array, "batch q_heads d"], candidates: Candidates
    ) -> Float[Array, "batch kv_heads summaries"]:
        if (score := self.score_summaries) is None:
            return super().rank_summaries(q, candidates)

        def head(
            queries: Float32[Array, "group d"], rows: Float32[Array, "n 2*d"], count: Int[Array, ""]
        ) -> Float32[Array, " n"]:
            candidate = jnp.arange(len(rows)) < count
            least, greatest = jnp.split(jnp.where(candidate[:, None], rows, 0), 2, axis=1)
            scores = score(queries, least, greatest, candidate)
            return checked_scores("score_summaries", scores, len(rows))

        rows = gather_pages(candidates.pages, candidates.page_table).astype(jnp.float32)
        grouped = q.reshape(*rows.shape[:2], -1, q.shape[2]).astype(jnp.float32)
        return jax.vmap(jax.vmap(head, (0, 0, None)))(grouped, rows, candidates.counts)


def for_draft_model(policy: Policy) -> Policy:
    """A draft model keeps as many tokens as the target's first cache group, in even heads. Where
    the scores were made for the target, it keeps the first and the latest."""
    topk = max(policy.topk) if isinstance(policy.topk, Sequence) else policy.topk
    if (
        policy.score_hidden
        or policy.reconstruction
        or any(isinstance(x, Traced) for x in vars(policy).values())
    ):
        names = "prompt_budget", "evict_every", "window_size", "page_size", "kt_cache_dtype"
        score = _first_and_latest if policy.prompt_budget else None
        policy = SparsePolicy(score, topk=topk, **{name: getattr(policy, name) for name in names})
    return unchecked(policy, adaptive_heads=False, topk=topk)


def _first_and_latest(prompt: CachedPrompt) -> Float32[Array, " n"]:
    return jnp.where(prompt.positions < 4, jnp.inf, prompt.positions)
