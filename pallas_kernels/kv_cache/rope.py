"""Rotary position embeddings, given the cosines and sines of their angles."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32

from pallas_kernels import checks
from pallas_kernels.backends import MOSAIC, Backend, Unsupported
from pallas_kernels.dispatch import implementation
from pallas_kernels.gemm import Norm
from pallas_kernels.invariance import by_row
from pallas_kernels.kv_cache.checks import check_rope
from pallas_kernels.kv_cache.support import fuses_rope


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HeadNorm(Norm):
    """A norm times a `factor`, for `rope_and_append` and `split_and_rotate` alone.

    Their kernels apply it at no cost, where XLA would start one of its own in each layer.
    """

    factor: float = dataclasses.field(default=1, metadata={"static": True})

    @property
    def gain(self) -> Float32[Array, " d"]:
        return super().gain.astype(jnp.float32) * self.factor


def apply_rope(
    x: Float[Array, "*tokens heads d"],
    cos: Float32[Array, "*#tokens pairs"],
    sin: Float32[Array, "*#tokens pairs"],
    *,
    interleaved: bool = False,
) -> Float[Array, "*tokens heads d"]:
    """Rotates the first `2 * pairs` channels of each head. The others stay as they are.

    Channel i is paired with channel i + pairs, as in transformers' Llama. With `interleaved`,
    channel 2i is paired with channel 2i + 1, as in GPT-J and in Meta's own checkpoints.
    """
    check_rope(x, cos, sin)
    pairs, shape = cos.shape[-1], (1,) * (x.ndim - cos.ndim - 1) + cos.shape[:-1]
    cos, sin = (y.astype(jnp.float32).reshape(*shape, 1, pairs) for y in (cos, sin))
    a, b, rest = jnp.split(x.astype(jnp.float32), [pairs, 2 * pairs], axis=-1)
    if checks.flag("interleaved", interleaved):
        a, b = (x[..., first : 2 * pairs : 2].astype(jnp.float32) for first in (0, 1))
    rotated = [a * cos - b * sin, b * cos + a * sin]
    if interleaved:
        rotated = [jnp.stack(rotated, axis=-1).reshape(*x.shape[:-1], 2 * pairs)]
    return jnp.concatenate([*rotated, rest], axis=-1).astype(x.dtype)


def split_and_rotate(
    qkv: Float[Array, "*tokens kv_heads group+2 d"],
    norms: tuple[Norm, ...] | None,
    cos: Float32[Array, "*#tokens pairs"],
    sin: Float32[Array, "*#tokens pairs"],
    backend: Backend = "xla",
) -> tuple[Float[Array, "*tokens _ d"], ...]:
    """The queries, the keys and the values, after any norms and RoPE. It is differentiable.

    `backend` is that of the model's attention. Mosaic has a kernel for some shapes.
    """
    if norms and norms[2:]:
        q, k, v = split_and_rotate(qkv, norms[:2], cos, sin, backend)
        return q, k, norms[2](v)
    *tokens, kv_heads, rows, d = qkv.shape
    if backend in MOSAIC and fuses_rope(d, pairs := cos.shape[-1]):
        run = implementation("kv_cache.split_and_rotate", backend, Unsupported(None), qkv)
        angles = (jnp.broadcast_to(x, (*tokens, pairs)).reshape(-1, pairs) for x in (cos, sin))
        parts = run(qkv.reshape(-1, kv_heads, rows, d), norms, *angles)
        return tuple(x.reshape(*tokens, -1, d) for x in parts)
    q, k = qkv[..., :-2, :].reshape(*tokens, kv_heads * (rows - 2), d), qkv[..., -2, :]
    if norms:
        q, k = norms[0](q), norms[1](k)
    q, k = (by_row(apply_rope, x, cos, sin, batch_axes=len(tokens)) for x in (q, k))
    return q, k, qkv[..., -1, :]
