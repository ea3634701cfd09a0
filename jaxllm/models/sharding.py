"""`Params` on a mesh, and as each device sees them."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec as P
from jaxtyping import Array

from jaxllm import memory
from jaxllm.config.model import Config
from jaxllm.layers.execution import ExecutionConfig
from jaxllm.models.decoder import Decoder
from jaxllm.models.params import Params, map_params
from jaxllm.models.weight_layout import flatten, shard_config, share_in_use, weight_spec
from jaxllm.parallel.tensor_parallel import DATA, MODEL, AnyMesh, TensorParallel
from jaxllm.quant import leaves
from pallas_kernels.invariance import batch_invariant


def tensor_parallel(params: Params) -> TensorParallel:
    return TensorParallel(
        params.mesh, params._num_shards or (params.mesh.shape[MODEL] if params.mesh else 1)
    )


def replicated(params: Params, mesh: AnyMesh) -> Params:
    """A model that every device of the mesh runs whole."""
    return dataclasses.replace(params, mesh=mesh, _num_shards=1)


def specs[T](tree: T) -> T:
    """The same pytree, with each array's `PartitionSpec` in its place. Only weights are sharded."""

    def of_params(params: Params) -> Params:
        def spec(path: Any, weight: Array) -> P:
            name = jax.tree_util.keystr(path, simple=True, separator=".")
            return weight_spec(params.config, tensor_parallel(params), name, weight.ndim)

        return dataclasses.replace(params, weights=jax.tree.map_with_path(spec, params.weights))

    return jax.tree.map(lambda x: x if isinstance(x, P) else P(), map_params(of_params, tree))


def as_shard(params: Params) -> Params:
    """Inside `TensorParallel.run`, the weights as the smaller model that they are there."""
    if params.mesh is None:
        return params
    num_shards = tensor_parallel(params).num_shards
    config = shard_config(params.config, num_shards)
    return dataclasses.replace(params, config=config, mesh=None, _num_shards=num_shards)


def over_rows(function: Callable[..., Any], params: Params, rows: Any, *whole: Any) -> Any:
    """Calls `function(shard, rows, *whole)` on each device's weights and part of the batch.

    The first axis of every array in `rows` is the batch, and that of every result a multiple of it.
    """
    parallel, count = tensor_parallel(params), len(jax.tree.leaves(rows)[0])
    by_row = P(DATA) if parallel.data_shards > 1 else P()
    found = parallel.run(
        lambda *args: function(*map_params(as_shard, args)),
        (params, jax.tree.map(parallel.pad_rows, rows), *whole),
        (specs(params), by_row, *specs(whole)),
        by_row,
    )
    if missing := -count % parallel.data_shards:
        return jax.tree.map(
            lambda x: x[: len(x) // (count + missing) * count], parallel.place(found)
        )
    return found


def run_model(params: Params, execution: ExecutionConfig, *inputs: Any) -> Any:
    """`params` are those of one device."""
    weights = leaves.assembled(params.weights, params.round_activations)
    if batch_invariant.value:  # or XLA might undo a cast of master weights where it widens them
        weights = jax.tree.map(jax.lax.optimization_barrier, weights)
    changes: Any = {"hooks": params.hooks, "score_mod": params.score_mod}
    return Decoder(params.config, execution).apply({"params": weights}, *inputs, **changes)


def bytes_per_device(params: Params, tokens: float = math.inf) -> int:
    """With `tokens`, only the experts that a step of that many reads are counted."""
    arrays, structure = jax.tree.flatten(params.weights)
    types = tuple((array.shape, array.dtype) for array in arrays)
    weights = _weight_bytes(params.config, tensor_parallel(params), structure, types, tokens)
    return weights + memory.nbytes((params.hooks, params.score_mod))


@functools.lru_cache(64)  # every call of `generate` asks, and naming the weights takes milliseconds
def _weight_bytes(
    config: Config,
    parallel: TensorParallel,
    structure: jax.tree_util.PyTreeDef,
    types: tuple[tuple[tuple[int, ...], np.dtype], ...],
    tokens: float,
) -> int:
    weights, total = structure.unflatten(jax.ShapeDtypeStruct(*pair) for pair in types), 0
    for name, weight in flatten(weights).items():
        sharded = MODEL in weight_spec(config, parallel, name, weight.ndim)
        size = memory.nbytes(weight) * share_in_use(config, name, tokens)
        total += int(size) // (parallel.num_shards if sharded else 1)
    return total
