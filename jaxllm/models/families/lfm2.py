"""LFM2: a gated short convolution in place of attention in most layers."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp

from jaxllm import arguments
from jaxllm.config.layer_spec import LayerSpec
from jaxllm.config.model import Config
from jaxllm.layers.blocks import Block, Hidden
from jaxllm.layers.linear import normal
from jaxllm.layers.recurrence import Recurrence
from jaxllm.models.families import family
from jaxllm.models.families.family import FULL, Family, Values
from pallas_kernels.gemm import Norm

CONV = "conv"


class ShortConv(Block):
    @nn.compact
    def __call__(
        self, x: Hidden, norm: Norm | None, residual: Hidden | None, recur: Recurrence
    ) -> Hidden:
        config = self.config
        width = config.hidden_size // config.num_shards
        before, after, y = jnp.split(self.linear("state_in", 3, width)(x, norm), 3, axis=-1)
        kernel = self.param("conv_kernel", normal, (width, 1, config.extra["conv_size"]))
        y = after * recur.convolve(before * y, kernel[:, 0].T)
        return self.linear("state_out", config.hidden_size, row_parallel=True)(y, residual=residual)


def read(values: Values) -> dict[str, Any]:
    arguments.choice("conv_bias", values.get("conv_bias") or False, [False])
    full = values.get("full_attn_idxs")
    kinds = family.read_layer_types(
        values, CONV, lambda index: full is not None and index not in full
    )
    conv = LayerSpec(recurrent=True, attention=ShortConv)
    return {
        "layers": [conv if is_conv else LayerSpec() for is_conv in kinds],
        "extra": {"conv_size": arguments.integer("conv_L_cache", values["conv_L_cache"], least=2)},
        "intermediate_size": _mlp_width(values),
        "tie_word_embeddings": values.get("tie_embedding", values["tie_word_embeddings"]),
        "rms_norm_eps": values["norm_eps"],
        "qk_norm": True,
    }


def _mlp_width(values: Values) -> int:
    width = arguments.integer(
        "intermediate_size", values.get("block_ff_dim", values["intermediate_size"])
    )
    if not values["block_auto_adjust_ff_dim"]:
        return width
    if (factor := values["block_ffn_dim_multiplier"]) is None:
        return 2 * width // 3
    width = int(arguments.number("block_ffn_dim_multiplier", factor) * (2 * width // 3))
    return width + -width % arguments.integer("block_multiple_of", values["block_multiple_of"])


def write(config: Config) -> dict[str, Any]:
    return {
        "layer_types": [CONV if spec.recurrent else FULL for spec in config.layer_specs],
        "conv_L_cache": config.extra.get("conv_size", 3),
        "norm_eps": config.rms_norm_eps,
        "block_auto_adjust_ff_dim": False,
    }


LFM2 = Family(
    model_type="lfm2",
    architecture="Lfm2ForCausalLM",
    defaults={
        **{"num_key_value_heads": 8, "max_position_embeddings": 128_000, "rope_theta": 1e6},
        **{"norm_eps": 1e-5, "tie_word_embeddings": True, "conv_L_cache": 3},
        **{"intermediate_size": 12_288, "block_auto_adjust_ff_dim": True},
        **{"block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256},
    },
    read=read,
    write=write,
    modules={
        "norm.scale": "model.embedding_norm.weight",
        "attention_norm": "operator_norm",
        "attention.q_norm": "self_attn.q_layernorm",
        "attention.k_norm": "self_attn.k_layernorm",
        "attention.out": "self_attn.out_proj",
        "attention.state_in": "conv.in_proj",
        "attention.conv_kernel": "conv.conv",
        "attention.state_out": "conv.out_proj",
        "mlp_norm": "ffn_norm",
        "mlp.gate_up": ("feed_forward.w1", "feed_forward.w3"),
        "mlp.down": "feed_forward.w2",
    },
    multimodal=("lfm2_vl", "Lfm2VlForConditionalGeneration"),
)
