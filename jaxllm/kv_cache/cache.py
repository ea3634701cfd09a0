"""The cache of the functional core: a value that step functions take and return."""

import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any, Self

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int
from numpy.typing import ArrayLike

from jaxllm import arguments, devices, memory
from jaxllm.inputs import concrete, integers
from jaxllm.kv_cache import fork, recurrent
from jaxllm.kv_cache.batch import GroupTable, Sequences
from jaxllm.kv_cache.eviction import tokens_until_eviction
from jaxllm.kv_cache.groups import PAGE_SIZE, GroupSpec
from jaxllm.kv_cache.paged_cache import Layers, PagedCache, allocate
from jaxllm.kv_cache.spec import CacheSpec
from jaxllm.models.params import Params, check_params
from jaxllm.sparse.policy import Policy
from pallas_kernels.backends import Backend
from pallas_kernels.promotion import standard_promotion

RING_SLACK = 2048  # the most tokens that a step appends to a window that lies in a ring buffer


@flax.struct.dataclass
class Branch:
    """Each row may write `room` slots from its start on. The pages before those are shared."""

    starts: Int[Array, " batch"]
    room: int = flax.struct.field(pytree_node=False)


@flax.struct.dataclass
class KVCache(PagedCache):
    """An immutable paged cache for a fixed number of sequences.

    Attributes:
        pools: Each layer's pages.
        page_table: The pages of each sequence, in order.
        kv_lens: How many slots each sequence uses. Where the layers differ in that, this and
            `page_table` are those of the layers that keep the most.
        positions: The position of each sequence's next token.
        overflowed: Set, for good, where a traced step had no room and so appended nothing.
    """

    page_table: Int[Array, "batch width"]
    kv_lens: Int[Array, " batch"]
    positions: Int[Array, " batch"]
    overflowed: Bool[Array, " batch"]
    max_len: int = flax.struct.field(pytree_node=False)
    max_prompt_len: int | None = flax.struct.field(pytree_node=False)
    # How far the caller's own positions have run ahead of the count of tokens.
    _skipped: Int[Array, " batch"]
    _other_groups: tuple[GroupTable, ...]
    _evicted: bool = flax.struct.field(pytree_node=False, default=False)
    branch: Branch | None = None
    _prompts: Int[Array, "batch length"] | None = None  # until a policy has reconstructed them

    @classmethod
    def create(
        cls,
        params: Params,
        batch_size: int,
        max_len: int,
        *,
        page_size: int = PAGE_SIZE,
        dtype: DTypeLike | None = None,
        kv_scales: ArrayLike | None = None,
        sparse: Policy | None = None,
        max_prompt_len: int | None = None,
        max_drafts: int = 0,
        backend: Backend = "auto",
    ) -> Self:
        """An empty cache in which each of `batch_size` sequences has room for `max_len` tokens.

        Args:
            dtype: The weights' type by default; `"fp8"` halves a 16-bit cache.
            kv_scales: For fp8, what a stored key and a stored value are multiplied by: one pair,
                or one per layer. By default they are the checkpoint's, or 1.
            sparse: A policy such as `RocketKV()`. The first final `prefill` evicts.
            max_prompt_len: How much of `max_len` is prompt. The pools then shrink at eviction,
                to the policy's budget and `max_len - max_prompt_len` more slots.
            max_drafts: Under `evict_every`, the most tokens that one `verify` may append.
        """
        check_params(params)
        batch_size = arguments.integer("batch_size", batch_size)
        max_len = arguments.integer("max_len", max_len)
        page_size = arguments.integer("page_size", page_size)
        max_drafts = arguments.integer("max_drafts", max_drafts, least=0)
        if max_prompt_len is not None:
            max_prompt_len = arguments.integer("max_prompt_len", max_prompt_len, most=max_len)
        spec = CacheSpec.create(params, dtype, kv_scales, sparse, max_drafts)
        if not params.config.full_layers:  # so that forks can share pages
            spec = spec.keeping_all()
        spec = spec.resolve(page_size, backend, traced=True)
        widths = [g.pages((g.budget and max_prompt_len) or max_len) for g in spec.groups]
        pages = [
            batch_size * g.held(n, RING_SLACK) for g, n in zip(spec.groups, widths, strict=True)
        ]
        size = sum(map(spec.nbytes, spec.groups, pages, [batch_size] * len(pages)))
        if size > (limit := memory.memory_bytes()) and not devices.tracing():
            raise ValueError(
                f"the cache would take {memory.gibibytes(size)}, and the device has "
                f"{memory.gibibytes(limit)}; lower batch_size or max_len"
            )

        def zeros(dtype: DTypeLike = jnp.int32) -> Array:
            return spec.parallel.place(jnp.zeros(batch_size, dtype))

        first, *others = (
            GroupTable(own_table(spec, group, batch_size, width), zeros())
            for group, width in zip(spec.groups, widths, strict=True)
        )
        empty = allocate(spec, pages, batch_size, sparse.split()[1] if sparse else None)
        prompts = None
        if sparse and sparse.reconstruction:
            prompts = jnp.zeros((batch_size, max_prompt_len or max_len), jnp.int32)
        return cls(
            empty.pools,
            spec,
            policy_arrays=empty.policy_arrays,
            **first._asdict(),
            positions=zeros(),
            overflowed=zeros(bool),
            max_len=max_len,
            max_prompt_len=max_prompt_len,
            _skipped=zeros(),
            _other_groups=tuple(others),
            _prompts=spec.parallel.place(prompts),
        )

    def fork(
        self, rows: int | Int[Array | np.ndarray, " rows"], *, max_new_tokens: int | None = None
    ) -> Self:
        """A cache whose row i goes on from this one's `rows[i]`, independently of the others.

        Args:
            rows: Indices, in any order and number; or a count, to repeat every row that often.
            max_new_tokens: Without it, each row gets a copy of its pages. With it, rows share
                their full pages, and each has room for just this many more tokens. Under
                `evict_every` they still get copies, since they are cut in place.
        """
        if isinstance(rows, numbers.Integral):
            rows = np.arange(self.batch_size).repeat(arguments.integer("rows", rows))
        rows = integers("rows", rows, rows=None)
        if concrete(rows) and not 0 <= rows.min() <= rows.max() < self.batch_size:
            raise ValueError(f"rows must lie in 0..{self.batch_size - 1}, not {rows.tolist()}")
        if max_new_tokens is not None:
            max_new_tokens = arguments.integer("max_new_tokens", max_new_tokens)
            if self.awaits_eviction:
                raise ValueError(
                    "eviction gives each row pages of its own, so rows can share them only after "
                    "it; call prefill with final=True first, or fork without max_new_tokens"
                )
        return _fork(self, rows, max_new_tokens)

    @property
    def batch_size(self) -> int:
        return self.page_table.shape[0]

    @property
    def awaits_eviction(self) -> bool:
        return bool(self.spec.groups[0].budget) and not self._evicted

    @property
    def evicts_again(self) -> bool:
        """Whether the policy has `evict_every`, and the prompt has been evicted."""
        return bool(self.spec.evict_every) and self._evicted

    @property
    def steps_until_eviction(self) -> Int[Array, " batch"]:
        """Under `evict_every`, how many more tokens each sequence takes before a layer is cut."""
        if not self.evicts_again:
            raise ValueError("this cache's policy has no evict_every, or its prompt is incomplete")
        return tokens_until_eviction(self.spec, self.sequences())

    @property
    def tables(self) -> tuple[GroupTable, ...]:
        return GroupTable(self.page_table, self.kv_lens), *self._other_groups

    def with_tables(self, tables: Sequence[GroupTable], **changes: Any) -> Self:
        first, *others = tables
        return dataclasses.replace(self, **first._asdict(), _other_groups=tuple(others), **changes)

    def sequences(self) -> Sequences:
        """A row that has overflowed takes no part in a step."""
        num_tokens, rows = self.positions - self._skipped, jnp.arange(self.batch_size)
        tables = (
            self.tables
            if self.awaits_eviction
            else tuple(map(self._widened, self.spec.groups, self.tables))
        )
        fields = tables, self.positions, num_tokens, ~self.overflowed, rows
        return Sequences(*fields, cascade=self.branch is not None)

    def _widened(self, group: GroupSpec, table: GroupTable) -> GroupTable:
        """With entries for the longest head."""
        lead, width = group.lead(self.max_prompt_len or self.max_len), table.page_table.shape[1]
        more = min(group.pages(lead), max(group.pages(self.max_len) - width, 0))
        return table._replace(page_table=jnp.pad(table.page_table, ((0, 0), (0, more))))


