"""Qwen2 has a QKV bias, and Qwen3 a QK norm. Both may have a window in their later layers."""

from typing import Any

from jaxllm import arguments
from jaxllm.config.layer_spec import LayerSpec
from jaxllm.config.model import Config
from jaxllm.models.families.family import Family, Values, read_biases, read_windows, write_windows

DEFAULTS = {"num_key_value_heads": 32, "max_position_embeddings": 32_768, "sliding_window": 4096}


def read(values: Values) -> dict[str, Any]:
    if not (values.get("use_sliding_window") and values["sliding_window"]):
        return {}
    first = arguments.integer("max_window_layers", values.get("max_window_layers", 28), least=0)
    layers = [LayerSpec(windowed=w) for w in read_windows(values, lambda index: index >= first)]
    return {"sliding_window": values["sliding_window"], "layers": layers}


def write(config: Config) -> dict[str, Any]:
    first = min(config.windowed_layers, default=0)
    uses = {"use_sliding_window": bool(config.sliding_window), "max_window_layers": first}
    return write_windows(config) | uses


QWEN2 = Family(
    model_type="qwen2",
    architecture="Qwen2ForCausalLM",
    defaults=DEFAULTS,
    read=lambda values: read(values) | {"qkv_bias": True},
    write=write,
)

QWEN3 = Family(
    model_type="qwen3",
    architecture="Qwen3ForCausalLM",
    defaults=DEFAULTS | {"head_dim": 128},
    read=lambda values: read(values) | read_biases(values) | {"qk_norm": True},
    write=lambda config: write(config) | {"attention_bias": config.out_bias},
)
