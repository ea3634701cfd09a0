"""The public ops of sparse decode: score summaries, select the best, attend to those.

Summary `u` of a sequence stands for its slots `u * summary_size` to `(u + 1) * summary_size - 1`.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Float32, Int, Shaped

from pallas_kernels import checks
from pallas_kernels.attention.checks import check_paged
from pallas_kernels.attention.operands import PagedKV, Selection
from pallas_kernels.attention.options import Call, Options
from pallas_kernels.attention.score_mod import ScoreMod
from pallas_kernels.attention.support import with_score_mod
from pallas_kernels.backends import Backend, Unsupported
from pallas_kernels.dispatch import implementation
from pallas_kernels.promotion import standard_promotion
from pallas_kernels.quantize import saturate
from pallas_kernels.slots import int32, pool_rows, usable_lens, write_slots
from pallas_kernels.sparse.checks import check_scores, check_selected, check_summaries
from pallas_kernels.sparse.support import sparse_unsupported, summary_unsupported_reason


def write_summaries(
    summary_pages: Shaped[Array, "pages kv_heads rows 2*d"],
    k_pages: Shaped[Array, "pages kv_heads page_size d"],
    slot_mapping: Int[Array, " tokens"],
    *,
    dtype: np.dtype,
    summary_dtype: np.dtype,
) -> Shaped[Array, "pages kv_heads rows 2*d"]:
    """Writes each summary whose last slot is among these, which `k_pages` already holds.

    The types are those of the stored values. A pool may hold them as integers of the same size.
    """
    size, d = k_pages.shape[2] // summary_pages.shape[2], k_pages.shape[3]
    rows = pool_rows(k_pages.shape, slot_mapping) // size
    covered = k_pages.reshape(-1, size, d).at[rows].get(mode="clip")
    keys = jnp.unstack(covered.view(dtype).astype(jnp.float32), axis=2)
    bounds = [functools.reduce(pick, keys) for pick in (jnp.minimum, jnp.maximum)]
    new = saturate(jnp.concatenate(bounds, axis=2), summary_dtype)
    complete = (slot_mapping >= 0) & (slot_mapping % size == size - 1)
    return write_slots(summary_pages, new, jnp.where(complete, slot_mapping // size, -1))


@standard_promotion()
def score_summaries(
    q: Float[Array, "batch q_heads d"],
    summary_pages: Float[Array, "pages kv_heads rows 2*d"],
    page_table: Int[Array, "batch width"],
    counts: Int[Array, " batch"],
    *,
    topr: int | None = None,
    backend: Backend = "auto",
) -> Float32[Array, "batch kv_heads width*rows"]:
    """Estimates the attention that each KV head's queries would give to each summary's slots.

    Args:
        q: One query per sequence.
        summary_pages: A row holds the least key of its slots in every channel, then the
            greatest. Summary `u` of sequence `b` is row `u % rows` of `page_table[b, u // rows]`.
        counts: How many of each sequence's summaries are candidates. The others score 0.
        topr: Uses only this many channels, those in which the group's queries are largest.

    Returns:
        A softmax over the candidates for each query head, summed over the heads of a group.
    """
    check_summaries(q, summary_pages, page_table, counts)
    topr = q.shape[2] if topr is None else checks.static_int("topr", topr, least=1)
    reason = summary_unsupported_reason(q.dtype, q.shape[2], summary_pages.dtype)
    run = implementation("sparse.score_summaries", backend, Unsupported(reason), q, summary_pages)
    _, kv_heads, rows, _ = summary_pages.shape
    if q.size == 0:
        return jnp.zeros((len(q), kv_heads, page_table.shape[1] * rows), jnp.float32)
    with jax.named_scope("score_summaries"):
        counts = usable_lens(counts, page_table, rows)
        weights, scales = _weights(q.reshape(len(q), kv_heads, -1, q.shape[2]), topr)
        return run(weights, scales, summary_pages, page_table, counts)


def _weights(
    q: Float[Array, "batch kv_heads group d"], topr: int
) -> tuple[Float[Array, "batch kv_heads group 2*d"], Float32[Array, "batch kv_heads group"]]:
    """What multiplies a summary's row, and what multiplies the result before the softmax."""
    d, wide = q.shape[3], q.astype(jnp.float32)
    scales = jnp.full(q.shape[:3], d**-0.5, jnp.float32)
    if topr < d:
        sizes, channels = jnp.abs(wide).sum(axis=2, keepdims=True), jnp.arange(d)
        mine, others = sizes[..., None], sizes[..., None, :]
        ahead = (others > mine) | ((others == mine) & (channels < channels[:, None]))
        q = jnp.where(ahead.sum(axis=-1) < topr, q, 0)
        used, whole = (jnp.abs(x).sum(3, jnp.float32) for x in (q, wide))
        scales = jnp.where(used > 0, lax.rsqrt(d * used / whole), 1)
    upper = wide.sum(axis=2, keepdims=True) > 0
    return jnp.concatenate([jnp.where(upper, 0, q), jnp.where(upper, q, 0)], axis=3), scales


@standard_promotion()
def top_k(
    scores: Float[Array, "batch heads n"],
    counts: Int[Array, " batch"],
    k: int,
    *,
    backend: Backend = "auto",
) -> Int[Array, "batch heads k"]:
    """The indices of the `k` greatest of `scores[b, h, :counts[b]]`, in rising order of index.

    It is exact: the lower index wins a tie, and NaN counts as minus infinity. Where there are
    fewer than `k`, -1 fills the rest.
    """
    check_scores(scores, counts)
    k = checks.static_int("k", k, least=0)
    run = implementation("sparse.top_k", backend, Unsupported(), scores)
    if scores.size == 0 or k == 0:
        return jnp.full((*scores.shape[:2], k), -1, jnp.int32)
    with jax.named_scope("top_k"):
        counts = jnp.clip(counts.astype(jnp.int32), 0, scores.shape[2])
        return run(lax.stop_gradient(scores).astype(jnp.float32), counts, k=k)


