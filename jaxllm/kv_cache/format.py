"""How a model's keys and values are stored, what that costs, and which backend can read them."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.typing import DTypeLike
from jaxtyping import Array, Shaped
from numpy.typing import ArrayLike

from jaxllm import arguments, devices
from jaxllm.kv_cache.pools import Pools
from jaxllm.models.config import Config
from jaxllm.models.execution import CacheGroup, ExecutionConfig, cache_groups
from jaxllm.models.params import KVScales, Params
from jaxllm.models.shards import tensor_parallel
from jaxllm.parallel.tensor_parallel import TensorParallel
from jaxllm.sparse.policy import Policy, check_policy, try_out
from pallas_kernels import backends
from pallas_kernels.attention import latent_unsupported, paged_unsupported
from pallas_kernels.sparse import selection_unsupported_reason


@dataclasses.dataclass(frozen=True)
class PoolFormat:
    config: Config
    model_dtype: np.dtype
    dtype: np.dtype
    scales: KVScales | None  # each layer's, of keys and of values
    policy: Policy | None
    parallel: TensorParallel
    groups: tuple[CacheGroup, ...]
    max_drafts: int  # the most tokens that a step may append and then take back

    @classmethod
    def checked(
        cls,
        params: Params,
        dtype: DTypeLike | None,
        scales: ArrayLike | None,
        policy: Policy | None = None,
        max_drafts: int = 0,
    ) -> Self:
        config, model_dtype = params.config, params.dtype
        stored = model_dtype if dtype is None else devices.cache_type("the cache's dtype", dtype)
        table = checked_scales(params, scales, stored)
        count, budgets = config.num_hidden_layers, tuple[int, ...]()
        if policy := check_policy(policy, config):
            budgets = policy.budgets(count - len(config.windowed_layers))
            try_out(policy, config, model_dtype, max(budgets, default=0))
        groups, parallel = (
            cache_groups(count, budgets, config.windowed_layers),
            tensor_parallel(params),
        )
        return cls(config, model_dtype, stored, table, policy, parallel, groups, max_drafts)

    def of_drafter(self, params: Params, dtype: DTypeLike | None) -> Self:
        """A draft model shares the target's page tables. Its windowed layers use that of the
        target's windowed layers, if there is one, and its other layers that of the first group."""
        config, last = params.config, self.groups[-1]
        windowed = config.windowed_layers if last.windowed else ()
        if check_policy(self.policy, config) and config.windowed_layers != windowed:
            raise ValueError("under a sparse policy it may have a sliding window only if that has")
        layers: list[tuple[int, ...]] = [()] * len(self.groups)
        layers[0] = tuple(n for n in range(config.num_hidden_layers) if n not in windowed)
        layers[-1] += windowed
        groups = tuple(g._replace(layers=own) for g, own in zip(self.groups, layers, strict=True))
        own = self.checked(params, dtype, None, None, self.max_drafts)
        return dataclasses.replace(own, policy=self.policy, groups=groups)

    @property
    def devices(self) -> int:
        """How many devices a slot's bytes are spread over."""
        return self.parallel.num_shards if self.parallel.mesh and not self.config.latent else 1

    @property
    def bytes_per_slot(self) -> int:
        return sum(map(self.bytes_in, self.groups))

    def bytes_in(self, group: CacheGroup) -> int:
        """Those of a slot in one cache group, with the slot's part of a summary."""
        heads, d, value_d = self.config.cached_shape
        values = len(group.layers) * heads * (d + value_d)
        size, dtype = self._summary
        summary = -(-values * dtype.itemsize // size) if size and not group.windowed else 0
        return values * self.dtype.itemsize + summary

    @property
    def bytes_per_query_buffer(self) -> int:
        config = self.config
        layers = sum(len(group.layers) for group in self.groups if not group.windowed)
        values = layers * config.num_attention_heads * config.head_dim
        kept = sum(len(group.layers) * self._kept(group) for group in self.groups)
        queries = values * self._query_buffer_size * self.model_dtype.itemsize
        return queries + 4 * kept * config.num_key_value_heads

    def execution(
        self, asked: backends.Backend, page_size: int, traced: bool = False
    ) -> ExecutionConfig:
        """Chooses the one backend that serves all attention on these pools."""
        q_type, d = query_type(self.model_dtype, self.dtype), self.config.head_dim
        mosaic, triton = paged_unsupported(q_type, d, page_size)
        if latent := self.config.latent:
            rows = latent_unsupported(
                q_type, self.config.cached_shape[1], page_size, latent.kv_lora_rank
            )
            sizes = latent.qk_nope_head_dim + d, page_size, latent.v_head_dim
            mosaic, triton = (
                rows.mosaic or paged_unsupported(self.model_dtype, *sizes).mosaic,
                rows.triton,
            )
        size, summary_dtype = self._summary
        if size:
            if page_size % size:
                raise ValueError(
                    f"the policy's page_size ({size}), the tokens in a summary, must divide "
                    f"the cache's page_size ({page_size})"
                )
            mosaic = mosaic or selection_unsupported_reason(
                q_type, d, self.dtype, summary_dtype, size
            )
        unsupported = backends.Unsupported(mosaic, triton)
        backend = backends.choose_backend(asked, unsupported, traced=traced)
        return ExecutionConfig(backend, self.parallel, cache_groups=self.groups)

    def empty(
        self, pages: Sequence[int], page_size: int, num_query_buffers: int = 0
    ) -> tuple[Pools, ...]:
        """`pages` has the size of each cache group's pools."""
        config, (size, summary_dtype) = self.config, self._summary
        heads, d, value_d = config.cached_shape
        queries = (num_query_buffers, self._query_buffer_size, config.num_attention_heads, d)

        def layer(index: int, group: CacheGroup, pages: int) -> Pools:
            def pool(rows: int, width: int, dtype: np.dtype) -> Shaped[Array, "pages heads _ _"]:
                held = jnp.uint8 if dtype.itemsize == 1 and devices.on_cpu() else dtype
                return self._zeros((pages, heads, rows, width), held, None if config.latent else 1)

            scales = None if self.scales is None else jnp.array(self.scales[index], jnp.float32)
            kept = (num_query_buffers, heads, self._kept(group))
            k, v = (pool(page_size, width, self.dtype) for width in (d, value_d))
            dense = Pools(k, v, self.parallel.place(scales), self.dtype)
            if group.windowed:
                return dense
            return dataclasses.replace(
                dense,
                stored_summaries=pool(page_size // size, 2 * d, summary_dtype) if size else None,
                summary_dtype=summary_dtype if size else None,
                query_buffers=self._zeros(queries, self.model_dtype, 2) if all(queries) else None,
                kept_positions=self._zeros(kept, jnp.int32, head_axis=1) if all(kept) else None,
            )

        sized = zip(self.groups, pages, strict=True)
        layers = {n: layer(n, group, count) for group, count in sized for n in group.layers}
        return tuple(layers[n] for n in range(config.num_hidden_layers))

    def _zeros(self, shape: tuple[int, ...], dtype: DTypeLike, head_axis: int | None) -> Array:
        return _zeros_on(self.parallel.sharding(self.parallel.spec(head_axis)), shape, dtype)

    @property
    def _summary(self) -> tuple[int, np.dtype]:
        """The slots in a summary, 0 if there are none, and its type."""
        if not (self.policy and self.policy.topk):
            return 0, self.model_dtype
        return self.policy.page_size, jnp.dtype(self.policy.kt_cache_dtype or self.model_dtype)

    @property
    def _query_buffer_size(self) -> int:
        """Rejected drafts must not overwrite the queries of the window."""
        if not (self.policy and self.policy.prompt_budget):
            return 0
        return max(self.policy.window_size, 1) + (self.max_drafts if self.policy.evict_every else 0)

    def _kept(self, group: CacheGroup) -> int:
        """How many positions a layer remembers for the next eviction."""
        return (group.budget or 0) if self.policy and self.policy.evict_every else 0


@jax.jit(static_argnums=(0, 1, 2))
def _zeros_on(sharding: NamedSharding | None, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """No device ever holds more than its shard."""
    zeros = jnp.zeros(shape, dtype)
    return zeros if sharding is None else jax.device_put(zeros, sharding)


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
