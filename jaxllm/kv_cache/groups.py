"""The kinds of cache group. A group is the layers that hold the same tokens, and so share a page
table.

A spec says which arrays such a layer has, and which of a sequence's tokens lie in them. Memory,
sharding and the arithmetic of both page allocators follow from that. It is plain Python, since the
scheduler imports no JAX.
"""

import dataclasses
import math
from fractions import Fraction
from typing import Any, NamedTuple

PAGE_SIZE = 64

type Count = Any  # a Python integer, or an array of them on the device


class ArraySpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any  # NumPy's, or the name of a type of four bytes
    head_axis: int | None = 1  # along which a mesh shards it

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * (4 if isinstance(self.dtype, str) else self.dtype.itemsize)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupSpec:
    """The defaults describe layers that keep the key and the value of every token."""

    layers: tuple[int, ...]
    page_size: int = PAGE_SIZE
    kv_heads: int = 1
    head_dim: int = 1
    dtype: Any = None
    backend: Any = "xla"  # of its attention and its writes
    budget: int | Fraction | None = None  # the tokens that survive a cut, or their share
    evict_every: int | None = None
    window_size: int = 0  # the last tokens, whose queries an eviction needs
    accumulates: bool = False  # whether a token's score depends on all the queries after it
    summary_size: int = 0  # the slots in a summary, under a policy that selects
    summary_dtype: Any = None
    topks: tuple[int, ...] = ()  # the summaries that a step reads, in each layer
    selection_backend: Any = "xla"
    feature_size: int = 0  # of a vector that each slot has beside its keys, for a drafter

    def arrays(self, pages: int, buffers: int) -> dict[str, ArraySpec]:
        """Those of each layer, by their names in `LayerCache`."""
        pool = ArraySpec((pages, self.kv_heads, self.page_size, self.head_dim), self.dtype)
        arrays = {"stored_k": pool, "stored_v": pool}
        if self.summary_size:
            shape = (pages, self.kv_heads, self.page_size // self.summary_size, 2 * self.head_dim)
            arrays["stored_summaries"] = ArraySpec(shape, self.summary_dtype)
        if self.feature_size:
            shape = (pages, 1, self.page_size, self.feature_size)
            arrays["features"] = ArraySpec(shape, self.dtype, head_axis=None)
        return arrays

    def budget_of(self, cut_len: Count) -> Count:
        """The most tokens that survive when this many are cut."""
        return cut_len

    def kept(self, cut_len: Count) -> Count:
        return _lesser(self.budget_of(cut_len), cut_len)

    def evicted(self, cut_len: Count) -> Count:
        return cut_len - self.kept(cut_len)

    def slots(self, cut_len: int, positions: int) -> int:
        """The most tokens that a sequence holds, from its cut up to this many positions."""
        return positions

    def slack(self, cut_len: Count) -> Count:
        """The slots that it needs beyond those, if its heads differ in length."""
        return 0

    def lead(self, cut_len: int) -> int:
        """How many more tokens one of its heads may hold."""
        return 0

    def pages_for(self, cut_len: int, positions: int) -> int:
        return self.pages(self.slots(cut_len, positions) + self.slack(cut_len))

    def longest_head(self, cut_len: int, positions: int) -> int:
        return min(self.slots(cut_len, positions) + self.lead(cut_len), positions)

    def table_width(self, cut_len: int, positions: int) -> int:
        """Each head's table is as wide as the sequence's."""
        longest = self.pages(self.longest_head(cut_len, positions))
        return max(self.pages_for(cut_len, positions), longest)

    def shared_pages(self, slots: Count) -> Count:
        """The leading pages that a sequence of this length never writes again."""
        return 0 * slots if self.private else _greater(slots - self.margin, 0) // self.page_size

    @property
    def unshared_slots(self) -> int:
        """The most that a sequence has after those pages, unless it is `private`."""
        return self.page_size - 1 + 2 * self.margin

    @property
    def margin(self) -> int:
        """How far from its length a sequence's next token may lie."""
        return 0

    @property
    def private(self) -> bool:
        """Whether a sequence may write any of its pages again, so that a fork copies them all."""
        return self.evict_every is not None

    def first_needed(self, position: int) -> int:
        """The first slot that a query at this position or a later one can see."""
        return 0

    def held(self, pages: int, tokens_per_step: int) -> int:
        """How many of a sequence's pages it needs at the same time."""
        return pages

    @property
    def bounded(self) -> bool:
        """Whether a text may grow for ever in the same memory."""
        return False

    @property
    def cascades(self) -> bool:
        """Whether sequences that share pages can read them together when they decode."""
        return False

    def pages(self, slots: Count) -> Count:
        return -(-slots // self.page_size)


class Full(GroupSpec):
    """Layers that attend to the whole text, and on which a sparse policy can act."""

    @property
    def cascades(self) -> bool:
        return not (self.summary_size or self.evict_every)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evicting(Full):
    """A complete prompt is cut to `budget`, and so is a sequence that has `evict_every` more."""

    budget: int | Fraction
    q_heads: int = 1
    query_dtype: Any = None
    max_drafts: int = 0  # that a step may append and then take back
    keeps_scores: bool = False

    def arrays(self, pages: int, buffers: int) -> dict[str, ArraySpec]:
        arrays, by_slot = super().arrays(pages, buffers), (pages, self.kv_heads, self.page_size, 1)
        size = max(self.window_size, 1)
        if self.keeps_scores:
            arrays["scores"] = ArraySpec(by_slot, "float32")
        if self.evict_every:
            arrays["kept_positions"] = ArraySpec(by_slot, "int32")
            if self.accumulates:
                arrays["num_observed"] = ArraySpec((buffers,), "int32", head_axis=None)
                size = max(size, self.evict_every)
            size += self.max_drafts  # rejected drafts must not overwrite the queries before them
        shape = (buffers, size, self.q_heads, self.head_dim)
        return arrays | {"query_buffers": ArraySpec(shape, self.query_dtype, head_axis=2)}

    def budget_of(self, cut_len: Count) -> Count:
        if isinstance(self.budget, int):
            return self.budget
        return _greater(_part(self.budget, cut_len), self.window_size + 1)

    def slots(self, cut_len: int, positions: int) -> int:
        slots = positions - self.evicted(cut_len)
        if self.evict_every:
            return min(slots, self.budget_of(cut_len) + self.evict_every + self.max_drafts)
        return slots

    @property
    def bounded(self) -> bool:
        return self.evict_every is not None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Adaptive(Evicting):
    """The KV heads share the budget, so each has a length of its own. A sequence's length is their
    mean, and `heads.py` divides its pages among them.

    A head's tokens lie on that head's device. So on a mesh, each device has room for the case that
    its heads take all they can.
    """

    head_floor: Fraction = Fraction(0)  # the share of the budget that each head is sure of
    num_shards: int = 1
    all_kv_heads: int = 1  # of all devices

    def arrays(self, pages: int, buffers: int) -> dict[str, ArraySpec]:
        lens = ArraySpec((pages, self.kv_heads, 1, 2), "int32")
        return super().arrays(pages, buffers) | {"head_lens": lens}

    def floor(self, budget: Count) -> Count:
        return _greater(_part(self.head_floor, budget), self.window_size)

    def slack(self, cut_len: Count) -> Count:
        return self.margin + self._taken_from(self.num_shards - 1, cut_len)

    def lead(self, cut_len: int) -> int:
        return self._taken_from(self.all_kv_heads - 1, cut_len)

    @property
    def margin(self) -> int:
        return self.page_size - 1

    @property
    def private(self) -> bool:
        return super().private or self.num_shards > 1

    def _taken_from(self, others: int, cut_len: Count) -> Count:
        """The most that a head gains when so many others are left with their floor."""
        budget = self.budget_of(cut_len)
        spare = others * (budget - self.floor(budget))
        return spare if self.evict_every else _lesser(spare, self.evicted(cut_len))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Window(GroupSpec):
    """A query sees itself and the `window_left` tokens before it. No sparse policy acts on it."""

    window_left: int

    def first_needed(self, position: int) -> int:
        return max(position - self.window_left, 0)

    def held(self, pages: int, tokens_per_step: int) -> int:
        """A step writes all its tokens before it attends, and may begin and end in mid-page."""
        return min(pages, self.pages(self.window_left + tokens_per_step - 1) + 1)

    @property
    def bounded(self) -> bool:
        return True


@dataclasses.dataclass(frozen=True, kw_only=True)
class Latent(GroupSpec):
    """One row of `head_dim` channels for each token. All heads read it, so no mesh shards it."""

    def arrays(self, pages: int, buffers: int) -> dict[str, ArraySpec]:
        return {
            name: ArraySpec((pages, 1, self.page_size, channels), self.dtype, head_axis=None)
            for name, channels in (("stored_k", self.head_dim), ("stored_v", 0))
        }

    @property
    def cascades(self) -> bool:
        return True


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recurrent(GroupSpec):
    """Layers that keep states in place of keys and values. A sequence has one "page", its slot.

    The `states` are one device's, since a block's weights are sharded and its states follow.
    """

    states: tuple[tuple[tuple[int, ...], Any], ...] = ()  # the shape and the type of each
    num_shards: int = 1

    def arrays(self, pages: int, buffers: int) -> dict[str, ArraySpec]:
        return {
            str(index): ArraySpec((pages, self.num_shards, *shape), dtype)
            for index, (shape, dtype) in enumerate(self.states)
        }

    def pages(self, slots: Count) -> Count:
        return _lesser(slots, 1)

    @property
    def private(self) -> bool:
        return True

    @property
    def bounded(self) -> bool:
        return True


def _part(share: Fraction, count: Count) -> Count:
    """Rounded down, with no product that could overflow."""
    whole, rest = divmod(count, share.denominator)
    return whole * share.numerator + rest * share.numerator // share.denominator


def _greater(a: Count, b: Count) -> Count:
    return a + (b - a) * (b > a)


def _lesser(a: Count, b: Count) -> Count:
    return a + (b - a) * (b < a)
