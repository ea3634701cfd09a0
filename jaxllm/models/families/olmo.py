"""OLMo 2: norms after the blocks, and a QK norm across the heads. OLMo 3 adds windows."""

from typing import Any

from jaxllm.config.layer_spec import LayerSpec
from jaxllm.config.model import Config
from jaxllm.models.families import family
from jaxllm.models.families.family import Family, Values

DEFAULTS = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}
FULL = LayerSpec(norms="after")


def read_2(values: Values) -> dict[str, Any]:
    norms = {"layers": [FULL], "qk_norm": True, "qk_norm_across_heads": True}
    return family.read_biases(values) | norms


def read_3(values: Values) -> dict[str, Any]:
    sliding = family.read_sliding_layer(values, values["rope_theta"], norms="after")
    windows = family.read_windows(values, lambda index: (index + 1) % 4 > 0)
    layers = [sliding if windowed else FULL for windowed in windows]
    return read_2(values) | {"layers": layers, "sliding_window": values["sliding_window"]}


def write_3(config: Config) -> dict[str, Any]:
    rope = {"rope_parameters": family.write_rope_by_layer_type(config)}
    return OLMO2.write(config) | family.write_windows(config) | rope


OLMO2 = Family(
    model_type="olmo2",
    architecture="Olmo2ForCausalLM",
    defaults=DEFAULTS,
    read=read_2,
    write=lambda config: {"attention_bias": config.out_bias},
)

OLMO3 = Family(
    model_type="olmo3",
    architecture="Olmo3ForCausalLM",
    defaults=DEFAULTS | {"rope_theta": 500_000.0, "sliding_window": 4096},
    read=read_3,
    write=write_3,
)
