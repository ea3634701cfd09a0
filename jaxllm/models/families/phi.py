"""Phi-3, 3.5 and 4: the checkpoint's matrices are fused, and RoPE may rotate part of a head."""

from typing import Any

from jaxllm import arguments
from jaxllm.config.model import Config
from jaxllm.config.rope_scaling import ORIGINAL
from jaxllm.models.families.family import Family, Values, read_rope


def read(values: Values) -> dict[str, Any]:
    fields, window = read_rope(values), values.get("sliding_window")
    rope = fields["rope_scaling"]
    if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # its earlier names
        rope["rope_type"] = "longrope"
    # The models of 128k tokens name a window that is longer than that.
    longest = arguments.integer("max_position_embeddings", values["max_position_embeddings"])
    if window is not None and arguments.integer("sliding_window", window) < longest:
        fields["sliding_window"] = window
    return fields


def write(config: Config) -> dict[str, Any]:
    return {
        "sliding_window": config.sliding_window,
        "partial_rotary_factor": config.partial_rotary_factor,
        ORIGINAL: config.rope.original_max_position_embeddings or 4096,
    }


PHI3 = Family(
    model_type="phi3",
    architecture="Phi3ForCausalLM",
    defaults={"max_position_embeddings": 4096, ORIGINAL: 4096, "rms_norm_eps": 1e-5},
    read=read,
    write=write,
    modules={"attention.qkv": "self_attn.qkv_proj", "mlp.gate_up": "mlp.gate_up_proj"},
    shipped_code="modeling_phi3",
)
