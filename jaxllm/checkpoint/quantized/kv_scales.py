"""The scales for an fp8 KV cache that a calibrated checkpoint keeps among its tensors."""

import re
from collections.abc import Mapping

import numpy as np

from jaxllm.checkpoint.tensor_files import Tensor, check_tensor
from jaxllm.config.model import Config
from jaxllm.models.params import KVScales

NAME = "model.layers.{}.self_attn.{}_scale"
OTHER_SPELLINGS = re.compile(r"(?<=self_attn\.[kv])_proj\.(output|[kv])(?=_scale$)")


def split_off(
    tensors: Mapping[str, Tensor], config: Config, label: str
) -> tuple[dict[str, Tensor], KVScales | None]:
    """The other tensors, and the scales. Of a scale for each head, the largest counts."""
    layers = range(config.num_hidden_layers)
    tensors = {OTHER_SPELLINGS.sub("", name): tensor for name, tensor in tensors.items()}
    # Older checkpoints have one scale for both. The queries' is not needed, as none is rounded.
    names = {NAME.format(layer, kind) for layer in layers for kind in ("q", "k", "v", "kv")}
    others = {name: tensor for name, tensor in tensors.items() if name not in names}

    def scale(layer: int, kind: str) -> float:
        spec = config.layer_specs[layer]
        if spec.recurrent or spec.shares_kv:
            return 1.0
        shared = NAME.format(layer, "kv")
        name = shared if shared in tensors else NAME.format(layer, kind)
        shape = tensors[name].shape if name in tensors else ()
        fits = np.prod(shape) in (1, config.of_layer(spec).num_key_value_heads)
        found = check_tensor(name, tensors.get(name), shape if fits else (1,), None, label).read()
        if not (np.isfinite(found) & (found > 0)).all():
            raise ValueError(f"{name} in {label} must be positive, not {found}")
        return float(found.max())

    if len(others) == len(tensors):
        return others, None
    return others, tuple((scale(layer, "k"), scale(layer, "v")) for layer in layers)


def as_tensors(scales: KVScales, config: Config) -> dict[str, Tensor]:
    return {
        NAME.format(layer, kind): Tensor.of(np.array([scale], np.float32))
        for layer, pair in enumerate(scales)
        if not (config.layer_specs[layer].recurrent or config.layer_specs[layer].shares_kv)
        for kind, scale in zip("kv", pair, strict=True)
    }
