"""The attention that each key receives, as eviction policies score tokens by."""

from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels import checks
from pallas_kernels.attention.checks import check_paged
from pallas_kernels.attention.dispatch import shapes_unsupported, widened
from pallas_kernels.attention.operands import PagedKV
from pallas_kernels.attention.ops import paged_prefill
from pallas_kernels.attention.options import Call
from pallas_kernels.backends import Backend, backend_without_triton
from pallas_kernels.dispatch import implementation
from pallas_kernels.promotion import standard_promotion


@standard_promotion()
def received_attention(
    q: Float[Array, "tokens q_heads d"],
    k_pages: Float[Array, "pages kv_heads page_size d"],
    page_table: Int[Array, "batch width"],
    kv_lens: Int[Array, " batch"],
    q_starts: Int[Array, " batch+1"],
    *,
    reduce: Literal["sum", "max"] = "sum",
    lse: Float32[Array, "tokens q_heads"] | None = None,
    scale: checks.Scale | None = None,
    causal: bool = True,
    backend: Backend = "auto",
) -> Float32[Array, "pages kv_heads page_size"]:
    """The sum or the maximum of each key's attention probabilities, over its sequence's queries and
    its KV head's query heads. It is laid out like the pool, with zeros where no query looks.

    Sequences that have queries must share no page. The other arguments are `paged_prefill`'s.

    Args:
        lse: Each query's, as `return_lse=True` gives it. Without it, a first pass computes it.
    """
    checks.check_rank("q", q, "tokens, q_heads, d")
    check_paged(q, k_pages, k_pages, page_table, kv_lens)
    checks.check_starts("q_starts", q_starts, len(kv_lens), "one more entry than kv_lens")
    if reduce not in ("sum", "max"):
        raise ValueError(f"reduce must be 'sum' or 'max', not {reduce!r}")
    where, config = (
        (page_table, kv_lens, q_starts),
        Call.checked(q, 1, scale, {"causal": causal}).config,
    )
    if lse is None:
        _, lse = paged_prefill(
            q,
            k_pages,
            k_pages,
            *where,
            scale=scale,
            causal=causal,
            return_lse=True,
            backend=backend,
        )
    checks.check_shape("lse", lse, q.shape[:2], "one for each query and head")
    keys = PagedKV(k_pages, k_pages, page_table, kv_lens)
    q = widened(q, keys)
    unsupported = shapes_unsupported(q, keys, q.dtype)._replace(triton="it has no such kernel")
    backend = backend_without_triton(backend)
    run = implementation("attention.received_attention", backend, unsupported, q, k_pages, kv_lens)
    if q.size == 0 or len(kv_lens) == 0:
        return jnp.zeros(k_pages.shape[:3], jnp.float32)
    with jax.named_scope("received_attention"):
        starts = jnp.clip(jnp.asarray(q_starts, jnp.int32), 0, len(q))
        return run(q, keys, starts, jnp.asarray(lse, jnp.float32), config, reduce=reduce)
