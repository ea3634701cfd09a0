"""A cache's arrays. On a mesh, each device holds the shard of them that their specs name."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import flax.struct
import jax
import jax.numpy as jnp
from jax.lax import empty
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxllm import devices
from jaxllm.kv_cache.groups import ArraySpec, GroupSpec, Recurrent
from jaxllm.kv_cache.layer_cache import LayerCache, LayerStates
from jaxllm.kv_cache.spec import CacheSpec
from jaxllm.parallel.tensor_parallel import TensorParallel
from jaxllm.sparse.policy import PolicyArrays

type Layers = tuple[LayerCache, ...]
type Caches = tuple[PagedCache, ...]  # of models that share their page tables


@flax.struct.dataclass
class PagedCache:
    """It does not know who holds which page. That is up to whoever writes the page tables."""

    pools: tuple[Any, ...]  # each layer's `LayerCache` or `LayerStates`, or None under `shares_kv`
    spec: CacheSpec = flax.struct.field(pytree_node=False, repr=False)
    policy_arrays: PolicyArrays = flax.struct.field(default=None, kw_only=True, repr=False)
    # By recurrent layer, what it saw of drafts that are not yet accepted.
    drafts: dict[int, Any] | None = flax.struct.field(default=None, kw_only=True, repr=False)

    def map_groups(
        self,
        function: Callable[[GroupSpec, Layers, Any], Sequence[LayerCache]],
        each: Sequence[Any],
    ) -> Self:
        """Replaces each group's layers by `function(group, layers, its item of each)`. It skips a
        group whose item is None, and one in which a draft model has no layer."""
        pools = dict(enumerate(self.pools))
        for group, item in zip(self.spec.groups, each, strict=True):
            if group.layers and item is not None:
                layers = function(group, tuple(pools[n] for n in group.layers), item)
                pools.update(zip(group.layers, layers, strict=True))
        return dataclasses.replace(self, pools=tuple(pools.values()))

    def map_shards(
        self, function: Callable[[GroupSpec, Layers, Any], Layers], each: Sequence[Any]
    ) -> Self:
        """Like `map_groups`, with `function` running on each device's shard."""
        return self.map_groups(functools.partial(over_heads, self.spec.parallel, function), each)

    def partition_specs(self) -> Layers:
        """`pools`, with each array's `PartitionSpec` in its place."""
        shard = functools.partial(_partition_specs, self.spec.parallel)
        groups = self.spec.groups
        return self.map_groups(lambda group, layers, _: shard(group, layers), groups).pools


def allocate(
    spec: CacheSpec,
    pages: Sequence[int],
    num_query_buffers: int = 0,
    policy_arrays: PolicyArrays = None,
    zeroed: bool = True,
) -> PagedCache:
    """`pages` has the size of each group's pools.

    Unless they are `zeroed`, keys, values and states start as whatever the memory held, which
    takes no time. No slot is read before it is written.
    """

    def new(array: ArraySpec, zeroed: bool) -> Array:
        dtype = jnp.dtype(array.dtype)
        held = jnp.uint8 if dtype.itemsize == 1 and devices.on_cpu() else dtype
        sharding = spec.parallel.sharding(spec.parallel.spec(array.head_axis))
        if zeroed or sharding:
            return _zeros_on(sharding, array.shape, held)
        return empty(array.shape, held)

    def layer(index: int, group: GroupSpec, pages: int) -> LayerCache | LayerStates:
        arrays = group.arrays(pages, num_query_buffers)
        if isinstance(group, Recurrent):
            return LayerStates({name: new(array, zeroed) for name, array in arrays.items()}, {})
        scales = None if spec.scales is None else jnp.array(spec.scales[index], jnp.float32)
        return LayerCache(
            **{
                name: new(array, zeroed or name not in ("stored_k", "stored_v"))
                for name, array in arrays.items()
            },
            scales=spec.parallel.place(scales),
            dtype=spec.dtype,
            summary_dtype=group.summary_dtype,
        )

    sized = zip(spec.groups, pages, strict=True)
    layers = {n: layer(n, group, count) for group, count in sized for n in group.layers}
    own = spec.parallel.place(jax.tree.map(jnp.array, policy_arrays))  # a cache may be donated
    return PagedCache(
        tuple(map(layers.get, range(spec.config.num_hidden_layers))), spec, policy_arrays=own
    )


def allocate_all(
    specs: Sequence[CacheSpec],
    pages: Sequence[int],
    num_query_buffers: int,
    policy_arrays: PolicyArrays,
    zeroed: bool = True,
) -> Caches:
    """The target's, which alone has the policy's arrays, and any drafter's."""
    return tuple(
        allocate(spec, pages, num_query_buffers, None if index else policy_arrays, zeroed)
        for index, spec in enumerate(specs)
    )


def over_heads(
    parallel: TensorParallel,
    function: Callable[[GroupSpec, Layers, Any], Layers],
    group: GroupSpec,
    layers: Layers,
    given: Any,
) -> Layers:
    """Calls `function` with each device's shard of a group's layers, and with all of `given`."""
    specs = _partition_specs(parallel, group, layers)
    return parallel.run(functools.partial(function, group), (layers, given), (specs, P()), specs)


def _partition_specs(parallel: TensorParallel, group: GroupSpec, layers: Layers) -> Layers:
    specs = {name: parallel.spec(array.head_axis) for name, array in group.arrays(0, 0).items()}

    def of(path: Any, _: Array) -> P:
        return specs.get(jax.tree_util.keystr(path[-1:], simple=True), P())

    return jax.tree.map_with_path(of, layers)


@jax.jit(static_argnums=(0, 1, 2))
def _zeros_on(sharding: NamedSharding | None, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """No device ever holds more than its shard."""
    zeros = jnp.zeros(shape, dtype)
    return zeros if sharding is None else jax.device_put(zeros, sharding)
