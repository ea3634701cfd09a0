"""Which drafts stay, and the token after them. The output follows the target's distribution.

Plain decoding is the case of a tree without drafts: nothing is tried, and one token is drawn.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int

from jaxllm.kv_cache.batch import ancestry
from jaxllm.sampling import sampler
from jaxllm.sampling.adjustments import History, Progress, token_counts
from jaxllm.sampling.metadata import ADJUSTMENTS, SamplingMetadata, cond
from jaxllm.speculative.drafter import NO_DRAFT, Drafts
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
    drafts: Drafts,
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

    def at_random() -> Accepted:
        each_node = jax.tree.map(lambda x: x.repeat(tree.size, axis=0), sampling)
        targets = sampler.distribution(
            node_logits, each_node, _of_nodes(tree, drafts, history), backend
        )
        return _sampled(tree, drafts, targets, sampling, history.progress.position, top)

    def argmax() -> Accepted:
        return _greedy(tree, drafts, sampler.greedy(node_logits, top))

    known = samples or history.processor is not None
    return cond(known or sampling.asks_for("temperature", *ADJUSTMENTS), at_random, argmax)


def _of_nodes(tree: DraftTree, drafts: Drafts, history: History) -> History:
    """A node's text goes on with the drafts on the path to it."""

    def counts(generated_only: bool) -> Int[Array, "batch*nodes vocab"]:
        of_roots = history.counts(generated_only).repeat(tree.size, axis=0)
        tokens, paths = drafts.tokens.repeat(tree.size, axis=0), ancestry(tree.parents)
        before = jnp.tile(paths.at[:, 0].set(False), (len(drafts.tokens), 1)) & (tokens != NO_DRAFT)
        return of_roots + token_counts(tokens, before, of_roots.shape[1])

    later = [(x[:, None] + tree.depths.astype("int32")).ravel() for x in history.progress[1:]]
    return history._replace(progress=Progress(drafts.tokens.clip(0).ravel(), *later), counts=counts)


def _greedy(tree: DraftTree, drafts: Drafts, likeliest: sampler.Drawn) -> Accepted:
    """A draft stays if it is the likeliest token."""
    best = likeliest.tokens.reshape(drafts.tokens.shape)
    rows = jnp.arange(len(best), dtype=jnp.int32)
    nodes, counts = [jnp.zeros_like(rows)], jnp.ones_like(rows)
    for level, siblings in enumerate(tree.branching):
        first = jnp.asarray(tree.first_children)[nodes[-1]]
        children = drafts.tokens[rows[:, None], first[:, None] + jnp.arange(siblings)]
        right = children == best[rows, nodes[-1]][:, None]
        counts += (counts == level + 1) & right.any(axis=1)
        nodes.append(first + right.argmax(axis=1))
    path = jnp.stack(nodes, axis=1)
    return Accepted(path, counts, _along(likeliest, path))


def _sampled(
    tree: DraftTree,
    drafts: Drafts,
    targets: sampler.Distribution,
    sampling: SamplingMetadata,
    positions: Int[Array, " batch"],
    top: int,
) -> Accepted:
    """Tries a node's children in order against what is `left` of the target's distribution."""
    filtered = targets.filtered.reshape(*drafts.tokens.shape, -1)
    rows = jnp.arange(len(positions), dtype=jnp.int32)
    vocab = jnp.arange(filtered.shape[2])
    nodes, counts, left = [jnp.zeros_like(rows)], jnp.ones_like(rows), filtered[:, 0]
    for level, siblings in enumerate(tree.branching):
        first = jnp.asarray(tree.first_children)[nodes[-1]]
        source = None if drafts.logits is None else drafts.logits[rows, nodes[-1]]
        node, tried = first, jnp.zeros(left.shape, bool)
        for child in (first + sibling for sibling in range(siblings)):
            token = vocab == drafts.tokens[rows, child][:, None]  # all False for no draft
            p, q = jax.nn.softmax(left), token.astype(jnp.float32)
            if source is not None:
                drawn = (sampling.get("temperature") > 0)[:, None]
                q = jnp.where(drawn, jax.nn.softmax(source, where=~tried), q)
            keys = sampler.keys(sampling, positions + level + 1, sampler.ACCEPT, child)
            undecided = counts == level + 1
            stays = undecided & _accepts(jax.vmap(jax.random.uniform)(keys), p, q, token)
            rest = jnp.where(undecided[:, None], jnp.log(_residual(p, q)), left)
            left = jnp.where(stays[:, None], filtered[rows, child], rest)
            node, counts, tried = jnp.where(stays, child, node), counts + stays, tried | token
        nodes.append(node)

    path = jnp.stack(nodes, axis=1)
    last = sampler.draw(left, sampling, positions + counts)
    tokens = on_path(drafts.tokens, jnp.roll(path, -1, axis=1)).at[rows, counts - 1].set(last)
    # Each node of the path is given the token that follows it. The other nodes do not matter.
    following = jnp.zeros_like(drafts.tokens).at[rows[:, None], path].set(tokens)
    return Accepted(
        path, counts, _along(sampler.scored(targets.scaled, following.ravel(), top), path)
    )


def _along(drawn: sampler.Drawn, path: Int[Array, "batch levels"]) -> sampler.Drawn:
    """From a row for each node of the batch, to the paths'."""
    nodes = path + jnp.arange(len(path))[:, None] * (len(drawn.tokens) // len(path))
    return jax.tree.map(lambda x: x[nodes], drawn)


def on_path(values: Array, path: Int[Array, "batch levels"]) -> Array:
    """Picks the path's from `values`, which has one for each node."""
    return jnp.take_along_axis(values, path, axis=1)


def _accepts(
    uniform: Float32[Array, " batch"],
    p: Float32[Array, "batch vocab"],
    q: Float32[Array, "batch vocab"],
    token: Bool[Array, "batch vocab"],
) -> Bool[Array, " batch"]:
    """With probability min(1, p / q) of the token."""
    return (token & (uniform[:, None] * q < p)).any(axis=1)


def _residual(
    p: Float32[Array, "batch vocab"], q: Float32[Array, "batch vocab"]
) -> Float32[Array, "batch vocab"]:
    """Only rounding, or a draft model's NaN, can leave nothing; `p` then stays as it is."""
    rest = jnp.maximum(p - q, 0)
    return jnp.where(rest.sum(axis=1, keepdims=True) > 0, rest, p)
