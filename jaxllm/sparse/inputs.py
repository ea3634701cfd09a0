"""What a policy's score functions are given."""

from typing import NamedTuple

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int

from jaxllm.parallel.tensor_parallel import ONE_DEVICE, TensorParallel
from pallas_kernels.backends import Backend

HEADS = "kv_heads"  # the name of the axis over which a score function is mapped
LOWEST = np.finfo(np.float32).min


@flax.struct.dataclass
class CachedPrompt:
    """The tokens that one KV head of one layer holds of one sequence. Keys and queries are rotated.

    They are a prompt or, under `evict_every`, what is left of it and of the output so far.

    Attributes:
        keys: Zeros from row `length` on, like `values`; those rows' scores do not matter.
        queries: Those of the last `window_size` tokens, oldest first, for every query head that
            reads this KV head.
    """

    keys: Float[Array, "n d"]
    values: Float[Array, "n d"]
    queries: Float[Array, "window group d"]
    length: Int[Array, ""]
    layer: Int[Array, ""]
    head: Int[Array, ""]
    _positions: Int[Array, " n"] | None = None
    _parallel: TensorParallel = flax.struct.field(pytree_node=False, default=ONE_DEVICE)
    _scores: Float32[Array, " n"] | None = None

    @property
    def slots(self) -> Int[Array, " n"]:
        """Each row's index."""
        return jnp.arange(len(self.keys))

    @property
    def positions(self) -> Int[Array, " n"]:
        """Each row's index in the whole text. Until a token has been evicted, that is its slot."""
        return self.slots if self._positions is None else self._positions

    @property
    def scores(self) -> Float32[Array, " n"]:
        """Each row's, as the last cut left it or the token got it, and with any attention since."""
        if self._scores is None:
            raise ValueError(
                "prompt.scores needs a policy with score_hidden, accumulate or a reconstruction"
            )
        return self._scores

    def mean_over_heads(self, scores: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        """Averages over the layer's KV heads, so that all of them can keep the same tokens."""
        return self._parallel.all_reduce(jax.lax.pmean(scores, HEADS)) / self._parallel.num_shards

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
        scores, seen = scores * d**-0.5, self.slots <= own[:, None, None]
        # Unlike with `softmax`, XLA need not write the result out if the caller only sums it.
        total = _logsumexp(jnp.where(seen, scores, LOWEST))
        return jnp.where(seen, jnp.exp(scores - total[..., None]), 0)


@jax.custom_jvp
def _logsumexp(x: Float32[Array, "*rows n"]) -> Float32[Array, "*rows"]:
    """It reads `x` once, as online softmax does, where JAX's own reads it twice."""

    def merge(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        (a_max, a_sum), (b_max, b_sum) = a, b
        factor = jnp.exp(-abs(a_max - b_max))
        total = jnp.where(a_max > b_max, a_sum + b_sum * factor, b_sum + a_sum * factor)
        return jnp.maximum(a_max, b_max), total

    start = LOWEST, np.float32(0)
    greatest, total = jax.lax.reduce((x, jnp.ones_like(x)), start, merge, (x.ndim - 1,))
    return greatest + jnp.log(total)


_logsumexp.defjvps(lambda dx, total, x: (jnp.exp(x - total[..., None]) * dx).sum(axis=-1))


class Candidates(NamedTuple):
    """The summaries that a step may select, as `pallas_kernels.score_summaries` takes them."""

    pages: Float[Array, "pages kv_heads rows 2*d"]
    page_table: Int[Array, "batch width"]
    counts: Int[Array, " batch"]
    backend: Backend
