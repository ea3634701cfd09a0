"""DeepSeek-V2 and V3: latent attention, and after the first layers shared and routed experts."""

import dataclasses
from typing import Any

from jaxllm import arguments
from jaxllm.config.blocks import LatentConfig, MoEConfig
from jaxllm.config.layer_spec import LayerSpec
from jaxllm.config.model import Config
from jaxllm.models.families.family import Family, Modules, Values, read_biases

LATENT = [field.name for field in dataclasses.fields(LatentConfig)]
MODULES: Modules = {
    "attention.q": "self_attn.q_proj",
    "attention.q_down": "self_attn.q_a_proj",
    "attention.q_down_norm": "self_attn.q_a_layernorm",
    "attention.q_up": "self_attn.q_b_proj",
    "attention.kv_down": "self_attn.kv_a_proj_with_mqa",
    "attention.kv_down_norm": "self_attn.kv_a_layernorm",
    "attention.kv_up": "self_attn.kv_b_proj",
    "mlp.selection_bias": "mlp.gate.e_score_correction_bias",
    "mlp.shared.gate_up": ("mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj"),
    "mlp.shared.down": "mlp.shared_experts.down_proj",
}
DEFAULTS = {**vars(LatentConfig(q_lora_rank=1536)), "qk_rope_head_dim": 64}


def read_experts(values: Values, grouped: bool, **routing: Any) -> tuple[MoEConfig, list[bool]]:
    """With whether each layer has them."""
    arguments.choice("moe_layer_freq", values.get("moe_layer_freq", 1), [1])
    arguments.choice(
        "scoring_func", values.get("scoring_func", routing["scoring"]), [routing["scoring"]]
    )
    dense = arguments.integer("first_k_dense_replace", values["first_k_dense_replace"], least=0)
    count = arguments.integer("num_hidden_layers", values["num_hidden_layers"])
    width = arguments.integer("moe_intermediate_size", values["moe_intermediate_size"])
    moe = MoEConfig(
        num_experts=values["n_routed_experts"],
        experts_per_token=values["num_experts_per_tok"],
        intermediate_size=width,
        shared_intermediate_size=width * (values["n_shared_experts"] or 0),
        scale=values["routed_scaling_factor"],
        **(
            {"num_groups": values["n_group"], "top_groups": values["topk_group"]} if grouped else {}
        ),
        **routing,
    )
    return moe, [index >= dense for index in range(count)]


def read(values: Values, grouped: bool, **routing: Any) -> dict[str, Any]:
    moe, sparse = read_experts(values, grouped, **routing)
    return read_biases(values) | {
        "layers": [LayerSpec(latent=True, moe=has_experts) for has_experts in sparse],
        "latent": LatentConfig(**{name: values[name] for name in LATENT}),
        "head_dim": values["qk_rope_head_dim"],
        "moe": moe,
    }


def read_2(values: Values) -> dict[str, Any]:
    method = arguments.choice(
        "topk_method", values["topk_method"], ("greedy", "group_limited_greedy")
    )
    arguments.choice("norm_topk_prob", values.get("norm_topk_prob", False), [False])
    fields = read(values, method != "greedy", scoring="softmax", renormalize=False)
    return fields | {"mlp_bias": values.get("mlp_bias") or False}


def routing_3(values: Values) -> dict[str, Any]:
    return {"scoring": "sigmoid", "renormalize": values["norm_topk_prob"], "selection_bias": True}


def write(config: Config) -> dict[str, Any]:
    if config.latent is None:
        raise ValueError("it needs latent attention")
    own = {"qk_rope_head_dim": config.head_dim, "attention_bias": config.out_bias}
    return vars(config.latent) | own | write_experts(config)


def write_experts(config: Config) -> dict[str, Any]:
    if (moe := config.moe) is None:
        raise ValueError("it has no experts")
    return {
        "first_k_dense_replace": sum(not spec.moe for spec in config.layer_specs),
        "n_routed_experts": moe.num_experts,
        "num_experts_per_tok": moe.experts_per_token,
        "moe_intermediate_size": moe.intermediate_size,
        "n_shared_experts": moe.shared_intermediate_size // moe.intermediate_size,
        "routed_scaling_factor": moe.scale,
        "norm_topk_prob": moe.renormalize,
        "n_group": moe.num_groups,
        "topk_group": moe.top_groups,
    }


def write_2(config: Config) -> dict[str, Any]:
    values = write(config) | {"mlp_bias": config.mlp_bias}
    if not values.pop("rope_interleave"):
        raise ValueError("it pairs neighbouring channels in RoPE")
    return values | {"topk_method": "group_limited_greedy" if values["n_group"] > 1 else "greedy"}


def write_3(config: Config) -> dict[str, Any]:
    """transformers assumes these, but vLLM has to be told."""
    return write(config) | {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}


DEEPSEEK_V2 = Family(
    model_type="deepseek_v2",
    architecture="DeepseekV2ForCausalLM",
    defaults=DEFAULTS
    | {"first_k_dense_replace": 0, "n_routed_experts": 64, "n_shared_experts": 2}
    | {"routed_scaling_factor": 1.0, "topk_method": "greedy", "max_position_embeddings": 2048},
    read=read_2,
    write=write_2,
    modules=MODULES,
    shipped_code="modeling_deepseek",
)

DEEPSEEK_V3 = Family(
    model_type="deepseek_v3",
    architecture="DeepseekV3ForCausalLM",
    defaults=DEFAULTS
    | {"first_k_dense_replace": 3, "n_routed_experts": 256, "n_shared_experts": 1}
    | {"routed_scaling_factor": 2.5, "n_group": 8, "topk_group": 4, "norm_topk_prob": True}
    | {"num_experts_per_tok": 8, "moe_intermediate_size": 2048, "max_position_embeddings": 4096},
    read=lambda values: read(values, True, **routing_3(values)),
    write=write_3,
    modules=MODULES,
    shipped_code="modeling_deepseek",
)
