"""Hands a checked call of attention to the backend that serves it."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from pallas_kernels import checks
from pallas_kernels.attention.operands import Attended, PagedKV
from pallas_kernels.attention.options import Call
from pallas_kernels.attention.support import latent_unsupported, paged_unsupported, with_score_mod
from pallas_kernels.backends import Unsupported
from pallas_kernels.dispatch import implementation
from pallas_kernels.masks import Tree


def dispatch_attention(
    op: str,
    call: Call,
    q: Float[Array, "... d"],
    keys: PagedKV,
    rows: Tree | Int[Array, " batch+1"] | None,
    name: str | None = None,
) -> Attended:
    """Runs a backend's `op`. `rows` is `q_starts` for a prefill, and for a decode any tree."""
    q, config = widened(q, keys), call.config
    unsupported = shapes_unsupported(q, keys, config.out_dtype)
    if call.has_own_score_mod:
        unsupported = with_score_mod(unsupported, config.score_mod)
    elif isinstance(rows, Tree) and config.alibi_slopes is not None:
        unsupported = unsupported._replace(triton="it takes no alibi_slopes together with a mask")
    run = implementation(f"attention.{op}", call.backend, unsupported, q, keys.k, keys.lens)
    if q.size == 0 or len(keys.lens) == 0:
        return call.no_keys(q.shape[:-1], keys.value_size)
    with jax.named_scope(name or op):
        return run(q, keys, rows, config)


def shapes_unsupported(
    q: Float[Array, "... d"], keys: PagedKV, out_dtype: DTypeLike
) -> Unsupported:
    reasons = latent_unsupported if keys.v is None else paged_unsupported
    return reasons(q.dtype, q.shape[-1], keys.page_size, keys.value_size, out_dtype)


def widened(q: Float[Array, "... d"], keys: PagedKV) -> Float[Array, "... d"]:
    """Widening fp8 is exact."""
    if q.dtype not in checks.FP8:
        return q
    return q.astype(jnp.bfloat16 if keys.k.dtype in checks.FP8 else keys.k.dtype)
