"""Who holds which page in a rollout.

A traced program cannot hash prefixes or preempt, so the layout is fixed. A cache group's pools hold
three ranges, one after the other:

1. Under eviction, the whole prompts of one wave, until they are cut.
2. A *place* for each prompt that a running sample may go on from. Its samples share the full pages.
3. Each row's own pages, which start with a copy of whatever it cannot share.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from jaxllm.kv_cache import fork
from jaxllm.kv_cache.eviction import Moves, evict_prompts
from jaxllm.kv_cache.groups import GroupSpec
from jaxllm.kv_cache.paged_cache import PagedCache, allocate
from jaxllm.kv_cache.spec import CacheSpec

type Tables = tuple[Int[Array, "rows width"], ...]  # one for each cache group
type Caches = tuple[PagedCache, ...]


class _Sizes(NamedTuple):
    """The pages of one entry of each range, and the width of a sample's table."""

    whole: int
    place: int
    own: int
    width: int


class PageLayout(NamedTuple):
    """
    Attributes:
        specs: The target's, and any draft model's, which has the same pages.
        wave: How many prompts are prefilled together, in passes of `pass_tokens`.
    """

    specs: tuple[CacheSpec, ...]
    rows: int
    places: int
    wave: int
    pass_tokens: int
    prompt_width: int
    max_new_tokens: int

    @property
    def groups(self) -> tuple[GroupSpec, ...]:
        return self.specs[0].groups

    def allocate(self) -> Caches:
        """A wave's prompts have the first query buffers. Under `evict_every`, so has each row."""
        sizes = map(self._sizes, self.groups)
        pages = [self.wave * n.whole + self.places * n.place + self.rows * n.own for n in sizes]
        buffers = self.wave + self.rows * bool(self.specs[0].evict_every)
        return tuple(allocate(spec, pages, buffers) for spec in self.specs)

    def prompt_tables(self, places: Int[Array, " wave"]) -> Tables:
        """Where a wave is prefilled."""
        return tuple(
            self._whole(group) if group.budget else self._place(group, places)
            for group in self.groups
        )

    def evict(
        self, caches: Caches, places: Int[Array, " wave"], lengths: Int[Array, " wave"]
    ) -> Caches:
        """Moves what survives of a wave to its places."""
        buffers = jnp.arange(self.wave)
        moves = [
            Moves(self._whole(g), lengths, lengths, buffers, self._place(g, places))
            if g.budget
            else None
            for g in self.groups
        ]
        return tuple(evict_prompts(cache, moves) for cache in caches)

    def sample_tables(
        self, rows: Int[Array, " rows"], places: Int[Array, " rows"], lengths: Int[Array, " rows"]
    ) -> Tables:
        """Of samples that go on from prompts of these lengths."""
        return tuple(
            fork.forked_table(
                self._place(group, places),
                self._shared(group, lengths),
                self._own(group, rows),
                self._sizes(group).width,
            )
            for group in self.groups
        )

    def fork(
        self,
        caches: Caches,
        rows: Int[Array, " rows"],
        places: Int[Array, " rows"],
        lengths: Int[Array, " rows"],
        buffers: Int[Array, " rows"],
        real: Bool[Array, " rows"],
    ) -> Caches:
        """Copies what the `real` rows cannot share of their prompts, which had these `buffers`."""

        def copies(group: GroupSpec) -> fork.Copies:
            count = self._sizes(group).place if group.evict_every else 1
            entries = self._shared(group, lengths)[:, None] + jnp.arange(count)
            sources = jnp.take_along_axis(self._place(group, places), entries, 1, mode="clip")
            targets = jnp.where(real[:, None], self._own(group, rows)[:, :count], fork.NOWHERE)
            return sources.ravel(), targets.ravel()

        caches = tuple(fork.copy_pages(cache, list(map(copies, self.groups))) for cache in caches)
        if not self.specs[0].evict_every:
            return caches
        targets = jnp.where(real, self.wave + rows, fork.NOWHERE)
        return tuple(fork.copy_query_buffers(cache, (buffers, targets)) for cache in caches)

    def num_evicted(self, lengths: Int[Array, " rows"]) -> Int[Array, "rows groups"]:
        return jnp.stack([lengths - lengths.clip(max=g.budget) for g in self.groups], axis=1)

    def _sizes(self, group: GroupSpec) -> _Sizes:
        prompt, drafts = self.prompt_width, self.specs[0].max_drafts
        width = group.pages(group.slots(prompt, prompt + self.max_new_tokens + drafts))
        own = group.pages(group.page_size - 1 + self.max_new_tokens + drafts)
        return _Sizes(
            whole=group.pages(prompt) if group.budget else 0,
            place=group.held(group.pages(group.slots(prompt, prompt)), self.pass_tokens),
            own=width if group.evict_every else group.held(own, 1 + drafts),
            width=width,
        )

    def _shared(self, group: GroupSpec, lengths: Int[Array, " rows"]) -> Int[Array, " rows"]:
        """Under `evict_every` a sample rewrites its prompt's pages, and so shares none."""
        return lengths.clip(max=0 if group.evict_every else group.budget) // group.page_size

    def _whole(self, group: GroupSpec) -> Int[Array, "wave width"]:
        return fork.page_ranges(jnp.arange(self.wave), self._sizes(group).whole)

    def _place(self, group: GroupSpec, places: Int[Array, " rows"]) -> Int[Array, "rows width"]:
        sizes, width = self._sizes(group), group.pages(group.slots(*[self.prompt_width] * 2))
        return fork.page_ranges(places, sizes.place, width, first=self.wave * sizes.whole)

    def _own(self, group: GroupSpec, rows: Int[Array, " rows"]) -> Int[Array, "rows own"]:
        sizes = self._sizes(group)
        first = self.wave * sizes.whole + self.places * sizes.place
        return fork.page_ranges(rows, sizes.own, first=first)
