"""From the model's last hidden states to logits, or to the logprobs of given tokens."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int

from jaxllm.model.sharding import Split

SLICES = 32  # of the vocabulary, of which `logprobs` holds one at a time


class Readout(NamedTuple):
    """`hidden` has the input of every layer, and then the normalised output of the last."""

    hidden: tuple[Float[Array, "*tokens hidden"], ...]
    head: Float[Array, "share hidden"]
    split: Split  # of the head's rows

    def logits(self) -> Float32[Array, "*tokens vocab"]:
        return self.split.joined(_product(self.hidden[-1], self.head), axis=-1)

    def logprobs(
        self, targets: Int[Array, "*tokens"], temperature: Float32[Array, "*#tokens"]
    ) -> Float32[Array, "*tokens"]:
        """The backward pass computes each slice's logits again. An unknown target gives NaN."""
        rows, dtype = len(self.head), self.hidden[-1].dtype
        height = -(-rows // SLICES)
        ids = jnp.arange(rows + -rows % height).reshape(-1, height)
        slices = jnp.pad(self.head, ((0, ids.size - rows), (0, 0))).reshape(*ids.shape, -1)
        own_targets = (targets - self.split.own_index() * rows)[..., None]
        wide = self.hidden[-1].astype(jnp.float32)  # the slices' gradients add up in this type

        @jax.checkpoint
        def read(piece: tuple[Array, Array]) -> tuple[Array, Array]:
            head, ids = piece
            logits = _product(wide.astype(dtype), head) / temperature[..., None]
            picked = jnp.where((ids == own_targets) & (ids < rows), logits, 0).sum(axis=-1)
            return picked, jax.nn.logsumexp(logits, axis=-1, where=ids < rows)

        picked, totals = (self.split.joined(x, axis=0) for x in lax.map(read, (slices, ids)))
        known = (targets >= 0) & (targets < rows * self.split.parts)
        return jnp.where(known, picked.sum(axis=0) - jax.nn.logsumexp(totals, axis=0), jnp.nan)


def _product(
    hidden: Float[Array, "*tokens hidden"], head: Float[Array, "rows hidden"]
) -> Float32[Array, "*tokens rows"]:
    return jnp.tensordot(hidden, head, axes=(-1, -1), preferred_element_type=jnp.float32)