def advanced(cache: KVCache, counts: Int[Array, " batch"]) -> KVCache:
    """Adds to the positions, and to the lengths of every cache group."""
    tables = [table._replace(kv_lens=table.kv_lens + counts) for table in cache.tables]
    return cache.with_tables(tables, positions=cache.positions + counts)


def longest_step(cache: KVCache) -> int | None:
    """The most tokens that one pass may append to a row, if a ring buffer limits that."""
    widths = ((group, group.pages(cache.max_len)) for group in cache.spec.groups)
    return RING_SLACK if any(group.held(n, RING_SLACK) < n for group, n in widths) else None


def decode_slots(cache: KVCache, group: GroupSpec) -> int:
    """Those that a row needs once its prompt is complete."""
    if group.evict_every:
        return group.slots(0, cache.max_len + cache.spec.max_drafts)
    return group.slots(cache.max_prompt_len or 0, cache.max_len)


def pages_for(cache: KVCache, group: GroupSpec, slots: int) -> int:
    """Those in which a row holds this many tokens after its cut."""
    return group.pages(slots + group.slack(cache.max_prompt_len or 0))


def max_slots(cache: KVCache) -> list[int]:
    """How many tokens a row can hold now, in each cache group."""

    def of_group(group: GroupSpec, table: GroupTable) -> int:
        if group.budget and cache.awaits_eviction:
            return cache.max_prompt_len or cache.max_len
        if group.evict_every:  # a later turn adds pages while it is prefilled
            return table.page_table.shape[1] * group.page_size - group.slack(0)
        return decode_slots(cache, group)

    return list(map(of_group, cache.spec.groups, cache.tables))


