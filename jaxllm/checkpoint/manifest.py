"""jaxllm.json, which describes a converted folder.

The newest version is written, and all are read. Version 1 has plain weights, 2 adds those of
`quantize="fp8"`, and 3 all other quantisation. A config's missing fields are at their defaults.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from flax.core import unfreeze

from jaxllm import arguments
from jaxllm.checkpoint import tensor_files
from jaxllm.checkpoint.tensor_files import Tensor
from jaxllm.config.layer_spec import LayerSpec
from jaxllm.config.model import BLOCK_CONFIGS, Config
from jaxllm.models.params import KVScales
from jaxllm.models.weight_layout import weight_shapes
from jaxllm.quant import leaves, rounding
from jaxllm.quant.rounding import Quantize
from pallas_kernels.gemm import FP8

NEWEST_VERSION = 3
# Fields that 0.2 lacks. They are written only if set, so that it can read the other models.
NEWER_FIELDS = (
    "delta_net",
    "attention_gate",
    "query_scaling",
    "layer_embedding_size",
    "layer_gains",
    "shared_gate",
)


@dataclasses.dataclass(frozen=True)
class Manifest:
    """
    Attributes:
        quantized: The shapes of all the leaves of the quantised matrices, so that the loss of an
            optional one is noticed.
    """

    version: int
    config: Config
    quantize: Quantize | None
    quantized: dict[str, tuple[int, ...]]
    round_activations: bool
    kv_scales: KVScales | None

    @classmethod
    def of(
        cls,
        config: Config,
        weights: Mapping[str, Tensor],
        round_activations: bool,
        kv_scales: KVScales | None,
    ) -> Self:
        shapes = {n: x.shape for n, x in weights.items() if leaves.is_quantized(n, weights)}
        quantize = rounding.kind(weights, round_activations)
        return cls(NEWEST_VERSION, config, quantize, shapes, round_activations, kv_scales)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        version = values.get("format_version")
        if type(version) is not int or version < 1 or not isinstance(values.get("config"), dict):
            raise ValueError("it needs a format_version and a config; convert the checkpoint again")
        if version > NEWEST_VERSION:
            raise ValueError(
                f"its format version is {version}, and this jaxllm reads up to {NEWEST_VERSION}; "
                "upgrade jaxllm"
            )
        layers = [LayerSpec.from_dict(spec) for spec in values["config"].get("layers", ())]
        blocks = {
            n: kind(**own) for n, kind in BLOCK_CONFIGS.items() if (own := values["config"].get(n))
        }
        config = Config(**values["config"] | {"layers": layers} | blocks)
        quantize = rounding.checked(values.get("quantize"))
        if version < 3:
            in_fp8 = _all_in_fp8(config) if quantize else {}
            return cls(version, config, quantize, in_fp8, False, None)
        if not isinstance(shapes := values.get("quantized_tensors"), dict):
            raise ValueError("it lacks quantized_tensors; convert the checkpoint again")
        scales = values.get("kv_scales")
        return cls(
            version,
            config,
            quantize,
            {name: tuple(shape) for name, shape in shapes.items()},
            arguments.flag("round_activations", values.get("round_activations")),
            scales and tuple((float(key), float(value)) for key, value in scales),
        )

    def as_dict(self) -> dict[str, Any]:
        return {
            "format_version": self.version,
            "config": _as_json(self.config),
            "quantize": self.quantize,
            "round_activations": self.round_activations,
            "kv_scales": self.kv_scales,
            "quantized_tensors": self.quantized,
        }

    @property
    def stored_types(self) -> Mapping[str, Any]:
        """Version 2 stores fp8 as bytes."""
        if self.version >= 3:
            return tensor_files.QUANTIZED_TYPES
        return tensor_files.TYPES | {"U8": FP8} if self.quantize else tensor_files.TYPES


def _as_json(config: Config) -> dict[str, Any]:
    def fields(of: Any) -> dict[str, Any]:
        given = vars(of).items()
        return {n: x for n, x in given if n != "num_shards" and (x or n not in NEWER_FIELDS)}

    return {
        **fields(config),
        **{name: fields(block) for name in BLOCK_CONFIGS if (block := getattr(config, name))},
        "rope_scaling": config.rope.as_dict(),
        "layers": [spec.as_dict() for spec in config.layers],
        "extra": unfreeze(dict(config.extra)),
    }


def _all_in_fp8(config: Config) -> dict[str, tuple[int, ...]]:
    shapes = {n: shape for n, shape in weight_shapes(config).items() if leaves.is_matrix(n)}
    return shapes | {name + leaves.SCALES: shape[:-1] for name, shape in shapes.items()}
