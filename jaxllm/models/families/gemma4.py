"""Gemma 4. Its layers without a window have larger heads, and may have fewer.

The small models embed each token again for each layer, and their later layers share the keys and
values of earlier ones.
"""

import dataclasses
from typing import Any

import numpy as np

from jaxllm import arguments
from jaxllm.config.blocks import MoEConfig
from jaxllm.config.layer_spec import LayerSpec
from jaxllm.config.model import Config
from jaxllm.layers.gemma4 import DenseAndExperts, KeysAsValues, NormedValues, QueriesOnly
from jaxllm.models.families import family, gemma
from jaxllm.models.families.family import FULL, Family, Modules, Stacked, Values

HEADS = ("head_dim", "num_key_value_heads")
ROPE = {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}
DEFAULTS = gemma.DEFAULTS | {
    "num_hidden_layers": 30,
    "vocab_size": 262_144,
    "rope_parameters": ROPE,
}
MODULES: Modules = {
    **gemma.MODULES,
    "gain": "layer_scalar",
    "attention.q": "self_attn.q_proj",
    "attention.qk": {"self_attn.q_proj": (np.s_[:, :-1],), "self_attn.k_proj": (np.s_[:, -1],)},
    "mlp.dense.gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.dense.down": "mlp.down_proj",
    "mlp.dense_out_norm": "post_feedforward_layernorm_1",
    "mlp.routed_norm": "pre_feedforward_layernorm_2",
    "mlp.routed_out_norm": "post_feedforward_layernorm_2",
    "mlp.router": "router.proj.weight",
    "mlp.router_gain": "router.scale",
    "mlp.choice_gain": "router.per_expert_scale",
    "mlp.experts_gate_up": Stacked("experts.gate_up_proj", bare=True),
    "mlp.experts_down": Stacked("experts.down_proj", bare=True),
    "embedding.gate": "per_layer_input_gate",
    "embedding.out": "per_layer_projection",
    "embedding.norm": "post_per_layer_input_norm",
    "embeddings.table": "model.embed_tokens_per_layer.weight",
    "embeddings.projection.weight": "model.per_layer_model_projection.weight",
    "embeddings.norm.scale": "model.per_layer_projection_norm.weight",
}


def read(values: Values) -> dict[str, Any]:
    arguments.choice(
        "hidden_activation", values.get("hidden_activation") or gemma.GELU, [gemma.GELU]
    )
    windows = [*family.read_windows(values, lambda index: (index + 1) % 6 > 0)[:-1], False]
    shared = arguments.integer(
        "num_kv_shared_layers", values.get("num_kv_shared_layers", 0), least=0
    )
    embeds = values.get("hidden_size_per_layer_input") or 0
    if embeds and values.get("vocab_size_per_layer_input", 262_144) != values["vocab_size"]:
        raise ValueError("vocab_size_per_layer_input must be vocab_size")
    moe = None
    if values.get("enable_moe_block"):
        counts = {
            "num_experts": values["num_experts"],
            "experts_per_token": values["top_k_experts"],
        }
        moe = MoEConfig(**counts, intermediate_size=values["moe_intermediate_size"])
    sliding = family.read_sliding_layer(values, 10_000.0, partial_rotary_factor=1.0)

    def layer(index: int, windowed: bool) -> LayerSpec:
        shares = index >= len(windows) - shared
        alike = values.get("attention_k_eq_v") and not windowed
        wide = shares and values.get("use_double_wide_mlp")
        return dataclasses.replace(
            sliding if windowed else LayerSpec(),
            **_own_heads(values, index, windowed),
            intermediate_size=2 * values["intermediate_size"] if wide else None,
            attention=QueriesOnly if shares else KeysAsValues if alike else NormedValues,
            mlp=DenseAndExperts if moe else None,
            moe=bool(moe),
            shares_kv=shares,
            norms="both",
        )

    return family.read_biases(values) | {
        "layers": [layer(*each) for each in enumerate(windows)],
        "partial_rotary_factor": family.read_rope(values)["partial_rotary_factor"],
        "embedding_multiplier": arguments.integer("hidden_size", values["hidden_size"]) ** 0.5,
        **{name: values.get(name) for name in ("sliding_window", "final_logit_softcapping")},
        **{"activation": "gelu_tanh", "attention_multiplier": 1.0, "qk_norm": True},
        **{"moe": moe, "layer_embedding_size": embeds, "layer_gains": True},
    }


def _own_heads(values: Values, index: int, windowed: bool) -> dict[str, Any]:
    """From either of two spellings."""
    if (by_layer := values.get("per_layer_config")) is not None:
        own = next((dict(x) for key, x in by_layer.items() if int(key) == index), {})
        arguments.known("entry of per_layer_config", own, HEADS)
    else:
        count = values.get("attention_k_eq_v") and values.get("num_global_key_value_heads")
        head_dim = values.get("global_head_dim", 512)
        own = {} if windowed else {"head_dim": head_dim, "num_key_value_heads": count}
    return {name: size for name, size in own.items() if size and size != values[name]}


def write(config: Config) -> dict[str, Any]:
    specs, moe, rope = config.layer_specs, config.moe, family.write_rope_by_layer_type(config)
    rope[FULL]["partial_rotary_factor"] = config.partial_rotary_factor
    full = config.of_layer(specs[-1])
    return family.write_windows(config) | {
        "global_head_dim": full.head_dim,
        "num_global_key_value_heads": full.num_key_value_heads,
        **{"rope_parameters": rope, "rope_scaling": None, "hidden_activation": gemma.GELU},
        "attention_bias": config.out_bias,
        "attention_k_eq_v": any(spec.attention is KeysAsValues for spec in specs),
        "num_kv_shared_layers": sum(spec.shares_kv for spec in specs),
        "use_double_wide_mlp": any(spec.intermediate_size for spec in specs),
        "final_logit_softcapping": config.final_logit_softcapping,
        "hidden_size_per_layer_input": config.layer_embedding_size,
        "vocab_size_per_layer_input": config.vocab_size,
        "enable_moe_block": bool(moe),
        "num_experts": moe and moe.num_experts,
        "top_k_experts": moe and moe.experts_per_token,
        "moe_intermediate_size": moe and moe.intermediate_size,
    }


GEMMA4 = Family(
    model_type="gemma4_text",
    architecture="Gemma4ForCausalLM",
    defaults=DEFAULTS
    | {
        "sliding_window": 512,
        "max_position_embeddings": 131_072,
        "hidden_size_per_layer_input": 256,
    },
    read=read,
    write=write,
    modules=MODULES,
    activations=(gemma.GELU, "gelu"),
    multimodal=("gemma4", "Gemma4ForConditionalGeneration"),
)

GEMMA4_UNIFIED = dataclasses.replace(
    GEMMA4,
    model_type="gemma4_unified_text",
    architecture="Gemma4UnifiedForCausalLM",
    defaults=DEFAULTS | {"sliding_window": 1024, "max_position_embeddings": 262_144},
    read=lambda values: read(
        family.fixed(values, hidden_size_per_layer_input=0, enable_moe_block=False)
    ),
    multimodal=("gemma4_unified", "Gemma4UnifiedForConditionalGeneration"),
)
