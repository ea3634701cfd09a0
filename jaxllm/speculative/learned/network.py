"""The parts that learned drafters are made of, bound to their weights and to a target."""

import functools
import math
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
from jaxllm.layers.rope import Rotation, rotation
from jaxllm.models.params import Params
from jaxllm.models.sharding import tensor_parallel
from jaxllm.parallel.tensor_parallel import TensorParallel
from jaxllm.quant import leaves
from jaxllm.speculative.learned.past import Past
from pallas_kernels.backends import Backend
from pallas_kernels.gemm import Norm, last_outputs, matmul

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
        """The keys and values that a layer makes of `x`. Of each group's queries, which nobody
        reads, it makes only the one that a `FusedQKV` must have."""
        config, path = self.config, (f"layer_{layer}", "attention")
        qkv, shape = self.weights[path[0]]["attention"]["qkv"], (3, config.head_dim)
        weight = qkv["weight"].reshape(config.num_key_value_heads, -1, x.shape[-1])
        fused = last_outputs(x, weight, math.prod(shape), self.backend)
        fused = fused.reshape(*fused.shape[:-1], *shape)
        fused = fused + qkv["bias"][:, -3:] if config.qkv_bias else fused
        norms = tuple(self.norm(*path, f"{n}_norm") for n in "qk") if config.qk_norm else None
        return FusedQKV(fused, self._rotation(positions), norms)

    def layer(
        self,
        layer: int,
        x: Float[Array, "tokens inputs"],
        norm: Norm | None,
        residual: Hidden,
        positions: Int[Array, "anchors rows"],
        attend: Callable[[FusedQKV], Heads],
    ) -> Hidden:
        """Attention on `norm(x)`, and then the MLP."""

        def at_positions(heads: Array, norms: tuple[Norm, ...] | None) -> Heads:
            return attend(FusedQKV(heads, self._rotation(positions.ravel()), norms))

        name, settings = f"layer_{layer}", (self.config, ExecutionConfig(self.backend))
        own = {"params": self.weights[name]["attention"]}
        attended: Any = Attention(*settings).apply(own, x, norm, residual, at_positions)
        found: Any = MLP(*settings).apply(
            {"params": self.weights[name]["mlp"]}, attended, self.norm(name, "mlp_norm"), attended
        )
        return found

    def by_anchor(self, qkv: FusedQKV, rows: int) -> list[Heads]:
        """The queries, the keys and the values."""
        return [part.reshape(-1, rows, *part.shape[1:]) for part in qkv.apart(self.backend)]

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

    def _rotation(self, positions: Int[Array, "*tokens"]) -> Rotation:
        return rotation(self.config, positions, jnp.zeros_like(positions))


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
    # Term by term, so that XLA makes one kernel of all that follows.
    scores = [lse.reshape(*q.shape[:4], 1), *jnp.split(scores, scores.shape[4], axis=4)]
    peak = jax.lax.stop_gradient(functools.reduce(jnp.maximum, scores))
    weights = [jnp.exp(score - peak) for score in scores]
    values = before.reshape(q.shape), *jnp.unstack(v, axis=4)
    out = functools.reduce(jnp.add, map(jnp.multiply, weights, values)) / sum(weights)
    return out.astype(q.dtype).swapaxes(1, 2).reshape(anchors, rows, -1, d)
