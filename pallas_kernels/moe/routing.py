"""From a router's logits to each token's experts and their weights."""

from typing import Literal, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32, Int

from pallas_kernels import checks
from pallas_kernels.invariance import by_row, row_sum
from pallas_kernels.promotion import standard_promotion

Scoring = Literal["softmax", "sigmoid"]
FEW_PAIRS = 2**20  # of experts in all tokens. Comparing so many takes fewer kernels than top-k.


@standard_promotion()
@jax.named_scope("routing")
def route(
    logits: Float[Array, "tokens experts"],
    k: int,
    *,
    scoring: Scoring = "softmax",
    renormalize: bool = True,
    bias: Float[Array, " experts"] | None = None,
    num_groups: int = 1,
    top_groups: int = 1,
) -> tuple[Float32[Array, "tokens k"], Int[Array, "tokens k"]]:
    """The weights and the indices of the `k` experts with the greatest scores.

    Args:
        renormalize: Makes each token's weights add up to 1.
        bias: Is added to the scores for the choice, but not to the weights.
        num_groups: Divides the experts into equal groups, of which a token may use `top_groups`.
            A group's score is its best expert's or, with a `bias`, the sum of its best two.
    """
    checks.check_rank("logits", logits, "tokens, experts")
    tokens, experts = logits.shape
    size, rest = divmod(experts, checks.static_int("num_groups", num_groups, least=1))
    if scoring not in get_args(Scoring):
        raise ValueError(f"scoring must be one of {get_args(Scoring)}, not {scoring!r}")
    if rest or checks.static_int("top_groups", top_groups, least=1) > num_groups:
        raise ValueError(
            f"{experts} experts cannot make {num_groups} groups to take {top_groups} of"
        )
    if checks.static_int("k", k, least=1) > top_groups * size:
        raise ValueError(f"k is {k}, but a token can use only {top_groups * size} experts")
    ranks = logits = logits.astype(jnp.float32)
    scores = by_row(_softmax if scoring == "softmax" else jax.nn.sigmoid, logits)
    if bias is not None:
        checks.check_shape("bias", bias, (experts,), "one for each expert")
        ranks = scores + bias.astype(jnp.float32)
    ranks = lax.stop_gradient(ranks)
    if top_groups < num_groups:
        best = lax.top_k(
            ranks.reshape(tokens, num_groups, size), 1 if bias is None else min(size, 2)
        )
        groups = lax.top_k(best[0].sum(axis=2), top_groups)[1]
        allowed = (groups[:, :, None] == jnp.arange(experts) // size).any(axis=1)
        ranks = jnp.where(allowed, ranks, -jnp.inf)
    weights, chosen = _best(scores, ranks, k)
    if checks.flag("renormalize", renormalize):
        weights = by_row(lambda weights: weights / (row_sum(weights) + 1e-20), weights)
    return weights, chosen


def _best(
    scores: Float32[Array, "tokens experts"], ranks: Float32[Array, "tokens experts"], k: int
) -> tuple[Float32[Array, "tokens k"], Int[Array, "tokens k"]]:
    """The scores and the indices of the greatest ranks. Of equal ones, the first comes first."""
    tokens, experts = ranks.shape
    if tokens * experts**2 > FEW_PAIRS:
        chosen = lax.top_k(jnp.where(ranks == 0, 0, ranks), k)[1]  # it would put 0 above -0
        return jnp.take_along_axis(scores, chosen, axis=1), chosen
    ranks = lax.optimization_barrier(ranks)  # or XLA might compute them twice, with other rounding
    own, others = ranks[:, :, None], ranks[:, None]
    ahead = jnp.where(jnp.tri(experts, k=-1, dtype=bool), others >= own, others > own)
    taken = ahead.sum(axis=2)[:, None] == jnp.arange(k)[:, None]
    chosen = jnp.where(taken, jnp.arange(experts, dtype=jnp.int32), 0).max(axis=2)
    return jnp.where(taken, scores[:, None], 0).sum(axis=2), chosen


def _softmax(logits: Float32[Array, "tokens experts"]) -> Float32[Array, "tokens experts"]:
    weights = jnp.exp(logits - lax.stop_gradient(logits).max(axis=1, keepdims=True))
    return weights / row_sum(weights, greatest=1)
