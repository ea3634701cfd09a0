"""From the model's last hidden states to logits, or to the scores of given tokens."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int

from jaxllm.config.model import Config
from jaxllm.layers.execution import ExecutionConfig
from jaxllm.layers.top_logprobs import TopLogprobs, greatest
from jaxllm.quant.slicing import slices_of_outputs
from pallas_kernels.gemm import Weight, matmul

SLICES = 32  # of the vocabulary, of which `scores` holds one at a time
LOGITS = jnp.dtype("float32")


class Scores(NamedTuple):
    logprobs: Float32[Array, "*tokens"]  # NaN for a target outside the vocabulary
    entropy: Float32[Array, "*tokens"] | None
    top: TopLogprobs | None


class LMHead(NamedTuple):
    """
    Attributes:
        hidden: The input of every layer, and then the normalised output of the last.
        sampled: The rows of that output whose logits are wanted.
    """

    hidden: tuple[Float[Array, "*tokens hidden"], ...]
    sampled: Float[Array, "*rows hidden"]
    head: Weight  # [shard, hidden]
    config: Config
    execution: ExecutionConfig  # its `parallel` says how the head's rows are sharded

    def logits(self) -> Float32[Array, "*rows vocab"]:
        x, backend = self.sampled, self.execution.backend
        if x.shape[:-1] == (1,) and self.head.dtype == x.dtype and backend != "xla":
            x = jnp.pad(x, ((0, 7), (0, 0)))  # for one row, XLA would widen the whole head
        shard = matmul(x, self.head, out_dtype=LOGITS, backend=backend, only_if_faster=True)
        return self.execution.parallel.all_gather(self._scaled(shard[: len(self.sampled)]), -1)

    def scores(
        self,
        targets: Int[Array, "*tokens"],
        temperature: Float32[Array, ""] | float = 1.0,
        entropy: bool = False,
        top: int = 0,
    ) -> Scores:
        """Of the token after every row. The backward pass computes each slice's logits again."""
        rows, dtype, parallel = self.head.shape[0], self.hidden[-1].dtype, self.execution.parallel
        height, first = -(-rows // SLICES), parallel.shard_index() * rows
        ids = jnp.arange(rows + -rows % height, dtype=jnp.int32).reshape(-1, height)
        wide = self.hidden[-1].astype(jnp.float32)  # the slices' gradients add up in this type

        @jax.checkpoint
        def read(head_slice: tuple[Weight, Array]) -> dict[str, Array]:
            head, ids = head_slice
            logits = matmul(wide.astype(dtype), head, out_dtype=LOGITS, backend="xla")
            logits, real = self._scaled(logits) / temperature, ids < rows
            found = {
                "picked": jnp.where((ids + first == targets[..., None]) & real, logits, 0).sum(-1),
                "total": jax.nn.logsumexp(logits, axis=-1, where=real),
            }
            if entropy:
                found["mean"] = (jax.nn.softmax(logits, where=real) * logits).sum(axis=-1)
            if top:
                values, places = greatest(jnp.where(real, lax.stop_gradient(logits), -jnp.inf), top)
                found |= {"values": values, "tokens": places + ids[0] + first}
            return found

        slices = lax.map(read, (slices_of_outputs(self.head, height), ids))
        slices = jax.tree.map(lambda x: parallel.all_gather(x, axis=0), slices)
        total = jax.nn.logsumexp(slices["total"], axis=0)
        known = (targets >= 0) & (targets < rows * parallel.num_shards)
        scores = Scores(jnp.where(known, slices["picked"].sum(axis=0) - total, jnp.nan), None, None)
        if entropy:
            mean = (jnp.exp(slices["total"] - total) * slices["mean"]).sum(axis=0)
            scores = scores._replace(entropy=total - mean)
        if top:
            values, tokens = (jnp.concatenate(slices[n], axis=-1) for n in ("values", "tokens"))
            values, places = lax.top_k(values, top)
            tokens = jnp.take_along_axis(tokens, places, axis=-1)
            scores = scores._replace(top=TopLogprobs(values - total[..., None], tokens))
        return scores

    def _scaled(self, logits: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
        logits, cap = logits / self.config.logits_scaling, self.config.final_logit_softcapping
        return cap * jnp.tanh(logits / cap) if cap else logits
