"""Gemma 4's blocks: three forms of attention, and experts beside a dense MLP."""

import flax.linen as nn
import jax.numpy as jnp

from jaxllm.layers.blocks import MLP, Attention, Heads, Hidden
from jaxllm.layers.moe import MoE
from pallas_kernels.gemm import Norm


class NormedValues(Attention):
    """Beside the norms of the queries and the keys, the values get one without weights."""

    def __post_init__(self) -> None:
        if not self.config.qk_norm or self.config.qk_norm_across_heads:
            raise ValueError("Gemma 4's attention needs qk_norm, and not qk_norm_across_heads")
        super().__post_init__()

    def head_norms(self) -> tuple[Norm, ...]:
        of_queries, of_keys = super().head_norms()
        return of_queries, of_keys, Norm(jnp.ones_like(of_keys.scale), of_keys.epsilon)


class KeysAsValues(NormedValues):
    """A value is its key before that gets the keys' norm and RoPE."""

    def heads(self, x: Hidden, norm: Norm | None) -> Heads:
        qk = self.project("qk", self.group + 1, x, norm)
        return qk[..., jnp.minimum(jnp.arange(self.group + 2), self.group), :]  # XLA joins slowly


class QueriesOnly(Attention):
    """For a layer that shares an earlier one's keys and values. Zeros stand for its own."""

    def heads(self, x: Hidden, norm: Norm | None) -> Heads:
        q = self.project("q", self.group, x, norm)
        return jnp.pad(q, [(0, 0)] * (q.ndim - 2) + [(0, 2), (0, 0)])

    def head_norms(self) -> tuple[Norm, ...]:
        return (self.norm("q_norm", self.config.head_dim),) * 2


class DenseAndExperts(MoE):
    """Each of the two has its own norms, and so has the router."""

    @nn.compact
    def __call__(self, x: Hidden, norm: Norm | None, residual: Hidden | None) -> Hidden:
        config, hidden = self.config, self.config.hidden_size
        assert config.moe is not None and residual is None
        dense = self.norm("dense_out_norm", hidden)(
            MLP(config, self.execution, name="dense")(x, norm, None)
        )
        gain = self.param("router_gain", nn.initializers.ones, (hidden,))
        weights, chosen = self.route(Norm(gain, config.rms_norm_eps)(x) * hidden**-0.5)
        count = config.moe.num_experts * config.num_shards
        weights *= self.param("choice_gain", nn.initializers.ones, (count,))[chosen]
        routed = self.experts(self.norm("routed_norm", hidden)(x), weights, chosen)
        return dense + self.norm("routed_out_norm", hidden)(routed)
