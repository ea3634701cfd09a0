"""The `attend` for whole sequences, without a cache. It is differentiable."""

import warnings
from typing import Any, Literal, NamedTuple, Self, get_args

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

import pallas_kernels
from jaxllm import arguments
from jaxllm.config.model import Config
from jaxllm.layers.fused_qkv import FusedQKV
from jaxllm.layers.latent import LatentHeads
from jaxllm.layers.recurrence import OPS, DeltaNetOp, Op, from_zeros
from pallas_kernels.attention import TracedScoreMod, paged_unsupported
from pallas_kernels.backends import MOSAIC, Backend, default_device, is_ampere_or_later, is_hopper
from pallas_kernels.invariance import batch_invariant

UncachedBackend = Literal["auto", "mosaic", "cudnn", "xla", "interpret"]
BLOCK = 256  # queries whose scores XLA holds at a time

type _Heads = FusedQKV | LatentHeads
type _QKV = tuple[Float[Array, "batch length _ _"], ...]
type _Queries = Float[Array, "batch length q_heads d"]


class Segments(NamedTuple):
    """Sequences that lie one after another in the rows, as `ragged_attention` takes them.

    With `key_rows`, the keys are those of these tokens, so several sequences can see the same.
    """

    q_starts: Int[Array, " segments+1"]
    kv_starts: Int[Array, " segments+1"]
    key_rows: Int[Array, " keys"] | None = None

    @classmethod
    def beginning_at(cls, firsts: Bool[Array, "batch length"]) -> Self:
        (starts,) = jnp.nonzero(firsts.ravel(), size=firsts.size + 1, fill_value=firsts.size)
        return cls(starts, starts)


@flax.struct.dataclass
class UncachedAttention:
    """Without `segments`, each row is one sequence. `backend` comes from `choose_attention`."""

    backend: Backend | Literal["cudnn"] = flax.struct.field(pytree_node=False)
    gradient_backend: Backend = flax.struct.field(pytree_node=False)
    shape: tuple[int, ...] = flax.struct.field(pytree_node=False)  # of the tokens
    segments: Segments | None = None

    @jax.named_scope("uncached_attention")
    def __call__(self, heads: _Heads | Op | DeltaNetOp, state: Any) -> tuple[Array, Any]:
        """An attention layer's new state is its keys and values, which a later one may share."""
        if isinstance(heads, OPS):
            return from_zeros(heads, self._starts), state
        qkv = heads.apart(self.gradient_backend)
        qkv = qkv[0], *(getattr(heads, "shared", None) or qkv[1:])
        if self.backend == "cudnn":
            return _in_cudnn(qkv, heads.window_left), qkv[1:]
        if self.backend == "xla" and self.segments is None and not batch_invariant.value:
            return _in_blocks(qkv, heads), qkv[1:]
        return _ragged(qkv, heads, self.segments, self.backend), qkv[1:]

    @property
    def _starts(self) -> Int[Array, " segments+1"]:
        if self.segments is None:
            return jnp.arange(self.shape[0] + 1, dtype=jnp.int32) * self.shape[1]
        assert self.segments.key_rows is None, "a state cannot be shared as keys are"
        return self.segments.q_starts


def _ragged(qkv: _QKV, heads: _Heads, segments: Segments | None, backend: Backend) -> _Queries:
    q, k, v = qkv
    batch, length, q_heads, _ = q.shape
    rows = jnp.arange(batch + 1, dtype=jnp.int32) * length
    q_starts, kv_starts, key_rows = segments or (rows, rows, None)
    names = "window_left", "logits_soft_cap", "sinks", "score_mod"
    options: Any = {name: getattr(heads, name) for name in names} | {"backend": backend}

    def attend(q: Array, k: Array, v: Array) -> Array:
        if key_rows is not None:  # the copies' gradients add up in float32
            wide = (
                x.astype(jnp.float32).at[key_rows].get(mode="fill", fill_value=0) for x in (k, v)
            )
            k, v = (x.astype(q.dtype) for x in wide)
        return pallas_kernels.ragged_attention(q, k, v, q_starts, kv_starts, **options)

    if key_rows is not None:  # the backward pass copies the keys again, and keeps all the rest
        copying = lax.gather_p, lax.convert_element_type_p
        attend = jax.checkpoint(attend, policy=lambda op, *_, **__: op not in copying)
    out = attend(*(x.reshape(-1, *x.shape[2:]) for x in (q, k, v)))
    return out.reshape(batch, length, q_heads, -1)


