"""Selection in XLA. The time and memory of scoring follow the page table's width."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.slots import gather_pages
from pallas_kernels.sparse.ranks import ranks_of


@jax.jit
def score_summaries(
    weights: Float[Array, "batch kv_heads group 2*d"],
    scales: Float32[Array, "batch kv_heads group"],
    summary_pages: Float[Array, "pages kv_heads rows 2*d"],
    page_table: Int[Array, "batch width"],
    counts: Int[Array, " batch"],
) -> Float32[Array, "batch kv_heads width*rows"]:
    summaries = gather_pages(summary_pages, page_table).astype(jnp.float32)
    scores = jnp.einsum(
        "bhgc,bhuc->bhgu", weights.astype(jnp.float32), summaries, precision="highest"
    )
    candidate = jnp.arange(scores.shape[3]) < counts[:, None, None, None]
    return jax.nn.softmax(scores * scales[..., None], where=candidate).sum(axis=2)


@jax.jit(static_argnames="k")
def top_k(
    scores: Float32[Array, "batch heads n"], counts: Int[Array, " batch"], *, k: int
) -> Int[Array, "batch heads k"]:
    """`lax.top_k` prefers the lower index, and whatever lies past `counts` sorts last."""
    ranks = ranks_of(scores, jnp.arange(scores.shape[2]) < counts[:, None, None])
    best = jnp.sort(lax.top_k(ranks, min(k, ranks.shape[2]))[1])
    best = jnp.where(best < counts[:, None, None], best, -1)
    return jnp.pad(best, ((0, 0), (0, 0), (0, k - best.shape[2])), constant_values=-1)
