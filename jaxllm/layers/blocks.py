"""The two blocks of a layer, attention and the MLP.

Matrices are `[outputs, inputs]`, as in Hugging Face checkpoints. The fused ones are laid out so
that a shard of the heads, or of the MLP's width, is a plain slice of one axis.
"""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxllm.config.model import Config
from jaxllm.layers.execution import ExecutionConfig
from jaxllm.layers.linear import Linear
from pallas_kernels.gemm import Norm
from pallas_kernels.invariance import by_row, row_sum

type Hidden = Float[Array, "*tokens hidden"]
type Heads = Float[Array, "*tokens kv_heads group+2 d"]  # each KV head's queries, key and value


class Block(nn.Module):
    """Computes `residual + f(norm(x))`, where `norm` and `residual` may be None.

    It hands those to its first and its last linear layer, since one kernel may do a matmul along
    with them. On a mesh, `config` has one device's share of the heads and of `intermediate_size`.
    """

    config: Config
    execution: ExecutionConfig

    def linear(
        self, name: str, *features: int, bias: bool = False, row_parallel: bool = False
    ) -> Linear:
        """`row_parallel` is for inputs of which each device has a share: their sums are added."""
        return Linear(features, bias, self.execution, row_parallel, name=name)

    def norm(self, name: str, *shape: int) -> Norm:
        return RMSNorm(self.config, shape, name=name)()


class RMSNorm(nn.Module):
    config: Config
    shape: tuple[int, ...]

    @nn.compact
    def __call__(self) -> Norm:
        scale = self.param("scale", nn.initializers.ones, self.shape)
        return Norm(scale, self.config.rms_norm_eps, self.config.rms_norm_offset)


class Attention(Block):
    @nn.compact
    def __call__(
        self,
        x: Hidden,
        norm: Norm | None,
        residual: Hidden | None,
        attend: Callable[..., Float[Array, "*tokens q_heads d"]],
    ) -> Hidden:
        """`attend` applies the `norms`, RoPE and the config's settings for the scores."""
        config, qkv, gates = self.config, self.heads(x, norm), None
        if config.attention_gate:  # each query has its gate after it
            gates = by_row(jax.nn.sigmoid, qkv[..., 1:-2:2, :])
            qkv = jnp.concatenate([qkv[..., :-2:2, :], qkv[..., -2:, :]], axis=-2)
        norms = self.head_norms() if config.qk_norm and not config.qk_norm_across_heads else None
        if config.qk_norm and config.qk_norm_across_heads:
            q, k, v = jnp.split(qkv, [self.group, self.group + 1], axis=-2)
            q, k = self._across_heads("q_norm", q), self._across_heads("k_norm", k)
            qkv = jnp.concatenate([q, k, v], axis=-2)
        attended = attend(qkv, norms=norms).reshape(*x.shape[:-1], -1)
        out = self.linear("out", config.hidden_size, bias=config.out_bias, row_parallel=True)
        if gates is not None:
            attended *= gates.reshape(attended.shape)
        return out(attended, residual=residual)

    @property
    def group(self) -> int:
        return self.config.num_attention_heads // self.config.num_key_value_heads

    def heads(self, x: Hidden, norm: Norm | None) -> Heads:
        return self.project("qkv", self.group * (1 + self.config.attention_gate) + 2, x, norm)

    def head_norms(self) -> tuple[Norm, ...]:
        return self.norm("q_norm", self.config.head_dim), self.norm("k_norm", self.config.head_dim)

    def project(self, name: str, rows: int, x: Hidden, norm: Norm | None) -> Heads:
        """To so many rows for each KV head."""
        shape = self.config.num_key_value_heads, rows, self.config.head_dim
        found = self.linear(name, *shape, bias=self.config.qkv_bias)(x, norm)
        return found.reshape(*x.shape[:-1], *shape)

    def _across_heads(
        self, name: str, x: Float[Array, "*tokens kv_heads n d"]
    ) -> Float[Array, "*tokens kv_heads n d"]:
        norm, parallel = self.norm(name, *x.shape[-3:]), self.execution.parallel

        def normed(x: Array, gain: Array) -> Array:
            wide = x.astype(jnp.float32)
            squares = parallel.all_reduce(row_sum(wide * wide)) / (gain.size * parallel.num_shards)
            return (wide * lax.rsqrt(squares + norm.epsilon) * gain).astype(x.dtype)

        rows = x.reshape(*x.shape[:-3], -1)
        return by_row(normed, rows, shared=(norm.gain.ravel(),)).reshape(x.shape)


class MLP(Block):
    @nn.compact
    def __call__(self, x: Hidden, norm: Norm | None, residual: Hidden | None) -> Hidden:
        config = self.config
        gate_up = self.linear("gate_up", 2, config.intermediate_size, bias=config.mlp_bias)
        down = self.linear("down", config.hidden_size, bias=config.mlp_bias, row_parallel=True)
        return down(gate_up(x, norm, gate=config.activation), residual=residual)
