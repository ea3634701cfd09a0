"""What the step needs of a drafter, and the drafter that looks for repeats."""

import dataclasses
import inspect
from typing import Any, NamedTuple, Self

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int

from jaxllm import arguments, memory
from jaxllm.kv_cache.batch import Batch, Sequences
from jaxllm.kv_cache.paged_cache import Caches
from jaxllm.kv_cache.spec import CacheSpec
from jaxllm.models.params import Params
from jaxllm.sampling import sampler
from jaxllm.sampling.metadata import SamplingMetadata, cond
from jaxllm.sparse.policy import Policy
from jaxllm.speculative.budget import STEP_TOKENS
from jaxllm.speculative.tree import NO_TREE, DraftTree

NO_DRAFT = -1

type Taps = tuple[Float[Array, "*tokens hidden"], ...]


class Costs(NamedTuple):
    nbytes: int  # of its weights
    fixed_seconds: float = 0  # that it adds to a step
    seconds_per_token: float = 0


class Context(NamedTuple):
    """The sequences of one step. `tokens[b, sequences.positions[b]]` is the newest token.

    `tree` is the drafter's own, cut to the depth that this step verifies.
    """

    target: Params
    tokens: Int[Array, "batch width"]
    sequences: Sequences
    sampling: SamplingMetadata
    tree: DraftTree

    @property
    def newest(self) -> Int[Array, "batch 1"]:
        return jnp.take_along_axis(self.tokens, self.sequences.positions[:, None], axis=1)

    def perturbed(
        self, logits: Float32[Array, "batch nodes vocab"], depths: Int[Array, "*#nodes"]
    ) -> Float32[Array, "batch nodes vocab"]:
        """With each request's temperature, and with the noise that the target will add for drafts
        at these depths. Their argmax is then the likeliest to be accepted."""
        batch, nodes, vocab = logits.shape

        def with_noise() -> Array:
            each = jax.tree.map(lambda x: x.repeat(nodes, axis=0), self.sampling)
            positions = jnp.broadcast_to(self.sequences.positions[:, None] + depths, (batch, nodes))
            noise = sampler.noise(each, positions.ravel(), vocab)
            return logits + (noise * each.get("temperature")[:, None]).reshape(logits.shape)

        return cond(self.sampling.asks_for("temperature"), with_noise, lambda: logits)


class Drafter(flax.struct.PyTreeNode):
    """Guesses the next tokens. A subclass is a frozen dataclass and a pytree.

    It defines `propose`, and `tree`: how many children a node has at each depth. A drafter with
    state defines `cache_specs`, `observe` and `draft` instead. Its cache has the target's pages,
    so it is shared, forked, rewound and dropped with the target's.

    Attributes:
        step_tokens: A step has no more drafts than keep it within this many tokens.
    """

    step_tokens: int = flax.struct.field(pytree_node=False, default=STEP_TOKENS, kw_only=True)

    def __init_subclass__(cls, **options: Any) -> None:
        """`tree` decides shapes, so as a field it is static."""
        default = vars(cls).get("tree", dataclasses.MISSING)
        if "tree" in inspect.get_annotations(cls) and not isinstance(default, dataclasses.Field):
            cls.tree = flax.struct.field(pytree_node=False, default=default)  # type: ignore[attr-defined]
        if isinstance(vars(cls).get("step_tokens"), int):
            raise TypeError("step_tokens is an argument of every drafter, so do not declare it")
        super().__init_subclass__(**options)

    def propose(
        self, tokens: Int[Array, " width"], length: Int[Array, ""]
    ) -> Int[Array, " drafts"]:
        """Drafts to follow `tokens[:length]`, level by level. -1 stands for no draft."""
        raise arguments.WrongType(f"{type(self).__name__} must define propose(tokens, length)")

    @property
    def shape(self) -> DraftTree:
        return DraftTree.checked(getattr(self, "tree", ()))

    @property
    def tapped_layers(self) -> tuple[int, ...]:
        """`observe` gets the target's residual stream after each of these numbers of layers."""
        return ()

    def for_target(self, target: Params) -> Self:
        """The drafter for this target. It raises if the two do not go together."""
        return self

    def astype(self, dtype: np.dtype) -> Self:
        """For a target that is cast to this type."""
        return self

    def cache_specs(self, target: CacheSpec, dtype: DTypeLike | None) -> tuple[CacheSpec, ...]:
        """Those of its caches. `dtype` is the `kv_cache_dtype` that was asked for."""
        return ()

    def estimate_costs(self) -> Costs:
        """On each device."""
        return Costs(memory.nbytes(self))

    def observe(self, target: Params, caches: Caches, batch: Batch, taps: Taps) -> Caches:
        """Caches a batch that the target has just run, be it prompts or drafts. Those that are
        rejected lie past their sequence's length, and are overwritten later."""
        return caches

    def draft(self, context: Context, caches: Caches) -> tuple[Int[Array, "batch drafts"], Caches]:
        """Those of `context.tree`, level by level."""
        found = jax.vmap(self.propose)(context.tokens, context.sequences.positions + 1)
        count = self.shape.size - 1
        wanted = (len(context.tokens), count)
        if getattr(found, "shape", ()) != wanted or not jnp.issubdtype(found.dtype, jnp.integer):
            raise ValueError(
                f"{type(self).__name__}.propose must return an array of {count} integers, one "
                f"for each draft of the tree {self.shape.branching}"
            )
        return found[:, : context.tree.size - 1], caches


class NGram(Drafter):
    """Finds the text's last tokens earlier in the text, and drafts what followed them there.

    The longest match wins, up to `max_ngram` tokens, and of those the latest.
    """

    num_drafts: int = flax.struct.field(pytree_node=False, default=4)
    max_ngram: int = flax.struct.field(pytree_node=False, default=4)

    def __post_init__(self) -> None:
        DraftTree.chain(self.num_drafts)
        arguments.integer("max_ngram", self.max_ngram, most=64)

    @property
    def tree(self) -> tuple[int, ...]:
        return DraftTree.chain(self.num_drafts).branching

    def propose(
        self, tokens: Int[Array, " width"], length: Int[Array, ""]
    ) -> Int[Array, " drafts"]:
        starts = jnp.arange(len(tokens))
        agrees, matched = starts < length, jnp.zeros_like(starts)
        for back in range(1, self.max_ngram + 1):
            agrees &= (starts >= back) & (jnp.roll(tokens, back) == tokens[length - back])
            matched += agrees
        matched, start = jnp.divmod((matched * len(tokens) + starts).max(), len(tokens))
        # A match near the end is a text that repeats itself.
        found = tokens[start + jnp.arange(self.num_drafts) % (length - start)]
        return jnp.where(matched > 0, found, NO_DRAFT)


def check_drafter(draft: object, policy: Policy | None) -> DraftTree:
    """Returns what a decode step appends to a sequence."""
    if not isinstance(draft, Drafter | None):
        raise arguments.WrongType(
            "draft must be a drafter such as jaxllm.NGram() or jaxllm.DraftModel(params), "
            f"not {arguments.brief(draft)}"
        )
    tree = NO_TREE if draft is None else draft.shape
    if draft is not None:
        arguments.integer("step_tokens", draft.step_tokens)
    if policy and not tree.is_chain:
        policy.check_trees()
    return tree
