"""LoRA adapters, and how one lies among a model's weights.

An adapter has PEFT's matrices, a pair for each of Hugging Face's modules. The model fuses modules,
so it gets one pair for each of its own: `lora_a` stacks theirs, and `lora_b` is block-diagonal.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import flax.struct
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxllm.config.model import Config
from jaxllm.models.hf_layout import Part, layout
from jaxllm.models.weight_layout import weight_shapes
from jaxllm.quant.leaves import LORA_A, LORA_B, is_expert


@flax.struct.dataclass
class Adapter:
    """A pytree whose leaves are the matrices to train. A module's weight gains `scale * b @ a`.

    Attributes:
        weights: For each module's name in transformers, `a` `[rank, inputs]` and `b`
            `[outputs, rank]`.
        alphas: Each module's name with its alpha. The scale is `alpha / rank`, or with `rslora`
            `alpha / sqrt(rank)`.
    """

    weights: dict[str, dict[str, Float[Array, "_ _"]]] = flax.struct.field(repr=False)
    alphas: tuple[tuple[str, float], ...] = flax.struct.field(pytree_node=False, repr=False)
    rslora: bool = flax.struct.field(pytree_node=False, default=False)


def targetable(config: Config) -> dict[str, tuple[str, Part]]:
    """Each linear module of the layers but the experts, with the weight that it is a part of."""
    return {
        part.name.removesuffix(".weight"): (name, part)
        for name, parts in layout(config).items()
        for part in parts
        if name.endswith(".weight") and not is_expert(name)
    }


def check_fits(adapter: Adapter, config: Config) -> None:
    modules = targetable(config)
    for module, pair in adapter.weights.items():
        if module not in modules:
            raise ValueError(
                f"the adapter targets {module}, which is an expert or no matrix of a layer"
            )
        (outputs, inputs), rank = modules[module][1].shape, len(pair["a"])
        if (shapes := (pair["a"].shape, pair["b"].shape)) != ((rank, inputs), (outputs, rank)):
            raise ValueError(
                f"the adapter's {module} has the shapes {shapes}, and the model's is "
                f"{outputs} x {inputs}; it was made for another model"
            )


def fused(adapter: Adapter, config: Config, dtype: np.dtype) -> dict[str, Array]:
    """The adapter's leaves in `params.weights`. The scales are folded into `lora_b`."""
    check_fits(adapter, config)
    found, alphas = {}, dict(adapter.alphas)
    for name, parts in _targeted(adapter, config):
        outputs, columns = weight_shapes(config)[name][:-1], []
        for module, part in parts.items():
            b = jnp.asarray(adapter.weights[module]["b"])
            b *= alphas[module] / (math.sqrt(b.shape[1]) if adapter.rslora else b.shape[1])
            whole = jnp.zeros((math.prod(outputs), b.shape[1]), b.dtype)
            columns.append(whole.at[part.rows(outputs)].set(b))
        found[name + LORA_A] = jnp.vstack([adapter.weights[m]["a"] for m in parts]).astype(dtype)
        found[name + LORA_B] = jnp.hstack(columns).reshape(*outputs, -1).astype(dtype)
    return found


def without_adapter(flat: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in flat.items() if not name.endswith((LORA_A, LORA_B))}


def _targeted(adapter: Adapter, config: Config) -> Iterator[tuple[str, dict[str, Part]]]:
    for name, parts in layout(config).items():
        modules = {part.name.removesuffix(".weight"): part for part in parts}
        if name.endswith(".weight") and (own := modules.keys() & adapter.weights.keys()):
            yield name, {module: part for module, part in modules.items() if module in own}
