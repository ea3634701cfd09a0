"""What `Engine.step` still owes the caller of each added request."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from jaxllm.engine.request import Request
from jaxllm.engine.results import Update


class _Told(NamedTuple):
    """How much of a sample has been handed out."""

    request_id: int
    tokens: int = 0
    characters: int = 0


class Updates:
    """Updates are prepared, recorded and only then handed over. Recording can be repeated, so an
    interruption on the way loses and repeats none."""

    def __init__(self) -> None:
        self._ids = itertools.count()
        self._samples: dict[int, Sequence[Request]] = {}
        self._told: dict[Request, _Told] = {}
        self._changed: dict[Request, None] = {}  # the requests enter themselves
        self._prepared: list[tuple[Request, _Told]] = []
        self.outbox: list[Update] = []

    @property
    def owed(self) -> bool:
        return bool(self._told or self.outbox)

    def watch(self, samples: Sequence[Request]) -> int:
        request_id = next(self._ids)
        self._samples[request_id] = samples
        for request in samples:
            request.watcher = self._changed
            self._told[request] = _Told(request_id)
        return request_id

    def samples(self, request_id: int) -> Sequence[Request]:
        return self._samples.get(request_id, ())

    def fill_outbox(self) -> None:
        if not self.outbox:
            self._prepare()
        for (request, told), update in zip(self._prepared, self.outbox, strict=True):
            self._changed.pop(request, None)
            if update.completion:
                self._told.pop(request, None)
                if not any(sample in self._told for sample in self.samples(told.request_id)[::-1]):
                    self._samples.pop(told.request_id, None)
            else:
                self._told[request] = told
                if request.finish_reason or len(request.output) > told.tokens:
                    self._changed[request] = None

    def _prepare(self) -> None:
        prepared, updates = [], []
        for request in list(self._changed):
            told = self._told.get(request)
            if told is None:
                del self._changed[request]
                continue
            completion = request.completion() if request.finish_reason else None
            text, tokens = request.text(), request.output[told.tokens :]
            if tokens or completion:
                prepared.append((request, _Told(told.request_id, len(request.output), len(text))))
                updates.append(
                    Update(
                        request_id=told.request_id,
                        sample=request.sample,
                        text=text[told.characters :],
                        token_ids=tokens,
                        completion=completion,
                    )
                )
        self._prepared, self.outbox = prepared, updates
