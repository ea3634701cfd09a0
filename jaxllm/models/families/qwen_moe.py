"""Qwen3-MoE: Qwen3 with experts in some or all of its layers."""

from typing import Any

from jaxllm import arguments
from jaxllm.config.layer_spec import LayerSpec
from jaxllm.config.model import Config
from jaxllm.models.families.family import Family, Values, read_biases, read_experts, write_experts


def read(values: Values) -> dict[str, Any]:
    count = arguments.integer("num_hidden_layers", values["num_hidden_layers"])
    period = arguments.integer("decoder_sparse_step", values.get("decoder_sparse_step", 1))
    dense = values.get("mlp_only_layers") or ()
    window = values["sliding_window"] if values.get("use_sliding_window") else None
    sparse = ((index + 1) % period == 0 and index not in dense for index in range(count))
    own = {
        "intermediate_size": values["moe_intermediate_size"],
        "renormalize": values["norm_topk_prob"],
    }
    return read_biases(values) | {
        "layers": [LayerSpec(windowed=window is not None, moe=moe) for moe in sparse],
        "moe": read_experts({"num_local_experts": values["num_experts"], **values}, **own),
        "sliding_window": window,
        "qk_norm": True,
    }


def write(config: Config) -> dict[str, Any]:
    values, moe = write_experts(config), config.moe
    return {
        "num_experts": values.pop("num_local_experts"),
        "moe_intermediate_size": moe and moe.intermediate_size,
        "norm_topk_prob": moe and moe.renormalize,
        "mlp_only_layers": [index for index, spec in enumerate(config.layer_specs) if not spec.moe],
        "use_sliding_window": bool(config.sliding_window),
        "sliding_window": config.sliding_window,
        "attention_bias": config.out_bias,
        **values,
    }


QWEN3_MOE = Family(
    model_type="qwen3_moe",
    architecture="Qwen3MoeForCausalLM",
    defaults={
        **{"num_key_value_heads": 4, "max_position_embeddings": 32_768, "sliding_window": 4096},
        **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
        "norm_topk_prob": False,
    },
    read=read,
    write=write,
)
