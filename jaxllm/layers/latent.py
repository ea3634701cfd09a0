"""DeepSeek's latent attention. All heads make their keys and values from one row per token."""

import math
from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxllm.layers.blocks import Block, Hidden
from jaxllm.layers.linear import Matrix
from jaxllm.layers.rope import Rotation
from pallas_kernels import apply_rope
from pallas_kernels.attention import ScoreMod
from pallas_kernels.backends import Backend
from pallas_kernels.gemm import Norm

EPSILON = 1e-6  # of the latent vectors' norms, whatever the config's is


class LatentHeads(NamedTuple):
    """What the block hands to its `attend`, in place of a `FusedQKV`.

    A row is the latent vector and then the channels of the key that rotate, which all heads share.
    """

    q: Float[Array, "*tokens heads nope+rope"]
    rows: Float[Array, "*tokens rank+rope"]
    to_keys: Float[Array, "heads nope rank"]
    to_values: Float[Array, "heads value_d rank"]
    window_left: int = -1
    logits_soft_cap: float | None = None
    sinks: None = None
    score_mod: ScoreMod | None = None

    def rotated(self, rotate: Rotation, interleaved: bool) -> "LatentHeads":
        def tail(x: Array) -> Array:
            kept, turning = jnp.split(x, [x.shape[-1] - self._rope_dim], axis=-1)
            return jnp.concatenate(
                [kept, apply_rope(turning, *rotate, interleaved=interleaved)], -1
            )

        return self._replace(q=tail(self.q), rows=tail(self.rows[..., None, :])[..., 0, :])

    def apart(self, backend: Backend = "xla") -> tuple[Float[Array, "*tokens heads _"], ...]:
        return self.q, *self.expanded(self.rows)

    def expanded(
        self, rows: Float[Array, "*n rank+rope"]
    ) -> tuple[Float[Array, "*n heads _"], ...]:
        """Every head's keys and values."""
        latent, shared = jnp.split(rows, [self.to_keys.shape[2]], axis=-1)
        k, v = (jnp.einsum("...r,hdr->...hd", latent, m) for m in (self.to_keys, self.to_values))
        shared = jnp.broadcast_to(shared[..., None, :], (*k.shape[:-1], self._rope_dim))
        return jnp.concatenate([k, shared], axis=-1), v

    def absorbed(self, q: Float[Array, "*n heads nope+rope"]) -> Float[Array, "*n heads rank+rope"]:
        """Queries that give the same scores against the rows themselves."""
        kept, turning = jnp.split(q, [self.to_keys.shape[1]], axis=-1)
        return jnp.concatenate([jnp.einsum("...hd,hdr->...hr", kept, self.to_keys), turning], -1)

    def values_of(self, latent: Float[Array, "*n heads rank"]) -> Float[Array, "*n heads value_d"]:
        return jnp.einsum("...hr,hdr->...hd", latent, self.to_values)

    @property
    def _rope_dim(self) -> int:
        return self.q.shape[-1] - self.to_keys.shape[1]


class LatentAttention(Block):
    @nn.compact
    def __call__(
        self,
        x: Hidden,
        norm: Norm | None,
        residual: Hidden | None,
        attend: Callable[[LatentHeads], Float[Array, "*tokens heads value_d"]],
    ) -> Hidden:
        config, latent = self.config, self.config.latent
        assert latent is not None
        heads, rank, nope = config.num_attention_heads, latent.kv_lora_rank, latent.qk_nope_head_dim

        def inner_norm(name: str, width: int) -> Norm:
            return Norm(self.norm(name, width).scale, EPSILON)

        source = x, norm
        if latent.q_lora_rank:
            q = self.linear("q_down", latent.q_lora_rank, bias=config.qkv_bias)(x, norm)
            source = q, inner_norm("q_down_norm", latent.q_lora_rank)
        q = self.linear("q_up" if latent.q_lora_rank else "q", heads, nope + config.head_dim)(
            *source
        )
        q = q.reshape(*x.shape[:-1], heads, -1)
        if config.rope.mscale_all_dim:  # YaRN's gain, on the channels that do not rotate too
            gain = 1 + 0.1 * config.rope.mscale_all_dim * math.log(max(config.rope.factor, 1))
            q = (q.astype(jnp.float32) * gain**2).astype(q.dtype)

        rows = self.linear("kv_down", rank + config.head_dim, bias=config.qkv_bias)(x, norm)
        vector, shared = jnp.split(rows, [rank], axis=-1)
        rows = jnp.concatenate([inner_norm("kv_down_norm", rank)(vector), shared], axis=-1)
        up = Matrix((heads, nope + latent.v_head_dim, rank), name="kv_up").real(x.dtype)
        attended = attend(LatentHeads(q, rows, up[:, :nope], up[:, nope:]))
        out = self.linear("out", config.hidden_size, bias=config.out_bias, row_parallel=True)
        return out(attended.reshape(*x.shape[:-1], heads * latent.v_head_dim), residual=residual)
