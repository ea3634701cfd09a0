"""A model's weights, with everything else that is needed to run them."""

import functools
from typing import Any

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from jaxllm import devices
from jaxllm.model import llama
from jaxllm.model.config import Config
from jaxllm.model.generation_config import GenerationConfig
from jaxllm.model.rope import rotation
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

    @property
    def dtype(self) -> np.dtype:
        return self.weights["embedding"].dtype


def check_params(params: object) -> None:
    if not isinstance(params, Params):
        raise TypeError(
            f"params must come from jaxllm.load or jaxllm.init, but it is a {type(params).__name__}"
        )


def init(config: Config, key: PRNGKeyArray, *, dtype: DTypeLike | None = None) -> Params:
    """Random weights, made on the device: float32 on the CPU, else bfloat16, by default."""
    if not isinstance(config, Config):
        raise TypeError(f"config must be a jaxllm.Config, not a {type(config).__name__}")
    dtype, shapes = devices.weight_type(dtype), weight_shapes(config)
    devices.check_weights_fit(count_weights(config), dtype)
    flat = {
        name: _random(key, index, name.rpartition(".")[2], shape, dtype)
        for index, (name, shape) in enumerate(shapes.items())
    }
    return Params(nest(flat), config)


@jax.jit(static_argnums=(2, 3, 4))
def _random(
    key: PRNGKeyArray, index: int, role: str, shape: tuple[int, ...], dtype: np.dtype
) -> Float[Array, "..."]:
    """One weight at a time, so that equal shapes compile once and no float32 model is made."""
    if role in ("scale", "bias"):
        return jnp.full(shape, role == "scale", dtype)
    return llama.normal(jax.random.fold_in(key, index), shape, jnp.float32).astype(dtype)


@functools.cache
def weight_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    """Every weight's dotted name and shape, as the model declares them."""

    def declare() -> Any:
        token = jnp.zeros(1, jnp.int32)
        inputs = (rotation(config, token, token), _NO_ATTENTION, [None] * config.num_hidden_layers)
        return llama.Llama(config).init(jax.random.key(0), token, *inputs)["params"]

    return {name: leaf.shape for name, leaf in flatten(jax.eval_shape(declare)).items()}


_NO_ATTENTION = jax.tree_util.Partial(lambda q, k, v, state: (q, state))


def count_weights(config: Config) -> int:
    return sum(int(np.prod(shape)) for shape in weight_shapes(config).values())


def flatten(weights: dict[str, Any]) -> dict[str, Any]:
    return traverse_util.flatten_dict(weights, sep=".")


def nest(flat: dict[str, Any]) -> dict[str, Any]:
    return traverse_util.unflatten_dict(flat, sep=".")
