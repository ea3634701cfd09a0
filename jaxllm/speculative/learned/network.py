"""The parts that learned drafters are made of, bound to their weights and to a target."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Float32, Int

from jaxllm.config.model import Config
from jaxllm.layers.blocks import MLP, Attention, Hidden
from jaxllm.layers.execution import ExecutionConfig
from jaxllm.layers.fused_qkv import FusedQKV
from jaxllm.layers.lm_head import LMHead
from jaxllm.layers.rope import rotation
from jaxllm.models.params import Params
from jaxllm.models.sharding import tensor_parallel
from jaxllm.parallel.tensor_parallel import TensorParallel
from jaxllm.quant import leaves
from jaxllm.speculative.learned.past import Past
from pallas_kernels.backends import Backend
from pallas_kernels.gemm import Norm, matmul

type Heads = Float[Array, "anchors rows heads d"]


class Network(NamedTuple):
    """`target` is one device's shard. It lends the embedding and the head that `weights` lack."""

    weights: dict[str, Any]
    config: Config
    token_ids: np.ndarray | None  # of a smaller vocabulary
    target: Params
    backend: Backend = "xla"

    def norm(self, *path: str) -> Norm:
        held = self.weights
        for name in path:
            held = held[name]
        return Norm(held["scale"], self.config.rms_norm_eps)

    def linear(self, x: Float[Array, "*rows inputs"], name: str) -> Float[Array, "*rows outputs"]:
        return matmul(x, self.weights[name], backend=self.backend, only_if_faster=True)

    def embed(self, tokens: Int[Array, "*tokens"]) -> Hidden:
        return self.weights.get("embedding", self.target.weights["embedding"])[tokens]

    def heads(self, layer: int, x: Float[Array, "*tokens inputs"], positions: Array) -> FusedQKV:
        """What a layer makes of `x` before it attends."""
        found = []

        def keep(qkv: FusedQKV) -> Array:
            found.append(qkv)
            return qkv.fused[..., :-2, :]

        self._attention(layer, x, None, None, positions, keep)
        return found[0]

    def layer(
        self,
        layer: int,
        x: Float[Array, "tokens inputs"],
        norm: Norm | None,
        residual: Hidden,
        positions: Int[Array, "anchors rows"],
        attend: Callable[[Heads, Heads, Heads], Heads],
    ) -> Hidden:
        """Attention on `norm(x)`, and then the MLP. `attend` gets q, k and v."""

        def by_anchor(qkv: FusedQKV) -> Array:
            parts = qkv.apart(self.backend)
            return attend(*(part.reshape(*positions.shape, *part.shape[1:]) for part in parts))

        x = self._attention(layer, x, norm, residual, positions.ravel(), by_anchor)
        name, mlp = f"layer_{layer}", MLP(self.config, ExecutionConfig(self.backend))
        found: Any = mlp.apply(
            {"params": self.weights[name]["mlp"]}, x, self.norm(name, "mlp_norm"), x
        )
        return found

    def logits(self, normalised: Hidden) -> Float32[Array, "tokens draft_vocab"]:
        target, shards = self.target, 1
        if (head := self.weights.get("head")) is None:
            weights = leaves.assembled(target.weights, target.round_activations)
            head = weights["embedding" if target.config.tie_word_embeddings else "head"]
            shards = tensor_parallel(target).head_shards(target.config)
        execution = ExecutionConfig(self.backend, TensorParallel(None, shards))
        logits = LMHead((), normalised, head, self.config, execution).logits()
        return (
            logits
            if self.token_ids is None or "head" in self.weights
            else logits[:, self.token_ids]
        )

    def in_target_vocabulary(
        self, logits: Float32[Array, "*rows draft_vocab"]
    ) -> Float32[Array, "*rows vocab"]:
        if self.token_ids is None:
            return logits
        places = np.full(self.config.vocab_size, len(self.token_ids), np.int32)
        places[self.token_ids] = np.arange(len(self.token_ids))
        return logits.at[..., places].get(mode="fill", fill_value=-jnp.inf)

    def _attention(
        self, layer: int, x: Array, norm: Any, residual: Any, positions: Array, attend: Any
    ) -> Any:
        rotate = rotation(self.config, positions, jnp.zeros_like(positions))
        weights = {"params": self.weights[f"layer_{layer}"]["attention"]}
        return Attention(self.config, ExecutionConfig(self.backend)).apply(
            weights, x, norm, residual, lambda heads, norms: attend(FusedQKV(heads, rotate, norms))
        )


def attend_with_drafts(
    past: Past,
    layer: int,
    q: Heads,
    k: Heads,
    v: Heads,
    *,
    seen: Bool[np.ndarray, "rows keys"] | bool = True,
    first: int = 0,
    window: int | None = None,
) -> Heads:
    """Attends to the past, and to those of the drafts' own keys that are `seen`."""
    (anchors, rows, _, d), kv_heads = q.shape, k.shape[2]
    q = q.reshape(anchors, rows, kv_heads, -1, d).swapaxes(1, 2)
    before, lse = past.attend(layer, q.reshape(anchors, kv_heads, -1, d), first, window)
    # These products are too small for a matmul's kernel.
    k, v = (x.swapaxes(1, 2)[:, :, None, None].astype(jnp.float32) for x in (k, v))
    scores = (q[..., None, :] * k).sum(axis=5) * d**-0.5
    scores = jnp.where(np.broadcast_to(seen, (rows, k.shape[4]))[:, None], scores, -jnp.inf)
    weights = jax.nn.softmax(jnp.concatenate([lse.reshape(*q.shape[:4], 1), scores], axis=4))
    out = weights[..., :1] * before.reshape(q.shape) + (weights[..., 1:, None] * v).sum(axis=4)
    return out.astype(q.dtype).swapaxes(1, 2).reshape(anchors, rows, -1, d)
