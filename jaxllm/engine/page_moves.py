"""What the device does to the pages after a launch: it evicts complete prompts, and copies."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Array, Int

from jaxllm.engine.buckets import FEWEST_SLOTS
from jaxllm.engine.cache_group import Copies
from jaxllm.engine.kv_cache_manager import CacheChanges, Eviction
from jaxllm.engine.launch import padded
from jaxllm.engine.limits import Limits, power_of_two
from jaxllm.kv_cache import fork
from jaxllm.kv_cache.eviction import evict_all, eviction_programs
from jaxllm.kv_cache.groups import GroupSpec
from jaxllm.kv_cache.paged_cache import Caches
from jaxllm.kv_cache.reconstruction import reconstruction_scores
from jaxllm.kv_cache.survivors import Moves
from jaxllm.models.params import Params
from jaxllm.programs.program import Program, start_all

COPIES = 8  # of pages, in one call

type Put = Callable[[Any], Any]  # places arrays on the engine's devices

_copy = Program(fork.copy, donate_argnames="caches")


class ModelAndTokens(NamedTuple):
    """What a policy needs to reconstruct a prompt."""

    params: Params
    tokens: Int[Array, "rows positions"]


def move_pages(
    caches: Caches, changes: CacheChanges, limits: Limits, model: ModelAndTokens, put: Put
) -> Caches:
    for prompt in changes.evictions:
        caches = _evict(caches, prompt, limits, model, put)
    return copy_pages(caches, changes.copies, changes.query_buffer_copies, limits)


def copy_pages(caches: Caches, pages: Sequence[Copies], buffers: Copies, limits: Limits) -> Caches:
    """`pages` has those of each cache group."""
    for first in range(0, max(map(len, [*pages, buffers])), COPIES):
        *some, of_buffers = (_padded(own[first : first + COPIES]) for own in [*pages, buffers])
        caches = _copy(caches, some, of_buffers if limits.evict_every else None)
    return caches


def can_evict(caches: Caches, limits: Limits, model: ModelAndTokens, put: Put, length: int) -> bool:
    """Whether such a prompt's eviction is compiled. If not, the background starts on it."""
    if not any(group.evicted(length) for group in limits.groups):
        return True
    pages = [([0] * group.pages(length), list[int]()) for group in limits.groups]
    moves, scores = _moves(prompt := Eviction(0, length, 0, pages), limits, put), None
    if inputs := _to_reconstruct(caches, prompt, moves, model, put):
        if start_all([program := reconstruction_scores.compilation(*inputs)]):
            return False
        scores = program.out_info()
    each = (eviction_programs(c, moves, None if n else scores) for n, c in enumerate(caches))
    return not start_all(own for programs in each for own in programs)


def _evict(
    caches: Caches, prompt: Eviction, limits: Limits, model: ModelAndTokens, put: Put
) -> Caches:
    # A prompt within the budget only moves to pages of its own.
    if not any(group.evicted(prompt.length) for group in limits.groups):
        pages = [list(zip(*move, strict=False)) for move in prompt.moves]
        return copy_pages(caches, pages, [], limits)
    moves = _moves(prompt, limits, put)
    inputs = _to_reconstruct(caches, prompt, moves, model, put)
    scores = inputs and reconstruction_scores(*inputs)
    if len(limits.groups) > 2:  # so that the budgets compile side by side
        start_all(eviction_programs(caches[0], moves, scores))
    return evict_all(caches, moves, scores)


def _to_reconstruct(
    caches: Caches, prompt: Eviction, moves: Sequence[Moves | None], model: ModelAndTokens, put: Put
) -> tuple[Any, ...] | None:
    """The arguments of `reconstruction_scores`, if the policy asks for those."""
    if not ((policy := caches[0].spec.policy) and policy.reconstruction):
        return None
    return model.params, caches[0], model.tokens, put(np.array([prompt.row], np.int32)), moves


def _moves(prompt: Eviction, limits: Limits, put: Put) -> tuple[Moves | None, ...]:
    def moves_in(group: GroupSpec, move: tuple[list[int], list[int]]) -> Moves | None:
        if group.budget is None:
            return None
        pages, survivors = move
        old = padded(pages, power_of_two(len(pages), group.pages(FEWEST_SLOTS)))
        most = len(old) * group.page_size
        new = padded(survivors, group.pages_for(most, most))
        fields = old, prompt.length, prompt.length, prompt.query_buffer, new
        return Moves(*put([np.array([field], np.int32) for field in fields]))

    return tuple(map(moves_in, limits.groups, prompt.moves))


def _padded(pairs: Copies) -> Any:
    return np.array([*pairs, *[(0, fork.NOWHERE)] * (COPIES - len(pairs))], np.int32).T
