"""Which weights a model has, and how each divides over a mesh. Both follow from its modules."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax.sharding import PartitionSpec as P

from jaxllm.config.model import Config
from jaxllm.layers.execution import ExecutionConfig
from jaxllm.layers.recurrence import OPS, DeltaNetOp, Op, Recurrence, from_zeros
from jaxllm.models.decoder import Decoder, attention_block
from jaxllm.parallel.tensor_parallel import MODEL, ONE_DEVICE, TensorParallel
from jaxllm.quant import leaves
from pallas_kernels.promotion import standard_promotion


@jax.tree_util.Partial
def _no_attention(heads: Any, state: None) -> tuple[jax.Array, None]:
    if isinstance(heads, OPS):
        return from_zeros(heads, jnp.arange(2)), state
    q, _, v = heads.apart()
    return jnp.zeros((*q.shape[:-1], v.shape[-1]), q.dtype), state


@functools.cache
@standard_promotion()
@jax.enable_x64(False)
def weight_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """Every weight's dotted name and shape, as the model declares them."""

    def declare() -> Any:
        token, states = jnp.zeros(1, jnp.int32), [None] * config.num_hidden_layers
        return Decoder(config).init(jax.random.key(0), *[token] * 3, _no_attention, states)

    return {name: leaf.shape for name, leaf in flatten(jax.eval_shape(declare)["params"]).items()}


@functools.cache
@standard_promotion()
@jax.enable_x64(False)
def state_shapes(config: Config, dtype: np.dtype) -> tuple[tuple[tuple[int, ...], np.dtype], ...]:
    """The shape and the type of each state that a recurrent layer keeps for one sequence."""
    spec, found = config.layer_specs[config.recurrent_layers[0]], []
    block = attention_block(spec)(config.of_layer(spec), ExecutionConfig())

    def note(op: Op | DeltaNetOp) -> jax.Array:
        if isinstance(op, DeltaNetOp):
            return op.in_parts(note)
        found.append((op.like.shape, op.like.dtype))
        return _no_attention(op, None)[0]

    def declare() -> None:
        inputs = jnp.zeros((1, config.hidden_size), "float32"), None, None
        weights = block.init(jax.random.key(0), *inputs, Recurrence(note, (1,)))
        found.clear()
        weights, inputs = jax.tree.map(lambda x: x.astype(dtype), (weights, inputs))
        block.apply(weights, *inputs, Recurrence(note, (1,)))

    jax.eval_shape(declare)
    if not found:
        raise ValueError(f"{type(block).__name__} keeps no state, so its layer cannot be recurrent")
    return tuple(found)


shard_config = functools.cache(Config.shard)


def weight_spec(config: Config, parallel: TensorParallel, name: str, ndim: int) -> P:
    """A weight is split along the axis in which a device's model declares it smaller."""
    matrix = leaves.matrix_of(name)
    if parallel.num_shards == 1 or not (whole := weight_shapes(config).get(matrix)):
        return P()
    shard = weight_shapes(shard_config(config, parallel.num_shards))[matrix]
    if matrix == "head":
        shard = (whole[0] // parallel.head_shards(config), whole[1])
    if shard == whole:
        return P()
    axis = next(axis for axis, size in enumerate(whole) if size != shard[axis])
    if shard != (*whole[:axis], whole[axis] / parallel.num_shards, *whole[axis + 1 :]):
        raise ValueError(
            f"{matrix} has the shape {whole}, and {shard} on each of {parallel.num_shards} "
            "devices; a block must split a weight evenly along one axis, or not at all"
        )
    return parallel.spec(leaves.axis_of(name, ndim, axis, len(whole)))


def count_weights(
    config: Config,
    parallel: TensorParallel = ONE_DEVICE,
    counts: Callable[[str], bool] = lambda name: True,
) -> int:
    """On each device."""
    return sum(
        math.prod(shape)
        // (parallel.num_shards if MODEL in weight_spec(config, parallel, name, len(shape)) else 1)
        for name, shape in weight_shapes(config).items()
        if counts(name)
    )


def share_in_use(config: Config, name: str, tokens: float) -> float:
    """How much of a weight a step of this many tokens reads."""
    return config.moe.share_in_use(tokens) if config.moe and leaves.is_expert(name) else 1


@functools.lru_cache(64)
def active_weights(config: Config, parallel: TensorParallel = ONE_DEVICE) -> float:
    """Those that each token is multiplied by, or looks up, on each device."""
    experts = count_weights(config, parallel, leaves.is_expert)
    return count_weights(config, parallel) - experts * (
        1 - config.moe.share_in_use(1) if config.moe else 0
    )


def flatten(weights: dict[str, Any]) -> dict[str, Any]:
    return traverse_util.flatten_dict(weights, sep=".")


def nest(flat: dict[str, Any]) -> dict[str, Any]:
    return traverse_util.unflatten_dict(flat, sep=".")
