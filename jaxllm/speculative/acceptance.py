"""Which drafts stay, and the token after them.

After each node the target draws the token that it would draw there without drafts, and a draft
stays if it is that token. So the text does not depend on the drafts. Plain decoding is the case of
a tree that has none.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int

from jaxllm.kv_cache.batch import ancestry
from jaxllm.sampling import sampler
from jaxllm.sampling.adjustments import History, Progress, token_counts
from jaxllm.sampling.metadata import ADJUSTMENTS, SamplingMetadata, cond
from jaxllm.speculative.drafter import NO_DRAFT
from jaxllm.speculative.tree import DraftTree
from pallas_kernels.backends import Backend


class Accepted(NamedTuple):
    """The first `counts[b]` nodes of `path[b]` stay, and `drawn` has the token after each."""

    path: Int[Array, "batch levels"]
    counts: Int[Array, " batch"]
    drawn: sampler.Drawn


@jax.named_scope("sampling")
def accept(
    tree: DraftTree,
    drafts: Int[Array, "batch nodes"],
    logits: Float32[Array, "batch nodes vocab"],
    sampling: SamplingMetadata,
    history: History,
    top: int,
    backend: Backend,
    samples: bool = False,
) -> Accepted:
    """It takes a short way if every row simply wants the argmax of the model's logits.

    Args:
        history: Ends with the roots.
        top: How many of the likeliest tokens to report.
        samples: The short way is known to be of no use.
    """
    node_logits = logits.reshape(-1, logits.shape[2])  # a row for each node

    def at_random() -> sampler.Drawn:
        each_node, of_nodes = sampling.repeated(tree.size), _of_nodes(tree, drafts, history)
        scaled, filtered = sampler.distribution(node_logits, sampling, of_nodes, backend)
        noisy = filtered + sampler.noise(each_node, of_nodes.progress.position + 1, logits.shape[2])
        return sampler.scored(scaled, noisy.argmax(axis=1).astype(jnp.int32), top)

    known = samples or history.processor is not None
    asked = known or sampling.asks_for("temperature", *ADJUSTMENTS)
    return _follow(tree, drafts, cond(asked, at_random, lambda: sampler.greedy(node_logits, top)))


def _of_nodes(tree: DraftTree, drafts: Int[Array, "batch nodes"], history: History) -> History:
    """A node's text goes on with the drafts on the path to it."""

    def counts(generated_only: bool) -> Int[Array, "batch*nodes vocab"]:
        of_roots = history.counts(generated_only).repeat(tree.size, axis=0)
        tokens, paths = drafts.repeat(tree.size, axis=0), ancestry(tree.parents)
        before = jnp.tile(paths.at[:, 0].set(False), (len(drafts), 1)) & (tokens != NO_DRAFT)
        return of_roots + token_counts(tokens, before, of_roots.shape[1])

    later = [(x[:, None] + tree.depths.astype("int32")).ravel() for x in history.progress[1:]]
    return history._replace(progress=Progress(drafts.clip(0).ravel(), *later), counts=counts)


def _follow(tree: DraftTree, drafts: Int[Array, "batch nodes"], drawn: sampler.Drawn) -> Accepted:
    """Goes down the tree for as long as a child is the token that was drawn after its parent."""
    tokens, rows = drawn.tokens.reshape(drafts.shape), jnp.arange(len(drafts), dtype=jnp.int32)
    if tree.is_chain:
        path = jnp.broadcast_to(jnp.arange(tree.size, dtype=jnp.int32), drafts.shape)
        right = jnp.pad(drafts[:, 1:] == tokens[:, :-1], ((0, 0), (0, 1)))
        drawn = jax.tree.map(lambda x: x.reshape(*drafts.shape, *x.shape[1:]), drawn)
        return Accepted(path, right.argmin(axis=1).astype(jnp.int32) + 1, drawn)
    nodes, counts = [jnp.zeros_like(rows)], jnp.ones_like(rows)
    for level, siblings in enumerate(tree.branching):
        first = jnp.asarray(tree.first_children)[nodes[-1]]
        children = drafts[rows[:, None], first[:, None] + jnp.arange(siblings)]
        right = children == tokens[rows, nodes[-1]][:, None]
        counts += (counts == level + 1) & right.any(axis=1)
        nodes.append(first + right.argmax(axis=1))
    path = jnp.stack(nodes, axis=1)
    return Accepted(
        path, counts, jax.tree.map(lambda x: x[path + rows[:, None] * tree.size], drawn)
    )


def on_path(values: Array, path: Int[Array, "batch levels"]) -> Array:
    """Picks the path's from `values`, which has one for each node."""
    return jnp.take_along_axis(values, path, axis=1)
