"""The settings of the blocks that only some models have."""

import dataclasses
from typing import get_args

from jaxllm import arguments
from pallas_kernels.moe import Scoring


@dataclasses.dataclass(frozen=True, kw_only=True)
class MoEConfig:
    """A mixture of experts. The fields for routing are those of `pallas_kernels.route`.

    Attributes:
        intermediate_size: The width of each expert.
        shared_intermediate_size: That of an MLP that every token goes through too, or 0.
        shared_gate: Whether each token weighs that MLP by a sigmoid of its own.
        selection_bias: Whether the router has a bias that only the choice of experts sees.
        scale: Multiplies the experts' weights.
        bias: Whether the router and the experts have biases.
        swiglu_limit: Selects gpt-oss's gate, which clamps its inputs at this value.
    """

    num_experts: int
    experts_per_token: int
    intermediate_size: int
    shared_intermediate_size: int = 0
    shared_gate: bool = False
    scoring: Scoring = "softmax"
    renormalize: bool = True
    selection_bias: bool = False
    num_groups: int = 1
    top_groups: int = 1
    scale: float = 1.0
    bias: bool = False
    swiglu_limit: float | None = None

    def __post_init__(self) -> None:
        for name in ("num_experts", "intermediate_size", "num_groups"):
            arguments.integer(name, getattr(self, name))
        for name in ("renormalize", "selection_bias", "bias", "shared_gate"):
            arguments.flag(name, getattr(self, name))
        arguments.integer("shared_intermediate_size", self.shared_intermediate_size, least=0)
        arguments.integer("top_groups", self.top_groups, most=self.num_groups)
        arguments.integer("experts_per_token", self.experts_per_token)
        arguments.choice("scoring", self.scoring, get_args(Scoring))
        arguments.number("scale", self.scale)
        if self.swiglu_limit is not None:
            arguments.number("swiglu_limit", self.swiglu_limit)

    def share_in_use(self, tokens: float) -> float:
        """The share of the experts that this many tokens read, if they choose evenly."""
        return 1 - (1 - self.experts_per_token / self.num_experts) ** tokens


@dataclasses.dataclass(frozen=True, kw_only=True)
class LatentConfig:
    """DeepSeek's latent attention. The config's `head_dim` is the channels of a head that rotate.

    Attributes:
        kv_lora_rank: The size of the latent vector that a token's keys and values are made from.
        q_lora_rank: That of the queries' own, or None if they have none.
        qk_nope_head_dim: The channels of a query or a key that do not rotate.
        rope_interleave: Whether neighbouring channels are paired in RoPE.
    """

    kv_lora_rank: int = 512
    q_lora_rank: int | None = None
    qk_nope_head_dim: int = 128
    v_head_dim: int = 128
    rope_interleave: bool = True

    def __post_init__(self) -> None:
        for name in ("kv_lora_rank", "qk_nope_head_dim", "v_head_dim"):
            arguments.integer(name, getattr(self, name))
        if self.q_lora_rank is not None:
            arguments.integer("q_lora_rank", self.q_lora_rank)
        arguments.flag("rope_interleave", self.rope_interleave)

    def expanded_channels(self, head_dim: int) -> int:
        """Those of one head's key and value together, once they are made from the latent vector."""
        return self.qk_nope_head_dim + head_dim + self.v_head_dim


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeltaNetConfig:
    """The gated delta net of Qwen3.5. `conv_size` is the tokens that its convolution spans."""

    num_key_heads: int = 16
    num_value_heads: int = 32
    key_head_dim: int = 128
    value_head_dim: int = 128
    conv_size: int = 4

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            arguments.integer(name, value, least=1 + (name == "conv_size"))
        if self.num_value_heads % self.num_key_heads:
            raise ValueError(
                f"num_value_heads ({self.num_value_heads}) must be a multiple of num_key_heads "
                f"({self.num_key_heads})"
            )

    @property
    def group(self) -> int:
        """The value heads that share a key head."""
        return self.num_value_heads // self.num_key_heads
