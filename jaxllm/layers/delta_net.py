"""The gated delta net, which takes the place of attention in most layers of Qwen3.5."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from jaxllm.layers.blocks import Block, Hidden
from jaxllm.layers.linear import normal
from jaxllm.layers.recurrence import Recurrence
from pallas_kernels.gemm import Norm


class GatedDeltaNet(Block):
    """Each key head's rows are its query, its key, its value heads' values, and their gates."""

    @nn.compact
    def __call__(
        self, x: Hidden, norm: Norm | None, residual: Hidden | None, recur: Recurrence
    ) -> Hidden:
        net, tokens = self.config.delta_net, x.shape[:-1]
        assert net is not None
        heads, d, group = net.num_key_heads, net.key_head_dim, net.group
        mixed = 2 * d + group * net.value_head_dim
        by_value_head = *tokens, net.num_value_heads, -1

        qkvz = self.linear("qkvz", heads, mixed + group * net.value_head_dim)(x, norm)
        qkv, z = jnp.split(qkvz.reshape(*tokens, heads, -1), [mixed], axis=-1)
        kernel = self.param("conv_kernel", normal, (heads, mixed, 1, net.conv_size))
        qkv = recur.convolve(qkv.reshape(*tokens, -1), kernel.reshape(heads * mixed, -1).T)
        q, k, v = jnp.split(jax.nn.silu(qkv).reshape(*tokens, heads, -1), [d, 2 * d], axis=-1)

        gates = self.linear("ba", heads, 2 * group)(x, norm).astype(jnp.float32)
        b, a = (y.reshape(*tokens, -1) for y in jnp.split(gates.reshape(*tokens, heads, -1), 2, -1))
        rate = jnp.exp(self.param("a_log", normal, a.shape[-1:]).astype(jnp.float32))
        time = jax.nn.softplus(a + self.param("dt_bias", nn.initializers.zeros, a.shape[-1:]))
        y = recur.delta_rule(q, k, v.reshape(by_value_head), -rate * time, jax.nn.sigmoid(b))

        gain = self.param("gain", nn.initializers.ones, y.shape[-1:])
        # In this shape, XLA fuses the norm and the gate into one kernel.
        y, z = (x.reshape(*tokens, heads, group, -1) for x in (y, z))
        y = Norm(gain, self.config.rms_norm_eps)(y) * jax.nn.silu(z)
        out = self.linear("state_out", self.config.hidden_size, row_parallel=True)
        return out(y.reshape(*tokens, -1), residual=residual)
