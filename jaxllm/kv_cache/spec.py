"""The one description of a model's cache: its groups, how they are stored, and what reads them."""

import dataclasses
from fractions import Fraction
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from numpy.typing import ArrayLike

from jaxllm import arguments, dtypes
from jaxllm.config.model import Config
from jaxllm.kv_cache.groups import Adaptive, Evicting, Full, GroupSpec, Latent, Recurrent, Window
from jaxllm.models import invariance
from jaxllm.models.params import KVScales, Params
from jaxllm.models.sharding import tensor_parallel
from jaxllm.models.weight_layout import state_shapes
from jaxllm.parallel.tensor_parallel import TensorParallel
from jaxllm.sparse.custom import for_draft_model
from jaxllm.sparse.policy import Policy, PolicyArrays, check_policy, check_score_functions, share
from pallas_kernels.attention import latent_unsupported, paged_unsupported
from pallas_kernels.backends import (
    MOSAIC,
    Backend,
    Unsupported,
    backend_without_triton,
    choose_backend,
)
from pallas_kernels.sparse import selection_unsupported_reason


@dataclasses.dataclass(frozen=True)
class CacheSpec:
    """
    Attributes:
        groups: One for each budget of the full layers, the largest first. Then come the windowed
            layers, and last the recurrent ones.
        policy: Without its arrays, which the cache holds.
        scales: For fp8, each layer's of keys and of values.
        backend: Of the matmuls, the experts and the sampler. Each group has its own for attention.
        asked: The backend that the caller named, from which those were chosen.
    """

    config: Config
    model_dtype: np.dtype
    dtype: np.dtype
    scales: KVScales | None
    policy: Policy | None
    parallel: TensorParallel
    max_drafts: int
    groups: tuple[GroupSpec, ...] = ()
    backend: Backend = "xla"
    asked: Backend = "xla"
    batch_invariant: bool = False

    @classmethod
    def create(
        cls,
        params: Params,
        dtype: DTypeLike | None = None,
        scales: ArrayLike | None = None,
        policy: Policy | None = None,
        max_drafts: int = 0,
        batch_invariant: bool = False,
    ) -> Self:
        """Its page size and its backends are yet to be chosen, by `resolve`."""
        config, windowed = params.config, params.config.windowed_layers
        stored = params.dtype if dtype is None else dtypes.cache_type("the cache's dtype", dtype)
        scales, policy = checked_scales(params, scales, stored), check_policy(policy, params)
        static = policy.split()[0] if policy else None
        spec = cls(
            config, params.dtype, stored, scales, static, tensor_parallel(params), max_drafts
        )
        spec = dataclasses.replace(spec, batch_invariant=batch_invariant)
        if policy:
            check_score_functions(policy, config, params.dtype, spec._all_kv_heads)
        spec.check_model(params)
        full = config.full_layers
        budgets = (policy and policy.budgets(len(full))) or (0,) * len(full)
        groups = [
            spec._full(tuple(n for n, own in zip(full, budgets, strict=True) if own == b), b)
            for b in sorted(set(budgets), reverse=True)
        ]
        if windowed:
            groups.append(Window(**spec._storage(windowed), window_left=config.window_left))
        if config.recurrent_layers:
            groups.append(spec._recurrent())
        return dataclasses.replace(spec, groups=tuple(groups))

    def of_draft_model(self, params: Params, dtype: DTypeLike | None) -> Self:
        """A draft model shares the target's page tables. Its windowed layers use that of the
        target's windowed layers, if there is one, and its other layers that of the first group."""
        config, first = params.config, self.groups[0]
        windowed = config.windowed_layers if self.config.windowed_layers else ()
        policy = self.policy and for_draft_model(self.policy)
        if check_policy(policy, params) and config.windowed_layers != windowed:
            raise ValueError("under a sparse policy its sliding window needs a target that has one")
        if config.recurrent_layers and not self.recurrent:
            raise ValueError("it has recurrent layers, so it needs a target that has some too")
        spec = self.create(params, dtype, max_drafts=self.max_drafts)
        spec = dataclasses.replace(spec, policy=policy)
        spec.check_model(params)
        full = tuple(sorted({*config.full_layers, *config.windowed_layers} - {*windowed}))

        def counterpart(group: GroupSpec) -> GroupSpec:
            if isinstance(group, Window):
                return Window(**spec._storage(windowed), window_left=group.window_left)
            if isinstance(group, Recurrent):
                return spec._recurrent()
            return spec._full(full if group is first else (), group.budget)

        return dataclasses.replace(spec, groups=tuple(map(counterpart, self.groups)))

    def of_learned_drafter(self, config: Config, feature_size: int) -> Self:
        """All its layers use the page table of the target's first group. Every device holds them
        whole, and in the model's type."""
        if self.groups[0].budget:
            raise ValueError("a learned drafter cannot go with a policy that evicts")
        types, parallel = (self.model_dtype,) * 2, TensorParallel(self.parallel.mesh)
        spec = type(self)(config, *types, None, None, parallel, self.max_drafts)
        first, layers = self.groups[0], tuple(range(config.num_hidden_layers))
        fields: Any = spec._storage(layers) | {"feature_size": feature_size}
        group = (
            Window(**fields, window_left=first.window_left)
            if isinstance(first, Window)
            else Full(**fields)
        )
        others = (Full(**spec._storage(())) for _ in self.groups[1:])
        return dataclasses.replace(spec, groups=(group, *others))

    def keeping_all(self) -> Self:
        """With a first group that forgets nothing, whatever its window."""
        first, *others = self.groups
        return dataclasses.replace(self, groups=(self._full(first.layers, None), *others))

    def resolve(self, page_size: int, asked: Backend, traced: bool = False) -> Self:
        """Sets the page size, and gives each op the best backend that can serve it."""
        if self.batch_invariant and asked == "auto":
            asked = invariance.invariant_backend(asked)

        def choose(unsupported: Unsupported) -> Backend:
            return choose_backend(asked, unsupported, traced=traced)

        def resolved(group: GroupSpec) -> GroupSpec:
            group = dataclasses.replace(group, page_size=page_size)
            if not group.layers:
                return group
            if isinstance(group, Recurrent):  # its ops choose, since only they know their shapes
                return dataclasses.replace(group, backend=backend_without_triton(asked))
            unsupported = self._unsupported(group)
            if group.summary_size:
                reason = self._selection_unsupported(group) or unsupported.mosaic
                selection = choose(unsupported._replace(mosaic=reason))
                group = dataclasses.replace(group, selection_backend=selection)
            return dataclasses.replace(group, backend=choose(unsupported))

        if self.batch_invariant and asked in MOSAIC:
            invariance.check_invariant_kernels(self.config, self.model_dtype, page_size)
        groups = tuple(map(resolved, self.groups))
        backend = choose(Unsupported(None, None))
        return dataclasses.replace(self, groups=groups, backend=backend, asked=asked)

    def policy_with(self, arrays: PolicyArrays) -> Policy | None:
        return self.policy and self.policy.with_arrays(arrays)

    def check_trees(self) -> None:
        invariance.refuse({"a tree of drafts, whose keys lie out of order": self.batch_invariant})
        if self.policy:
            self.policy.check_trees()
        if self.recurrent and self.recurrent.layers:
            raise ValueError(
                "a model with recurrent layers verifies chains only, since each branch of a tree "
                "would need a state of its own; draft a chain (in verify, with parents=None)"
            )

    def check_model(self, params: Params) -> None:
        if self.batch_invariant:
            invariance.refuse({"a sparse policy": self.policy})
            invariance.check_invariant_model(params)
        if params.score_mod and self.policy and self.policy.prompt_budget:
            raise ValueError(
                "a score_mod cannot go with a policy that evicts, since the slots that it is given "
                "would no longer be the tokens' positions"
            )

    @property
    def evict_every(self) -> int | None:
        return self.policy.evict_every if self.policy else None

    @property
    def recurrent(self) -> Recurrent | None:
        return last if isinstance(last := self.groups[-1], Recurrent) else None

    @property
    def sampler_backend(self) -> Backend:
        """The sampler runs outside `shard_map`, where a kernel cannot span devices."""
        on_kernels = self.backend == "mosaic" and not self.parallel.mesh
        return "mosaic" if on_kernels else "xla"

    @property
    def bytes_per_slot(self) -> int:
        """Of all layers and devices, with the slot's part of a summary."""
        paged = (group for group in self.groups if group is not self.recurrent)
        return sum(-(-self.nbytes(g, pages=1, whole=True) // g.page_size) for g in paged)

    def nbytes(
        self, group: GroupSpec, pages: int = 0, buffers: int = 0, whole: bool = False
    ) -> int:
        """What each device holds of a group of this size, or all of them together."""
        shards = 1 if whole else self._shards
        arrays = group.arrays(pages, buffers).values()
        sizes = (x.nbytes // (1 if x.head_axis is None else shards) for x in arrays)
        return len(group.layers) * sum(sizes)

    def _full(self, layers: tuple[int, ...], budget: int | Fraction | None) -> GroupSpec:
        fields, policy = self._storage(layers), self.policy
        if self.config.latent:
            return Latent(**fields)
        if policy and policy.topk:
            fields["page_size"] = fields["summary_size"] = policy.page_size
            fields["summary_dtype"] = jnp.dtype(policy.kt_cache_dtype or self.model_dtype)
            fields["topks"] = tuple(map(self._topks.__getitem__, layers))
        if not (policy and budget):
            return Full(**fields)
        if policy.adaptive_heads:
            fields |= {
                "head_floor": share(policy.head_floor),
                "num_shards": self.parallel.num_shards,
                "all_kv_heads": self._all_kv_heads,
            }
        return (Adaptive if policy.adaptive_heads else Evicting)(
            **fields,
            budget=budget,
            evict_every=policy.evict_every,
            window_size=policy.window_size,
            q_heads=self.config.num_attention_heads,
            query_dtype=self.model_dtype,
            max_drafts=self.max_drafts,
            keeps_scores=policy.keeps_scores,
            accumulates=bool(policy.accumulate),
        )

    def _recurrent(self) -> Recurrent:
        layers, shards = self.config.recurrent_layers, self._shards
        states = state_shapes(self.config.shard(shards), self.model_dtype) if layers else ()
        return Recurrent(layers=layers, states=states, num_shards=shards)

    @property
    def _shards(self) -> int:
        """Inside `shard_map`, the config and the arrays are those of one device."""
        return self.parallel.num_shards if self.parallel.mesh else 1

    @property
    def _all_kv_heads(self) -> int:
        heads = self._storage(self.config.full_layers)["kv_heads"]
        return heads * self.parallel.num_shards // self._shards

    @property
    def _topks(self) -> dict[int, int]:
        assert self.policy
        full = self.config.full_layers
        return dict(zip(full, self.policy.topks(len(full)), strict=True))

    def _storage(self, layers: tuple[int, ...]) -> dict[str, Any]:
        config, specs = self.config, self.config.layer_specs
        layers = tuple(n for n in layers if not specs[n].shares_kv)
        kinds = {specs[n] for n in layers}
        shapes = {config.of_layer(kind).cached_shape for kind in kinds} or {config.cached_shape}
        if len(shapes) > 1:
            raise ValueError(
                "its windowed and its full layers have heads of different sizes, so it needs a "
                "target with a sliding window too"
            )
        heads, d, _ = shapes.pop()
        return {"layers": layers, "kv_heads": heads, "head_dim": d, "dtype": self.dtype}

    def _unsupported(self, group: GroupSpec) -> Unsupported:
        q_type, latent = query_type(self.model_dtype, self.dtype), self.config.latent
        if not latent:
            return paged_unsupported(q_type, group.head_dim, group.page_size)
        decode = latent_unsupported(q_type, group.head_dim, group.page_size, latent.kv_lora_rank)
        sizes = latent.qk_nope_head_dim + self.config.head_dim, group.page_size, latent.v_head_dim
        prefill = paged_unsupported(self.model_dtype, *sizes)
        return decode._replace(mosaic=decode.mosaic or prefill.mosaic)

    def _selection_unsupported(self, group: GroupSpec) -> str | None:
        if group.page_size % group.summary_size:
            raise ValueError(
                f"the policy's page_size ({group.summary_size}), the tokens in a summary, must "
                f"divide the cache's page_size ({group.page_size})"
            )
        types = self.dtype, group.summary_dtype
        q_type = query_type(self.model_dtype, self.dtype)
        return selection_unsupported_reason(q_type, group.head_dim, *types, group.summary_size)


def checked_scales(params: Params, scales: ArrayLike | None, stored: np.dtype) -> KVScales | None:
    """Without `scales`, an fp8 cache has those of the checkpoint, if it brought any."""
    if scales is None and stored.itemsize == 1:
        scales = params.kv_scales
    if scales is None:
        return None
    if stored.itemsize > 1:
        raise ValueError(f"kv_scales belong to an fp8 cache, and this one is {stored}")
    table, shape = np.asarray(scales, np.float32), (params.config.num_hidden_layers, 2)
    if table.shape not in (shape, (2,)) or not (np.isfinite(table) & (table > 0)).all():
        raise ValueError(
            f"kv_scales must be positive numbers: a (key, value) pair, or one for each of the "
            f"{shape[0]} layers, not {arguments.brief(scales)}"
        )
    return tuple((key, value) for key, value in np.broadcast_to(table, shape).tolist())


def query_type(model_dtype: np.dtype, cache_dtype: np.dtype) -> np.dtype:
    """The kernels take queries of the pool's type, or of any type beside an fp8 pool."""
    return model_dtype if cache_dtype.itemsize == 1 else cache_dtype
