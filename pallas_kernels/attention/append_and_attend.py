"""`paged_attention`: one call for a batch that mixes prompts and decodes."""

import dataclasses
from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels import checks
from pallas_kernels.attention.checks import check_appended, check_fused, check_paged
from pallas_kernels.attention.dispatch import dispatch_attention
from pallas_kernels.attention.operands import Attended, PagedKV
from pallas_kernels.attention.options import Call, Options
from pallas_kernels.checks import Scale
from pallas_kernels.kv_cache.append import paged_append
from pallas_kernels.kv_cache.checks import check_pools
from pallas_kernels.promotion import standard_promotion
from pallas_kernels.slots import Layout, Pool, int32


@standard_promotion()
def paged_attention(
    q: Float[Array, "tokens ..."],
    k_pages: Pool,
    v_pages: Pool,
    page_table: Int[Array, "batch width"],
    kv_lens: Int[Array, " batch"],
    q_starts: Int[Array, " batch+1"],
    *,
    k: Float[Array, "new kv_heads d"] | None = None,
    v: Float[Array, "new kv_heads d"] | None = None,
    fused_qkv: bool = False,
    kv_starts: Int[Array, " batch+1"] | None = None,
    scale: Scale | None = None,
    k_scale: Scale = 1.0,
    v_scale: Scale = 1.0,
    layout: Layout = "HND",
    **options: Unpack[Options],
) -> tuple[Any, Pool, Pool]:
    """Appends any new keys and values, attends, and returns the result and the pools.

    Prompts and decodes may come in any order: sequences of one query go to the decode kernel.
    The arguments are those of `paged_prefill` and `paged_append`.

    Args:
        k: The new keys, and `v` the new values. Without them the pools are only read.
        fused_qkv: `q` is `[tokens, q_heads + 2 * kv_heads, d]`, or that with its last two axes
            joined: the queries, then the keys, then the values.
        kv_starts: Which new keys are each sequence's, if not the rows of its queries.
        k_scale: What a stored key is multiplied by, and `v_scale` a stored value.
    """
    check_pools(k_pages, v_pages, page_table, kv_lens, layout)
    keys = PagedKV(k_pages, v_pages, page_table, kv_lens, layout=layout)
    if checks.flag("fused_qkv", fused_qkv):
        heads = check_fused(q, k, v, keys.heads, keys.value_size)
        q = q.reshape(len(q), heads + 2 * keys.heads, keys.value_size)
        q, k, v = jnp.split(q, [heads, heads + keys.heads], axis=1)
    checks.check_rank("q", q, "tokens, q_heads, d")
    check_paged(q, k_pages, v_pages, page_table, kv_lens, layout)
    checks.check_starts("q_starts", q_starts, len(kv_lens), "one more entry than kv_lens")
    check_appended(q, k, v, kv_starts)
    scale = checks.factor("scale", q.shape[2] ** -0.5 if scale is None else scale)
    out_scale = checks.factor("out_scale", options.get("out_scale", 1.0), positive=False)
    options["out_scale"] = out_scale * checks.factor("v_scale", v_scale)
    call = Call.checked(q, keys.value_size, scale * checks.factor("k_scale", k_scale), options)

    if k is not None and v is not None:
        where = (page_table, kv_lens, q_starts if kv_starts is None else kv_starts)
        k_pages, v_pages = paged_append(
            k, v, k_pages, v_pages, *where, k_scale=k_scale, v_scale=v_scale, layout=layout
        )
    keys = dataclasses.replace(keys, k=k_pages, v=v_pages)
    return call.result(_mixed(call, jnp.asarray(q), keys, *int32(q_starts))), k_pages, v_pages


def _mixed(
    call: Call, q: Float[Array, "tokens q_heads d"], keys: PagedKV, starts: Int[Array, " batch+1"]
) -> Attended:
    def prefill(starts: Int[Array, " batch+1"], lens: Int[Array, " batch"]) -> Attended:
        prompts = dataclasses.replace(keys, lens=lens)
        return dispatch_attention("paged_prefill", call, q, prompts, starts)

    def decode(q: Float[Array, "batch 1 q_heads d"], lens: Int[Array, " batch"]) -> Attended:
        decodes = dataclasses.replace(keys, lens=lens)
        return dispatch_attention("paged_decode", call, q, decodes, None)

    if q.size == 0:
        return prefill(starts, keys.lens)
    return split_mixed_batch(q, starts, keys.lens, jnp.diff(starts) == 1, prefill, decode)


def split_mixed_batch[T](
    q: Float[Array, "tokens q_heads d"],
    q_starts: Int[Array, " batch+1"],
    kv_lens: Int[Array, " batch"],
    decodes: Bool[Array, " batch"],
    prefill: Callable[[Int[Array, " batch+1"], Int[Array, " batch"]], T],
    decode: Callable[[Float[Array, "batch 1 q_heads d"], Int[Array, " batch"]], T],
) -> T:
    """Joins `prefill(q_starts, kv_lens)` and `decode(q, kv_lens)`, which see each other's
    sequences as empty. Each of the `decodes` has one row."""
    # The prefill kernel spends a tile on every sequence that has rows. So the decodes that lead
    # the batch get no rows there, which makes theirs padding, and one tile covers much padding.
    first_prompt_row = q_starts[jnp.cumprod(decodes).sum()]
    prefilled = prefill(jnp.maximum(q_starts, first_prompt_row), jnp.where(decodes, 0, kv_lens))
    decoded = decode(q[q_starts[:-1], None], jnp.where(decodes, kv_lens, 0))
    rows = jnp.where(decodes, q_starts[:-1], len(q))

    def joined(whole: Array, part: Array) -> Array:
        return whole.at[rows].set(part[:, 0], mode="drop", unique_indices=True)

    return jax.tree.map(joined, prefilled, decoded)
