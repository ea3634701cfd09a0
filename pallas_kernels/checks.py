"""Checks of shapes, types and options. They read no array's values, so they hold under `jit`."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Shaped

FLOATS = (jnp.bfloat16, jnp.float16, jnp.float32)
FP8 = (jnp.float8_e4m3fn, jnp.float8_e5m2)
POOL_AXES = {"HND": "pages, kv_heads, page_size, d", "NHD": "pages, page_size, kv_heads, d"}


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


def check_float(name: str, x: Shaped[Array, "..."], types: tuple[Any, ...] = FLOATS + FP8) -> None:
    if x.dtype not in types:
        names = ", ".join(jnp.dtype(dtype).name for dtype in types)
        raise TypeError(f"{name} must be one of {names}, not {x.dtype}")


def check_starts(name: str, starts: Shaped[Array, "..."], batch: int, why: str) -> None:
    check_indices(name, starts, "batch + 1")
    check_shape(name, starts, (batch + 1,), why)


def check_pools(
    k_pages: Shaped[Array, "..."],
    v_pages: Shaped[Array, "..."],
    page_table: Shaped[Array, "..."],
    kv_lens: Shaped[Array, "..."],
    layout: str,
) -> None:
    if layout not in POOL_AXES:
        raise ValueError(f"layout must be 'HND' or 'NHD', not {layout!r}")
    for name, pool in (("k_pages", k_pages), ("v_pages", v_pages)):
        check_rank(name, pool, POOL_AXES[layout])
        check_float(name, pool)
    check_shape("v_pages", v_pages, k_pages.shape, "that of k_pages")
    if k_pages.dtype != v_pages.dtype:
        raise TypeError(f"both pools need one type, not {k_pages.dtype} and {v_pages.dtype}")
    check_table(k_pages, page_table, "kv_lens", kv_lens)


def check_paged(
    q: Shaped[Array, "..."],
    k_pages: Shaped[Array, "..."],
    v_pages: Shaped[Array, "..."],
    page_table: Shaped[Array, "..."],
    kv_lens: Shaped[Array, "..."],
    layout: str = "HND",
) -> None:
    """Checks that queries, pools and page table fit each other."""
    check_pools(k_pages, v_pages, page_table, kv_lens, layout)
    _check_queries(q, k_pages=k_pages, v_pages=v_pages)
    _check_heads(q, k_pages.shape[layout.index("H") + 1], f"pools are [{POOL_AXES[layout]}]")


def check_ragged(
    q: Shaped[Array, "..."],
    k: Shaped[Array, "..."],
    v: Shaped[Array, "..."],
    q_starts: Shaped[Array, "..."],
    kv_starts: Shaped[Array, "..."],
) -> None:
    check_rank("q", q, "tokens, q_heads, d")
    check_rank("k", k, "keys, kv_heads, d")
    check_rank("v", v, "keys, kv_heads, value_d")
    check_shape("v", v, (*k.shape[:2], max(v.shape[2], 1)), "a value for each key")
    _check_queries(q, k=k, v=v)
    _check_heads(q, k.shape[1], "k is [keys, kv_heads, d]")
    check_indices("q_starts", q_starts, "batch + 1")
    check_starts("kv_starts", kv_starts, max(len(q_starts) - 1, 0), "that of q_starts, from 0 on")


def check_latent(
    q: Shaped[Array, "..."],
    kv_pages: Shaped[Array, "..."],
    page_table: Shaped[Array, "..."],
    kv_lens: Shaped[Array, "..."],
    size: int,
) -> None:
    check_rank("q", q, f"batch, q_len, q_heads, {size}")
    check_rank("kv_pages", kv_pages, f"pages, page_size, {size}")
    check_shape("kv_pages", kv_pages, (*kv_pages.shape[:2], size), "one row for all heads")
    check_table(kv_pages, page_table, "kv_lens", kv_lens)
    _check_queries(q, kv_pages=kv_pages)


def _check_queries(q: Shaped[Array, "..."], **stored: Shaped[Array, "..."]) -> None:
    """The first of `stored` holds the keys."""
    name, keys = next(iter(stored.items()))
    types = [q.dtype, *(x.dtype for x in stored.values())]
    alike = q.dtype == keys.dtype or q.dtype in FP8 or keys.dtype in FP8
    if not alike or len(set(types[1:])) > 1 or any(t not in FLOATS + FP8 for t in types):
        raise TypeError(
            f"q and {' and '.join(stored)} must share one of bfloat16, float16 and float32, or "
            f"either side be fp8, but they are {', '.join(map(str, types[:-1]))} and {types[-1]}"
        )
    if q.shape[-1] != keys.shape[-1] or not keys.shape[-1]:
        raise ValueError(f"q has head size {q.shape[-1]}, but {name} has {keys.shape[-1]}")


def _check_heads(q: Shaped[Array, "..."], kv_heads: int, hint: str) -> None:
    if not kv_heads or q.shape[-2] % kv_heads:
        raise ValueError(
            f"{q.shape[-2]} query heads are not a multiple of {kv_heads} KV heads; {hint}"
        )


def check_decode(
    q: Shaped[Array, "..."], kv_lens: Shaped[Array, "..."], mask: Shaped[Array, "..."] | None
) -> None:
    check_shape("kv_lens", kv_lens, q.shape[:1], "one length per row of q")
    if mask is not None:
        check_rank("mask", mask, "batch, q_len, q_len")
        check_shape(
            "mask", mask, (*q.shape[:2], q.shape[1]), "which new tokens each new token sees"
        )
        if mask.dtype != bool:
            raise TypeError(f"mask must hold booleans, not {mask.dtype}")


def check_new_rows(
    k: Shaped[Array, "..."], v: Shaped[Array, "..."], kv_heads: int, pool: Shaped[Array, "..."]
) -> None:
    for name, rows in (("k", k), ("v", v)):
        check_rank(name, rows, "tokens, kv_heads, d")
        check_shape(name, rows, (len(k), kv_heads, pool.shape[3]), "the pools' heads and head size")
        check_float(name, rows)


def check_appended(q: Shaped[Array, "..."], k: Any, v: Any, kv_starts: Any) -> None:
    if (k is None) != (v is None) or (k is None and kv_starts is not None):
        raise ValueError("give k and v together, and kv_starts only with them")
    if k is not None and kv_starts is None:
        check_rank("k", k, "tokens, kv_heads, d")
        check_shape(
            "k", k, (len(q), *k.shape[1:]), "a row for each query, unless kv_starts is given"
        )


def check_fused(qkv: Shaped[Array, "..."], k: Any, v: Any, kv_heads: int, d: int) -> int:
    """Returns the number of query heads."""
    if k is not None or v is not None:
        raise ValueError("with fused_qkv=True, q holds the keys and values; pass no k or v")
    flat = getattr(qkv, "ndim", None) == 2
    check_rank("q", qkv, "tokens, channels" if flat else "tokens, q_heads + 2 * kv_heads, d")
    heads, extra = divmod(math.prod(qkv.shape[1:]), d)
    if extra or heads <= 2 * kv_heads or not (flat or qkv.shape[2] == d):
        raise ValueError(
            f"a fused q must hold query heads and then 2 x {kv_heads} KV heads, all of size {d}, "
            f"but its shape is {qkv.shape}"
        )
    return heads - 2 * kv_heads


def check_sinks(sinks: Shaped[Array, "..."], q_heads: int) -> None:
    check_rank("sinks", sinks, "q_heads")
    check_shape("sinks", sinks, (q_heads,), "a logit for each query head")
    if not jnp.issubdtype(sinks.dtype, jnp.floating):
        raise TypeError(f"sinks must hold floats, not {sinks.dtype}")


def check_partials(outs: Any, lses: Any) -> None:
    for name, parts in (("outs", outs), ("lses", lses)):
        listed = isinstance(parts, list | tuple) and all(hasattr(x, "shape") for x in parts)
        if not (listed or bool(getattr(parts, "shape", ()))) or not len(parts):
            raise TypeError(f"{name} must be a list of arrays, or an array, with an entry per part")
    shapes = [
        [x.shape for x in p] if isinstance(p, list | tuple) else [p.shape[1:]] * len(p)
        for p in (outs, lses)
    ]
    if len(set(shapes[0])) > 1 or not shapes[0][0] or [s[:-1] for s in shapes[0]] != shapes[1]:
        raise ValueError(
            "the outs must be alike, and each needs an LSE of its shape less the last axis, but "
            f"their shapes are {shapes[0]} and {shapes[1]}"
        )
    for out in outs if isinstance(outs, list | tuple) else [outs]:
        check_float("outs", out, FLOATS)


def check_nvfp4(x: Any, start_row: int | None) -> None:
    if getattr(x, "ndim", 0) < 3:
        check_rank("x", x, "tokens, heads, d")
    check_float("x", x, FLOATS)
    if x.shape[-1] % 2 or x.shape[-2] * x.shape[-1] % 16 or 0 in x.shape[-2:]:
        raise ValueError(
            "NVFP4 needs an even head size, and a multiple of 16 values in a token's heads, "
            f"not {x.shape[-2]} x {x.shape[-1]}"
        )
    if start_row is not None:
        static_int("the start row of NVFP4's scales", start_row, least=0)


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
    _check_heads(q, summary_pages.shape[1], "summary_pages is [pages, kv_heads, rows, 2 * d]")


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


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not a {type(value).__name__}")
    return bool(value)


def factor(name: str, value: Any, positive: bool = True) -> Any:
    """A Python float, or a float32 scalar if it was a JAX array, whose value is not read."""
    if isinstance(value, jax.Array | np.ndarray):
        if value.ndim:
            raise ValueError(f"{name} must be one number, but its shape is {value.shape}")
        if isinstance(value, jax.Array):
            return value.astype(jnp.float32)
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number or a JAX scalar, not a {type(value).__name__}")
    if not math.isfinite(value) or (positive and value <= 0):
        raise ValueError(f"{name} must be {'positive and ' * positive}finite, not {value}")
    return float(value)


def window(window_left: object, causal: bool) -> int:
    if not isinstance(window_left, numbers.Integral):
        raise TypeError(f"window_left must be a Python int, not a {type(window_left).__name__}")
    if window_left < -1:
        raise ValueError(f"window_left must be at least 0, or -1 for no window, not {window_left}")
    if window_left != -1 and not causal:
        raise ValueError("a window lies left of a query's own slot, so it needs causal=True")
    # No sequence reaches 2**30 slots, and the bound keeps int32 arithmetic on slots exact.
    return min(int(window_left), 2**30)
