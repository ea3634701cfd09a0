"""What a policy's score functions are given."""

from typing import NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels.backends import Backend


@flax.struct.dataclass
class CachedPrompt:
    """One prompt, as one KV head of one layer holds it. Keys and queries are rotated.

    Attributes:
        keys: Zeros from row `length` on, like `values`; those rows' scores do not matter.
        queries: Those of the prompt's last `window_size` tokens, oldest first, for every query
            head that reads this KV head.
    """

    keys: Float[Array, "n d"]
    values: Float[Array, "n d"]
    queries: Float[Array, "window group d"]
    length: Int[Array, ""]
    layer: Int[Array, ""]
    head: Int[Array, ""]

    @property
    def positions(self) -> Int[Array, " n"]:
        return jnp.arange(len(self.keys))

    def attention(self) -> Float32[Array, "window group n"]:
        """The causal attention that the queries give to the keys."""
        window, _, d = self.queries.shape
        scores = jnp.einsum(
            "wgd,nd->wgn",
            self.queries,
            self.keys,
            precision="highest",
            preferred_element_type=jnp.float32,
        )
        own = self.length - window + jnp.arange(window)
        return jax.nn.softmax(scores * d**-0.5, where=self.positions <= own[:, None, None])


class Candidates(NamedTuple):
    """The summaries that a step may select, as `pallas_kernels.score_summaries` takes them."""

    pages: Float[Array, "pages kv_heads rows 2*d"]
    page_table: Int[Array, "batch width"]
    counts: Int[Array, " batch"]
    backend: Backend
