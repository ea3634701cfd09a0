"""Scores summaries in XLA. Its time and memory follow the page table's width."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int


def gather_pages(
    pool: Float[Array, "pages heads rows d"], page_table: Int[Array, "batch width"]
) -> Float[Array, "batch heads width*rows d"]:
    """XLA would widen a whole fp8 pool to gather from it on the CPU, so fp8 moves as bytes."""
    held = pool.view(jnp.uint8) if pool.dtype.itemsize == 1 else pool
    found = held.at[page_table].get(mode="clip").view(pool.dtype).swapaxes(1, 2)
    return found.reshape(*found.shape[:2], -1, pool.shape[3])


@jax.jit
def score_summaries(
    weights: Float[Array, "batch kv_heads group 2*d"],
    scales: Float32[Array, "batch kv_heads group"],
    summary_pages: Float[Array, "pages kv_heads rows 2*d"],
    page_table: Int[Array, "batch width"],
    counts: Int[Array, " batch"],
) -> Float32[Array, "batch kv_heads width*rows"]:
    summaries = gather_pages(summary_pages, page_table).astype(jnp.float32)
    products = jnp.einsum(
        "bhgc,bhuc->bhgu", weights.astype(jnp.float32), summaries, precision="highest"
    )
    candidate = jnp.arange(products.shape[3]) < counts[:, None, None, None]
    return jax.nn.softmax(products * scales[..., None], where=candidate).sum(axis=2)
