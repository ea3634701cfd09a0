"""One layer's keys and values, in pages, or its recurrent states."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import flax.struct
import jax
import numpy as np
from jaxtyping import Array, Float, Float32, Int, Shaped


@flax.struct.dataclass
class LayerCache:
    """For an fp8 `dtype`, real = stored * scale.

    On the CPU fp8 is held as uint8, because XLA would copy an fp8 pool there at every write.

    A layer with latent attention has its rows in `k`, as one KV head. Its `v` has no channels.

    A sparse policy adds arrays:
    - A summary is the least and then the greatest stored key of some consecutive slots. It is
      written with the last of them, and means nothing until then.
    - A query buffer holds the last queries of a sequence that is still to be evicted. It is a ring,
      in which each lies at its token's index in the text, modulo the buffer's size.
    - Under `evict_every`, `kept_positions` are the indices in the text of what the last cut kept.
    - `scores` are the policy's own. Each query buffer's `num_observed` counts the tokens whose
      attention has joined them.
    - `head_lens` has, in a cut sequence's first page, how many tokens each head kept, and how many
      more than the budget that is.
    """

    stored_k: Shaped[Array, "pages kv_heads page_size d"]
    stored_v: Shaped[Array, "pages kv_heads page_size d"]
    scales: Float32[Array, " 2"] | None  # of keys and of values; None for 1
    dtype: np.dtype = flax.struct.field(pytree_node=False)
    stored_summaries: Shaped[Array, "pages kv_heads rows 2*d"] | None = None
    summary_dtype: np.dtype | None = flax.struct.field(pytree_node=False, default=None)
    query_buffers: Float[Array, "buffers size q_heads d"] | None = None
    kept_positions: Int[Array, "pages kv_heads page_size 1"] | None = None
    scores: Float32[Array, "pages kv_heads page_size 1"] | None = None
    num_observed: Int[Array, " buffers"] | None = None
    head_lens: Int[Array, "pages kv_heads 1 2"] | None = None
    features: Float[Array, "pages 1 page_size hidden"] | None = None  # that a drafter reads later

    @property
    def k(self) -> Float[Array, "pages kv_heads page_size d"]:
        return self.stored_k.view(self.dtype)

    @property
    def v(self) -> Float[Array, "pages kv_heads page_size d"]:
        return self.stored_v.view(self.dtype)

    def scale(self, which: int) -> Float32[Array, ""] | int:
        """Of the keys for 0, and of the values for 1."""
        return 1 if self.scales is None else self.scales[which]

    @property
    def summaries(self) -> Float[Array, "pages kv_heads rows 2*d"] | None:
        stored = self.stored_summaries
        return None if stored is None else stored.view(self.summary_dtype)

    @property
    def page_size(self) -> int:
        return self.stored_k.shape[2]

    def map_pages(self, function: Callable[[Array], Array]) -> Self:
        """Applies `function` to every array whose first axis is the page."""
        of_policy = "stored_summaries", "kept_positions", "scores", "head_lens"
        return self._map(function, "stored_k", "stored_v", "features", *of_policy)

    def map_buffers(self, function: Callable[[Array], Array]) -> Self:
        """Applies `function` to every array whose first axis is the query buffer."""
        return self._map(function, "query_buffers", "num_observed")

    def with_heads(self, count: int) -> Self:
        """A view of the same memory. With one head, each head's part of a page is a page."""
        return self.map_pages(lambda x: x.reshape(-1, count, *x.shape[2:]))

    def _map(self, function: Callable[[Array], Array], *names: str) -> Self:
        changes = jax.tree.map(function, {name: getattr(self, name) for name in names})
        return dataclasses.replace(self, **changes)


@flax.struct.dataclass
class LayerStates:
    """A recurrent layer's. They are numbered in the order in which its block asks for them."""

    states: dict[str, Shaped[Array, "slots shards ..."]]
    drafts: dict[str, Any]  # within a step, what it leaves for `PagedCache.drafts`

    def map_pages(self, function: Callable[[Array], Array]) -> Self:
        return dataclasses.replace(self, states=jax.tree.map(function, self.states))

    def map_buffers(self, _: Callable[[Array], Array]) -> Self:
        return self
