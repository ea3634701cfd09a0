"""The options that a caller may give an engine."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, Self, get_args

from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from jaxllm import arguments, dtypes
from jaxllm.core.state import cache_specs
from jaxllm.engine.limits import MAX_STEPS
from jaxllm.kv_cache.spec import CacheSpec
from jaxllm.models.invariance import invariant_backend
from jaxllm.models.params import Params
from jaxllm.sampling.adjustments import checked_processor
from jaxllm.sparse.policy import Policy, check_policy
from jaxllm.speculative.drafter import Drafter, check_drafter
from jaxllm.speculative.tree import NO_TREE, DraftTree
from pallas_kernels.backends import Backend


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """See docs/engine.md for their meanings and defaults."""

    max_batch_size: int | None = None
    max_seq_len: int | None = None
    max_num_tokens: int | None = None
    steps_per_launch: int | None = None
    page_size: int | None = None
    num_pages: int | None = None
    kv_cache_fraction: float | None = None
    kv_cache_dtype: DTypeLike | None = None
    kv_scales: ArrayLike | None = None
    cache_layout: Literal["paged", "contiguous"] = "paged"
    prefix_cache: bool | None = None
    sparse: Policy | None = None
    draft: Drafter | None = None
    logits_processor: Callable[..., Any] | None = None
    mask_timeout: float | None = None
    batch_invariant: bool = False
    backend: Backend = "auto"
    progress: bool | None = False

    def __post_init__(self) -> None:
        for name in ("max_batch_size", "max_seq_len", "max_num_tokens", "page_size", "num_pages"):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, arguments.integer(name, value))
        if (steps := self.steps_per_launch) is not None:
            steps = arguments.integer("steps_per_launch", steps, most=MAX_STEPS)
            object.__setattr__(self, "steps_per_launch", steps)
        for name in ("prefix_cache", "progress"):
            if (value := getattr(self, name)) is not None:
                arguments.flag(name, value)
        if self.kv_cache_fraction is not None:
            arguments.number("kv_cache_fraction", self.kv_cache_fraction, most=1)
            if self.num_pages is not None:
                raise ValueError("num_pages and kv_cache_fraction both size the pool; give one")
        if self.mask_timeout is not None:
            arguments.number("mask_timeout", self.mask_timeout, zero=True, most=3600)
        if self.kv_cache_dtype is not None:
            dtypes.cache_type("kv_cache_dtype", self.kv_cache_dtype)
        object.__setattr__(self, "logits_processor", checked_processor(self.logits_processor))
        arguments.choice("backend", self.backend, get_args(Backend))
        if arguments.flag("batch_invariant", self.batch_invariant):
            invariant_backend(self.backend)
        arguments.choice("cache_layout", self.cache_layout, ("paged", "contiguous"))
        for name in ("page_size", "num_pages", "prefix_cache"):
            if self.contiguous and getattr(self, name):
                raise ValueError(
                    f"{name} needs cache_layout='paged': a contiguous cache has one private "
                    "page of max_seq_len slots for each of max_batch_size sequences"
                )
        policy = check_policy(self.sparse)
        if self.contiguous and policy and policy.prompt_budget:
            raise ValueError(
                "eviction needs cache_layout='paged': a contiguous cache could free nothing. "
                "RocketKV(prompt_budget=None) selects without evicting"
            )
        check_drafter(self.draft, policy)

    @property
    def contiguous(self) -> bool:
        return self.cache_layout == "contiguous"

    @property
    def tree(self) -> DraftTree:
        """What a decode step appends to a sequence."""
        return NO_TREE if self.draft is None else self.draft.shape

    def for_target(self, params: Params) -> Self:
        """Sizing and the runner take options whose drafter was checked and cast for the model."""
        draft = None if self.draft is None else self.draft.for_target(params)
        return dataclasses.replace(self, draft=draft)

    def cache_specs(self, params: Params) -> tuple[CacheSpec, ...]:
        """The target's, and a drafter's if there is one."""
        stored = self.kv_cache_dtype, self.kv_scales, self.sparse, self.batch_invariant
        return cache_specs(params, self.draft, *stored)


FIELDS = tuple(field.name for field in dataclasses.fields(EngineOptions))
