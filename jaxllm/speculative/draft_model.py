"""A smaller model as the drafter."""

import dataclasses
from typing import Self

import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float32, Int

from jaxllm.kv_cache.batch import Batch
from jaxllm.kv_cache.paged_cache import PagedCache
from jaxllm.kv_cache.paged_model import run
from jaxllm.models.params import Params, check_params
from jaxllm.models.sharding import replicated
from jaxllm.sampling import sampler
from jaxllm.speculative.drafter import Context, Drafter, Drafts
from jaxllm.speculative.tree import DraftTree

type _State = tuple[Int[Array, "batch nodes"], Float32[Array, "batch nodes vocab"], PagedCache]


class DraftModel(Drafter):
    """Draws drafts from `params`, at each request's temperature.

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

    @property
    def cached_model(self) -> Params:
        return self.params

    def draft(
        self, context: Context, caches: tuple[PagedCache, ...]
    ) -> tuple[Drafts, tuple[PagedCache, ...]]:
        """One pass for each level, and one that only caches the leaves.

        The draft model's cache then holds just what the target's will, so one rewind suits both.
        """
        tree, sequences = self.shape, context.sequences

        def grow(level: Int[Array, ""], state: _State) -> _State:
            tokens, logits, cache = state
            if tree.is_chain:
                nodes = level[None]
                batch = Batch.decode(sequences.advanced(level), tokens[:, nodes])
            else:  # a mask spans one call's tokens, so each pass takes the whole tree
                nodes, batch = jnp.arange(tree.size), Batch.decode(sequences, tokens, tree.parents)
            found, cache = run(self.params, cache, batch)
            found = found.reshape(len(tokens), len(nodes), -1)
            found, children = _children(found, context, nodes, level, max(tree.branching))
            parents = tree.parents.clip(0)
            rank = np.arange(tree.size) - tree.first_children[parents]
            drawn = children[:, 0 if tree.is_chain else parents, rank.clip(0)]
            tokens = jnp.where(tree.depths == level + 1, drawn, tokens)
            made = (jnp.asarray(tree.depths)[nodes] == level)[:, None]
            return tokens, logits.at[:, nodes].set(jnp.where(made, found, logits[:, nodes])), cache

        tokens = jnp.pad(context.newest, ((0, 0), (0, tree.size - 1)))
        logits = jnp.zeros((*tokens.shape, self.params.config.vocab_size), jnp.float32)
        tokens, logits, cache = lax.fori_loop(0, tree.depth + 1, grow, (tokens, logits, *caches))
        return Drafts(tokens, logits), (cache,)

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
        if len(theirs.config.windowed_layers) == theirs.config.num_hidden_layers:
            specs = tuple(dataclasses.replace(spec, windowed=True) for spec in specs)
        if most and any(spec.windowed for spec in specs):
            window = min(config.sliding_window or most, most)
            config = dataclasses.replace(config, sliding_window=window, layers=specs)
        return self.replace(params=dataclasses.replace(ours, config=config))


def _children(
    logits: Float32[Array, "batch nodes vocab"],
    context: Context,
    nodes: Int[Array, " nodes"],
    level: Int[Array, ""],
    count: int,
) -> tuple[Float32[Array, "batch nodes vocab"], Int[Array, "batch nodes count"]]:
    """The logits after the temperature, and draws from them without replacement, in order."""
    sampling, positions = context.sampling, context.sequences.positions + level + 1
    gaps = logits - logits.max(axis=2, keepdims=True)
    scaled = jax.vmap(sampler.tempered, (1, None), 1)(gaps, sampling)

    def noise(node: Int[Array, ""]) -> Float32[Array, "batch vocab"]:
        keys = sampler.keys(sampling, positions, sampler.DRAFT, node)
        return jax.vmap(lambda key: jax.random.gumbel(key, logits.shape[2:], jnp.float32))(keys)

    greedy = (sampling.get("temperature") == 0)[:, None, None]
    scores, drawn = scaled + jnp.where(greedy, 0, jax.vmap(noise, out_axes=1)(nodes)), []
    for _ in range(count):
        drawn.append(scores.argmax(axis=2).astype(jnp.int32))
        scores = jnp.where(jnp.arange(scores.shape[2]) == drawn[-1][..., None], -jnp.inf, scores)
    return scaled, jnp.stack(drawn, axis=2)
