"""Gemma 4's blocks: three forms of attention, and experts beside a dense MLP."""

import flax.linen as nn
import jax.numpy as jnp

from jaxllm.layers.blocks import MLP, Attention, Heads, Hidden
from jaxllm.layers.moe import MoE
from pallas_kernels.gemm import Norm


class NormedValues(Attention):
    """The values get an RMS norm without weights."""

    def heads(self, x: Hidden, norm: Norm | None) -> Heads:
        """It norms all rows and selects the values, since XLA fuses that into one kernel."""
        qkv = super().heads(x, norm)
        is_value = jnp.arange(qkv.shape[-2])[:, None] == qkv.shape[-2] - 1
        return jnp.where(is_value, self._normed(qkv), qkv)

    def _normed(self, v: Heads) -> Heads:
        return Norm(jnp.ones(v.shape[-1], v.dtype), self.config.rms_norm_eps)(v)


class KeysAsValues(NormedValues):
    """A value is its key before that gets its own norm and RoPE."""

    def heads(self, x: Hidden, norm: Norm | None) -> Heads:
        qk = self.project("qk", self.group + 1, x, norm)
        return jnp.concatenate([qk, self._normed(qk[..., -1:, :])], axis=-2)


class QueriesOnly(Attention):
    """For a layer that shares an earlier one's keys and values. Zeros stand for its own."""

    def heads(self, x: Hidden, norm: Norm | None) -> Heads:
        q = self.project("q", self.group, x, norm)
        return jnp.pad(q, [(0, 0)] * (q.ndim - 2) + [(0, 2), (0, 0)])

    def head_norms(self) -> tuple[Norm, Norm]:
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
