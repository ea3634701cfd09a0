"""The cache of the functional core: a value that step functions take and return."""

import dataclasses
import functools
import itertools
import numbers
import operator
from collections.abc import Sequence
from typing import Any, Self

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int
from numpy.typing import ArrayLike

from jaxllm import arguments, devices
from jaxllm.inputs import concrete, integers
from jaxllm.kv_cache import fork, ring
from jaxllm.kv_cache.format import PoolFormat
from jaxllm.kv_cache.groups import GroupTable, map_groups
from jaxllm.kv_cache.pools import Pools
from jaxllm.models.execution import CacheGroup, ExecutionConfig, cache_groups
from jaxllm.models.params import Params, check_params
from jaxllm.parallel.tensor_parallel import ONE_DEVICE, TensorParallel
from jaxllm.sparse.policy import Policy
from pallas_kernels.backends import Backend
from pallas_kernels.promotion import standard_promotion

PAGE_SIZE = 64


@flax.struct.dataclass
class Branch:
    """Each row may write `room` slots from its start on. The pages before those are shared."""

    starts: Int[Array, " batch"]
    room: int = flax.struct.field(pytree_node=False)


@flax.struct.dataclass
class KVCache:
    """An immutable paged cache for a fixed number of sequences.

    Attributes:
        pools: Each layer's pages.
        page_table: The pages of each sequence, in order.
        kv_lens: How many slots each sequence uses. Where the layers differ in that, this and
            `page_table` are those of the layers that keep the most.
        positions: The position of each sequence's next token.
        overflowed: Set, for good, where a traced step had no room and so appended nothing.
    """

    pools: tuple[Pools, ...]
    page_table: Int[Array, "batch width"]
    kv_lens: Int[Array, " batch"]
    positions: Int[Array, " batch"]
    overflowed: Bool[Array, " batch"]
    max_len: int = flax.struct.field(pytree_node=False)
    backend: Backend = flax.struct.field(pytree_node=False)
    sparse: Policy | None = flax.struct.field(pytree_node=False, default=None)
    max_prompt_len: int | None = flax.struct.field(pytree_node=False, default=None)
    branch: Branch | None = None
    _parallel: TensorParallel = flax.struct.field(pytree_node=False, default=ONE_DEVICE)
    # How far the caller's own positions have run ahead of the count of tokens.
    _skipped: Int[Array, " batch"] | int = 0
    _evicted: bool = flax.struct.field(pytree_node=False, default=False)
    _other_groups: tuple[GroupTable, ...] = ()  # before eviction, the full layers are one group
    max_drafts: int = flax.struct.field(pytree_node=False, default=0)
    # The windowed layers, if there are full ones too, and the pages of each row's ring.
    _windowed: tuple[int, ...] = flax.struct.field(pytree_node=False, default=())
    _ring_pages: int = flax.struct.field(pytree_node=False, default=0)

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
        stored = PoolFormat.checked(params, dtype, kv_scales, sparse, max_drafts)
        backend = stored.execution(backend, page_size, traced=True).backend
        if max_prompt_len is not None:
            max_prompt_len = arguments.integer("max_prompt_len", max_prompt_len, most=max_len)
        if not stored.bytes_per_query_buffer:
            max_prompt_len = None
        pages = batch_size * -(-(max_prompt_len or max_len) // page_size)
        windowed = params.config.windowed_layers if stored.groups[1:] else ()
        ring_pages = ring.ring_pages(params.config.window_left, page_size) if windowed else 0
        width = -(-max_len // page_size)
        in_rings = batch_size * min(ring_pages, width)
        counts = [in_rings if windowed and group.windowed else pages for group in stored.groups]
        size = page_size * sum(map(operator.mul, counts, map(stored.bytes_in, stored.groups)))
        size += batch_size * stored.bytes_per_query_buffer
        size, memory = size // stored.devices, devices.memory_bytes()
        if size > memory and not devices.tracing():
            raise ValueError(
                f"the cache would take {devices.gibibytes(size)}, and the device has "
                f"{devices.gibibytes(memory)}; lower batch_size or max_len"
            )
        place = stored.parallel.place
        rings = [
            GroupTable(
                ring.ring_table(batch_size, ring_pages, width), jnp.zeros(batch_size, "int32")
            )
            for _ in windowed[:1]
        ]
        return cls(
            pools=stored.empty(counts, page_size, num_query_buffers=batch_size),
            page_table=place(jnp.arange(pages, dtype=jnp.int32).reshape(batch_size, -1)),
            kv_lens=place(jnp.zeros(batch_size, jnp.int32)),
            positions=place(jnp.zeros(batch_size, jnp.int32)),
            overflowed=place(jnp.zeros(batch_size, bool)),
            max_len=max_len,
            backend=backend,
            sparse=stored.policy,
            max_prompt_len=max_prompt_len,
            max_drafts=max_drafts,
            _parallel=stored.parallel,
            _other_groups=place(tuple(rings)),
            _windowed=windowed,
            _ring_pages=ring_pages,
            _skipped=place(jnp.zeros(batch_size, jnp.int32)),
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
        return any(pools.query_buffers is not None for pools in self.pools) and not self._evicted

    @property
    def max_slots(self) -> int:
        """How many tokens a sequence can hold now."""
        return max_slots(self)[0]

    @property
    def steps_until_eviction(self) -> Int[Array, " batch"]:
        """Under `evict_every`, how many more tokens each sequence takes before a layer is cut."""
        if not (every := evicts_again(self)):
            raise ValueError("this cache's policy has no evict_every, or its prompt is incomplete")
        groups = zip(groups_of(self), tables_of(self), strict=True)
        left = (g.budget + every - table.kv_lens for g, table in groups if g.budget)
        return functools.reduce(jnp.minimum, left)


def evicts_again(cache: KVCache) -> int | None:
    """The policy's `evict_every`, once the prompt has been evicted."""
    return cache.sparse.evict_every if cache.sparse and cache._evicted else None


def groups_of(cache: KVCache) -> tuple[CacheGroup, ...]:
    count, policy = len(cache.pools), cache.sparse if cache._evicted else None
    budgets = policy.budgets(count - len(cache._windowed)) if policy else ()
    return cache_groups(count, budgets, cache._windowed)


def longest_step(cache: KVCache) -> int | None:
    """The most tokens that one pass may append to a row, if the windowed layers limit that."""
    wraps = cache._windowed and cache._ring_pages * cache.pools[0].page_size < cache.max_len
    return ring.SLACK if wraps else None


def tables_of(cache: KVCache) -> tuple[GroupTable, ...]:
    return GroupTable(cache.page_table, cache.kv_lens), *cache._other_groups


def with_tables(cache: KVCache, tables: Sequence[GroupTable], **changes: Any) -> KVCache:
    first, *others = tables
    return dataclasses.replace(cache, **first._asdict(), _other_groups=tuple(others), **changes)


def advanced(cache: KVCache, counts: Int[Array, " batch"], **changes: Any) -> KVCache:
    """Adds to the positions, and to the lengths of every cache group."""
    tables = [table._replace(kv_lens=table.kv_lens + counts) for table in tables_of(cache)]
    return with_tables(cache, tables, positions=cache.positions + counts, **changes)


def max_slots(cache: KVCache) -> list[int]:
    """How many tokens a sequence can hold in each cache group."""
    prompt, groups = cache.max_prompt_len, groups_of(cache)

    def of_group(group: CacheGroup, table: GroupTable) -> int:
        if group.windowed or not (prompt or evicts_again(cache)):
            return cache.max_len
        if prompt and not evicts_again(cache):
            rest = 0 if cache.awaits_eviction else cache.max_len - prompt
            return min(prompt, group.budget or prompt) + rest
        return table.page_table.shape[1] * cache.pools[0].page_size

    # During an eviction, the cache has its new groups but only its old tables. No table is read
    # then, so `cycle` only fills the places.
    return list(map(of_group, groups, itertools.cycle(tables_of(cache))))


def usual_slots(cache: KVCache) -> list[int]:
    """Those that a sequence needs under `evict_every`, outside a later turn's prefill."""
    every, most = evicts_again(cache) or 0, cache.max_len
    return [
        min(g.budget + every, most) + cache.max_drafts if g.budget else most
        for g in groups_of(cache)
    ]


def execution_of(cache: KVCache) -> ExecutionConfig:
    return ExecutionConfig(cache.backend, cache._parallel, cache_groups=groups_of(cache))


def check_cache(cache: object) -> None:
    if not isinstance(cache, KVCache):
        raise arguments.WrongType(f"cache must be a jaxllm.KVCache, not a {type(cache).__name__}")


@jax.jit(static_argnames="room")
@standard_promotion()
def _fork(cache: KVCache, rows: Int[Array, " rows"], room: int | None) -> KVCache:
    asked = cache._parallel.place(rows)
    rows = asked.clip(0, cache.batch_size - 1)
    shares = room is not None and not evicts_again(cache)
    new = dataclasses.replace(
        cache,
        positions=cache.positions[rows],
        _skipped=jnp.broadcast_to(cache._skipped, cache.batch_size)[rows],
        overflowed=cache.overflowed[rows] | (rows != asked),
        max_len=cache.max_len + (room or 0),
        branch=Branch(cache.kv_lens[rows], room) if room and shares else None,
    )

    def of_group(group: CacheGroup, pools: tuple[Pools, ...], item: tuple[GroupTable, int]) -> Any:
        (table, kv_lens), slots = item
        table, kv_lens, width = table[rows], kv_lens[rows], -(-slots // pools[0].page_size)
        if group.windowed:  # a ring's pages are written again, and so cannot be shared
            table = table.take(jnp.arange(min(cache._ring_pages, width)), axis=1, mode="clip")
            _, pools = fork.copied(cache._parallel, pools, rows, table)
            table = cache._parallel.place(ring.ring_table(len(rows), cache._ring_pages, width))
        elif room and shares:
            table, pools = fork.shared(cache._parallel, pools, table, kv_lens, room, width)
        else:
            table = table.take(jnp.arange(max(width, table.shape[1])), axis=1, mode="clip")
            table, pools = fork.copied(cache._parallel, pools, rows, table)
        return GroupTable(table, kv_lens), pools

    slots = usual_slots(new) if evicts_again(new) else max_slots(new)
    each = list(zip(tables_of(cache), slots, strict=True))
    tables, pools = map_groups(of_group, groups_of(cache), cache.pools, each)
    return with_tables(new, tables, pools=pools)
