"""The public attention ops: check the arguments, then hand them to a backend."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from pallas_kernels import checks
from pallas_kernels.backends import Backend, implementation, paged_obstacle
from pallas_kernels.slots import Tree


def paged_decode(
    q: Float[Array, "batch q_len q_heads d"],
    k_pages: Float[Array, "pages kv_heads page_size d"],
    v_pages: Float[Array, "pages kv_heads page_size d"],
    page_table: Int[Array, "batch width"],
    kv_lens: Int[Array, " batch"],
    *,
    scale: float | None = None,
    window_left: int = -1,
    mask: Bool[Array, "batch q_len q_len"] | None = None,
    backend: Backend = "auto",
) -> Float[Array, "batch q_len q_heads d"]:
    """Causal attention of each sequence's newest tokens over its paged keys and values.

    Args:
        q: Query `i` of sequence `b` sits at slot `kv_lens[b] - q_len + i`.
        k_pages: Keys, the new tokens' included. Slot `t` of sequence `b` is row
            `t % page_size` of page `page_table[b, t // page_size]`. They have the type of `q`,
            or an fp8 type.
        v_pages: Values, laid out like the keys.
        page_table: Entries that a sequence does not use may hold anything.
        kv_lens: Slots in use. Nothing stored past them reaches the result, NaN included.
        scale: Multiplies the scores; `1 / sqrt(d)` by default.
        window_left: A query sees itself and this many earlier slots; -1 for all of them.
        mask: Which of the new tokens each of them sees, in place of causality: a tree of drafts.
            For the window, a token then stands at its depth, which is its row's sum less 1.
        backend: `"auto"`, `"mosaic"`, `"xla"` or `"interpret"`.

    Returns:
        An array like `q`. A query that sees no key gives zeros.
    """
    checks.check_rank("q", q, "batch, q_len, q_heads, d")
    checks.check_paged(q, k_pages, v_pages, page_table, kv_lens)
    checks.check_shape("kv_lens", kv_lens, q.shape[:1], "one length per row of q")
    if mask is not None:
        checks.check_mask(mask, *q.shape[:2])
    options = checks.attention_options(q, scale, window_left)
    obstacle = paged_obstacle(q.dtype, q.shape[-1], k_pages.shape[2])
    run = implementation("paged_decode", backend, obstacle, q, k_pages)
    if q.size == 0:
        return jnp.zeros_like(q)
    with jax.named_scope("paged_decode"):
        tree = None if mask is None else Tree.of(mask, options["window_left"])
        return run(q, k_pages, v_pages, page_table, kv_lens, tree, **options)


def paged_prefill(
    q: Float[Array, "tokens q_heads d"],
    k_pages: Float[Array, "pages kv_heads page_size d"],
    v_pages: Float[Array, "pages kv_heads page_size d"],
    page_table: Int[Array, "batch width"],
    kv_lens: Int[Array, " batch"],
    q_starts: Int[Array, " batch+1"],
    *,
    scale: float | None = None,
    window_left: int = -1,
    backend: Backend = "auto",
) -> Float[Array, "tokens q_heads d"]:
    """Causal attention of packed chunks of unequal lengths, each over its paged prefix.

    Rows `q_starts[b]:q_starts[b + 1]` of `q` are the last tokens of sequence `b`. Rows that
    belong to no sequence give zeros. The other arguments are those of `paged_decode`.
    """
    checks.check_rank("q", q, "tokens, q_heads, d")
    checks.check_paged(q, k_pages, v_pages, page_table, kv_lens)
    checks.check_indices("q_starts", q_starts, "batch + 1")
    checks.check_shape("q_starts", q_starts, (len(kv_lens) + 1,), "one more entry than kv_lens")
    options = checks.attention_options(q, scale, window_left)
    obstacle = paged_obstacle(q.dtype, q.shape[-1], k_pages.shape[2])
    run = implementation("paged_prefill", backend, obstacle, q, k_pages)
    if q.size == 0 or len(kv_lens) == 0:
        return jnp.zeros_like(q)
    with jax.named_scope("paged_prefill"):
        return run(q, k_pages, v_pages, page_table, kv_lens, q_starts, **options)
