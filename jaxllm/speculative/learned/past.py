"""What a learned drafter knows of the text before an anchor, which is the token it drafts from.

Drafting reads that from pages, and training from whole rows.
"""

import dataclasses
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int

import pallas_kernels
from jaxllm.kv_cache import write
from jaxllm.kv_cache.batch import Batch, Sequences
from jaxllm.kv_cache.groups import Window
from jaxllm.kv_cache.paged_cache import PagedCache
from jaxllm.layers.fused_qkv import FusedQKV

HIDDEN = -1e30  # as a score. With -inf, an anchor that has no past would have NaN gradients.

type Queries = Float[Array, "anchors kv_heads rows d"]
type Attended = tuple[Queries, Float32[Array, "anchors kv_heads rows"]]  # with its LSE


class Past(Protocol):
    @property
    def positions(self) -> Int[Array, " anchors"]: ...

    def last_features(self) -> Float[Array, "anchors hidden"]:
        """Those of the token before the anchor."""

    def attend(self, layer: int, q: Queries, first: int, window: int | None) -> Attended:
        """Over the slots before the anchor, from `first` on, and at most the last `window`."""


@dataclasses.dataclass
class InPages:
    """`room` counts the slots from the anchor's on that `observe` overwrites later in the step."""

    cache: PagedCache
    sequences: Sequences
    room: int

    @property
    def positions(self) -> Int[Array, " anchors"]:
        return self.sequences.positions

    def last_features(self) -> Float[Array, "anchors hidden"]:
        table, rows = self.sequences.tables[0].page_table, jnp.arange(len(self.positions))
        return features_before(self.cache, table, rows, self.positions)

    def attend(self, layer: int, q: Queries, first: int, window: int | None) -> Attended:
        """To the kernel, a KV head's rows are the heads of one query at the last slot."""
        (table, lens), spec, pool = (
            self.sequences.tables[0],
            self.cache.spec,
            self.cache.pools[layer],
        )
        group, slots = spec.groups[0], self.sequences.decode_slots
        # A target whose layers all have a window gives up the pages before it.
        windows = [x for x in (window, getattr(group, "window_left", None)) if x]
        options: Any = {"window_left": min(windows, default=0) - 1, "backend": group.backend}
        if first:
            options["backend"] = spec.asked
            options["score_mod"] = lambda score, _, __, key: jnp.where(key < first, -jnp.inf, score)
        where = table[:, : slots and group.pages(slots)], lens
        out, lse = pallas_kernels.paged_decode(
            q.reshape(len(q), 1, -1, q.shape[3]), pool.k, pool.v, *where, return_lse=True, **options
        )
        return out.reshape(q.shape), lse.reshape(q.shape[:3])

    def can_hold(self, rows: int) -> bool:
        """Slots beyond its room may have no page. Under a window, the kernel would show each row
        another part of the past."""
        return rows <= self.room and not isinstance(self.cache.spec.groups[0], Window)

    def append_and_attend(self, layer: int, qkv: FusedQKV) -> Float[Array, "anchors rows heads d"]:
        """Each of an anchor's rows sees the past and all of them. It takes fewer kernels than
        `attend` and a merge."""
        pools, backend = list(self.cache.pools), self.cache.spec.groups[0].backend
        shape = len(self.positions), len(qkv.fused) // len(self.positions)
        batch, size = Batch.decode(self.sequences, jnp.zeros(shape, int)), pools[layer].page_size
        q, pools[layer] = write.append(
            pools[layer], qkv, batch.slot_mapping(size), backend, shape[1]
        )
        self.cache = dataclasses.replace(self.cache, pools=tuple(pools))
        keys = pools[layer].k, pools[layer].v, batch.decode_table(size), batch.table.kv_lens
        q = q.reshape(*shape, *q.shape[1:])
        return pallas_kernels.paged_decode(q, *keys, causal=False, backend=backend)


def features_before(
    cache: PagedCache,
    table: Int[Array, "batch width"],
    sequences: Int[Array, " n"],
    positions: Int[Array, " n"],
) -> Float[Array, "n hidden"]:
    """A text's first token gets its own."""
    pool, slots = cache.pools[0], jnp.maximum(positions - 1, 0)
    assert pool.features is not None
    return pool.features[table[sequences, slots // pool.page_size], 0, slots % pool.page_size]


class InRows(NamedTuple):
    anchors: Int[Array, "batch count"]
    features: Float[Array, "batch length hidden"]
    keys: list[Float[Array, "batch length kv_heads d"]]  # of each layer
    values: list[Float[Array, "batch length kv_heads d"]]
    reach: int  # the most slots before an anchor that pages would still hold

    @property
    def positions(self) -> Int[Array, " anchors"]:
        return self.anchors.ravel()

    def last_features(self) -> Float[Array, "anchors hidden"]:
        where = jnp.maximum(self.anchors - 1, 0)[..., None]
        return jnp.take_along_axis(self.features, where, axis=1).reshape(self.anchors.size, -1)

    def attend(self, layer: int, q: Queries, first: int, window: int | None) -> Attended:
        slots, anchors = jnp.arange(self.features.shape[1]), self.anchors[..., None, None, None]
        oldest = anchors - min(window or self.reach, self.reach)
        seen = (slots >= first) & (slots < anchors) & (slots >= oldest)

        @jax.checkpoint
        def attend(q: Array, k: Array, v: Array) -> Attended:
            scores = jnp.einsum("bahrd,bkhd->bahrk", q, k, preferred_element_type=jnp.float32)
            scores = jnp.where(seen, scores * q.shape[4] ** -0.5, HIDDEN)
            weights = jax.nn.softmax(scores).astype(v.dtype)
            return jnp.einsum("bahrk,bkhd->bahrd", weights, v), jax.nn.logsumexp(scores, axis=4)

        by_row = q.reshape(*self.anchors.shape, *q.shape[1:])
        out, lse = attend(by_row, self.keys[layer], self.values[layer])
        return out.reshape(q.shape), lse.reshape(q.shape[:3])
