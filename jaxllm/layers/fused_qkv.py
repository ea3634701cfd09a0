"""What a layer hands to its `attend`."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxllm.layers.rope import Rotation
from pallas_kernels.attention import ScoreMod
from pallas_kernels.backends import Backend
from pallas_kernels.gemm import Norm
from pallas_kernels.kv_cache import HeadNorm, split_and_rotate


class FusedQKV(NamedTuple):
    """Each KV head's rows are its group's queries, then its key, then its value.

    RoPE and the `norms` before it, of each query, each key and perhaps each value, are not yet
    applied, since a kernel may do that as it writes the cache. The other fields are the layer's
    options of attention, as the kernels name them.
    """

    fused: Float[Array, "*tokens kv_heads group+2 d"]
    rotate: Rotation
    norms: tuple[Norm, ...] | None = None
    window_left: int = -1
    logits_soft_cap: float | None = None
    sinks: Float[Array, " q_heads"] | None = None
    score_mod: ScoreMod | None = None
    hidden: Float[Array, "*tokens hidden"] | None = None  # the layer's input, for a sparse policy
    shared: Any = None  # the new state of the layer whose keys and values take the place of these

    def with_queries_times(self, factor: float | Float[Array, "*tokens"]) -> "FusedQKV":
        if isinstance(factor, Array):
            assert not self.norms, "a config refuses query_scaling with qk_norm"
            factor = factor[..., None, None, None]
        elif factor == 1:
            return self
        elif self.norms:  # the norm would undo a factor that came before it
            q, *others = self.norms
            factor *= getattr(q, "factor", 1)
            return self._replace(norms=(HeadNorm(q.scale, q.epsilon, q.offset, factor), *others))
        rows = self.fused.shape[-2]
        factors = jnp.where(jnp.arange(rows)[:, None] < rows - 2, factor, 1)
        fused = self.fused.astype(jnp.float32) * factors
        return self._replace(fused=fused.astype(self.fused.dtype))

    def apart(self, backend: Backend = "xla") -> tuple[Float[Array, "*tokens _ d"], ...]:
        """The queries and the keys after their norms and RoPE, and the values."""
        return split_and_rotate(self.fused, self.norms, *self.rotate, backend)
