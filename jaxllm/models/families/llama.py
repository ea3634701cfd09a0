"""Llama. Mistral adds a sliding window in every layer, and Mixtral experts.

Ministral 3 scales a query by the logarithm of its position.
"""

from typing import Any

from jaxllm.config.model import Config
from jaxllm.config.rope_scaling import ORIGINAL
from jaxllm.models.families.family import (
    Family,
    Values,
    read_biases,
    read_experts,
    write_experts,
)

BETA = "llama_4_scaling_beta"
YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, ORIGINAL: 16_384, BETA: 0.1}
YARN |= {"mscale": 1.0, "mscale_all_dim": 1.0}
WITH_VISION = "mistral3", "Mistral3ForConditionalGeneration"


def read_ministral(values: Values) -> dict[str, Any]:
    for name in (BETA, "max_position_embeddings"):  # its RoPE settings have these too
        values.get(name)
    rope = values.get("rope_scaling") or values["rope_parameters"]
    return MISTRAL.read(values) | {"query_scaling": (rope[BETA], rope[ORIGINAL])}


def write_ministral(config: Config) -> dict[str, Any]:
    if config.query_scaling is None:
        raise ValueError("it scales no query")
    rope = config.rope.as_dict() | dict(zip((BETA, ORIGINAL), config.query_scaling, strict=True))
    own = {"rope_scaling": None, "rope_parameters": rope | {"rope_theta": config.rope_theta}}
    return MISTRAL.write(config) | own


LLAMA = Family(
    model_type="llama",
    architecture="LlamaForCausalLM",
    defaults={"max_position_embeddings": 2048},
    read=lambda values: read_biases(values) | {"mlp_bias": values.get("mlp_bias") or False},
    write=lambda config: {"attention_bias": config.out_bias, "mlp_bias": config.mlp_bias},
)

MISTRAL = Family(
    model_type="mistral",
    architecture="MistralForCausalLM",
    defaults={"num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096},
    read=lambda values: {"sliding_window": values["sliding_window"]},
    write=lambda config: {"sliding_window": config.sliding_window},
    multimodal=WITH_VISION,
)

MINISTRAL3 = Family(
    model_type="ministral3",
    architecture="Ministral3ForCausalLM",
    defaults={"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 262_144}
    | {"rms_norm_eps": 1e-5, "sliding_window": None, "rope_parameters": YARN},
    read=read_ministral,
    write=write_ministral,
    multimodal=WITH_VISION,
)

MIXTRAL = Family(
    model_type="mixtral",
    architecture="MixtralForCausalLM",
    defaults={**MISTRAL.defaults, "sliding_window": None, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
    | {"num_local_experts": 8, "num_experts_per_tok": 2},
    read=lambda values: MISTRAL.read(values) | {"moe": read_experts(values)},
    write=lambda config: MISTRAL.write(config) | write_experts(config),
    modules={
        "mlp.router": "block_sparse_moe.gate.weight",
        "mlp.experts_gate_up": ("block_sparse_moe.experts.{}.w1", "block_sparse_moe.experts.{}.w3"),
        "mlp.experts_down": "block_sparse_moe.experts.{}.w2",
    },
)
