"""A smaller model as the drafter."""

import dataclasses
from typing import Self

import flax.struct
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float32, Int

from jaxllm.kv_cache.batch import Batch
from jaxllm.kv_cache.paged_cache import Caches, PagedCache
from jaxllm.kv_cache.paged_model import run
from jaxllm.kv_cache.spec import CacheSpec
from jaxllm.models import costs
from jaxllm.models.params import Params, cast, check_params
from jaxllm.models.sharding import bytes_per_device, replicated
from jaxllm.speculative.drafter import Context, Costs, Drafter, Taps
from jaxllm.speculative.tree import DraftTree

type _State = tuple[Int[Array, "batch nodes"], PagedCache]


class DraftModel(Drafter):
    """Draws drafts from `params`, with each request's temperature and noise.

    Attributes:
        num_drafts: The length of a chain; 4 by default.
        tree: In its place, how many children a node has at each depth.
    """

    params: Params
    num_drafts: int | None = flax.struct.field(pytree_node=False, default=None)
    tree: tuple[int, ...] | None = flax.struct.field(pytree_node=False, default=None)

    def __post_init__(self) -> None:
        check_params(self.params)
        chain = DraftTree.chain(4 if self.num_drafts is None else self.num_drafts)
        tree = chain if self.tree is None else DraftTree.checked(self.tree)
        if self.num_drafts not in (None, tree.depth):
            raise ValueError(
                f"num_drafts is {self.num_drafts}, but the tree is {tree.depth} deep; give one"
            )
        if max(tree.branching) > self.params.config.vocab_size:
            raise ValueError(f"the tree {tree.branching} has more siblings than there are tokens")
        object.__setattr__(self, "tree", tree.branching)

    def astype(self, dtype: np.dtype) -> Self:
        return self.replace(params=cast(self.params, dtype))

    def cache_specs(self, target: CacheSpec, dtype: DTypeLike | None) -> tuple[CacheSpec, ...]:
        try:
            return (target.of_draft_model(self.params, dtype),)
        except ValueError as error:
            raise ValueError(f"the draft model shares the target's options, and {error}") from None

    def estimate_costs(self) -> Costs:
        seconds = (x * (self.shape.depth + 1) for x in costs.seconds(self.params))
        return Costs(bytes_per_device(self.params), *seconds)

    def observe(self, target: Params, caches: Caches, batch: Batch, taps: Taps) -> Caches:
        return (run(self.params, caches[0], batch)[1],)

    def draft(self, context: Context, caches: Caches) -> tuple[Int[Array, "batch drafts"], Caches]:
        """One pass for each level."""
        tree, sequences = context.tree, context.sequences
        # A mask spans one call's tokens, and recurrent layers keep nothing of a pass.
        whole = not tree.is_chain or self.params.config.recurrent_layers

        def grow(level: Int[Array, ""], state: _State) -> _State:
            tokens, cache = state
            if whole:
                batch = Batch.decode(sequences, tokens, None if tree.is_chain else tree.parents)
            else:
                batch = Batch.decode(sequences.advanced(level), tokens[:, level[None]])
            logits, cache = run(self.params, cache, batch)
            scores = context.perturbed(logits.reshape(len(tokens), batch.nodes, -1), level + 1)
            parents = tree.parents.clip(0)
            rank = np.arange(tree.size) - tree.first_children[parents]
            drawn = _best(scores, max(tree.branching))[:, parents if whole else 0, rank.clip(0)]
            return jnp.where(tree.depths == level + 1, drawn, tokens), dataclasses.replace(
                cache, drafts=None
            )

        tokens = jnp.pad(context.newest, ((0, 0), (0, tree.size - 1)))
        tokens, cache = lax.fori_loop(jnp.int32(0), tree.depth, grow, (tokens, caches[0]))
        return tokens[:, 1:], (cache,)

    def for_target(self, target: Params) -> Self:
        """Checks the vocabulary, and keeps the drafter within the pages that the target holds."""
        ours, theirs = self.params, target
        if (size := ours.config.vocab_size) != theirs.config.vocab_size:
            raise ValueError(
                f"the draft model has another vocabulary: {size} tokens, and the target has "
                f"{theirs.config.vocab_size}. Use a smaller model of the same family, or NGram"
            )
        if ours.tokenizer and theirs.tokenizer and (why := ours.tokenizer.unlike(theirs.tokenizer)):
            raise ValueError(
                f"the draft model has another vocabulary: {why} in the target. Use a smaller "
                "model of the same family, or NGram"
            )
        if ours.mesh is None and theirs.mesh is not None:
            ours = replicated(ours, theirs.mesh)
        if ours.mesh != theirs.mesh:
            raise ValueError(
                f"the draft model has the mesh {ours.mesh}, and the target has {theirs.mesh}. Load "
                "it with the target's mesh, or with none"
            )
        config, most = ours.config, theirs.config.sliding_window
        specs = config.layer_specs
        if not theirs.config.full_layers:
            specs = tuple(dataclasses.replace(s, windowed=not s.recurrent) for s in specs)
        if most and any(spec.windowed for spec in specs):
            window = min(config.sliding_window or most, most)
            config = dataclasses.replace(config, sliding_window=window, layers=specs)
        return self.replace(params=dataclasses.replace(ours, config=config))


def _best(
    scores: Float32[Array, "batch nodes vocab"], count: int
) -> Int[Array, "batch nodes count"]:
    """For so few, this is quicker than a sort."""
    found = []
    for _ in range(count):
        found.append(scores.argmax(axis=2).astype(jnp.int32))
        scores = jnp.where(jnp.arange(scores.shape[2]) == found[-1][..., None], -jnp.inf, scores)
    return jnp.stack(found, axis=2)
