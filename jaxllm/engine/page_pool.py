"""Who holds which page, and which full pages can be found again by their tokens."""

import array
import collections
import hashlib
from collections.abc import Sequence


def hash_tokens(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Chained over pages, it is a key that stands for a page's tokens and all before them."""
    return hashlib.blake2b(previous + array.array("q", tokens).tobytes(), digest_size=16).digest()


class PagePool:
    """A page that no request holds is free, and keeps its key until it is taken for other use."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.ref_counts = [0] * size
        self._free = collections.OrderedDict.fromkeys(range(size))  # next to be taken first
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self) -> int:
        """A page that holds nothing of use or, failing that, the least recently used one."""
        page, _ = self._free.popitem(last=False)
        self.forget(page)
        self.ref_counts[page] = 1
        return page

    def share(self, page: int) -> None:
        self._free.pop(page, None)
        self.ref_counts[page] += 1

    def release(self, page: int) -> None:
        self.ref_counts[page] -= 1
        if not self.ref_counts[page]:
            self._free[page] = None
            self._free.move_to_end(page, last=page in self._key_of)

    def publish(self, page: int, key: bytes) -> None:
        if key not in self._page_of:
            self._page_of[key], self._key_of[page] = page, key

    def forget(self, page: int) -> None:
        if page in self._key_of:
            del self._page_of[self._key_of.pop(page)]

    def forget_all(self) -> None:
        self._page_of.clear()
        self._key_of.clear()

    def key_of(self, page: int) -> bytes:
        return self._key_of[page]

    def find(self, key: bytes) -> int | None:
        return self._page_of.get(key)
