"""SnapKV, which keeps what a window of the last tokens attends to, and its variants."""

import dataclasses
import warnings
from fractions import Fraction
from pathlib import Path
from typing import Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float32, Int

from jaxllm import arguments
from jaxllm.sparse.inputs import CachedPrompt
from jaxllm.sparse.policy import EvictionOnly, Policy, is_float, share

Pooling = Literal["max", "mean"]

FEWEST_SPANS = 8  # of `kernel_size` tokens that a budget should have room for
SIMILAR = 0.5  # R-KV's threshold on the cosine of two keys
SIMILARITY_ROWS = 128  # that R-KV compares with all keys at a time


@dataclasses.dataclass(frozen=True, kw_only=True)
class SnapKV(EvictionOnly):
    """RocketKV's eviction, followed by dense attention over the survivors.

    Attributes:
        pooling: A token scores the maximum of the `kernel_size` tokens around it, or their mean.
    """

    window_size: int = 32
    kernel_size: int = 63
    pooling: Pooling = "max"

    def __post_init__(self) -> None:
        super().__post_init__()
        arguments.choice("pooling", self.pooling, get_args(Pooling))
        check_kernel(self, self.kernel_size)

    def rank_tokens(self, prompt: CachedPrompt) -> Float32[Array, " n"]:
        return pooled_attention(prompt, self.kernel_size, self.pooling)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PyramidKV(SnapKV):
    """SnapKV with budgets that fall linearly from the first layer to the last.

    Attributes:
        prompt_budget: The mean of the layers' budgets.
        beta: How many times smaller than that the last layer's is.
    """

    prompt_budget: int | float = 2048
    kernel_size: int = 5
    pooling: Pooling = "mean"
    beta: float = 20

    def __post_init__(self) -> None:
        if not is_float(self.prompt_budget):
            self._integers("prompt_budget")
        if arguments.number("beta", self.beta) < 1:
            raise ValueError(f"beta must be at least 1, not {self.beta}")
        if is_float(self.prompt_budget) and 1 > self.prompt_budget > 1 / (2 - 1 / self.beta):
            raise ValueError(
                f"with beta={self.beta}, the first layer would need more than the whole prompt "
                f"for a mean share of {self.prompt_budget}; lower prompt_budget or beta"
            )
        window = arguments.integer("window_size", self.window_size)
        if self._least_budget is not None and self._least_budget <= window:
            raise ValueError(
                f"the last layer's budget, prompt_budget / beta, is {self._least_budget}, and must "
                f"be more than window_size ({self.window_size}); lower beta or window_size"
            )
        super().__post_init__()

    @property
    def _least_budget(self) -> int | None:
        in_tokens = isinstance(self.prompt_budget, int)
        return round(self.prompt_budget / self.beta) if in_tokens else None

    def budgets(self, num_layers: int) -> tuple[int | Fraction, ...]:
        last = self.prompt_budget / self.beta if num_layers > 1 else self.prompt_budget
        each = np.linspace(2 * self.prompt_budget - last, last, num_layers).tolist()
        if isinstance(self.prompt_budget, int):
            return tuple(map(round, each))
        return tuple(share(max(x, 1e-4)) for x in each)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RKV(EvictionOnly):
    """R-KV, for models that reason at length: it keeps important tokens, but not their repeats.

    Attributes:
        importance: The weight of a token's attention. The rest counts against its redundancy.
    """

    window_size: int = 8
    kernel_size: int = 7
    importance: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        arguments.number("importance", self.importance, zero=True, most=1)
        check_kernel(self, self.kernel_size)

    def rank_tokens(self, prompt: CachedPrompt) -> Float32[Array, " n"]:
        queries, keys = (x.astype(jnp.float32) for x in (prompt.queries, prompt.keys))
        logits = jnp.einsum("wgd,nd->wgn", queries, keys, precision="highest").max(axis=1)
        votes = jax.nn.softmax(logits * keys.shape[1] ** -0.5, where=_older(prompt)).mean(axis=0)
        attention = _pooled(votes, self.kernel_size, "max")
        return self.importance * attention - (1 - self.importance) * _redundancy(prompt)


def pooled_attention(
    prompt: CachedPrompt, kernel_size: int, pooling: Pooling = "max"
) -> Float32[Array, " n"]:
    """The window's own tokens draw much attention, which must not spread to their neighbours."""
    votes = jnp.where(_older(prompt), prompt.attention().sum(axis=(0, 1)), 0)
    return _pooled(votes, kernel_size, pooling)


def check_kernel(policy: Policy, size: int) -> None:
    if arguments.integer("kernel_size", size) % 2 == 0:
        raise ValueError(f"kernel_size must be odd, so that it centres on a token, not {size}")
    if (budget := policy._least_budget) is None or size == 1:
        return
    if (room := budget - policy.window_size) < FEWEST_SPANS * size:
        suited = max(room // FEWEST_SPANS - 1, 0) // 2 * 2 + 1
        warnings.warn(
            f"kernel_size={size} keeps tokens in spans of that width, and a budget of {budget} has "
            f"room for only {room / size:.1f} of them beside the window. Facts from further places "
            f"are lost. A kernel_size of {suited} or less suits this budget.",
            stacklevel=2,
            skip_file_prefixes=(str(Path(__file__).parent), "<"),  # and a dataclass's __init__
        )


def _older(prompt: CachedPrompt) -> Bool[Array, " n"]:
    """The tokens before the window."""
    return prompt.slots < prompt.length - len(prompt.queries)


def _pooled(votes: Float32[Array, " n"], size: int, pooling: Pooling) -> Float32[Array, " n"]:
    if pooling == "max":
        return lax.reduce_window(votes, -jnp.inf, lax.max, [size], [1], "SAME")
    return lax.reduce_window(votes, 0.0, lax.add, [size], [1], "SAME") / size


def _redundancy(prompt: CachedPrompt) -> Float32[Array, " n"]:
    """The softmax of each key's mean cosine with the others.

    Of the keys that are similar to a given one, the latest is not charged for it, so that one of
    several repeats is kept.
    """
    keys, slots, held = prompt.keys.astype(jnp.float32), prompt.slots, prompt.slots < prompt.length
    units = keys / jnp.maximum(jnp.linalg.norm(keys, axis=1, keepdims=True), 1e-8)

    def add(block: Int[Array, ""], total: Float32[Array, " n"]) -> Float32[Array, " n"]:
        rows = block * SIMILARITY_ROWS + jnp.arange(SIMILARITY_ROWS)
        some = units.at[rows].get(mode="fill", fill_value=0)
        cosines = jnp.matmul(some, units.T, precision="highest") * (rows[:, None] != slots)
        latest = jnp.where(cosines > SIMILAR, slots, -1).max(axis=1, keepdims=True)
        return total + jnp.where(slots == latest, 0, cosines).sum(axis=0)

    blocks = -(-prompt.length // SIMILARITY_ROWS)
    total = lax.fori_loop(0, blocks, add, jnp.zeros(len(keys), jnp.float32))
    return jax.nn.softmax(total / prompt.length, where=held)
