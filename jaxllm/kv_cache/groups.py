"""The kinds of cache group. A group is the layers that hold the same tokens, and so share a page
table.

A spec says which arrays such a layer has, and which of a sequence's tokens lie in them. Memory,
sharding and the arithmetic of both page allocators follow from that. It is plain Python, since the
scheduler imports no JAX.
"""

import dataclasses
import math
from typing import Any, NamedTuple

PAGE_SIZE = 64


class ArraySpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any  # NumPy's, or None for int32
    head_axis: int | None = 1  # along which a mesh shards it

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * (4 if self.dtype is None else self.dtype.itemsize)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupSpec:
    """The defaults describe layers that keep the key and the value of every token."""

    layers: tuple[int, ...]
    page_size: int = PAGE_SIZE
    kv_heads: int = 1
    head_dim: int = 1
    dtype: Any = None
    backend: Any = "xla"  # of its attention and its writes
    budget: int | None = None  # the tokens that survive an eviction
    evict_every: int | None = None
    window_size: int = 0  # the last tokens, whose queries an eviction needs
    summary_size: int = 0  # the slots in a summary, under a policy that selects
    summary_dtype: Any = None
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

    def evicted(self, prompt_len: int) -> int:
        """How many tokens a complete prompt loses."""
        return 0

    def slots(self, prompt_len: int, positions: int) -> int:
        """The most that a sequence uses, from the end of its prompt up to this many positions."""
        return positions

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

    def pages(self, slots: int) -> int:
        return -(-slots // self.page_size)


class Full(GroupSpec):
    """Layers that attend to the whole text, and on which a sparse policy can act."""

    @property
    def cascades(self) -> bool:
        return not (self.summary_size or self.evict_every)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Evicting(Full):
    """A complete prompt is cut to `budget` tokens, and so is a sequence that has `evict_every`
    more."""

    budget: int
    q_heads: int = 1
    query_dtype: Any = None
    max_drafts: int = 0  # that a step may append and then take back

    def arrays(self, pages: int, buffers: int) -> dict[str, ArraySpec]:
        arrays = super().arrays(pages, buffers)
        # Rejected drafts must not overwrite the queries of the window.
        size = max(self.window_size, 1) + (self.max_drafts if self.evict_every else 0)
        shape = (buffers, size, self.q_heads, self.head_dim)
        arrays["query_buffers"] = ArraySpec(shape, self.query_dtype, head_axis=2)
        if self.evict_every:
            arrays["kept_positions"] = ArraySpec((buffers, self.kv_heads, self.budget), None)
        return arrays

    def evicted(self, prompt_len: int) -> int:
        return max(prompt_len - self.budget, 0)

    def slots(self, prompt_len: int, positions: int) -> int:
        slots = positions - self.evicted(prompt_len)
        if self.evict_every:
            return min(slots, self.budget + self.evict_every + self.max_drafts)
        return slots

    @property
    def bounded(self) -> bool:
        return self.evict_every is not None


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
