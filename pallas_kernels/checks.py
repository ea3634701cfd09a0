"""Checks of shapes, types and options. They read no array's values, so they hold under `jit`."""

import math
import numbers
from typing import Any, TypedDict

import jax.numpy as jnp
from jaxtyping import Array, Shaped

FLOATS = (jnp.bfloat16, jnp.float16, jnp.float32)
FP8 = (jnp.float8_e4m3fn, jnp.float8_e5m2)


class AttentionOptions(TypedDict):
    scale: float
    window_left: int


def check_rank(name: str, x: Shaped[Array, "..."], axes: str) -> None:
    if not hasattr(x, "shape") or not hasattr(x, "dtype"):
        raise TypeError(f"{name} must be an array [{axes}], not a {type(x).__name__}")
    if len(x.shape) != len(axes.split(",")):
        raise ValueError(f"{name} must be [{axes}], but its shape is {x.shape}")


def check_shape(name: str, x: Shaped[Array, "..."], shape: tuple[int, ...], why: str) -> None:
    if x.shape != shape:
        raise ValueError(f"{name} must have shape {shape} ({why}), but it has {x.shape}")


def check_indices(name: str, x: Shaped[Array, "..."], axes: str) -> None:
    check_rank(name, x, axes)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, not {x.dtype}")


