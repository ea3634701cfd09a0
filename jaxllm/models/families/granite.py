"""Granite: a Llama with four multipliers, and with or without experts."""

from typing import Any

from jaxllm.config.model import Config
from jaxllm.models.families.family import Family, Stacked, read_experts, write_experts
from jaxllm.models.families.llama import LLAMA

FACTORS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")


def write(config: Config) -> dict[str, Any]:
    values = LLAMA.write(config) | {name: getattr(config, name) for name in FACTORS}
    return values | {"attention_multiplier": config.attention_multiplier or config.head_dim**-0.5}


GRANITE = Family(
    model_type="granite",
    architecture="GraniteForCausalLM",
    defaults={"max_position_embeddings": 2048, **dict.fromkeys(FACTORS, 1.0)},
    read=lambda values: LLAMA.read(values) | {name: values[name] for name in FACTORS},
    write=write,
)

GRANITE_MOE = Family(
    model_type="granitemoe",
    architecture="GraniteMoeForCausalLM",
    defaults={**GRANITE.defaults, "num_local_experts": 8, "num_experts_per_tok": 2},
    read=lambda values: GRANITE.read(values) | {"moe": read_experts(values)},
    write=lambda config: write(config) | write_experts(config),
    modules={
        "mlp.router": "block_sparse_moe.router.layer.weight",
        "mlp.experts_gate_up": Stacked("block_sparse_moe.input_linear"),
        "mlp.experts_down": Stacked("block_sparse_moe.output_linear"),
    },
)
