"""The slots of the recurrent layers: one for each running request, and the others for snapshots.

A prefix is of use only if a snapshot has the states at its end. A request leaves one where it found
keys and values cached and no snapshot, since prompts branch there. It leaves another at its last
full page or, if its cut can be shared, at that. A request that starts from a snapshot gets a copy.
"""

from collections.abc import Sequence

from jaxllm.engine.cache_group import GroupManager, PageTable
from jaxllm.engine.limits import Limits
from jaxllm.engine.request import Request
from jaxllm.kv_cache.groups import GroupSpec

type Snapshots = dict[Request, tuple[int, int]]  # a slot, and the tokens of the chunk before it


class StateManager(GroupManager):
    """Its hits name the snapshot once for each page of the prefix."""

    def __init__(self, limits: Limits, spec: GroupSpec, num_slots: int) -> None:
        super().__init__(limits, spec, num_slots)
        self._wanted: dict[Request, dict[int, bytes]] = {}  # the key at each position
        self._taken: dict[Request, tuple[int, int, bytes]] = {}  # in this launch: slot, tokens, key
        self._used: dict[Request, list[bytes]] = {}  # the keys of those that each has read or made

    def cached_prefix(self, request: Request, most_pages: int) -> list[int]:
        for pages in range(most_pages, 0, -1):
            if (
                slot := self.pool.find(self._key(request, pages * self.spec.page_size))
            ) is not None:
                return [slot] * pages
        return []

    def cached_cut(self, request: Request) -> list[int] | None:
        slot = self.pool.find(request.cut_hash(self.spec.page_size))
        return None if slot is None else [slot]

    def is_coming(self, request: Request, position: int) -> bool:
        """Whether this launch takes the snapshot that would spare the request this prefix."""
        return position > 0 and self._is_taken(self._key(request, position))

    def can_admit(self, request: Request, hits: list[int], cached: int) -> bool:
        return self.pool.free > 0

    def admit(self, request: Request, hits: list[int], cached: int) -> None:
        for slot in hits[-1:]:  # it counts as just used
            self.pool.share(slot)
            self.pool.release(slot)
            self._used[request] = [self.pool.key_of(slot)]
        own = self._start_in_new_slot(request)
        self._copies_before += [(slot, own) for slot in hits[-1:]]

    def can_fork(self, source: Request) -> bool:
        return self.pool.free > 0

    def fork(self, source: Request, request: Request) -> None:
        self._copies.append((self.tables[source].pages[0], self._start_in_new_slot(request)))

    def want_snapshots(self, request: Request, positions: Sequence[int], at_cut: bool) -> None:
        wanted = {position: self._key(request, position) for position in positions if position}
        cut = {request.cut_len: request.cut_hash(self.spec.page_size)}
        self._wanted[request] = cut if at_cut else wanted

    def schedule_snapshot(self, request: Request, start: int, stop: int) -> int:
        """In the chunk between these positions, if one is due there. Returns where the chunk must
        end, since it can take only one."""
        due = [
            (position, key)
            for position, key in self._wanted.get(request, {}).items()
            if start < position <= stop and self.pool.find(key) is None and not self._is_taken(key)
        ]
        if not (due and self.pool.free):
            return stop
        position, key = due[0]
        self._taken[request] = self.pool.take(), position - start, key
        return position if len(due) > 1 else stop

    def take_snapshots(self) -> Snapshots:
        """Closes a launch."""
        taken, self._taken = self._taken, {}
        for request, (slot, _, key) in taken.items():
            self.pool.publish(slot, key)
            self.pool.release(slot)
            self._used.setdefault(request, []).append(key)
        return {request: (slot, count) for request, (slot, count, _) in taken.items()}

    def room(self, request: Request) -> int:
        return 2**31

    def publish(self, request: Request, full_pages: int) -> None:
        """Its own slot changes with every token."""

    def unpublish(self, request: Request) -> None:
        for key in self._used.get(request, ()):
            if (slot := self.pool.find(key)) is not None:
                self.pool.forget(slot)

    def free(self, request: Request) -> None:
        super().free(request)
        self._wanted.pop(request, None)
        self._used.pop(request, None)

    def _key(self, request: Request, position: int) -> bytes:
        return request.page_hash(position // self.spec.page_size - 1, self.spec.page_size)

    def _is_taken(self, key: bytes) -> bool:
        return any(key == own for *_, own in self._taken.values())

    def _start_in_new_slot(self, request: Request) -> int:
        table = self._start(request, PageTable([]))
        self.allocate(request, 1)
        return table.pages[0]
