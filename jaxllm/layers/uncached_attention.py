"""The `attend` for whole sequences, without a cache. It is differentiable."""

import warnings
from typing import Literal, get_args

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from jaxllm import arguments
from jaxllm.config.model import Config
from jaxllm.layers.fused_qkv import FusedQKV
from jaxllm.layers.latent import LatentHeads
from pallas_kernels.backends import default_device, is_ampere_or_later

UncachedBackend = Literal["auto", "cudnn", "xla"]
BLOCK = 256  # queries whose scores XLA holds at a time

type _Heads = FusedQKV | LatentHeads
type _Queries = Float[Array, "batch length q_heads d"]


@flax.struct.dataclass
class UncachedAttention:
    fused: bool = flax.struct.field(pytree_node=False)

    @jax.named_scope("uncached_attention")
    def __call__(self, heads: _Heads, state: None) -> tuple[_Queries, None]:
        return (_in_cudnn if self.fused else _in_blocks)(heads), state


def _in_cudnn(heads: _Heads) -> _Queries:
    """Its backward pass refuses some lengths, and its values must be as wide as its keys."""
    (q, k, v), left = heads.apart(), heads.window_left
    (_, length, _, d), value_d = q.shape, v.shape[3]
    q, k, v = (
        jnp.pad(x, ((0, 0), (0, -length % 64), (0, 0), (0, d - x.shape[3]))) for x in (q, k, v)
    )
    window = (left, 0) if 0 <= left < length - 1 else None
    options = {"is_causal": True, "local_window_size": window, "implementation": "cudnn"}
    return jax.nn.dot_product_attention(q, k, v, **options)[:, :length, :, :value_d]  # type: ignore[call-overload]


def _in_blocks(heads: _Heads) -> _Queries:
    """The backward pass computes each block's scores again, so that it keeps none."""
    (q, k, v), left = heads.apart(), heads.window_left
    batch, length, q_heads, d = q.shape
    height = min(length, BLOCK)
    width = length if left < 0 else min(height + left, length)  # the keys that a block can see
    q = jnp.pad(q, ((0, 0), (0, -length % height), (0, 0), (0, 0)))
    q = q.reshape(batch, -1, height, k.shape[2], q_heads // k.shape[2], d).swapaxes(0, 1)

    def attend(block: tuple[Array, Int[Array, ""]]) -> Array:
        q, first = block
        start = jnp.clip(first + height - width, 0, length - width)
        keys, values = (lax.dynamic_slice_in_dim(x, start, width, axis=1) for x in (k, v))
        scores = jnp.einsum("bqhgd,bkhd->bhgqk", q, keys, preferred_element_type=jnp.float32)
        scores *= d**-0.5
        if cap := heads.logits_soft_cap:
            scores = cap * jnp.tanh(scores / cap)
        queries = jnp.minimum(first + jnp.arange(height), length - 1)  # padding sees a key too
        distances = queries[:, None] - (start + jnp.arange(width))
        seen = (distances >= 0) & ((distances <= left) | (left < 0))
        scores = jnp.where(seen, scores, -jnp.inf)
        weights = jax.nn.softmax(scores)
        if heads.sinks is not None:  # the keys' share of the attention
            sinks = heads.sinks.reshape(1, *scores.shape[1:3], 1, 1)
            weights *= jax.nn.sigmoid(jax.nn.logsumexp(scores, axis=-1, keepdims=True) - sinks)
        return jnp.einsum("bhgqk,bkhd->bqhgd", weights.astype(v.dtype), values)

    firsts = jnp.arange(len(q), dtype=jnp.int32) * height
    if len(q) == 1:
        return attend((q[0], firsts[0])).reshape(batch, length, q_heads, -1)
    out = lax.map(jax.checkpoint(attend), (q, firsts)).swapaxes(0, 1)
    return out.reshape(batch, len(q) * height, q_heads, -1)[:, :length]


def can_fuse(backend: str, config: Config, dtype: np.dtype) -> bool:
    """Raises if cuDNN was asked for by name and cannot run, and warns if a GPU does without it."""
    if arguments.choice("backend", backend, get_args(UncachedBackend)) == "xla":
        return False
    device = default_device()
    d = config.head_dim + (config.latent.qk_nope_head_dim if config.latent else 0)
    widest = 256 if getattr(device, "compute_capability", None) == "9.0" else 128
    if not is_ampere_or_later(device):
        reason = f"an NVIDIA GPU from Ampere on, not {device.device_kind}"
    elif dtype.itemsize != 2:
        reason = f"a 16-bit type, not {dtype}; dtype='bfloat16' computes in one"
    elif d % 8 or d > widest:
        reason = f"a head size that is a multiple of 8 up to {widest}, not {d}"
    elif config.attn_logit_softcapping or config.attention_sinks:
        reason = "scores without a soft cap or sinks"
    else:
        return True
    if backend == "cudnn":
        raise ValueError(f"backend='cudnn' needs {reason}. Use backend='xla'.")
    if device.platform == "gpu":
        warnings.warn(
            f"Attention runs in XLA, which is slower, since cuDNN needs {reason}. "
            "Pass backend='xla' to silence this warning.",
            stacklevel=4,
        )
    return False
