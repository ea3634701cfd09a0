"""The sizes that an engine works within."""

import dataclasses
import functools
from typing import NamedTuple, Self

MAX_EVICTIONS = 8  # prompts that can await eviction at once; each holds a buffer of queries
MAX_END_TOKENS = 16  # on the device; the host catches any further ones, as it does stop strings
MAX_STEPS = 32  # in one launch
LONGEST_WAIT = 0.025  # seconds that launches may keep a request waiting, beyond one step


def power_of_two(count: int, least: int = 1) -> int:
    """The smallest that is at least `count` and `least`."""
    return 1 << (max(count, least) - 1).bit_length()


def num_query_buffers(max_batch_size: int, evict_every: int | None) -> int:
    """Under `evict_every`, a request holds one for as long as it runs."""
    return max_batch_size if evict_every else min(MAX_EVICTIONS, max_batch_size)


def longest_text(max_seq_len: int, pool_slots: int, forgets: bool) -> int:
    """Unless a sliding window or `evict_every` forgets tokens as they come, a prompt fills the pool
    at most, and after its eviction so does its output."""
    return max_seq_len if forgets else min(max_seq_len, 2 * pool_slots)


class GroupSize(NamedTuple):
    """One of several cache groups: layers with one budget, or with a window."""

    prompt_budget: int | None
    num_pages: int
    num_layers: int
    window_left: int = -1


class StepTime(NamedTuple):
    """An estimate of a decode step's seconds.

    It is not measured, because the same call must always run the same steps: in a 16-bit type,
    the rounding of a request's logits depends on the batch that it is in.
    """

    fixed: float
    per_request: float
    per_slot: float  # of the cache that the step reads


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """An engine's options with every default filled in.

    The scheduler imports no policy or drafter. What it needs of them is here, as plain numbers.
    """

    max_batch_size: int
    max_seq_len: int
    max_num_tokens: int
    page_size: int
    num_pages: int
    min_num_tokens: int = 1  # a step with prompts is padded to at least this many
    steps_per_launch: int | StepTime = 1
    window_left: int = -1
    prefix_cache: bool = True
    prompt_budget: int | None = None  # a longer prompt is cut to this many slots when complete
    observation_window: int = 0  # its last tokens, whose queries the eviction needs
    evict_every: int | None = None  # the device cuts a sequence again at this many slots more
    selects: bool = False  # whether a decode step reads only some of the slots
    # Empty if all layers are one group. Otherwise `num_pages`, `prompt_budget` and `window_left`
    # above are the first group's.
    cache_groups: tuple[GroupSize, ...] = ()
    num_drafts: int = 0  # that a decode step writes after the newest token
    max_tokens_per_step: int = 1  # that a decode step can yield

    def num_steps(self, requests: int, slots: int) -> int:
        """How many decode steps a launch runs. A new request may find two launches before it."""
        if isinstance(time := self.steps_per_launch, int):
            return time
        seconds = time.fixed + requests * time.per_request + slots * time.per_slot
        return min(max(int((LONGEST_WAIT + seconds) / (2 * seconds)), 1), MAX_STEPS)

    @functools.cached_property
    def groups(self) -> list[Self]:
        """The limits of each cache group, from the largest budget down, and then the windowed."""
        return [
            dataclasses.replace(
                self,
                prompt_budget=size.prompt_budget,
                num_pages=size.num_pages,
                window_left=size.window_left,
                evict_every=self.evict_every if size.prompt_budget else None,
            )
            for size in self.cache_groups
        ] or [self]

    @property
    def replays_by_decoding(self) -> bool:
        """Whether a preempted request must compute its output again in decode steps, since a
        prefill would see other keys."""
        return self.selects or self.evict_every is not None

    @property
    def table_width(self) -> int:
        return power_of_two(self.pages(self.max_seq_len + self.num_drafts))

    @property
    def longest_text(self) -> int:
        forgets = self.window_left >= 0 or self.evict_every is not None
        return longest_text(self.max_seq_len, self.num_pages * self.page_size, forgets)

    @property
    def num_query_buffers(self) -> int:
        return num_query_buffers(self.max_batch_size, self.evict_every) if self.prompt_budget else 0

    def pages(self, slots: int) -> int:
        return -(-slots // self.page_size)

    def evicted(self, prompt_len: int) -> int:
        """How many tokens a prompt loses."""
        return max(prompt_len - (self.prompt_budget or prompt_len), 0)

    def moves_prompt(self, prompt_len: int) -> bool:
        """Whether a complete prompt moves to pages of its own, in every group with a budget."""
        if self.prompt_budget is None:
            return False
        budgets = [size.prompt_budget or self.prompt_budget for size in self.cache_groups]
        return prompt_len > min([self.prompt_budget, *budgets]) or self.evict_every is not None

    def survivor_pages(self, prompt_len: int) -> int:
        """What a prompt needs beside its own pages, until it has been evicted."""
        kept = prompt_len - self.evicted(prompt_len)
        return self.pages(kept) if self.moves_prompt(prompt_len) else 0

    def slots(self, prompt_len: int, positions: int) -> int:
        """The most that a request holds, from its prompt's eviction up to this many positions."""
        slots = positions - self.evicted(prompt_len)
        if self.prompt_budget is None or self.evict_every is None:
            return slots
        return min(slots, self.prompt_budget + self.evict_every + self.num_drafts)

    def pages_needed(self, prompt_len: int, positions: int) -> int:
        """The smallest pool in which a request can decode up to this many positions."""
        return self.held_at_once(self.pages(self.slots(prompt_len, positions + self.num_drafts)))

    def held_at_once(self, pages: int) -> int:
        """How many of a request's pages it holds at a time. Under a sliding window, those of the
        window and of the drafts, with slack for the drafts that a running step may accept."""
        if self.window_left < 0:
            return pages
        return min(
            pages, self.pages(self.window_left + self.max_tokens_per_step - 1 + self.num_drafts) + 1
        )

    def passed_pages(self, slot: int) -> int:
        """How many leading pages no query from `slot` on can see."""
        return 0 if self.window_left < 0 else max(slot - self.window_left, 0) // self.page_size
