"""Qwen3.5 and Qwen3-Next: gated delta nets in three layers of four, and gated attention.

The two differ only in how they store a delta net's projections.
"""

import dataclasses
from typing import Any

import numpy as np

from jaxllm import arguments
from jaxllm.config.blocks import DeltaNetConfig
from jaxllm.config.layer_spec import LayerSpec
from jaxllm.config.model import Config
from jaxllm.models.families import family, qwen_moe
from jaxllm.models.families.family import FULL, Family, Modules, Values

LINEAR = "linear_attention"
NAMES = {field.name: f"linear_{field.name}" for field in dataclasses.fields(DeltaNetConfig)}
NAMES["conv_size"] = "linear_conv_kernel_dim"
DEFAULTS = {
    **{NAMES[name]: value for name, value in vars(DeltaNetConfig()).items()},
    **{"head_dim": 256, "partial_rotary_factor": 0.25, "max_position_embeddings": 32_768},
}
WITH_EXPERTS = DEFAULTS | {"num_key_value_heads": 2, "num_experts_per_tok": 8, "num_experts": 256}
WITH_EXPERTS |= {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512}


def read(values: Values) -> dict[str, Any]:
    period = arguments.integer("full_attention_interval", values.get("full_attention_interval", 4))
    kinds = family.read_layer_types(values, LINEAR, lambda index: (index + 1) % period > 0)
    for name in ("mrope_section", "mrope_interleaved"):
        values.get(name)  # marks it as read; on text, it changes nothing
    return family.read_biases(values) | {
        "layers": [LayerSpec(recurrent=recurrent) for recurrent in kinds],
        "delta_net": DeltaNetConfig(**{ours: values[theirs] for ours, theirs in NAMES.items()}),
        "partial_rotary_factor": family.read_rope(values)["partial_rotary_factor"],
        **{"qk_norm": True, "attention_gate": True, "rms_norm_offset": 1.0},
    }


def write(config: Config) -> dict[str, Any]:
    if config.delta_net is None:
        raise ValueError("it has no delta net")
    return {NAMES[name]: value for name, value in vars(config.delta_net).items()} | {
        "layer_types": [LINEAR if spec.recurrent else FULL for spec in config.layer_specs],
        "partial_rotary_factor": config.partial_rotary_factor,
        "attention_bias": config.out_bias,
    }


def read_with_experts(values: Values, **fixed: Any) -> dict[str, Any]:
    fields, experts = read(values), qwen_moe.read(family.fixed(values, **fixed))
    shared = {"shared_intermediate_size": values["shared_expert_intermediate_size"]}
    pairs = zip(fields["layers"], experts["layers"], strict=True)
    return fields | {
        "layers": [dataclasses.replace(spec, moe=other.moe) for spec, other in pairs],
        "moe": dataclasses.replace(experts["moe"], **shared, shared_gate=True),
    }


def write_with_experts(config: Config) -> dict[str, Any]:
    shared = {"shared_expert_intermediate_size": config.moe and config.moe.shared_intermediate_size}
    return qwen_moe.write(config) | write(config) | shared


def modules(config: Config, fused: bool) -> Modules:
    """Qwen3.5 has all heads' queries first, then their keys, and so on, as convolutions do."""
    net = config.delta_net or DeltaNetConfig()
    d, end = net.key_head_dim, 2 * net.key_head_dim + net.group * net.value_head_dim
    qkv = np.s_[:, :d], np.s_[:, d : 2 * d], np.s_[:, 2 * d : end]
    qkvz = {"linear_attn.in_proj_qkv": qkv, "linear_attn.in_proj_z": (np.s_[:, end:],)}
    ba = {
        "linear_attn.in_proj_b": (np.s_[:, : net.group],),
        "linear_attn.in_proj_a": (np.s_[:, net.group :],),
    }
    return {
        "attention.qkvz": "linear_attn.in_proj_qkvz" if fused else qkvz,
        "attention.ba": "linear_attn.in_proj_ba" if fused else ba,
        "attention.conv_kernel": {"linear_attn.conv1d": qkv},
        "attention.a_log": "linear_attn.A_log",
        "attention.dt_bias": "linear_attn.dt_bias",
        "attention.gain": "linear_attn.norm.weight",
        "attention.state_out": "linear_attn.out_proj",
        "mlp.shared.gate_up": ("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"),
        "mlp.shared.down": "mlp.shared_expert.down_proj",
        "mlp.shared_router": "mlp.shared_expert_gate.weight",
    }


QWEN3_5 = Family(
    model_type="qwen3_5_text",
    architecture="Qwen3_5ForCausalLM",
    defaults=DEFAULTS | {"num_key_value_heads": 4},
    read=read,
    write=write,
    modules=lambda config: modules(config, fused=False),
    multimodal=("qwen3_5", "Qwen3_5ForConditionalGeneration"),
)

QWEN3_5_MOE = Family(
    model_type="qwen3_5_moe_text",
    architecture="Qwen3_5MoeForCausalLM",
    defaults=WITH_EXPERTS | {"intermediate_size": 512},  # it has no use for that
    read=lambda values: read_with_experts(
        values, norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=()
    ),
    write=write_with_experts,
    modules=QWEN3_5.modules,
    multimodal=("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration"),
)

QWEN3_NEXT = Family(
    model_type="qwen3_next",
    architecture="Qwen3NextForCausalLM",
    defaults=WITH_EXPERTS | {"num_experts": 512, "num_experts_per_tok": 10, "norm_topk_prob": True},
    read=read_with_experts,
    write=write_with_experts,
    modules=lambda config: modules(config, fused=True),
)
