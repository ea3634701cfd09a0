"""The public attention ops: check the arguments, then hand them to a backend.

docs/attention.md lists their `options`, some of which change what they return.
"""

from typing import Any, Unpack

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels import checks
from pallas_kernels.attention.checks import (
    check_decode,
    check_first_slots,
    check_latent,
    check_paged,
    check_ragged,
)
from pallas_kernels.attention.dispatch import dispatch_attention, shapes_unsupported, widened
from pallas_kernels.attention.gradient import attend_packed
from pallas_kernels.attention.operands import PagedKV
from pallas_kernels.attention.options import Call, Options
from pallas_kernels.attention.support import MLA_KEY, MLA_VALUE
from pallas_kernels.backends import MOSAIC, Backend, choose_backend
from pallas_kernels.checks import Scale
from pallas_kernels.masks import Tree
from pallas_kernels.promotion import standard_promotion
from pallas_kernels.slots import Layout, int32


@standard_promotion()
def paged_decode(
    q: Float[Array, "batch q_len q_heads d"],
    k_pages: Float[Array, "pages _ _ d"],
    v_pages: Float[Array, "pages _ _ d"],
    page_table: Int[Array, "batch width"],
    kv_lens: Int[Array, " batch"],
    *,
    scale: Scale | None = None,
    mask: Bool[Array, "batch q_len q_len"] | None = None,
    layout: Layout = "HND",
    **options: Unpack[Options],
) -> Any:
    """Attention of each sequence's newest tokens over its paged keys and values, shaped like `q`.

    Args:
        q: Query `i` of sequence `b` sits at slot `kv_lens[b] - q_len + i`.
        k_pages: Keys, the new tokens' included. Slot `t` of sequence `b` is row
            `t % page_size` of page `page_table[b, t // page_size]`.
        v_pages: Values, laid out like the keys.
        page_table: Entries that a sequence does not use may hold anything.
        kv_lens: Slots in use. Nothing stored past them reaches the result, NaN included.
        scale: Multiplies the scores; `1 / sqrt(d)` by default.
        mask: Which of the new tokens each of them sees, in place of causality: a tree of drafts.
            For the window, a token then stands at its depth, which is its row's sum less 1.
        layout: Pools are `[pages, kv_heads, page_size, d]`, or with `"NHD"`,
            `[pages, page_size, kv_heads, d]`.
    """
    keys = PagedKV(k_pages, v_pages, page_table, kv_lens, layout=layout)
    return _decode(q, keys, scale, mask, options)


@standard_promotion()
def cascade_decode(
    q: Float[Array, "batch q_len q_heads d"],
    k_pages: Float[Array, "pages _ _ d"],
    v_pages: Float[Array, "pages _ _ d"],
    page_table: Int[Array, "batch width"],
    kv_lens: Int[Array, " batch"],
    *,
    scale: Scale | None = None,
    mask: Bool[Array, "batch q_len q_len"] | None = None,
    layout: Layout = "HND",
    plan: Any = None,
    **options: Unpack[Options],
) -> Any:
    """`paged_decode`, with the same arguments and result, for sequences that may share a prefix.

    Where the page tables of neighbours in the batch begin alike, the Mosaic kernel reads those
    pages once for all of them. It finds the groups itself, and leaves alone those that would not
    pay. The other backends read the pages for each sequence.

    Args:
        plan: From `plan_cascade`, so that all layers of a step share the search.
    """
    if plan is None:
        backend = options.get("backend", "auto")
        plan = plan_cascade(q, k_pages, page_table, kv_lens, layout=layout, backend=backend)
    keys = PagedKV(k_pages, v_pages, page_table, kv_lens, layout=layout, splits=_checked(plan))
    return _decode(q, keys, scale, mask, options)


@standard_promotion()
def plan_cascade(
    q: Float[Array, "batch q_len q_heads d"],
    k_pages: Float[Array, "pages *_ d"],
    page_table: Int[Array, "batch width"],
    kv_lens: Int[Array, " batch"],
    *,
    layout: Layout = "HND",
    backend: Backend = "auto",
) -> Any:
    """The `plan` for calls of `cascade_decode` on this table, these lengths and these shapes, or
    for those of `mla_decode` if the pool is latent.

    It reads no query and no key. It is a pytree, or None where the backend shares nothing.
    """
    checks.check_rank("q", q, "batch, q_len, q_heads, d")
    if getattr(k_pages, "ndim", None) == 3:
        check_latent(q, k_pages, page_table, kv_lens, q.shape[3])
        keys = PagedKV(k_pages, None, page_table, kv_lens, layout="latent", latent_size=MLA_VALUE)
    else:
        check_paged(q, k_pages, k_pages, page_table, kv_lens, layout)
        keys = PagedKV(k_pages, k_pages, page_table, kv_lens, layout=layout)
    check_decode(q, kv_lens, None)
    q = widened(q, keys)
    unsupported = shapes_unsupported(q, keys, "float16")
    traced = any(isinstance(array, jax.core.Tracer) for array in (q, k_pages, kv_lens))
    if q.size == 0 or choose_backend(backend, unsupported, traced=traced) not in MOSAIC:
        return None
    from pallas_kernels.attention import mosaic

    return mosaic.plan_cascade(q, keys)


