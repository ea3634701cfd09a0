"""Checks the arrays that the attention ops are given."""

import math
from collections.abc import Mapping
from typing import Any

from jaxtyping import Array, Shaped

from pallas_kernels.checks import (
    FLOATS,
    FP8,
    check_float,
    check_heads,
    check_indices,
    check_rank,
    check_shape,
    check_starts,
    check_table,
)
from pallas_kernels.kv_cache.checks import POOL_AXES, check_pools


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
    check_heads(q, k_pages.shape[layout.index("H") + 1], f"pools are [{POOL_AXES[layout]}]")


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
    check_heads(q, k.shape[1], "k is [keys, kv_heads, d]")
    check_indices("q_starts", q_starts, "batch + 1")
    check_starts("kv_starts", kv_starts, max(len(q_starts) - 1, 0), "that of q_starts, from 0 on")


def check_first_slots(first_slots: Any, batch: int, options: Mapping[str, Any]) -> None:
    if not isinstance(first_slots, tuple | list) or len(first_slots) != 2:
        raise TypeError("first_slots must be a pair of arrays: for the queries, and for the keys")
    if options.get("score_mod") is None:
        raise ValueError("first_slots are for a score_mod, and this call has none")
    for slots in first_slots:
        check_indices("first_slots", slots, "batch")
        check_shape("first_slots", slots, (batch,), "a slot for each sequence")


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