def static_int(name: str, value: object, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a Python int, not a {type(value).__name__}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return int(value)


def check_table(
    pool: Shaped[Array, "..."],
    page_table: Shaped[Array, "..."],
    name: str,
    lengths: Shaped[Array, "..."],
) -> None:
    check_indices("page_table", page_table, "batch, width")
    check_indices(name, lengths, "batch")
    check_shape(name, lengths, page_table.shape[:1], "one length per row of page_table")
    if 0 in pool.shape or page_table.shape[1] == 0:
        raise ValueError(
            f"the pools {pool.shape} and the page table {page_table.shape} must hold a page"
        )


def check_paged(
    q: Shaped[Array, "..."],
    k_pages: Shaped[Array, "..."],
    v_pages: Shaped[Array, "..."],
    page_table: Shaped[Array, "..."],
    kv_lens: Shaped[Array, "..."],
) -> None:
    """Checks that queries, pools and page table fit each other."""
    for name, pool in (("k_pages", k_pages), ("v_pages", v_pages)):
        check_rank(name, pool, "pages, kv_heads, page_size, d")
    check_shape("v_pages", v_pages, k_pages.shape, "that of k_pages")
    check_table(k_pages, page_table, "kv_lens", kv_lens)
    if (
        q.dtype not in FLOATS
        or k_pages.dtype not in (q.dtype, *FP8)
        or k_pages.dtype != v_pages.dtype
    ):
        raise TypeError(
            "q must be bfloat16, float16 or float32, and both pools that type or one fp8 type, "
            f"but q, k_pages and v_pages are {q.dtype}, {k_pages.dtype} and {v_pages.dtype}"
        )
    if q.shape[-1] != k_pages.shape[-1]:
        raise ValueError(f"q has head size {q.shape[-1]}, but the pools have {k_pages.shape[-1]}")
    _check_heads(q, k_pages)


def _check_heads(q: Shaped[Array, "..."], pool: Shaped[Array, "..."]) -> None:
    if q.shape[-2] % pool.shape[1]:
        raise ValueError(
            f"{q.shape[-2]} query heads are not a multiple of {pool.shape[1]} KV heads; "
            "pools are [pages, kv_heads, page_size, d]"
        )


def check_summaries(
    q: Shaped[Array, "..."],
    summary_pages: Shaped[Array, "..."],
    page_table: Shaped[Array, "..."],
    counts: Shaped[Array, "..."],
) -> None:
    check_rank("q", q, "batch, q_heads, d")
    check_rank("summary_pages", summary_pages, "pages, kv_heads, rows, 2 * d")
    check_table(summary_pages, page_table, "counts", counts)
    check_shape("counts", counts, q.shape[:1], "one count per row of q")
    shape = (*summary_pages.shape[:3], 2 * q.shape[2])
    check_shape("summary_pages", summary_pages, shape, "a least and a greatest key in each row")
    if q.dtype not in FLOATS or summary_pages.dtype not in FLOATS + FP8:
        raise TypeError(
            "q must be bfloat16, float16 or float32, and summary_pages one of those or fp8, "
            f"but they are {q.dtype} and {summary_pages.dtype}"
        )
    _check_heads(q, summary_pages)


def check_scores(scores: Shaped[Array, "..."], counts: Shaped[Array, "..."]) -> None:
    check_rank("scores", scores, "batch, heads, n")
    check_indices("counts", counts, "batch")
    check_shape("counts", counts, scores.shape[:1], "one count per row of scores")
    if scores.dtype not in FLOATS:
        raise TypeError(f"scores must be bfloat16, float16 or float32, not {scores.dtype}")


def check_selected(
    q: Shaped[Array, "..."],
    pool: Shaped[Array, "..."],
    kv_lens: Shaped[Array, "..."],
    selected: Shaped[Array, "..."],
    summary_size: int,
) -> int:
    """Returns the summaries' size."""
    check_shape("kv_lens", kv_lens, q.shape[:1], "one length per row of q")
    check_indices("selected", selected, "batch, kv_heads, k")
    shape = (len(q), pool.shape[1], selected.shape[2])
    check_shape("selected", selected, shape, "a list for each sequence and KV head")
    size = static_int("summary_size", summary_size, least=1)
    if pool.shape[2] % size:
        raise ValueError(f"summary_size {size} does not divide the page size, {pool.shape[2]}")
    return size


def check_mask(mask: Shaped[Array, "..."], batch: int, q_len: int) -> None:
    check_rank("mask", mask, "batch, q_len, q_len")
    check_shape("mask", mask, (batch, q_len, q_len), "which new tokens each new token sees")
    if mask.dtype != bool:
        raise TypeError(f"mask must hold booleans, not {mask.dtype}")


def check_pool_lists(k_pages: Any, v_pages: Any) -> list[Shaped[Array, "..."]]:
    """Returns all the key pools, and then all the value pools."""
    keys, values = (list(p) if isinstance(p, list | tuple) else [p] for p in (k_pages, v_pages))
    if not keys or len(keys) != len(values):
        raise ValueError(
            f"k_pages and v_pages need one pool per layer, but have {len(keys)} and {len(values)}"
        )
    for name, pools in (("k_pages", keys), ("v_pages", values)):
        for pool in pools:
            check_rank(name, pool, "pages, kv_heads, page_size, d")
            check_shape(name, pool, keys[0].shape, "all pools are alike")
            if pool.dtype != keys[0].dtype:
                raise TypeError(f"all pools need one type, not {keys[0].dtype} and {pool.dtype}")
    return keys + values


def check_accepted(
    batch: int, offsets: Shaped[Array, "..."], indices: Shaped[Array, "..."], num_drafts: Any
) -> None:
    check_indices("accepted_offsets", offsets, "batch + 1")
    check_shape("accepted_offsets", offsets, (batch + 1,), "one more entry than kv_lens")
    check_indices("accepted_indices", indices, "accepted")
    if not hasattr(num_drafts, "shape") or isinstance(num_drafts, numbers.Integral):
        static_int("num_drafts", num_drafts, least=0)
    else:
        check_indices("num_drafts", num_drafts.reshape(-1), "batch")
        if num_drafts.shape:
            check_shape("num_drafts", num_drafts, (batch,), "one count, or one per sequence")


def attention_options(
    q: Shaped[Array, "..."], scale: float | None, window_left: int
) -> AttentionOptions:
    """Checks the options and fills in their defaults."""
    if scale is None:
        scale = q.shape[-1] ** -0.5
    if not isinstance(scale, numbers.Real):
        raise TypeError(f"scale must be a Python number, not a {type(scale).__name__}")
    if not 0 < float(scale) < math.inf:
        raise ValueError(f"scale must be positive and finite, not {scale}")
    if not isinstance(window_left, numbers.Integral):
        raise TypeError(f"window_left must be a Python int, not a {type(window_left).__name__}")
    if window_left < -1:
        raise ValueError(f"window_left must be at least 0, or -1 for no window, not {window_left}")
    # No sequence reaches 2**30 slots, and the bound keeps int32 arithmetic on slots exact.
    return {"scale": float(scale), "window_left": min(int(window_left), 2**30)}
