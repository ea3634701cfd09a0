"""A length and pages for each KV head. To the kernels, each head is a sequence of its own.

A pool is viewed with one head, so that a sequence's page is `heads` small pages. After a cut, the
heads' full small pages come first, one head after the other. The rest are dealt out in rounds, each
head taking one. Within a round, the head that will need its page soonest comes first. So the pages
in use are always the sequence's first, and the host need know only their number.

A sequence that has not been cut counts as having kept nothing, which gives the ordinary layout.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped

from jaxllm.kv_cache.batch import Batch, GroupTable
from jaxllm.kv_cache.layer_cache import LayerCache
from jaxllm.layers.fused_qkv import FusedQKV
from jaxllm.sparse.policy import NO_SINKS


def head_tables(
    page_table: Int[Array, " width"], kept: Int[Array, " heads"], page_size: int, width: int
) -> Int[Array, "heads width"]:
    """The small pages of one sequence whose heads kept so many tokens."""
    (full, rest), heads = jnp.divmod(kept[:, None], page_size), len(kept)
    index, entries = jnp.arange(heads, dtype=jnp.int32), jnp.arange(width, dtype=jnp.int32)
    earlier = index < index[:, None]
    turn = ((rest < rest.T) | ((rest == rest.T) & earlier)).sum(axis=1, keepdims=True)
    first = (earlier * full.T).sum(axis=1, keepdims=True)
    small = jnp.where(entries < full, first + entries, full.sum() + (entries - full) * heads + turn)
    return (page_table.take(small // heads, mode="clip") * heads + small % heads).astype(jnp.int32)


def lens_of(
    layer: LayerCache, page_table: Int[Array, "*batch width"]
) -> Int[Array, "*batch heads 2"]:
    """They mean nothing until the sequence has been cut."""
    assert layer.head_lens is not None
    return layer.head_lens[page_table[..., 0], :, 0]


def of_sequence(
    lens: Int[Array, "heads 2"], table: GroupTable, num_tokens: Int[Array, ""], page_size: int
) -> tuple[GroupTable, Int[Array, " heads"]]:
    """A row for each head of one sequence, and how many tokens its last cut kept."""
    pages, length = table
    kept, excess = jnp.where((length > 0) & (length < num_tokens), lens, 0).T
    return GroupTable(head_tables(pages, kept, page_size, len(pages)), length + excess), kept


def split_batch(batch: Batch, lens: Int[Array, "batch heads 2"], page_size: int) -> Batch:
    """All sequences as the first head sees them, then all as the second does, and so on.

    Among prompts, an empty sequence takes the rows that are padding between two heads.
    """
    heads, sequences, gap = lens.shape[1], batch.sequences, int(not batch.decode_only)
    if width := sequences.decode_width:
        slots = min(width * page_size, sequences.decode_slots or width * page_size)
        sequences = dataclasses.replace(sequences, decode_slots=slots)

    def joined(x: Shaped[Array, "batch heads ..."]) -> Array:
        x = jnp.pad(x, [(0, gap)] + [(0, 0)] * (x.ndim - 1))
        return x.swapaxes(0, 1).reshape(-1, *x.shape[2:])

    def repeated(x: Shaped[Array, " batch"]) -> Array:
        return jnp.tile(jnp.pad(x, (0, gap)), heads)

    table = GroupTable(batch.table.page_table[:, : None if gap else width], batch.table.kv_lens)
    table, _ = jax.vmap(of_sequence, (0, 0, 0, None))(lens, table, sequences.num_tokens, page_size)
    sequences = jax.tree.map(repeated, dataclasses.replace(sequences, tables=()))
    starts = batch.q_starts[: None if gap else -1] + jnp.arange(heads)[:, None] * len(batch.tokens)
    return dataclasses.replace(
        batch,
        tokens=jnp.tile(batch.positions, heads),  # only their number matters
        q_starts=jnp.append(starts, heads * len(batch.tokens)).astype(jnp.int32),
        sequences=dataclasses.replace(sequences, tables=(jax.tree.map(joined, table),)),
        prompt_lens=repeated(batch.prompt_lens),
        decodes=jax.tree.map(repeated, batch.decodes),
    )


def split_qkv(qkv: FusedQKV) -> FusedQKV:
    if qkv.sinks is not None:  # a block of one's own may have them, unknown to the config
        raise ValueError(NO_SINKS)
    heads = qkv.fused.shape[1]
    rotate: Any = jax.tree.map(lambda x: jnp.tile(x, (heads, 1)), qkv.rotate)
    return qkv._replace(fused=split(qkv.fused, heads), rotate=rotate)


def split(x: Shaped[Array, "tokens n ..."], heads: int) -> Shaped[Array, "heads*tokens _ ..."]:
    """`n` is a multiple of `heads`."""
    x = x.reshape(len(x), heads, -1, *x.shape[2:]).swapaxes(0, 1)
    return x.reshape(-1, *x.shape[2:])


def join(x: Shaped[Array, "heads*tokens _ d"], heads: int) -> Shaped[Array, "tokens n d"]:
    x = x.reshape(heads, -1, *x.shape[1:]).swapaxes(0, 1)
    return x.reshape(len(x), -1, x.shape[3])
