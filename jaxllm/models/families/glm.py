"""GLM-4 MoE: DeepSeek-V3's experts, with ordinary attention and RoPE on part of a head."""

from typing import Any

from jaxllm.config.layer_spec import LayerSpec
from jaxllm.config.model import Config
from jaxllm.models.families import deepseek
from jaxllm.models.families.family import Family, Values, read_rope


def read(values: Values) -> dict[str, Any]:
    moe, sparse = deepseek.read_experts(values, True, **deepseek.routing_3(values))
    return {
        "moe": moe,
        "layers": [LayerSpec(moe=has_experts) for has_experts in sparse],
        "qkv_bias": values.get("attention_bias") or False,
        "qk_norm": values.get("use_qk_norm") or False,
        "partial_rotary_factor": read_rope(values)["partial_rotary_factor"],
    }


def write(config: Config) -> dict[str, Any]:
    return deepseek.write_experts(config) | {
        "attention_bias": config.qkv_bias,
        "use_qk_norm": config.qk_norm,
        "partial_rotary_factor": config.partial_rotary_factor,
        "num_nextn_predict_layers": 0,
    }


GLM4_MOE = Family(
    model_type="glm4_moe",
    architecture="Glm4MoeForCausalLM",
    defaults={
        **{"num_key_value_heads": 8, "max_position_embeddings": 131_072, "rms_norm_eps": 1e-5},
        **{"partial_rotary_factor": 0.5, "first_k_dense_replace": 1, "moe_intermediate_size": 1408},
        **{"n_routed_experts": 128, "n_shared_experts": 1, "num_experts_per_tok": 8},
        **{"routed_scaling_factor": 1.0, "n_group": 1, "topk_group": 1, "norm_topk_prob": True},
    },
    read=read,
    write=write,
    modules=deepseek.MODULES,
)
