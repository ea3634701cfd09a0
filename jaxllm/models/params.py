"""A model's weights, with everything else that is needed to run them."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Self

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from jax.tree_util import Partial
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from jaxllm import arguments, devices, dtypes, memory
from jaxllm.config.model import Config
from jaxllm.inputs import random_key
from jaxllm.layers import linear
from jaxllm.models.adapter import Adapter, fused, without_adapter
from jaxllm.models.decoder import Hook, ModelScoreMod
from jaxllm.models.generation_config import GenerationConfig
from jaxllm.models.weight_layout import count_weights, flatten, nest, weight_shapes, weight_spec
from jaxllm.parallel.tensor_parallel import MODEL, AnyMesh, TensorParallel
from jaxllm.quant import leaves, rounding
from jaxllm.quant.rounding import Quantize
from jaxllm.quant.slicing import with_whole_groups
from jaxllm.text.tokenizer import Tokenizer
from pallas_kernels.attention import TracedScoreMod
from pallas_kernels.promotion import standard_promotion

type KVScales = tuple[tuple[float, float], ...]


@flax.struct.dataclass
class Params:
    """A pytree whose leaves are the weights. The other fields are static.

    Attributes:
        round_activations: Whether large steps round the inputs of fp8 matrices to fp8 (w8a8).
        kv_scales: The checkpoint's (key, value) scales for each layer, the default of an fp8 cache.
        hooks: Those of `with_hooks`. The arrays that they hold are leaves too.
        score_mod: That of `with_score_mod`, likewise.
    """

    weights: dict[str, Any] = flax.struct.field(repr=False)
    config: Config = flax.struct.field(pytree_node=False)
    tokenizer: Tokenizer | None = flax.struct.field(pytree_node=False, default=None)
    generation_config: GenerationConfig = flax.struct.field(
        pytree_node=False, default=GenerationConfig()
    )
    mesh: AnyMesh | None = flax.struct.field(pytree_node=False, default=None)
    # How many shards the layers come in, where that is not the size of the mesh's "model" axis.
    _num_shards: int | None = flax.struct.field(pytree_node=False, default=None, repr=False)
    round_activations: bool = flax.struct.field(pytree_node=False, default=False)
    kv_scales: KVScales | None = flax.struct.field(pytree_node=False, default=None, repr=False)
    hooks: dict[int, Hook] | None = flax.struct.field(default=None, repr=False)
    score_mod: ModelScoreMod | None = flax.struct.field(default=None, repr=False)

    @property
    def dtype(self) -> np.dtype:
        return self.weights["embedding"].dtype

    @property
    def has_adapter(self) -> bool:
        return any(name.endswith(leaves.LORA) for name in flatten(self.weights))

    @standard_promotion()
    def with_adapter(self, adapter: Adapter | None) -> Self:
        """The model with this LoRA adapter, unmerged, in place of any that it had.

        It can be traced, and gradients flow back to the adapter.
        """
        if not isinstance(adapter, Adapter | None):
            raise arguments.WrongType(
                f"adapter must come from jaxllm.lora.init or load, not {arguments.brief(adapter)}"
            )
        flat, parallel = (
            without_adapter(flatten(self.weights)),
            TensorParallel.checked(self.config, self.mesh),
        )
        for name, leaf in (fused(adapter, self.config, self.dtype) if adapter else {}).items():
            flat[name] = parallel.place(leaf, weight_spec(self.config, parallel, name, leaf.ndim))
        return dataclasses.replace(self, weights=nest(flat))

    def with_hooks(self, hooks: Mapping[int, Hook]) -> Self:
        """The model whose layers' outputs go through `hooks[layer](hidden, positions)`.

        The arrays of a `jax.tree_util.Partial` can change without compiling anything.
        """
        if not isinstance(hooks, Mapping) or not all(map(callable, hooks.values())):
            raise arguments.WrongType(
                f"hooks must map layers to functions, not {arguments.brief(hooks)}"
            )
        count, found = self.config.num_hidden_layers, {}
        for layer, hook in hooks.items():
            if (
                index := arguments.integer("a hook's layer", layer, -count, count - 1) % count
            ) in found:
                raise ValueError(f"layer {index} has two hooks")
            found[index] = _as_pytree(hook)
        return dataclasses.replace(self, hooks=found or None)

    def with_score_mod(self, score_mod: ModelScoreMod | None) -> Self:
        """The model whose attention has `score_mod(score, layer, head, query, key)` in place of
        each score. `query` and `key` are places in the sequence, and -inf hides a key.

        The function is elementwise, and all its arguments are traced. The arrays of a
        `jax.tree_util.Partial` can change without compiling anything. None removes it.
        """
        if score_mod is None:
            return dataclasses.replace(self, score_mod=None)
        if not callable(score_mod):
            raise arguments.WrongType(
                f"score_mod must be a function or None, not {arguments.brief(score_mod)}"
            )
        held = _as_pytree(score_mod)
        try:
            TracedScoreMod.of(
                None, None, lambda score, head, *slots: held(score, head, head, *slots)
            )
        except TypeError as error:
            error.add_note("It is called as score_mod(score, layer, head, query, key), all traced.")
            raise
        return dataclasses.replace(self, score_mod=held)


def _as_pytree(function: Callable[..., Array]) -> Any:
    """A `Partial`'s arguments become its leaves."""
    return jax.tree.map(
        jnp.asarray, function if isinstance(function, Partial) else Partial(function)
    )


def quantization_of(params: Params) -> Quantize | None:
    return rounding.kind(flatten(params.weights), params.round_activations)


