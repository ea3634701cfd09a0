"""What the step needs of a drafter, and the drafter that looks for repeats."""

import dataclasses
import inspect
from typing import Any, NamedTuple, Self

import flax.struct
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int

from jaxllm import arguments
from jaxllm.kv_cache.batch import Sequences
from jaxllm.kv_cache.paged_cache import PagedCache
from jaxllm.models.params import Params
from jaxllm.sampling.metadata import SamplingMetadata
from jaxllm.sparse.policy import Policy
from jaxllm.speculative.tree import NO_TREE, DraftTree

NO_DRAFT = -1


class Context(NamedTuple):
    """The sequences of one step. `tokens[b, sequences.positions[b]]` is the newest token."""

    tokens: Int[Array, "batch width"]
    sequences: Sequences
    sampling: SamplingMetadata

    @property
    def newest(self) -> Int[Array, "batch 1"]:
        return jnp.take_along_axis(self.tokens, self.sequences.positions[:, None], axis=1)


class Drafts(NamedTuple):
    """`logits[b, i]` is what the children of node i were drawn from; None if they were chosen."""

    tokens: Int[Array, "batch nodes"]
    logits: Float32[Array, "batch nodes vocab"] | None


class Drafter(flax.struct.PyTreeNode):
    """Guesses the next tokens. A subclass is a frozen dataclass and a pytree.

    It defines `propose`, and `tree`: how many children a node has at each depth.
    """

    def __init_subclass__(cls, **options: Any) -> None:
        """`tree` decides shapes, so as a field it is static."""
        default = vars(cls).get("tree", dataclasses.MISSING)
        if "tree" in inspect.get_annotations(cls) and not isinstance(default, dataclasses.Field):
            cls.tree = flax.struct.field(pytree_node=False, default=default)  # type: ignore[attr-defined]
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
    def cached_model(self) -> Params | None:
        """A model whose keys and values must be kept beside the target's."""
        return None

    def for_target(self, target: Params) -> Self:
        """The drafter for this target. It raises if the two do not go together."""
        return self

    def draft(
        self, context: Context, caches: tuple[PagedCache, ...]
    ) -> tuple[Drafts, tuple[PagedCache, ...]]:
        """`caches` has that of `cached_model`, if there is one."""
        found = jax.vmap(self.propose)(context.tokens, context.sequences.positions + 1)
        count = self.shape.size - 1
        wanted = (len(context.tokens), count)
        if getattr(found, "shape", ()) != wanted or not jnp.issubdtype(found.dtype, jnp.integer):
            raise ValueError(
                f"{type(self).__name__}.propose must return an array of {count} integers, one "
                f"for each draft of the tree {self.shape.branching}"
            )
        tokens = jnp.concatenate([context.newest, found], axis=1, dtype=jnp.int32)
        return Drafts(tokens, None), caches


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
    if policy and not tree.is_chain:
        policy.check_trees()
    return tree
