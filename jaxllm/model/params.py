"""A model's weights, with everything else that is needed to run them."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from jaxllm import devices
from jaxllm.inputs import random_key
from jaxllm.model import llama
from jaxllm.model.config import Config
from jaxllm.model.generation_config import GenerationConfig
from jaxllm.model.rope import rotation
from jaxllm.model.sharding import DATA, MODEL, ONE_DEVICE, SHARED_OUT, AnyMesh, Split
from jaxllm.model.tokenizer import Tokenizer


@flax.struct.dataclass
class Params:
    """A pytree whose leaves are the weights. The other fields are static."""

    weights: dict[str, Any] = flax.struct.field(repr=False)
    config: Config = flax.struct.field(pytree_node=False)
    tokenizer: Tokenizer | None = flax.struct.field(pytree_node=False, default=None)
    generation_config: GenerationConfig = flax.struct.field(
        pytree_node=False, default=GenerationConfig()
    )
    mesh: AnyMesh | None = flax.struct.field(pytree_node=False, default=None)
    # How many shares the layers come in, where that is not the size of the mesh's "model" axis.
    _parts: int | None = flax.struct.field(pytree_node=False, default=None, repr=False)

    @property
    def dtype(self) -> np.dtype:
        return self.weights["embedding"].dtype


def check_params(params: object) -> None:
    if not isinstance(params, Params):
        raise TypeError(
            f"params must come from jaxllm.load or jaxllm.init, but it is a {type(params).__name__}"
        )
    if params._parts is None:
        Split.checked(params.config, params.mesh)


def split_of(params: Params) -> Split:
    return Split(params.mesh, params._parts or (params.mesh.shape[MODEL] if params.mesh else 1))


def whole_on(params: Params, mesh: AnyMesh) -> Params:
    """A model that every device of the mesh runs whole."""
    return dataclasses.replace(params, mesh=mesh, _parts=1)


def specs(params: Params) -> Params:
    """The same pytree, with each weight's `PartitionSpec` in its place."""
    split = split_of(params)

    def spec(path: Any, _: Array) -> P:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        return split.weight_spec(params.config, name)

    return dataclasses.replace(params, weights=jax.tree.map_with_path(spec, params.weights))


def as_share(params: Params) -> Params:
    """Inside `Split.run`, the weights as the smaller model that they are there."""
    if params.mesh is None:
        return params
    parts = split_of(params).parts
    sizes = {name: getattr(params.config, name) // parts for name in SHARED_OUT}
    config = dataclasses.replace(params.config, **sizes)
    return dataclasses.replace(params, config=config, mesh=None, _parts=parts)


def over_rows(function: Callable[..., Any], params: Params, rows: Any, *whole: Any) -> Any:
    """Calls `function(share, rows, *whole)` on each device's weights and part of the batch.

    The first axis of every array in `rows` is the batch, and that of every result a multiple of it.
    """
    split, count = split_of(params), len(jax.tree.leaves(rows)[0])
    by_row = P(DATA) if split.data_parts > 1 else P()
    found = split.run(
        lambda params, *rest: function(as_share(params), *rest),
        (params, jax.tree.map(split.pad_rows, rows), *whole),
        (specs(params), by_row, *[P()] * len(whole)),
        by_row,
    )
    if missing := -count % split.data_parts:
        return jax.tree.map(lambda x: x[: len(x) // (count + missing) * count], split.place(found))
    return found


def run_model(params: Params, *inputs: Any, remat: bool = False) -> Any:
    """`params` are those of one device."""
    model = llama.Llama(params.config, split_of(params), remat)
    return model.apply({"params": params.weights}, *inputs)


def cast(params: Params, dtype: np.dtype | None) -> Params:
    return params if dtype is None else jax.tree.map(lambda w: w.astype(dtype), params)


def init(
    config: Config,
    key: PRNGKeyArray,
    *,
    dtype: DTypeLike | None = None,
    mesh: AnyMesh | None = None,
) -> Params:
    """Random weights, made on the device: float32 on the CPU, else bfloat16, by default.

    A `mesh` spreads them over its devices, and changes none of their values.
    """
    if not isinstance(config, Config):
        raise TypeError(f"config must be a jaxllm.Config, not a {type(config).__name__}")
    dtype, flat = devices.weight_type(dtype), {}
    split = checked_split(config, dtype, mesh)
    key = key if mesh is None else random_key(key)
    for index, (name, shape) in enumerate(weight_shapes(config).items()):
        sharding = split.sharding(split.weight_spec(config, name))
        flat[name] = _random(key, index, name.rpartition(".")[2], shape, dtype, sharding)
    return Params(nest(flat), config, mesh=mesh)


def checked_split(config: Config, dtype: np.dtype, mesh: object) -> Split:
    """Raises unless the model divides over the mesh, and each device has room for its share."""
    split = Split.checked(config, mesh)
    devices.check_weights_fit(count_weights(config, split), dtype, shared=split.parts > 1)
    return split


@jax.jit(static_argnums=(2, 3, 4, 5))
def _random(
    key: PRNGKeyArray,
    index: int,
    role: str,
    shape: tuple[int, ...],
    dtype: np.dtype,
    sharding: NamedSharding | None,
) -> Float[Array, "..."]:
    """One weight at a time, so that equal shapes compile once and no float32 model is made."""
    if role in ("scale", "bias"):
        weight = jnp.full(shape, role == "scale", dtype)
    else:
        weight = llama.normal(jax.random.fold_in(key, index), shape, jnp.float32).astype(dtype)
    return weight if sharding is None else jax.device_put(weight, sharding)


@functools.cache
def weight_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """Every weight's dotted name and shape, as the model declares them."""

    def declare() -> Any:
        token = jnp.zeros(1, jnp.int32)
        inputs = (rotation(config, token, token), _NO_ATTENTION, [None] * config.num_hidden_layers)
        return llama.Llama(config).init(jax.random.key(0), token, *inputs)["params"]

    return {name: leaf.shape for name, leaf in flatten(jax.eval_shape(declare)).items()}


_NO_ATTENTION = jax.tree_util.Partial(lambda q, k, v, state: (q, state))


def count_weights(config: Config, split: Split = ONE_DEVICE) -> int:
    """On each device."""
    return sum(
        math.prod(shape) // (split.parts if MODEL in split.weight_spec(config, name) else 1)
        for name, shape in weight_shapes(config).items()
    )


def bytes_per_device(params: Params) -> int:
    return count_weights(params.config, split_of(params)) * params.dtype.itemsize


def flatten(weights: dict[str, Any]) -> dict[str, Any]:
    return traverse_util.flatten_dict(weights, sep=".")


def nest(flat: dict[str, Any]) -> dict[str, Any]:
    return traverse_util.unflatten_dict(flat, sep=".")
