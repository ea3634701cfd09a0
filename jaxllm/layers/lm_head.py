"""From the model's last hidden states to logits, or to the scores of given tokens."""

import functools
import typing
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Float32, Int

from jaxllm.config.model import Config
from jaxllm.layers.execution import ExecutionConfig
from jaxllm.layers.logprobs import Scores, TopLogprobs, greatest, scores_of, shifted, tempered
from jaxllm.quant.slicing import slices_of_outputs
from pallas_kernels.backends import MOSAIC
from pallas_kernels.gemm import Weight, logsumexp_unsupported, matmul, matmul_logsumexp
from pallas_kernels.invariance import batch_invariant, by_row, with_tangent_of

SLICES = 16  # of the vocabulary, of which `scores` holds one at a time
ALIGNMENT = 16  # of a slice's size, without which cuBLAS is slow
LOGITS = jnp.dtype("float32")

type _Slice = Float32[Array, "*tokens slice"]


class LMHead(NamedTuple):
    """
    Attributes:
        hidden: The input of every layer, and then the normalised output of the last.
        sampled: The rows of that output whose logits are wanted.
        stream: The last layer's output before the norm.
    """

    hidden: tuple[Float[Array, "*tokens hidden"], ...]
    sampled: Float[Array, "*rows hidden"]
    head: Weight  # [shard, hidden]
    config: Config
    execution: ExecutionConfig  # its `parallel` says how the head's rows are sharded
    stream: Float[Array, "*tokens hidden"] | None = None

    def taps(self, layers: tuple[int, ...]) -> tuple[Any, ...]:
        """The residual stream after each of these numbers of layers."""
        return tuple((*self.hidden[:-1], self.stream)[count] for count in layers)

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
        keep_softmax: bool = False,
    ) -> Scores:
        """Of the token after every row. `keep_softmax` is that of `matmul_logsumexp`."""
        usual = functools.partial(self._by_slices, targets, temperature, entropy, top, keep_softmax)
        if not batch_invariant.value:
            return usual()
        exact = self._as_sampled(targets, temperature, entropy, top)
        with batch_invariant(False):
            return jax.tree.map(with_tangent_of, usual(), exact)

    def _as_sampled(self, targets: Array, temperature: Any, entropy: bool, top: int) -> Scores:
        """By the sampler's own steps, which need whole rows, and so for some rows at a time."""
        x, head, temperature = lax.stop_gradient((self.hidden[-1], self.head, temperature))
        count, height = targets.size, min(-(-targets.size // (SLICES * 128)) * 128, targets.size)

        def of_rows(rows: tuple[Array, Array]) -> Scores:
            logits = self._replace(sampled=rows[0], head=head).logits()
            scaled = tempered(shifted(logits), jnp.full(1, temperature, jnp.float32))
            return scores_of(scaled, rows[1], top, entropy)

        places = jnp.arange(count + -count % height).clip(max=count - 1).reshape(-1, height)
        found = lax.map(of_rows, (x.reshape(count, -1)[places], targets.ravel()[places]))
        rows = jnp.arange(count).reshape(targets.shape)
        return jax.tree.map(lambda y: y.reshape(-1, *y.shape[2:])[rows], found)

    def _by_slices(
        self, targets: Array, temperature: Any, entropy: bool, top: int, keep_softmax: bool
    ) -> Scores:
        def read(ids: Int[Array, " slice"], logits: _Slice) -> dict[str, Array]:
            real = ids >= 0
            found, weights = _softmax_parts(logits, real)
            found["picked"] = jnp.where(ids == targets[..., None], logits, 0).sum(axis=-1)
            if entropy:
                found["weighted"] = (weights * logits).sum(axis=-1)
            if top:
                values, places = greatest(jnp.where(real, logits, -jnp.inf), top)
                found |= {"values": values, "tokens": places + ids[0]}
            return found

        if entropy or top or not self._has_a_kernel:
            slices = _over_slices(read, [self], temperature)
        else:
            slices = self._in_one_slice(targets, temperature, keep_softmax)
        total, known = _logsumexp(slices), (targets >= 0) & (targets < self.config.vocab_size)
        scores = Scores(jnp.where(known, slices["picked"].sum(axis=0) - total, jnp.nan), None, None)
        if entropy:
            scores = scores._replace(entropy=total - _mean(slices, total))
        if top:
            values, tokens = (jnp.concatenate(slices[n], axis=-1) for n in ("values", "tokens"))
            values, places = lax.top_k(values, top)
            tokens = jnp.take_along_axis(tokens, places, axis=-1)
            scores = scores._replace(top=TopLogprobs(values - total[..., None], tokens))
        return scores

    def divergence(
        self, teacher: "LMHead", temperature: Float32[Array, ""]
    ) -> Float32[Array, "*tokens"]:
        """KL(self || teacher), after every row."""

        def read(ids: Int[Array, " slice"], own: _Slice, other: _Slice) -> Any:
            (found, weights), (theirs, _) = (_softmax_parts(x, ids >= 0) for x in (own, other))
            return found | {"weighted": (weights * (own - other)).sum(axis=-1)}, theirs

        own, other = _over_slices(read, [self, teacher], temperature)
        return _mean(own, total := _logsumexp(own)) - total + _logsumexp(other)

    @property
    def _has_a_kernel(self) -> bool:
        lacking = logsumexp_unsupported(self.hidden[-1].dtype, self.head)
        on_mosaic = self.execution.gradient_backend in MOSAIC
        return on_mosaic and not (lacking or self.config.final_logit_softcapping)

    def _in_one_slice(self, targets: Array, temperature: Any, keep: bool) -> dict[str, Array]:
        """That is each device's shard of the vocabulary, on the kernel."""
        x, parallel, head = self.hidden[-1], self.execution.parallel, typing.cast(Array, self.head)
        found = matmul_logsumexp(
            x.reshape(-1, x.shape[-1]),
            head,
            targets.ravel() - parallel.shard_index() * len(head),
            1 / (self.config.logits_scaling * temperature),
            keep_softmax=keep,
            backend=self.execution.gradient_backend or "auto",
        )
        lse, picked = (parallel.all_gather(y.reshape(1, *targets.shape), axis=0) for y in found)
        return {"max": lse, "sum": jnp.ones_like(lse), "picked": picked}

    def _scaled(self, logits: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
        divisor, cap = self.config.logits_scaling, self.config.final_logit_softcapping
        logits = logits if divisor == 1 else by_row(lambda x: x / divisor, logits)
        return by_row(lambda x: cap * jnp.tanh(x / cap), logits) if cap else logits


def _over_slices(read: Callable[..., Any], heads: list[LMHead], temperature: Any) -> Any:
    """`read(ids, *logits)` for each slice of the vocabulary, stacked. An id of -1 is padding.

    The backward pass computes each slice's logits again.
    """
    parallel = max((head.execution.parallel for head in heads), key=lambda x: x.num_shards)
    rows, shard = heads[0].config.vocab_size // parallel.num_shards, parallel.shard_index()
    height = -(-rows // (SLICES * ALIGNMENT)) * ALIGNMENT
    ids = jnp.arange(rows + -rows % height, dtype=jnp.int32).reshape(-1, height)
    wide = [head.hidden[-1].astype(jnp.float32) for head in heads]  # the gradients add up in it

    def slices(weight: Weight) -> Weight:
        if weight.shape[0] > rows:  # it is held whole, and the other head is not
            weight = jax.tree.map(lambda x: x[shard], slices_of_outputs(weight, rows))
        return slices_of_outputs(weight, height)

    def logits(head: LMHead, x: Array, weight: Weight) -> _Slice:
        x = x.astype(head.hidden[-1].dtype)
        return head._scaled(matmul(x, weight, out_dtype=LOGITS, backend="xla")) / temperature

    @functools.partial(jax.checkpoint, policy=jax.checkpoint_policies.save_only_these_names("max"))
    def of_slice(inputs: tuple[Array, list[Weight]]) -> Any:
        return read(inputs[0], *map(logits, heads, wide, inputs[1]))

    ids = jnp.where(ids < rows, ids + shard * rows, -1)
    found = lax.map(of_slice, (ids, [slices(head.head) for head in heads]))
    return jax.tree.map(lambda x: parallel.all_gather(x, axis=0), found)


def _softmax_parts(logits: _Slice, real: Bool[Array, " slice"]) -> tuple[dict[str, Array], _Slice]:
    """A slice's greatest logit and the sum of its weights, and those weights."""
    logits = jnp.where(real, logits, -jnp.inf)
    peak = checkpoint_name(lax.stop_gradient(logits).max(axis=-1), "max")
    weights = jnp.exp(logits - peak[..., None])
    return {"max": peak, "sum": weights.sum(axis=-1)}, weights


def _logsumexp(slices: dict[str, Array]) -> Float32[Array, "*tokens"]:
    return jax.nn.logsumexp(slices["max"] + jnp.log(slices["sum"]), axis=0)


def _mean(slices: dict[str, Array], total: Float32[Array, "*tokens"]) -> Float32[Array, "*tokens"]:
    """Under the softmax, of what the slices' `"weighted"` are sums of."""
    return (jnp.exp(slices["max"] - total) * slices["weighted"]).sum(axis=0)