def _in_cudnn(qkv: _QKV, left: int) -> _Queries:
    """Its backward pass refuses some lengths, and its values must be as wide as its keys."""
    q, k, v = qkv
    (_, length, _, d), value_d = q.shape, v.shape[3]
    q, k, v = (
        jnp.pad(x, ((0, 0), (0, -length % 64), (0, 0), (0, d - x.shape[3]))) for x in (q, k, v)
    )
    window = (left, 0) if 0 <= left < length - 1 else None
    options = {"is_causal": True, "local_window_size": window, "implementation": "cudnn"}
    return jax.nn.dot_product_attention(q, k, v, **options)[:, :length, :, :value_d]  # type: ignore[call-overload]


def _in_blocks(qkv: _QKV, heads: _Heads) -> _Queries:
    """Plain JAX, so it has forward-mode and higher derivatives too. The backward pass computes
    each block's scores again, so that it keeps none."""
    (q, k, v), left = qkv, heads.window_left
    batch, length, q_heads, d = q.shape
    score_mod = TracedScoreMod.of(heads.logits_soft_cap, None, heads.score_mod)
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
        queries = jnp.minimum(first + jnp.arange(height, dtype=jnp.int32), length - 1)[:, None]
        slots = queries, start + jnp.arange(width, dtype=jnp.int32)
        seen = (slots[1] <= queries) & ((queries - slots[1] <= left) | (left < 0))
        by_head = (*scores.shape[1:3], 1, 1)
        if score_mod:  # the slots of a hidden pair might give NaN, which a gradient lets through
            indices = jnp.arange(q_heads, dtype=jnp.int32).reshape(by_head)
            scores = score_mod(scores, indices, *(jnp.where(seen, x, 0) for x in slots))
        scores = jnp.where(seen, scores, -jnp.inf)
        if heads.sinks is not None:  # a key whose value is 0
            sinks = jnp.broadcast_to(heads.sinks.reshape(by_head), (*scores.shape[:-1], 1))
            scores = jnp.concatenate([scores, sinks], axis=-1)
        weights = jax.nn.softmax(scores, where=scores != -jnp.inf)[..., :width]
        return jnp.einsum("bhgqk,bkhd->bqhgd", weights.astype(v.dtype), values)

    firsts = jnp.arange(len(q), dtype=jnp.int32) * height
    if len(q) == 1:
        return attend((q[0], firsts[0])).reshape(batch, length, q_heads, -1)
    out = lax.map(jax.checkpoint(attend), (q, firsts)).swapaxes(0, 1)
    return out.reshape(batch, len(q) * height, q_heads, -1)[:, :length]


def choose_attention(
    asked: str, config: Config, dtype: np.dtype, *, packed: bool, score_mod: bool
) -> Any:
    """Mosaic on Hopper, and else cuDNN. It returns `"auto"` where `ragged_attention` is to choose,
    raises if cuDNN was named and cannot run, and warns if a GPU does without either."""
    device, latent = default_device(), config.latent
    if arguments.choice("backend", asked, get_args(UncachedBackend)) in ("xla", *MOSAIC):
        return asked
    if asked == "auto" and device.platform != "gpu":
        return "xla"
    hopper = is_hopper(device)
    d = max(spec.head_dim or config.head_dim for spec in config.layer_specs)
    d, widest = d + (latent.qk_nope_head_dim if latent else 0), 256 if hopper else 128
    lacking = paged_unsupported(dtype, d, 16, latent.v_head_dim if latent else d).mosaic
    if asked == "auto" and (packed or (hopper and not lacking)):
        return "auto"
    if not is_ampere_or_later(device):
        reason = f"an NVIDIA GPU from Ampere on, not {device.device_kind}"
    elif dtype.itemsize != 2:
        reason = f"a 16-bit type, not {dtype}; dtype='bfloat16' computes in one"
    elif d % 8 or d > widest:
        reason = f"a head size that is a multiple of 8 up to {widest}, not {d}"
    elif config.attn_logit_softcapping or config.attention_sinks or score_mod:
        reason = "scores without a soft cap, sinks or a score_mod"
    elif packed:
        reason = "one sequence in each row"
    else:
        return "cudnn"
    if asked == "cudnn":
        raise ValueError(f"backend='cudnn' needs {reason}. Use backend='xla'.")
    warnings.warn(
        f"Attention runs in XLA, which is slower, since cuDNN needs {reason}. "
        "Pass backend='xla' to silence this warning.",
        stacklevel=4,
    )
    return "xla"
