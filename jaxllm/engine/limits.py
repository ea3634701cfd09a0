"""The sizes that an engine works within."""

import dataclasses
from typing import NamedTuple

from jaxllm.kv_cache.groups import GroupSpec, Recurrent
from jaxllm.speculative.budget import STEP_TOKENS, draft_depth

MAX_EVICTIONS = 8  # prompts that can await eviction at once; each holds a buffer of queries
MAX_END_TOKENS = 16  # on the device; the host catches any further ones, as it does stop strings
MAX_STEPS = 32  # in one launch
BATCH_SIZES = (8, 64, 256)  # to which a call is rounded up, where each row costs time or memory
LONGEST_WAIT = 0.025  # seconds that launches may keep a request waiting, beyond one step


def power_of_two(count: int, least: int = 1) -> int:
    """The smallest that is at least `count` and `least`."""
    return 1 << (max(count, least) - 1).bit_length()


class StepTime(NamedTuple):
    """An estimate of a decode step's seconds.

    It is not measured, because the same call must always run the same steps: in a 16-bit type,
    the rounding of a request's logits depends on the batch that it is in.
    """

    fixed: float
    per_token: float
    per_slot: float  # of the cache that the step reads


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """An engine's options with every default filled in.

    The scheduler imports no policy or drafter. What it needs of them is in `groups`, or is here as
    plain numbers.
    """

    max_batch_size: int
    max_seq_len: int
    max_num_tokens: int
    groups: tuple[GroupSpec, ...]  # the first keeps the most tokens
    pool_sizes: tuple[int, ...]  # the pages of each
    min_num_tokens: int = 1  # a step with prompts is padded to at least this many
    prompt_rows: tuple[int, ...] = BATCH_SIZES  # and its requests to one of these counts
    steps_per_launch: int | StepTime = 1
    prefix_cache: bool = True
    tree_sizes: tuple[int, ...] = (1,)  # a drafter's nodes, down to each depth
    step_tokens: int = STEP_TOKENS  # beyond which a step has fewer drafts
    batch_invariant: bool = False
    quantized: bool = False

    @property
    def num_drafts(self) -> int:
        """The most that a decode step writes after the newest token."""
        return self.tree_sizes[-1] - 1

    @property
    def max_tokens_per_step(self) -> int:
        """That a decode step can yield."""
        return len(self.tree_sizes)

    def nodes(self, rows: int) -> int:
        """The tokens that a decode step of this many rows computes in each."""
        return self.tree_sizes[draft_depth(self.tree_sizes, self.step_tokens, rows)]

    def num_steps(self, requests: int, slots: int) -> int:
        """How many decode steps a launch runs. A new request may find two launches before it."""
        if isinstance(time := self.steps_per_launch, int):
            return time
        seconds = (
            time.fixed + requests * self.nodes(requests) * time.per_token + slots * time.per_slot
        )
        return min(max(int((LONGEST_WAIT + seconds) / (2 * seconds)), 1), MAX_STEPS)

    @property
    def page_size(self) -> int:
        return self.groups[0].page_size

    @property
    def num_pages(self) -> int:
        return self.pool_sizes[0]

    @property
    def evict_every(self) -> int | None:
        return self.groups[0].evict_every

    @property
    def recurrent(self) -> bool:
        return isinstance(self.groups[-1], Recurrent)

    @property
    def selects(self) -> bool:
        """Whether a decode step reads only some of the slots."""
        return self.groups[0].summary_size > 0

    @property
    def replays_by_decoding(self) -> bool:
        """Whether a preempted request must compute its output again in decode steps, since a
        prefill would see other keys."""
        return self.selects or self.evict_every is not None

    @property
    def table_width(self) -> int:
        first = self.groups[0]
        slack = first.slack(0) if first.evict_every else first.margin
        return power_of_two(first.pages(self.max_seq_len + self.num_drafts + slack))

    @property
    def longest_text(self) -> int:
        return longest_text(self.groups[0], self.max_seq_len, self.num_pages * self.page_size)

    @property
    def num_query_buffers(self) -> int:
        return num_query_buffers(self.groups[0], self.max_batch_size)

    def moves_prompt(self, cut_len: int) -> bool:
        """Whether these first tokens move to pages of their own, in every group with a budget."""
        return any(group.evict_every or group.evicted(cut_len) for group in self.groups)

    def survivor_pages(self, group: GroupSpec, cut_len: int) -> int:
        """What a prompt needs beside its own pages, until it has been evicted."""
        moves = group.budget and self.moves_prompt(cut_len)
        return group.pages_for(cut_len, cut_len) if moves else 0

    def gained(self, group: GroupSpec, cut_len: int) -> int:
        """How many more positions than slots a request has, once these tokens are cut."""
        return group.evicted(cut_len) - group.slack(cut_len) if self.moves_prompt(cut_len) else 0

    def pages_for(self, group: GroupSpec, cut_len: int, positions: int) -> int:
        moves = self.moves_prompt(cut_len)
        return group.pages_for(cut_len, positions) if moves else group.pages(positions)

    def pages_needed(self, group: GroupSpec, cut_len: int, positions: int) -> int:
        """The smallest pool in which a request can decode up to this many positions."""
        return self.held(group, self.pages_for(group, cut_len, positions + self.num_drafts))

    def held(self, group: GroupSpec, pages: int) -> int:
        """How many of a request's pages it holds at a time, with slack for the drafts that a
        running step may accept."""
        return group.held(pages, self.max_tokens_per_step + self.num_drafts)


def num_query_buffers(group: GroupSpec, max_batch_size: int) -> int:
    """Under `evict_every`, a request holds one for as long as it runs."""
    most = max_batch_size if group.evict_every else MAX_EVICTIONS
    return min(most, max_batch_size) if group.budget else 0


def longest_text(group: GroupSpec, max_seq_len: int, pool_slots: int) -> int:
    """Unless the group forgets tokens as they come, a prompt fills the pool at most, and after its
    eviction so does its output."""
    return max_seq_len if group.bounded else min(max_seq_len, 2 * pool_slots)
