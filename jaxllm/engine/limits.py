"""The sizes that an engine has settled on."""

import dataclasses

SHORTEST = 512  # work shorter than this shares one set of shapes
MAX_EVICTIONS = 8  # prompts that can await eviction at once; each holds a window of queries


def bucket(count: int, least: int = 1) -> int:
    """The next power of two. Shapes come in these few sizes, so that they compile rarely."""
    return 1 << (max(count, least) - 1).bit_length()


def buckets(least: int, most: int) -> list[int]:
    """Those of all counts up to `most`."""
    return sorted({bucket(1 << power, least) for power in range(bucket(most).bit_length())})


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    max_batch_size: int
    max_seq_len: int
    max_num_tokens: int
    page_size: int
    num_pages: int
    window_left: int = -1
    prefix_cache: bool = True
    prompt_budget: int | None = None  # a longer prompt is cut to this many slots when complete
    query_window: int = 0  # its last tokens, whose queries the eviction needs
    sparse_decode: bool = False  # whether generated tokens see only some of the slots
    decode_slots: int = 1  # that a decode step writes: the newest token, and any drafts
    max_gain: int = 1  # tokens that it can yield

    @property
    def table_width(self) -> int:
        return bucket(self.pages(self.max_seq_len + self.overshoot))

    @property
    def overshoot(self) -> int:
        """How many slots drafts may take beyond a request's last."""
        return self.decode_slots - 1

    @property
    def evictions(self) -> int:
        return min(MAX_EVICTIONS, self.max_batch_size) if self.prompt_budget else 0

    def pages(self, slots: int) -> int:
        return -(-slots // self.page_size)

    def evicted(self, prompt_len: int) -> int:
        """How many tokens a prompt loses."""
        return max(prompt_len - (self.prompt_budget or prompt_len), 0)

    def survivor_pages(self, prompt_len: int) -> int:
        """What a prompt needs beside its own pages, until it has been evicted."""
        return self.pages(self.prompt_budget or 0) if self.evicted(prompt_len) else 0

    def pages_needed(self, slots: int) -> int:
        """The smallest pool in which a request of this many slots can finish."""
        return self.held_at_once(self.pages(slots + self.overshoot))

    def held_at_once(self, pages: int) -> int:
        """A sliding window spans few of them, from a start that is known within a step's gain."""
        if self.window_left < 0:
            return pages
        return min(pages, self.pages(self.window_left + self.max_gain - 1 + self.overshoot) + 1)

    def passed_pages(self, slot: int) -> int:
        """How many leading pages no query from `slot` on can see."""
        return 0 if self.window_left < 0 else max(slot - self.window_left, 0) // self.page_size
