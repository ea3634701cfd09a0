"""What the cache and the engine need of a sparse policy."""

import abc
import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

import pallas_kernels
from jaxllm import arguments, dtypes
from jaxllm.config.model import Config
from jaxllm.sparse.inputs import HEADS, CachedPrompt, Candidates
from pallas_kernels.promotion import standard_promotion

type Budget = int | Sequence[int]  # for all layers, or for each


class Policy(abc.ABC):
    """Two stages, of which a policy may use either. It is a static value under `jit`.

    Attributes:
        prompt_budget: How many tokens of a prompt survive eviction; None evicts nothing.
        evict_every: A layer that holds this many tokens beyond its budget is cut to it again.
        window_size: The last tokens, which always survive and lend their queries.
        topk: How many summaries' slots a decode step reads; None reads all.
        page_size: Slots in a summary.
        kt_cache_dtype: The summaries' type; None for the model's.
    """

    prompt_budget: Budget | None
    evict_every: int | None
    window_size: int
    topk: int | None
    page_size: int
    kt_cache_dtype: DTypeLike | None
    _least_window: ClassVar[int] = 1

    @abc.abstractmethod
    def rank_tokens(self, prompt: CachedPrompt) -> Float[Array, " n"]:
        """The tokens with the greatest scores survive."""

    def rank_summaries(
        self, q: Float[Array, "batch q_heads d"], candidates: Candidates
    ) -> Float[Array, "batch kv_heads summaries"]:
        """The summaries with the greatest scores are read."""
        return pallas_kernels.score_summaries(q, *candidates[:3], backend=candidates.backend)

    def budgets(self, num_layers: int) -> tuple[int, ...]:
        """Each full layer's. There are none if the policy does not evict."""
        if self.prompt_budget is None:
            return ()
        if isinstance(self.prompt_budget, int):
            return (self.prompt_budget,) * num_layers
        if len(self.prompt_budget) != num_layers:
            raise ValueError(
                f"prompt_budget lists {len(self.prompt_budget)} budgets, but the model has "
                f"{num_layers} layers without a window; give one for each, or a single number"
            )
        return tuple(self.prompt_budget)

    def check_trees(self) -> None:
        if self.evict_every:
            raise ValueError(
                "a policy with evict_every verifies chains only, since it keeps the latest tokens' "
                "queries in order; draft a chain (in verify, with parents=None)"
            )
        if self.topk:
            raise ValueError(
                "a policy with topk verifies chains only, since a summary would mix a tree's "
                "branches; draft a chain (in verify, with parents=None), or set topk=None"
            )

    def __post_init__(self) -> None:
        self._integers("window_size", least=self._least_window)
        self._integers("page_size")
        self._integers(*(n for n in ("evict_every", "topk") if getattr(self, n) is not None))
        if isinstance(listed := self.prompt_budget, list | tuple):
            if not listed:
                raise ValueError("prompt_budget is an empty list; give a budget for each layer")
            budgets = tuple(arguments.integer("prompt_budget", budget) for budget in listed)
            object.__setattr__(self, "prompt_budget", budgets)
        elif self.prompt_budget is not None:
            self._integers("prompt_budget")
        elif self.evict_every:
            raise ValueError("evict_every needs a prompt_budget, to which each eviction cuts")
        if self._least_budget is not None and self._least_budget <= self.window_size:
            raise ValueError(
                f"prompt_budget ({self._least_budget}) includes the window, so it must be more "
                f"than window_size ({self.window_size})"
            )
        if self.kt_cache_dtype is not None:
            dtype = dtypes.cache_type("kt_cache_dtype", self.kt_cache_dtype)
            object.__setattr__(self, "kt_cache_dtype", dtype.name)

    @property
    def _least_budget(self) -> int | None:
        budget = self.prompt_budget
        return min(budget) if isinstance(budget, Sequence) else budget

    def _integers(self, *names: str, least: int = 1) -> None:
        for name in names:
            object.__setattr__(self, name, arguments.integer(name, getattr(self, name), least))


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvictionOnly(Policy):
    prompt_budget: Budget = 2048
    evict_every: int | None = None
    window_size = 1
    topk = None
    page_size = 1
    kt_cache_dtype = None


def check_policy(policy: Any, config: Config | None = None) -> Policy | None:
    """Returns the policy, or None if it changes nothing."""
    if policy is None:
        return None
    if not isinstance(policy, Policy):
        raise arguments.WrongType(
            "sparse must be a policy such as jaxllm.RocketKV() or jaxllm.SparsePolicy(function), "
            f"not {arguments.brief(policy)}"
        )
    if config and config.latent:
        raise ValueError(
            f"{type(policy).__name__} scores each KV head's keys, and latent attention caches "
            "none; such a model takes no sparse policy"
        )
    if config and len(config.windowed_layers) == config.num_hidden_layers:
        raise ValueError(
            f"a model with a sliding window ({config.sliding_window}) in every layer takes no "
            "sparse policy: it already forgets its old tokens"
        )
    return policy if policy.prompt_budget or policy.topk else None


def checked_scores(name: str, scores: Any, count: int) -> Float32[Array, " n"]:
    if (shape := getattr(scores, "shape", None)) != (count,):
        found = arguments.brief(scores) if shape is None else f"an array of shape {shape}"
        raise ValueError(f"{name} must return one score for each of its {count} rows, not {found}")
    return jnp.asarray(scores, jnp.float32)


@standard_promotion()
def check_score_functions(policy: Policy, config: Config, dtype: DTypeLike, budget: int) -> None:
    """Traces the scores, so that a faulty function fails now and not at the first long prompt."""
    heads, d = config.num_key_value_heads, config.head_dim
    group = config.num_attention_heads // heads

    def rank(head: Array) -> Array:
        count = 2 * budget
        shapes = (count, d), (count, d), (policy.window_size, group, d)
        keys, values, queries = (jnp.zeros(shape, dtype) for shape in shapes)
        scores = policy.rank_tokens(CachedPrompt(keys, values, queries, head, head, head))
        return checked_scores("rank_tokens", scores, count)

    def run() -> None:
        if budget:
            jax.vmap(rank, axis_name=HEADS)(jnp.arange(heads))
        if policy.topk:
            table, counts = jnp.zeros((1, 1), jnp.int32), jnp.zeros(1, jnp.int32)
            candidates = Candidates(jnp.zeros((1, heads, 256, 2 * d), dtype), table, counts, "xla")
            policy.rank_summaries(jnp.zeros((1, heads * group, d), dtype), candidates)

    jax.eval_shape(run)