@standard_promotion()
def sparse_decode(
    q: Float[Array, "batch q_heads d"],
    k_pages: Float[Array, "pages kv_heads page_size d"],
    v_pages: Float[Array, "pages kv_heads page_size d"],
    page_table: Int[Array, "batch width"],
    kv_lens: Int[Array, " batch"],
    selected: Int[Array, "batch kv_heads k"],
    *,
    summary_size: int,
    scale: float | Float[Array, ""] | None = None,
    logits_soft_cap: float | None = None,
    sinks: Float[Array, " q_heads"] | None = None,
    score_mod: ScoreMod | None = None,
    backend: Backend = "auto",
) -> Float[Array, "batch q_heads d"]:
    """Exact attention of each sequence's last token over some of its slots. It reads no others.

    The query sees the slots of the `selected` summaries, and those of its own summary up to
    itself. A list ends at its first entry that is not a summary before the query's own, such
    as -1. The other arguments are those of `paged_decode`.
    """
    checks.check_rank("q", q, "batch, q_heads, d")
    check_paged(q, k_pages, v_pages, page_table, kv_lens)
    size = check_selected(q, k_pages, kv_lens, selected, summary_size)
    checks.check_float("q", q, checks.FLOATS)
    options: Options = {
        "logits_soft_cap": logits_soft_cap,
        "sinks": sinks,
        "return_lse": sinks is not None,
    }
    config = Call.checked(q, q.shape[2], scale, options | {"score_mod": score_mod}).config
    d = k_pages.shape[3]
    unsupported = sparse_unsupported(q.dtype, d, k_pages.dtype, size)
    if score_mod is not None:
        unsupported = with_score_mod(unsupported, config.score_mod)
    run = implementation("attention.paged_decode", backend, unsupported, q, k_pages)
    if q.size == 0:
        return jnp.zeros_like(q)
    with jax.named_scope("sparse_decode"):
        page_table, selected = int32(page_table, selected)
        keys, summaries = _selected_as_pages(k_pages, v_pages, page_table, kv_lens, selected, size)
        rows = q.reshape(len(keys.lens), 1, -1, d)
        if score_mod is not None:
            keys = dataclasses.replace(keys, selection=_selection(summaries, size, q.shape[1]))
        out, lse = run(rows, keys, None, dataclasses.replace(config, sinks=None))
        if config.sinks is None:
            return out.reshape(q.shape)
        # Each KV head has become a sequence, so the kernel cannot tell the heads' sinks apart.
        shares = jax.nn.sigmoid(lse.reshape(q.shape[:2]) - config.sinks)
        return (out.reshape(q.shape) * shares[..., None]).astype(q.dtype)


def _selected_as_pages(
    k_pages: Float[Array, "pages kv_heads page_size d"],
    v_pages: Float[Array, "pages kv_heads page_size d"],
    page_table: Int[Array, "batch width"],
    kv_lens: Int[Array, " batch"],
    selected: Int[Array, "batch kv_heads k"],
    size: int,
) -> tuple[PagedKV, Int[Array, "batch kv_heads k+1"]]:
    """Views each summary's slots as a small page, and each KV head as a sequence of such pages.
    It also returns the summary that each page is."""
    pages, kv_heads, page_size, d = k_pages.shape
    kv_lens = usable_lens(kv_lens, page_table, page_size)[:, None, None]
    # A list is the selected summaries up to the first invalid entry, and then the query's own.
    own, entries = (kv_lens - 1) // size, jnp.arange(selected.shape[2] + 1)
    listed = jnp.pad(selected, ((0, 0), (0, 0), (0, 1)), constant_values=-1)
    valid = (listed >= 0) & (listed < own)
    # Small pages are numbered by the real page, then the head, then the place in the page.
    summaries = jnp.where(valid, listed, own)
    index, place = jnp.divmod(summaries, page_size // size)
    page = jnp.take_along_axis(page_table[:, None], index, axis=2, mode="clip")
    heads = jnp.clip(page, 0, pages - 1) * kv_heads + jnp.arange(kv_heads)[:, None]
    table = heads * (page_size // size) + place
    # The selected summaries are full, and the query's own has `kv_lens - own * size` slots.
    # The minimum comes last, since XLA would give whatever follows it another kernel.
    ending_at = jnp.where(kv_lens > 0, (entries - own) * size + kv_lens, 0)
    lens = jnp.where(valid, len(entries) * size, ending_at).min(axis=2)
    k, v = (pool.reshape(-1, 1, size, d) for pool in (k_pages, v_pages))
    return PagedKV(k, v, table.reshape(lens.size, -1), lens.ravel()), summaries


def _selection(summaries: Int[Array, "batch kv_heads k+1"], size: int, q_heads: int) -> Selection:
    batch, kv_heads, _ = summaries.shape
    heads = jnp.tile(jnp.arange(q_heads, dtype=jnp.int32), batch)
    slots = summaries[..., None] * size + jnp.arange(size, dtype=jnp.int32)
    return Selection(*(x.reshape(batch * kv_heads, -1) for x in (heads, slots)))
