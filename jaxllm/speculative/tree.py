"""The shape of a step's drafts."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Int

from jaxllm import arguments
from jaxllm.speculative.budget import draft_depth

MAX_NODES = 128


class DraftTree(NamedTuple):
    """Node 0 is the newest token. The drafts follow level by level, siblings side by side."""

    branching: tuple[int, ...]

    @classmethod
    def checked(cls, branching: Sequence[int]) -> Self:
        if not isinstance(branching, Sequence) or not branching:
            raise ValueError(
                "tree lists how many children a node has at each depth, such as (2, 2, 1), "
                f"not {arguments.brief(branching)}"
            )
        tree = cls(tuple(arguments.integer("an entry of tree", n) for n in branching[:MAX_NODES]))
        if tree.size > MAX_NODES:
            raise ValueError(
                f"the tree {arguments.brief(branching)} has more than {MAX_NODES - 1} drafts"
            )
        return tree

    @classmethod
    def chain(cls, num_drafts: int) -> Self:
        return cls((1,) * arguments.integer("num_drafts", num_drafts, most=MAX_NODES - 1))

    def within(self, tokens: int, rows: int) -> Self:
        """As many of its levels as fit into a step of this many tokens, for each of `rows`."""
        return type(self)(self.branching[: draft_depth(self.sizes, tokens, rows)])

    @property
    def sizes(self) -> tuple[int, ...]:
        """Its nodes down to each depth."""
        return tuple(itertools.accumulate(self._widths))

    @property
    def size(self) -> int:
        return sum(self._widths)

    @property
    def depth(self) -> int:
        return len(self.branching)

    @property
    def is_chain(self) -> bool:
        return self.size == self.depth + 1

    @property
    def depths(self) -> Int[np.ndarray, " nodes"]:
        return np.repeat(np.arange(self.depth + 1), self._widths)

    @property
    def parents(self) -> Int[np.ndarray, " nodes"]:
        children = np.array([*self.branching, 0])[self.depths]
        return np.concatenate([[-1], np.repeat(np.arange(self.size), children)])

    @property
    def first_children(self) -> Int[np.ndarray, " nodes"]:
        """Of the nodes that have any."""
        return np.searchsorted(self.parents, np.arange(self.size))

    @property
    def _widths(self) -> list[int]:
        return list(itertools.accumulate(self.branching, lambda a, b: a * b, initial=1))


NO_TREE = DraftTree(())  # that of plain decoding: the newest token alone
