"""Reads something off the head after each token of given texts, from padded rows or packed ones."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int

from jaxllm import arguments, inputs
from jaxllm.core import uncached
from jaxllm.core.packing import Packing
from jaxllm.core.passes import sum_of_passes
from jaxllm.core.uncached import Rows, Settings, Tokens
from jaxllm.inputs import concrete, integers
from jaxllm.layers.lm_head import LMHead
from jaxllm.layers.uncached_attention import Segments
from jaxllm.models.params import Params
from jaxllm.models.sharding import over_rows, tensor_parallel
from pallas_kernels.invariance import batch_invariant

MAX_NUM_TOKENS = 8192  # of a pass, where `n` is given without a size

type Loss = Callable[..., Array]


class Read(Protocol):
    def __call__(
        self, heads: list[LMHead], targets: Array, temperature: Array, keep: bool
    ) -> tuple[Any, ...]:
        """Arrays for each token, from each model's head. `keep` lets a head keep its softmax."""


class ScoreInputs(NamedTuple):
    tokens: Tokens
    lengths: Int[Array, " batch"]
    prompt_lengths: Int[Array, " batch"] | None
    segment_ids: Tokens | None

    @classmethod
    def checked(
        cls, params: Params, tokens: Any, lengths: Any, prompts: Any, segments: Any
    ) -> Self:
        tokens, lengths = inputs.padded_rows(tokens, lengths, params.config.vocab_size)
        if prompts is not None:
            prompts = integers("prompt_lengths", prompts, batch=len(tokens))
            if concrete(prompts, lengths) and ((prompts < 0) | (prompts > lengths)).any():
                raise ValueError(
                    f"prompt_lengths must lie between 0 and lengths, which count the prompt too; "
                    f"they are {prompts.tolist()} and {lengths.tolist()}"
                )
            if segments is not None:
                raise ValueError("prompt_lengths, one for each row, cannot go with segment_ids")
        return cls(tokens, lengths, prompts, uncached.checked_segment_ids(segments, tokens))

    def rows(self) -> tuple[Rows, Bool[Array, "batch length-1"]]:
        """With whether the token after each is scored."""
        (tokens, lengths, prompts, segments), width = self, self.tokens.shape[1]
        columns = jnp.arange(width, dtype=jnp.int32)[None]
        scored = columns < lengths[:, None]
        tokens = jnp.where(scored, tokens, 0)
        if segments is not None:  # the padding becomes one more document
            last = jnp.take_along_axis(segments, lengths[:, None] - 1, axis=1, mode="clip")
            rows = Rows.of(tokens, jnp.where(scored, segments, ~last))
            return rows, scored[:, 1:] & (rows.positions[:, 1:] > 0)
        if prompts is not None:
            scored &= columns >= prompts[:, None]
        prompt_lens = lengths if prompts is None else prompts
        return Rows(tokens, columns, prompt_lens[:, None], None), scored[:, 1:]


class PackingOptions(NamedTuple):
    max_num_tokens: int
    n: int

    @classmethod
    def checked(cls, texts: ScoreInputs, max_num_tokens: int | None, n: int) -> Self | None:
        """None if the rows run as they are."""
        if len(texts.tokens) % (n := arguments.integer("n", n)):
            raise ValueError(f"{len(texts.tokens)} rows do not make groups of n={n}")
        if n > 1 and texts.segment_ids is not None:
            raise ValueError("n is for rows that share a prompt, and cannot go with segment_ids")
        if max_num_tokens is None:
            return cls(MAX_NUM_TOKENS, n) if n > 1 else None
        return cls(arguments.integer("max_num_tokens", max_num_tokens), n)


