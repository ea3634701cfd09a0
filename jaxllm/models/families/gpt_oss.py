"""gpt-oss: experts with a clamped gate, attention sinks, and a window in every other layer."""

from typing import Any

from jaxllm import arguments
from jaxllm.config.layer_spec import LayerSpec
from jaxllm.config.model import Config
from jaxllm.models.families import family
from jaxllm.models.families.family import Family, Stacked, Values

YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, family.ORIGINAL: 4096}


def read(values: Values) -> dict[str, Any]:
    arguments.choice("swiglu_alpha", values.get("swiglu_alpha", 1.702), [1.702])
    windows = family.read_windows(values, lambda index: index % 2 == 0)
    scaled = values.get("rope_scaling") or values.get("rope_parameters")
    return {
        **family.read_biases(values),
        **({} if scaled else {"rope_scaling": YARN}),
        "moe": family.read_experts(values, bias=True, swiglu_limit=values["swiglu_limit"]),
        "layers": [LayerSpec(windowed=windowed, moe=True) for windowed in windows],
        "sliding_window": values["sliding_window"],
        "attention_sinks": True,
    }


def write(config: Config) -> dict[str, Any]:
    own = {"attention_bias": config.out_bias, "rope_scaling": config.rope.as_dict()}
    limit = {"swiglu_limit": config.moe and config.moe.swiglu_limit}
    return family.write_experts(config) | family.write_windows(config) | own | limit


GPT_OSS = Family(
    model_type="gpt_oss",
    architecture="GptOssForCausalLM",
    defaults={
        **{"head_dim": 64, "num_key_value_heads": 8, "max_position_embeddings": 131_072},
        **{"num_local_experts": 128, "num_experts_per_tok": 4, "swiglu_limit": 7.0},
        **{"sliding_window": 128, "attention_bias": True},
        **{"rms_norm_eps": 1e-5, "rope_theta": 150_000.0},
    },
    read=read,
    write=write,
    modules={
        "attention.sinks": "self_attn.sinks",
        "mlp.router": "mlp.router.weight",
        "mlp.router_bias": "mlp.router.bias",
        "mlp.experts_gate_up": Stacked("mlp.experts.gate_up_proj", like_gpt_oss=True, bare=True),
        "mlp.experts_down": Stacked("mlp.experts.down_proj", like_gpt_oss=True, bare=True),
    },
)