def own_table(spec: CacheSpec, group: GroupSpec, rows: int, width: int) -> Int[Array, "rows width"]:
    """That of rows which share no page."""
    count = group.held(width, RING_SLACK)
    return spec.parallel.place(fork.page_ranges(jnp.arange(rows), count, width))


def with_copied_pages(
    cache: KVCache, rows: Int[Array, " rows"], widths: Sequence[int | None]
) -> KVCache:
    """Each group with a width gets new pools, in which row i has a copy of `rows[i]`'s pages.

    Pages beyond the old ones start as copies of the last, and hold no slot that is in use.
    """

    def copy(_: GroupSpec, layers: Layers, sources: tuple[Array, Array]) -> Layers:
        return tuple(
            layer.map_buffers(lambda x: x[sources[0]]).map_pages(lambda x: x[sources[1]])
            for layer in layers
        )

    tables, sources = list(cache.tables), list[Any]([None] * len(widths))
    for index, (group, width) in enumerate(zip(cache.spec.groups, widths, strict=True)):
        if width:
            (table, kv_lens), entries = tables[index], jnp.arange(group.held(width, RING_SLACK))
            sources[index] = rows, table[rows].take(entries, axis=1, mode="clip").ravel()
            tables[index] = GroupTable(
                own_table(cache.spec, group, len(rows), width), kv_lens[rows]
            )
    return cache.map_shards(copy, sources).with_tables(tables)


def _with_shared_pages(cache: KVCache, index: int, rows: Int[Array, " rows"], room: int) -> KVCache:
    """In one group, row i shares the full pages of `rows[i]`. The pools gain, for each, pages for
    `room` more slots, which start as copies of the row's unfinished pages."""
    group, tables = cache.spec.groups[index], list(cache.tables)
    table, kv_lens = (x[rows] for x in tables[index])
    old, full = len(cache.pools[group.layers[0]].stored_k), group.shared_pages(kv_lens)
    own = fork.page_ranges(
        jnp.arange(len(rows)), group.pages(group.unshared_slots + room), first=old
    )

    def grow(_: GroupSpec, layers: Layers, __: Any) -> Layers:
        padding = [(0, own.size), (0, 0), (0, 0), (0, 0)]
        return tuple(layer.map_pages(lambda pool: jnp.pad(pool, padding)) for layer in layers)

    copies = list[Any]([None] * len(tables))
    copies[index] = fork.unfinished(table, full, own[:, : group.pages(group.unshared_slots + 1)])
    width = pages_for(cache, group, decode_slots(cache, group))
    tables[index] = GroupTable(fork.forked_table(table, full, own, width), kv_lens)
    return fork.copy((cache.map_shards(grow, copies),), copies)[0].with_tables(tables)


@jax.jit(static_argnames="room")
@standard_promotion()
def _fork(cache: KVCache, rows: Int[Array, " rows"], room: int | None) -> KVCache:
    """A bounded group writes its pages again, and so cannot share them."""
    cache, asked = recurrent.accepted(cache), cache.spec.parallel.place(rows)
    rows = asked.clip(0, cache.batch_size - 1)
    new = dataclasses.replace(
        cache,
        positions=cache.positions[rows],
        _skipped=cache._skipped[rows],
        _prompts=None if cache._prompts is None else cache._prompts[rows],
        overflowed=cache.overflowed[rows] | (rows != asked),
        max_len=cache.max_len + (room or 0),
        branch=Branch(cache.kv_lens[rows], room) if room and not cache.evicts_again else None,
    )
    widths = list[int | None]()
    for index, (group, table) in enumerate(zip(cache.spec.groups, cache.tables, strict=True)):
        if room and not (group.bounded or group.private):
            new = _with_shared_pages(new, index, rows, room)
            widths.append(None)
        else:
            needed = pages_for(new, group, decode_slots(new, group)) if room else 0
            widths.append(max(needed, table.page_table.shape[1]))
    return with_copied_pages(new, rows, widths)
