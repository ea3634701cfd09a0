"""Gemma 2 and 3: norms on both sides of each block, a GELU gate, and windows in most layers.

Gemma 2 caps its attention scores. Gemma 3 has a QK norm instead, and another RoPE under a window.
"""

from typing import Any

from jaxllm import arguments
from jaxllm.config.layer_spec import LayerSpec
from jaxllm.config.model import Config
from jaxllm.models.families import family
from jaxllm.models.families.family import Family, Values

GELU = "gelu_pytorch_tanh"
CAPS = ("attn_logit_softcapping", "final_logit_softcapping")
MODULES = {"mlp_norm": "pre_feedforward_layernorm"}
DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def read(values: Values, period: int, sliding: LayerSpec) -> dict[str, Any]:
    """By default, every `period`-th layer has no window."""
    arguments.choice("hidden_activation", values.get("hidden_activation") or GELU, [GELU])
    windows = family.read_windows(values, lambda index: (index + 1) % period > 0)
    scalar = arguments.number("query_pre_attn_scalar", values["query_pre_attn_scalar"])
    return {
        **family.read_biases(values),
        **{name: values.get(name) for name in CAPS},
        "layers": [sliding if windowed else LayerSpec(norms="both") for windowed in windows],
        "sliding_window": values["sliding_window"],
        "activation": "gelu_tanh",
        "rms_norm_offset": 1.0,
        "attention_multiplier": scalar**-0.5,
        "embedding_multiplier": arguments.integer("hidden_size", values["hidden_size"]) ** 0.5,
    }


def write(config: Config) -> dict[str, Any]:
    return {
        **family.write_windows(config),
        **{name: getattr(config, name) for name in CAPS},
        "hidden_activation": GELU,
        "attention_bias": config.out_bias,
        "query_pre_attn_scalar": round(config.head_dim / config.query_factor**2),
    }


def read_3(values: Values) -> dict[str, Any]:
    if values.get("attn_logit_softcapping") is not None:
        raise ValueError("attn_logit_softcapping must be null: transformers' Gemma 3 ignores it")
    period = arguments.integer("sliding_window_pattern", values.get("sliding_window_pattern", 6))
    theta = values.get("rope_local_base_freq", 10_000.0)
    sliding = family.read_sliding_layer(values, theta, norms="both")
    return read(values, period, sliding) | {"qk_norm": True}


def write_3(config: Config) -> dict[str, Any]:
    rope = family.write_rope_by_layer_type(config)
    theta = rope[family.SLIDING]["rope_theta"]
    return write(config) | {"rope_parameters": rope, "rope_local_base_freq": theta}


GEMMA2 = Family(
    model_type="gemma2",
    architecture="Gemma2ForCausalLM",
    defaults=DEFAULTS
    | {"vocab_size": 256_000, "max_position_embeddings": 8192}
    | {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    read=lambda values: read(values, 2, LayerSpec(windowed=True, norms="both")),
    write=write,
    modules=MODULES,
    activations=(GELU, "gelu"),  # transformers reads hidden_activation alone
)

GEMMA3 = Family(
    model_type="gemma3_text",
    architecture="Gemma3ForCausalLM",
    defaults=DEFAULTS
    | {"vocab_size": 262_208, "max_position_embeddings": 131_072, "rope_theta": 1_000_000.0},
    read=read_3,
    write=write_3,
    modules=MODULES,
    activations=(GELU, "gelu"),
    multimodal=("gemma3", "Gemma3ForConditionalGeneration"),
)
