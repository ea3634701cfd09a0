"""How the number of drafts follows the batch. The scheduler asks too, so this imports no JAX."""

from collections.abc import Sequence

# Up to about this many tokens, a step on a GPU takes little longer than reading the weights does.
STEP_TOKENS = 256


def draft_depth(sizes: Sequence[int], tokens: int, rows: int) -> int:
    """`sizes` has a tree's nodes down to each depth, from the root's 1 on."""
    return sum(size * rows <= tokens for size in sizes[1:])