def check_params(params: object, name: str = "params") -> None:
    if not isinstance(params, Params):
        raise arguments.WrongType(
            f"{name} must come from jaxllm.load or jaxllm.init, but it is a {type(params).__name__}"
        )
    if params._num_shards is None:
        TensorParallel.checked(params.config, params.mesh)
    if unused := _unused_weights(params.config, jax.tree.structure(params.weights)):
        warnings.warn(
            f"params.weights has {', '.join(unused)}, for which params.config has no place, so "
            "the model ignores it.",
            stacklevel=3,
        )


@functools.lru_cache(64)
def _unused_weights(config: Config, structure: jax.tree_util.PyTreeDef) -> list[str]:
    paths = jax.tree.leaves_with_path(structure.unflatten(range(structure.num_leaves)))
    names = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in paths]
    return [name for name in names if leaves.matrix_of(name) not in weight_shapes(config)]


def map_params[T](function: Callable[[Params], Params], tree: T) -> T:
    """Applies `function` to each `Params` in a pytree, such as a drafter's."""

    def is_params(node: Any) -> bool:
        return isinstance(node, Params)

    return jax.tree.map(lambda x: function(x) if is_params(x) else x, tree, is_leaf=is_params)


def without_text[T](tree: T) -> T:
    """No program reads the tokenizer or the generation config, so none should depend on them."""
    none: dict[str, Any] = {"tokenizer": None, "generation_config": GenerationConfig()}
    return map_params(lambda params: dataclasses.replace(params, **none), tree)


def cast(params: Params, dtype: np.dtype | None) -> Params:
    """Quantised matrices stay as they are."""
    if dtype is None:
        return params
    flat = flatten(params.weights)
    plain = {
        n: x.astype(dtype) for n, x in flat.items() if not leaves.keeps_its_type(n, flat, dtype)
    }
    return dataclasses.replace(params, weights=nest(flat | plain))


@standard_promotion()
def init(
    config: Config,
    key: PRNGKeyArray,
    *,
    dtype: DTypeLike | None = None,
    mesh: AnyMesh | None = None,
    quantize: Quantize | None = None,
) -> Params:
    """Random weights, made on the device: float32 on the CPU, else bfloat16, by default.

    A `mesh` spreads them over its devices, and changes none of their values.
    """
    if not isinstance(config, Config):
        raise arguments.WrongType(f"config must be a jaxllm.Config, not a {type(config).__name__}")
    dtype, quantize, flat = dtypes.weight_type(dtype), rounding.checked(quantize), {}
    parallel = checked_parallel(config, dtype, mesh, quantize)
    key = key if mesh is None else random_key(key)
    for index, (name, shape) in enumerate(weight_shapes(config).items()):
        sharding = parallel.sharding(weight_spec(config, parallel, name, len(shape)))
        constant = 1 - config.rms_norm_offset if name.endswith(".scale") else None
        constant = 0 if name.endswith("bias") else 1 if name.endswith("gain") else constant
        flat[name] = _random(key, index, constant, shape, dtype, sharding)
        if quantize and rounding.applies_to(name, quantize):
            for suffix, leaf in rounding.rounded(parallel.place(flat[name]), quantize).items():
                placed = shardable(config, parallel, name + suffix, leaf)
                flat[name + suffix] = parallel.place(*placed)
    devices.import_kernels()
    return Params(nest(flat), config, mesh=mesh, round_activations=quantize == "w8a8")


def shardable(config: Config, parallel: TensorParallel, name: str, leaf: Any) -> tuple[Any, P]:
    """A leaf in a form that divides over the mesh, and how it does."""
    spec = weight_spec(config, parallel, name, leaf.ndim)
    if name.endswith((leaves.SCALES, leaves.ZEROS)) and leaf.ndim == 2 and spec == P(MODEL):
        return with_whole_groups(leaf, parallel.num_shards), spec
    if spec == P(None, MODEL) and leaf.shape[1] % parallel.num_shards:
        raise ValueError(
            f"{name} is packed four weights to a word, and the {leaf.shape[1]} words of a row "
            f"cannot be split evenly over {parallel.num_shards} devices; use fewer"
        )
    return leaf, spec


def checked_parallel(
    config: Config, dtype: np.dtype, mesh: object, quantize: Quantize | None
) -> TensorParallel:
    """Raises unless the model divides over the mesh, and each device has room for its shard."""
    parallel = TensorParallel.checked(config, mesh)
    total = count_weights(config, parallel)

    def size(dtype: np.dtype, quantize: Quantize | None) -> float:
        rounded = count_weights(config, parallel, lambda name: rounding.applies_to(name, quantize))
        narrow = rounded * rounding.BYTES_PER_WEIGHT[quantize] if quantize else 0
        return narrow + (total - rounded) * dtype.itemsize

    half = jnp.dtype("bfloat16")
    smaller = {
        "dtype='bfloat16'": size(half, quantize),
        "quantize='fp8' and a 16-bit dtype": size(half, "fp8"),
        "quantize='int4' and a 16-bit dtype": size(half, "int4"),
    }
    held = size(dtype, quantize), quantize or dtype.name
    memory.check_weights_fit(total, *held, smaller, sharded=parallel.num_shards > 1)
    return parallel


@jax.jit(static_argnums=(2, 3, 4, 5))
def _random(
    key: PRNGKeyArray,
    index: int,
    constant: float | None,
    shape: tuple[int, ...],
    dtype: np.dtype,
    sharding: NamedSharding | None,
) -> Float[Array, "..."]:
    """One weight at a time, so that equal shapes compile once and no float32 model is made."""
    if constant is not None:
        weight = jnp.full(shape, constant, dtype)
    else:
        weight = linear.normal(jax.random.fold_in(key, index), shape, jnp.float32).astype(dtype)
    return weight if sharding is None else jax.device_put(weight, sharding)