def after_each_token(
    read: Read,
    models: tuple[Params, ...],
    texts: ScoreInputs,
    temperature: Float32[Array, ""],
    settings: tuple[Settings, ...],
    options: PackingOptions | None,
    loss: Loss | None = None,
) -> Any:
    """What `read` gives, as arrays `[batch, length - 1, ...]` with zeros for the tokens that are
    not scored. With a `loss` of those, it returns the sum of that."""
    parallel, (batch, width) = tensor_parallel(models[0]), texts.tokens.shape
    devices = parallel.data_shards
    per_device = -(-batch // devices) * width
    # Only a pass whose size the caller chose, and which is a part of the batch, keeps its softmax.
    keeps = bool(options and width <= options.max_num_tokens < per_device and not settings[0].remat)

    def on_shard(first: Params, inputs: Any, others: Any, temperature: Array) -> Any:
        rows, following, segments = inputs
        segments = segments and jax.tree.map(lambda x: x[0], segments)
        each = zip((first, *others), settings, strict=True)
        with batch_invariant(settings[0].batch_invariant):
            heads = [uncached.run(params, rows, own, segments) for params, own in each]
            return read(heads, following, jnp.where(temperature == 0, 1, temperature), keeps)

    def run(rows: Rows, following: Tokens, segments: Segments | None) -> Any:
        return over_rows(on_shard, models[0], (rows, following, segments), models[1:], temperature)

    if options is None or width == 1:
        rows, scored = texts.rows()
        rows = rows._replace(positions=jnp.broadcast_to(rows.positions, (batch, width)))
        found = run(rows, jnp.roll(rows.tokens, -1, axis=1), None)
        found = jax.tree.map(lambda x: _kept(scored, x[:, :-1]), found)
        return found if loss is None else loss_by_row(loss, found).sum()

    texts = parallel.place(texts)
    (rows, scored), size = texts.rows(), max(min(options.max_num_tokens, per_device), width)
    following = jnp.roll(rows.tokens, -1, axis=1)
    lengths = (texts.lengths - 1).clip(0, width - 1)  # the last token is only a target
    rotate_alike = any(params.config.rope.follows_length for params in models)
    # A recurrent state cannot branch within a row, so such a model shares no prompt.
    n = 1 if any(params.config.recurrent_layers for params in models) else options.n
    common = _common_with_the_first(rows, n, rotate_alike)
    packing = Packing.plan(lengths, jnp.minimum(common, lengths), n, size, width)
    places = packing.places(jnp.arange(batch)[:, None], jnp.arange(width - 1))

    def one_pass(index: Int[Array, ""]) -> Any:
        bins = index * devices + jnp.arange(devices, dtype=jnp.int32)
        packed = jax.vmap(packing.packed, (None, None, 0))(rows, following, bins)
        where, here = (packing.bins[:, None] % devices, places), packing.bins // devices == index
        found = jax.tree.map(lambda x: _kept(scored, x[where]), parallel.place(run(*packed)))
        if loss is None:
            return jax.tree.map(lambda x: _kept(here[:, None], x), found)
        # The other rows keep what they have read of this pass, since zeros might make a NaN.
        return jnp.where(here, loss_by_row(loss, found), 0).sum()

    return sum_of_passes(one_pass, packing.bins.max() // devices + 1)


def _common_with_the_first(rows: Rows, n: int, rotate_alike: bool) -> Int[Array, " batch"]:
    """How many of a row's tokens have the text, and the next token, of its group's first row."""
    first = jnp.arange(len(rows.tokens)) // n * n
    same = rows.tokens == rows.tokens[first]
    if rotate_alike:
        same &= rows.prompt_lens == rows.prompt_lens[first]
    return jnp.cumprod(same, axis=1, dtype=jnp.int32)[:, 1:].sum(axis=1, dtype=jnp.int32)


def _kept(scored: Bool[Array, "batch length"], x: Array) -> Array:
    return jnp.where(jnp.expand_dims(scored, range(2, x.ndim)), x, x.dtype.type(0))


def loss_by_row(loss: Loss, found: tuple[Any, ...]) -> Float32[Array, " batch"]:
    terms, batch = jnp.asarray(loss(*found), jnp.float32), len(found[0])
    if terms.shape[:1] != (batch,):
        raise ValueError(
            f"loss must return a term for each token or for each of the {batch} rows, and leave "
            f"the sum to its caller, but its result has the shape {terms.shape}"
        )
    return terms.sum(axis=range(1, terms.ndim))
