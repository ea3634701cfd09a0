"""The shapes of published models, for benchmarks with random weights."""

from typing import Any

from jaxllm.config.blocks import DeltaNetConfig, LatentConfig, MoEConfig
from jaxllm.config.layer_spec import LayerSpec


def _llama3(factor: float, **shape: Any) -> dict[str, Any]:
    scaling = {"factor": factor, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    common = {
        "vocab_size": 128_256,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131_072,
        "rope_theta": 500_000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "original_max_position_embeddings": 8192,
            **scaling,
        },
    }
    return common | shape


SHAPES = {
    "llama-3.1-8b": _llama3(8.0, hidden_size=4096, intermediate_size=14_336, num_hidden_layers=32),
    "llama-3.1-70b": _llama3(
        8.0,
        hidden_size=8192,
        intermediate_size=28_672,
        num_hidden_layers=80,
        num_attention_heads=64,
    ),
    "llama-3.2-1b": _llama3(
        32.0,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        tie_word_embeddings=True,
    ),
    "gemma-3-12b": {
        "model_type": "gemma3_text",
        "vocab_size": 262_208,
        "hidden_size": 3840,
        "intermediate_size": 15_360,
        "num_hidden_layers": 48,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 256,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-6,
        "rms_norm_offset": 1.0,
        "rope_theta": 1_000_000.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
        "tie_word_embeddings": True,
        "qk_norm": True,
        "activation": "gelu_tanh",
        "attention_multiplier": 256**-0.5,
        "embedding_multiplier": 3840**0.5,
        "sliding_window": 1024,
        "layers": [
            *[LayerSpec(windowed=True, rope_theta=10_000.0, norms="both")] * 5,
            LayerSpec(norms="both"),
        ],
    },
    "qwen3-1.7b": {
        "model_type": "qwen3",
        "vocab_size": 151_936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": 40_960,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1_000_000.0,
        "qk_norm": True,
        "tie_word_embeddings": True,
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe",
        "vocab_size": 151_936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 48,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "max_position_embeddings": 40_960,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1_000_000.0,
        "qk_norm": True,
        "moe": MoEConfig(num_experts=128, experts_per_token=8, intermediate_size=768),
    },
    "qwen3.5-9b": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_hidden_layers": 32,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 262_144,
        "rms_norm_eps": 1e-6,
        "rms_norm_offset": 1.0,
        "rope_theta": 10_000_000.0,
        "partial_rotary_factor": 0.25,
        "qk_norm": True,
        "attention_gate": True,
        "layers": [*[LayerSpec(recurrent=True)] * 3, LayerSpec()],
        "delta_net": DeltaNetConfig(),
    },
    "deepseek-v2-lite": {
        "model_type": "deepseek_v2",
        "vocab_size": 102_400,
        "hidden_size": 2048,
        "intermediate_size": 10_944,
        "num_hidden_layers": 27,
        "num_attention_heads": 16,
        "head_dim": 64,
        "max_position_embeddings": 163_840,
        "rms_norm_eps": 1e-6,
        "rope_scaling": {
            **{"rope_type": "yarn", "factor": 40, "original_max_position_embeddings": 4096},
            **{"mscale": 0.707, "mscale_all_dim": 0.707},
        },
        "layers": [LayerSpec(latent=True, moe=index > 0) for index in range(27)],
        "latent": LatentConfig(),
        "moe": MoEConfig(
            num_experts=64,
            experts_per_token=6,
            intermediate_size=1408,
            shared_intermediate_size=2816,
            renormalize=False,
        ),
    },
}
