"""What the public attention ops hand to a backend. Inside a kernel, the arrays are references."""

import dataclasses
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.quantize import saturate
from pallas_kernels.slots import sequence_of_rows, usable_lens

PACKED_STEP = 128  # the page of packed keys is padded to a multiple of this
INVARIANT_BLOCK = 64  # the keys that both kernels take at a time under batch invariance
type Attended = tuple[Float[Array, "*rows value_d"], Float32[Array, "*rows"] | None]  # and its LSE
type Gradients = tuple[Array, Array, Array, Any]  # of q, k, v and the `TracedScoreMod`


class Selection(NamedTuple):
    """Where the keys of a sparse decode come from, for a `score_mod`. Each sequence has one KV
    head and one query, which stands at its last slot."""

    heads: Int[Array, "batch q_heads"]
    slots: Int[Array, "batch slots"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PagedKV:
    """Sequence b has the slots from `firsts[b]`, or from 0, up to `lens[b]`.

    Besides the pools' layouts there are two of rank 3, which `as_pools` turns into pools:
    - "packed" keys are `[keys, heads, d]`: one long page, which all sequences share.
    - "latent" keys are `[pages, page_size, d]`. There is no `v`, for a value is the first
      `latent_size` channels of its key.

    `origins` has the places at which a `score_mod` takes each sequence's slot 0 to lie, for its
    queries and for its keys. `splits` is the plan of a cascade, which only Mosaic follows.
    """

    k: Float[Array, "... d"]
    v: Float[Array, "... value_d"] | None
    table: Int[Array, "batch width"]
    lens: Int[Array, " batch"]
    firsts: Int[Array, " batch"] | None = None
    layout: Literal["HND", "NHD", "packed", "latent"] = dataclasses.field(
        default="HND", metadata={"static": True}
    )
    latent_size: int = dataclasses.field(default=0, metadata={"static": True})
    origins: tuple[Int[Array, " batch"], Int[Array, " batch"]] | None = None
    selection: Selection | None = None
    splits: Any = None

    @property
    def pages(self) -> int:
        return self.k.shape[0]

    @property
    def heads(self) -> int:
        if self.layout == "latent":
            return 1
        return self.k.shape[2 if self.layout == "NHD" else 1]

    @property
    def page_size(self) -> int:
        if self.layout == "packed":
            return max(-(-len(self.k) // PACKED_STEP), 1) * PACKED_STEP
        return self.k.shape[2 if self.layout == "HND" else 1]

    @property
    def value_size(self) -> int:
        return self.latent_size if self.v is None else self.v.shape[-1]

    def as_pools(self) -> Self:
        """As pools, with lengths that no lookup can follow out of the table.

        A backend calls this under its `jit`, outside which a reshape would be a copy.
        """
        k, v, layout = self.k, self.v, self.layout
        if layout == "latent":
            k, layout = k[:, None], "HND"
        elif layout == "packed":
            padding = ((0, self.page_size - len(k)), (0, 0), (0, 0))
            (k, v), layout = jax.tree.map(lambda x: jnp.pad(x, padding)[None], (k, v)), "NHD"
        table, lens = (
            self.table.astype(jnp.int32),
            usable_lens(self.lens, self.table, self.page_size),
        )
        return dataclasses.replace(self, k=k, v=v, table=table, lens=lens, layout=layout)

    def in_pages(self, page_size: int) -> Self:
        """Copies packed keys to a pool, in which each sequence begins with a page of its own."""
        assert self.firsts is not None and self.origins
        lens, width = jnp.maximum(self.lens - self.firsts, 0), max(-(-len(self.k) // page_size), 1)
        starts = jnp.pad(jnp.cumsum(-(-lens // page_size), dtype=jnp.int32), (1, 0))
        owners = sequence_of_rows(starts, count := width + len(lens) - 1)
        rows = self.firsts[owners] + (jnp.arange(count) - starts[owners]) * page_size
        rows = rows[:, None] + jnp.arange(page_size)
        k, v = jax.tree.map(lambda x: jnp.take(x, rows, axis=0, mode="clip"), (self.k, self.v))
        table = starts[:-1, None] + jnp.arange(width, dtype=jnp.int32)
        origins = self.origins[0] - self.firsts, self.origins[1] - self.firsts
        return type(self)(k, v, table, lens, layout="NHD", origins=origins)

    def origins_of(self, sequence: Any) -> tuple[Any, Any]:
        return (self.origins[0][sequence], self.origins[1][sequence]) if self.origins else (0, 0)

    def of(self, sequences: Int[Array, " some"] | slice) -> Self:
        names = "table", "lens", "firsts", "origins", "selection"
        fields = {name: getattr(self, name) for name in names}
        return dataclasses.replace(self, **jax.tree.map(lambda x: x[sequences], fields))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class AttentionConfig:
    """Which keys a query sees, and how they are weighed. Traced scales replace the fixed ones.

    `score_mod` includes the cap and the slopes. Only Triton, which cannot run it, reads those.
    """

    out_dtype: np.dtype = dataclasses.field(metadata={"static": True})
    fixed_scales: tuple[float, float] = dataclasses.field(metadata={"static": True})
    causal: bool = dataclasses.field(default=True, metadata={"static": True})
    window_left: int = dataclasses.field(default=-1, metadata={"static": True})
    logits_soft_cap: float | None = dataclasses.field(default=None, metadata={"static": True})
    return_lse: bool = dataclasses.field(default=False, metadata={"static": True})
    batch_invariant: bool = dataclasses.field(default=False, metadata={"static": True})
    traced_scales: Float32[Array, " 2"] | None = None
    sinks: Float32[Array, "..."] | None = None
    alibi_slopes: Float32[Array, "..."] | None = None
    score_mod: Any = None  # a `TracedScoreMod`, or for a Mosaic kernel a `KernelScoreMod`

    def scales(self) -> tuple[Any, Any]:
        """Those of the scores and of the output."""
        traced = self.traced_scales
        return self.fixed_scales if traced is None else (traced[0], traced[1])

    def score_scales(self) -> tuple[Any, Any]:
        """The scores' scale comes before a `score_mod`. Without one, the softmax applies it."""
        return (self.scales()[0], 1.0) if self.score_mod else (1.0, self.scales()[0])


class Cotangents(NamedTuple):
    """What the backward pass knows of each query. `gradient.py` says what they mean."""

    d_out: Float[Array, "tokens q_heads value_d"]
    lse: Float32[Array, "tokens q_heads"]
    delta: Float32[Array, "tokens q_heads"]


def as_operand(q: Float[Array, "*shape"], pool: Array) -> Float[Array, "*shape"]:
    """With an fp8 pool a GPU multiplies in float16, to which fp8 widens most cheaply."""
    return saturate(q, jnp.float16 if pool.dtype.itemsize == 1 else pool.dtype)