def _decode(q: Array, keys: Any, scale: Scale | None, mask: Array | None, options: Options) -> Any:
    checks.check_rank("q", q, "batch, q_len, q_heads, d")
    check_paged(q, keys.k, keys.v, keys.table, keys.lens, keys.layout)
    check_decode(q, keys.lens, mask)
    call = Call.checked(q, keys.value_size, scale, options)
    return call.result(dispatch_attention("paged_decode", call, q, keys, _tree(mask, call)))


@standard_promotion()
def paged_prefill(
    q: Float[Array, "tokens q_heads d"],
    k_pages: Float[Array, "pages _ _ d"],
    v_pages: Float[Array, "pages _ _ d"],
    page_table: Int[Array, "batch width"],
    kv_lens: Int[Array, " batch"],
    q_starts: Int[Array, " batch+1"],
    *,
    scale: Scale | None = None,
    layout: Layout = "HND",
    **options: Unpack[Options],
) -> Any:
    """Attention of packed chunks of unequal lengths, each over its paged keys and values.

    Rows `q_starts[b]:q_starts[b + 1]` of `q` are the last tokens of sequence `b`. Rows that
    belong to no sequence give zeros. The other arguments are those of `paged_decode`.
    """
    checks.check_rank("q", q, "tokens, q_heads, d")
    check_paged(q, k_pages, v_pages, page_table, kv_lens, layout)
    checks.check_starts("q_starts", q_starts, len(kv_lens), "one more entry than kv_lens")
    keys = PagedKV(k_pages, v_pages, page_table, kv_lens, layout=layout)
    call = Call.checked(q, keys.value_size, scale, options)
    return call.result(dispatch_attention("paged_prefill", call, q, keys, q_starts))


@standard_promotion()
def ragged_attention(
    q: Float[Array, "tokens q_heads d"],
    k: Float[Array, "keys kv_heads d"],
    v: Float[Array, "keys kv_heads value_d"],
    q_starts: Int[Array, " batch+1"],
    kv_starts: Int[Array, " batch+1"],
    *,
    scale: Scale | None = None,
    first_slots: tuple[Int[Array, " batch"], Int[Array, " batch"]] | None = None,
    **options: Unpack[Options],
) -> Any:
    """Attention of packed sequences without pages, as `[tokens, q_heads, value_d]`.

    Sequence `b` has the queries `q_starts[b]:q_starts[b + 1]` and the keys
    `kv_starts[b]:kv_starts[b + 1]`. If it is causal, its last query stands at its last key.
    It has a gradient, in reverse mode.

    Args:
        first_slots: Those that `score_mod` is given for each sequence's first query and first key,
            where these are parts of a longer sequence.
    """
    check_ragged(q, k, v, q_starts, kv_starts)
    call = Call.checked(q, v.shape[2], scale, options)
    bounds = jnp.clip(kv_starts.astype(jnp.int32), 0, len(k))
    origins = bounds[:-1], bounds[:-1]
    if first_slots is not None:
        check_first_slots(first_slots, len(bounds) - 1, options)
        starts = bounds[1:] - jnp.diff(q_starts), bounds[:-1]
        query, key = int32(*first_slots)
        origins = starts[0] - query, starts[1] - key
    table = jnp.zeros_like(bounds[1:, None])
    keys = PagedKV(k, v, table, bounds[1:], bounds[:-1], "packed", origins=origins)
    return call.result(attend_packed(call, widened(q, keys), keys, q_starts))


@standard_promotion()
def mla_decode(
    q: Float[Array, "batch q_len q_heads 576"],
    kv_pages: Float[Array, "pages page_size 576"],
    page_table: Int[Array, "batch width"],
    kv_lens: Int[Array, " batch"],
    *,
    scale: Scale,
    value_size: int | None = None,
    plan: Any = None,
    mask: Bool[Array, "batch q_len q_len"] | None = None,
    **options: Unpack[Options],
) -> Any:
    """DeepSeek's latent attention, as `[batch, q_len, q_heads, 512]`.

    All heads share one row per token. Scores use all of it, and values are its first 512
    channels. `scale` has no default, since DeepSeek's is `1 / sqrt(192)`. With `value_size` in
    place of 512, a row may have any size. With a `plan` from `plan_cascade`, neighbours read shared
    pages once. The other arguments are those of `paged_decode`.
    """
    checks.check_rank("q", q, "batch, q_len, q_heads, d")
    check_latent(q, kv_pages, page_table, kv_lens, MLA_KEY if value_size is None else q.shape[3])
    size = MLA_VALUE if value_size is None else checks.static_int("value_size", value_size, least=1)
    if size > q.shape[3]:
        raise ValueError(f"value_size is {size}, but a row has {q.shape[3]} channels")
    check_decode(q, kv_lens, mask)
    call = Call.checked(q, size, checks.factor("scale", scale), options)
    keys = PagedKV(
        kv_pages,
        None,
        page_table,
        kv_lens,
        layout="latent",
        latent_size=size,
        splits=_checked(plan),
    )
    return call.result(dispatch_attention("mla_decode", call, q, keys, _tree(mask, call)))


def _checked(plan: Any) -> Any:
    if plan is not None:
        from pallas_kernels.attention.mosaic.uneven_splits import UnevenSplits

        if not isinstance(plan, UnevenSplits):
            raise TypeError(f"plan must come from plan_cascade, but it is a {type(plan).__name__}")
    return plan


def _tree(mask: Bool[Array, "batch q_len q_len"] | None, call: Call) -> Tree | None:
    return None if mask is None else Tree.of(mask, call.config.window_left)
