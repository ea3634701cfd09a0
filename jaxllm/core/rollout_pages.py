"""Who holds which page in a rollout.

A traced program cannot hash prefixes or preempt, so the layout is fixed. A cache group's pools have
three regions, each cut into equal ranges of pages:

1. Under eviction, a range for each prompt that is being prefilled, until it is cut.
2. A range for each prompt that is cached. If it has one sample, that goes on in the same range.
3. If prompts have several samples, a range for each row. A sample shares its prompt's full pages,
   and starts with a copy of the rest.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxllm.kv_cache import fork
from jaxllm.kv_cache.groups import GroupSpec
from jaxllm.kv_cache.paged_cache import Caches, allocate_all
from jaxllm.kv_cache.spec import CacheSpec
from jaxllm.kv_cache.survivors import Moves
from jaxllm.sparse.policy import PolicyArrays

type Rows = Int[Array, " rows"]
type Table = Int[Array, "rows width"]


class _Region(NamedTuple):
    first: int  # page
    ranges: int
    pages: int  # in each range
    width: int  # of its table, which is more under a sliding window

    @property
    def end(self) -> int:
        return self.first + self.ranges * self.pages

    def table(self, ranges: Rows) -> Table:
        return fork.page_ranges(ranges, self.pages, self.width, self.first)


class PageLayout(NamedTuple):
    """A prompt is named by the index of its range, which is also that of its query buffer.

    Attributes:
        specs: The target's, and any drafter's, which has the same pages.
        prefilled: How many prompts are prefilled together, in passes of `pass_tokens`.
        cached: How many the pools hold at a time.
        forks: Whether a prompt has several samples.
    """

    specs: tuple[CacheSpec, ...]
    rows: int
    prefilled: int
    cached: int
    forks: bool
    pass_tokens: int
    max_prompt_len: int
    max_new_tokens: int
    max_len: int

    @property
    def groups(self) -> tuple[GroupSpec, ...]:
        return self.specs[0].groups

    def allocate(self, policy_arrays: PolicyArrays) -> Caches:
        pages = [self._regions(group)[-1].end for group in self.groups]
        buffers = self.cached + self.rows * self._copies_buffers
        return allocate_all(self.specs, pages, buffers, policy_arrays=policy_arrays)

    def prompt_tables(self, prompts: Rows) -> tuple[Table, ...]:
        """Where prompts are prefilled."""
        return tuple(self._move(group, prompts)[0] for group in self.groups)

    def moves(self, prompts: Rows, lengths: Rows) -> tuple[Moves | None, ...]:
        """Those that evict these prompts."""
        moves = list[Moves | None]()
        for group in self.groups:
            dense, kept = self._move(group, prompts)
            moves.append(Moves(dense, lengths, lengths, prompts, kept) if group.budget else None)
        return tuple(moves)

    def sample_tables(self, rows: Rows, prompts: Rows, lengths: Rows) -> tuple[Table, ...]:
        """Of samples that go on from prompts of these lengths."""

        def of_group(group: GroupSpec) -> Table:
            _, cached, own = self._regions(group)
            if not self.forks:
                return cached.table(prompts)
            shared = group.shared_pages(group.kept(lengths))
            return fork.forked_table(
                cached.table(prompts), shared, own.table(rows), self._width(group)
            )

        return tuple(map(of_group, self.groups))

    def query_buffers(self, rows: Rows, prompts: Rows) -> Rows:
        return self.cached + rows if self._copies_buffers else prompts

    def fork(
        self, caches: Caches, rows: Rows, prompts: Rows, lengths: Rows, real: Bool[Array, " rows"]
    ) -> Caches:
        """Copies what the `real` rows cannot share of their prompts."""

        def pages(group: GroupSpec) -> fork.Copies:
            _, cached, own = self._regions(group)
            count = cached.pages if group.private else group.pages(group.unshared_slots + 1)
            targets = jnp.where(real[:, None], own.table(rows)[:, :count], fork.NOWHERE)
            shared = group.shared_pages(group.kept(lengths))
            return fork.unfinished(cached.table(prompts), shared, targets)

        if not self.forks:
            return caches
        buffers = prompts, jnp.where(real, self.query_buffers(rows, prompts), fork.NOWHERE)
        each = list(map(pages, self.groups))
        return fork.copy(caches, each, buffers if self._copies_buffers else None)

    @property
    def _copies_buffers(self) -> bool:
        return self.forks and bool(self.specs[0].evict_every)

    def _move(self, group: GroupSpec, prompts: Rows) -> tuple[Table, Table]:
        """Where prompts are prefilled, and where they stay."""
        dense, cached, _ = self._regions(group)
        kept = cached.table(prompts)
        return dense.table(jnp.arange(self.prefilled)) if group.budget else kept, kept

    def _pages(self, group: GroupSpec) -> int:
        """Of the longest sample."""
        prompt, drafts = self.max_prompt_len, self.specs[0].max_drafts
        slots = group.slots(prompt, prompt + self.max_new_tokens + drafts)
        return group.pages(min(slots, self.max_len + drafts) + group.slack(prompt))

    def _width(self, group: GroupSpec) -> int:
        """Of a sample's table, which has entries for its longest head."""
        return self._pages(group) + group.pages(group.lead(self.max_prompt_len))

    def _regions(self, group: GroupSpec) -> tuple[_Region, _Region, _Region]:
        prompt, step = self.max_prompt_len, 1 + self.specs[0].max_drafts
        pages = group.pages(prompt)
        dense = _Region(0, self.prefilled * bool(group.budget), pages, pages)
        pages = group.pages_for(prompt, prompt) if self.forks else self._pages(group)
        width = pages if self.forks else self._width(group)
        cached = _Region(
            dense.end, self.cached, group.held(pages, max(self.pass_tokens, step)), width
        )
        pages = group.held(group.pages(group.unshared_slots + self.max_new_tokens + step - 1), step)
        pages = self._pages(group) if group.private else pages
        return dense, cached, _Region(cached.end, self.rows * self.forks, pages, pages)
