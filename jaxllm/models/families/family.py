"""How a family's Hugging Face checkpoints map to a `Config` and its weights."""

import collections
import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from jaxllm import arguments
from jaxllm.config.blocks import MoEConfig
from jaxllm.config.layer_spec import LayerSpec
from jaxllm.config.model import Config
from jaxllm.config.rope_scaling import ORIGINAL

type Values = Mapping[str, Any]  # those of config.json

FULL, SLIDING = "full_attention", "sliding_attention"


class Stacked(NamedTuple):
    """One tensor `[experts, outputs, inputs]` for all of a layer's experts.

    gpt-oss has `[experts, inputs, outputs]` instead, and interleaves the gate's with the others.
    """

    name: str
    like_gpt_oss: bool = False
    bare: bool = False  # its name has no `.weight`


type Pieces = Mapping[str, tuple[Any, ...]]  # each tensor, with the slices of our weight in it
type Modules = Mapping[str, str | tuple[str, ...] | Stacked | Pieces]

LLAMA_MODULES: Modules = {
    "attention_norm": "input_layernorm",
    "attention.qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attention.q_norm": "self_attn.q_norm",
    "attention.k_norm": "self_attn.k_norm",
    "attention.out": "self_attn.o_proj",
    "attention_out_norm": "post_attention_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "mlp.gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.down": "mlp.down_proj",
    "mlp_out_norm": "post_feedforward_layernorm",
    "mlp.router": "mlp.gate.weight",
    "mlp.experts_gate_up": ("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"),
    "mlp.experts_down": "mlp.experts.{}.down_proj",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Family:
    """What a family's checkpoints have beyond the sizes, RoPE and tensor names of Llama's.

    Attributes:
        model_type: As in config.json, and `architecture` the one entry of its `architectures`.
        defaults: What transformers assumes where config.json is silent.
        read: From the values of config.json to further fields of `Config`.
        write: From a `Config` to further values of config.json.
        modules: Hugging Face's name for a module or a lone weight of a layer. Several names are
            the parts of a matrix along its first axis, and `{}` stands for an expert's index.
            It may be a function of the config.
        activations: The values of `hidden_act` that the family's MLP computes.
        multimodal: The `model_type` and architecture of a model that has this as its text model.
        shipped_code: The module in `auto_map` that is a copy of what transformers has too.
    """

    model_type: str
    architecture: str
    defaults: Values = dataclasses.field(default_factory=dict)
    read: Callable[[Values], dict[str, Any]] = lambda values: {}
    write: Callable[[Config], dict[str, Any]] = lambda config: {}
    modules: Modules | Callable[[Config], Modules] = dataclasses.field(default_factory=dict)
    activations: tuple[str, ...] = ("silu", "swish")
    multimodal: tuple[str, str] | None = None
    shipped_code: str | None = None


def fixed(values: Values, **settings: Any) -> Values:
    """For settings that a family shares with another, but that transformers does not read in it."""
    return collections.ChainMap(settings, values)  # type: ignore[arg-type]


def read_biases(values: Values) -> dict[str, Any]:
    return dict.fromkeys(("qkv_bias", "out_bias"), values.get("attention_bias") or False)


def read_experts(values: Values, **fields: Any) -> MoEConfig:
    """As Mixtral names them."""
    counts = {
        "num_experts": values["num_local_experts"],
        "experts_per_token": values["num_experts_per_tok"],
    }
    return MoEConfig(**counts | {"intermediate_size": values["intermediate_size"]} | fields)


def write_experts(config: Config) -> dict[str, Any]:
    if (moe := config.moe) is None:
        raise ValueError("it has no experts")
    return {"num_local_experts": moe.num_experts, "num_experts_per_tok": moe.experts_per_token}


def read_windows(values: Values, by_default: Callable[[int], bool]) -> list[bool]:
    return read_layer_types(values, SLIDING, by_default)


def read_layer_types(values: Values, other: str, by_default: Callable[[int], bool]) -> list[bool]:
    """Whether each layer is of the `other` type: as `layer_types` says, or else `by_default`."""
    count = arguments.integer("num_hidden_layers", values["num_hidden_layers"])
    if (kinds := values.get("layer_types")) is None:
        return list(map(by_default, range(count)))
    if not isinstance(kinds, list | tuple) or len(kinds) != count:
        raise ValueError(f"layer_types must list {count} layers, not {arguments.brief(kinds)}")
    return [arguments.choice("a layer's type", kind, (FULL, other)) == other for kind in kinds]


def write_windows(config: Config) -> dict[str, Any]:
    kinds = [SLIDING if spec.windowed else FULL for spec in config.layer_specs]
    return {"layer_types": kinds, "sliding_window": config.sliding_window}


def read_rope(values: Values) -> dict[str, Any]:
    """From the spelling of transformers 4 or 5. Of settings by layer type, the full layers'."""
    newer = _object(values.get("rope_parameters"))
    if newer.keys() & {FULL, SLIDING}:
        rope = newer = _object(newer.get(FULL)) | _object(values.get("rope_scaling"))
    else:
        rope = _object(values.get("rope_scaling") or newer)
    theta = rope.get("rope_theta", values.get("rope_theta", 10_000.0))
    if newer.get("rope_theta", theta) != theta:
        warnings.warn(
            f"rope_scaling replaces all of rope_parameters, as in transformers, so rope_theta is "
            f"{theta} and not {newer['rope_theta']}. Put the scaling into rope_parameters.",
            stacklevel=5,
        )
    partial = rope.get("partial_rotary_factor", values.get("partial_rotary_factor"))
    rope = {
        name: x for name, x in rope.items() if name not in ("rope_theta", "partial_rotary_factor")
    }
    if values.get(ORIGINAL) is not None:
        rope[ORIGINAL] = values[ORIGINAL]
    partial = 1.0 if partial is None else partial
    return {"rope_theta": theta, "rope_scaling": rope, "partial_rotary_factor": partial}


def read_sliding_layer(values: Values, theta: float, **fields: Any) -> LayerSpec:
    """A windowed layer whose RoPE is not scaled. `theta` counts where the file gives it none."""
    rope = _object(_object(values.get("rope_parameters")).get(SLIDING))
    plain = {"rope_type": "default", "type": "default", "partial_rotary_factor": 1}
    for name, value in rope.items():
        if name != "rope_theta" and value not in (None, plain.get(name)):
            raise ValueError(f"the windowed layers' RoPE cannot have {name}={value!r}")
    return LayerSpec(windowed=True, rope_theta=rope.get("rope_theta", theta), **fields)


def write_rope_by_layer_type(config: Config) -> dict[str, Any]:
    thetas = (spec.rope_theta for spec in config.layer_specs if spec.rope_theta)
    sliding = {"rope_type": "default", "rope_theta": next(thetas, config.rope_theta)}
    return {SLIDING: sliding, FULL: config.rope.as_dict() | {"rope_theta": config.rope_theta}}


def _object(value: object) -> dict[str, Any]:
    if not isinstance(value := value or {}, dict):
        raise ValueError(f"the RoPE settings must be an object, not {arguments.brief(value)}")
    return value
