"""Runs rows through an engine, holding only a bounded number of them at a time."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from jaxllm.arguments import WrongType
from jaxllm.engine.engine import Engine
from jaxllm.outputs import Completion, ConstraintError
from jaxllm.prompt_files.rows import Row
from jaxllm.sampling.options import Sampling

# Results wait for the rows before them. This many batches may pile up behind a slow row.
BATCHES_HELD = 16
LOGPROBS = ("logprobs", "top_logprobs", "prompt_logprobs", "prompt_top_logprobs")


@dataclasses.dataclass
class _Entry:
    row: Row
    error: str | None
    samples: list[Completion | None] = dataclasses.field(default_factory=list)


def run_rows(
    engine: Engine, rows: Iterator[Row], defaults: Mapping[str, Any], batch_size: int
) -> Iterator[list[tuple[Row, dict[str, Any]]]]:
    """After each step, yields the rows that are next in the input's order, with their results."""
    held: collections.deque[_Entry] = collections.deque()
    running: dict[int, _Entry] = {}
    more = True
    while more or held:
        while more and len(running) < 2 * batch_size and len(held) < BATCHES_HELD * batch_size:
            if (row := next(rows, None)) is None:
                more = False
                break
            held.append(_Entry(row, row.error))
            if row.error is None:
                try:
                    sampling = Sampling(**{**defaults, **row.options})
                    running[engine.add(row.prompt, sampling=sampling)] = held[-1]
                    held[-1].samples = [None] * (sampling.n or 1)
                except (WrongType, ValueError) as error:
                    held[-1].error = str(error)
        _step(engine, running)
        ready = []
        while held and all(held[0].samples):
            ready.append((held[0].row, _result(held.popleft())))
        yield ready


def _step(engine: Engine, running: dict[int, _Entry]) -> None:
    try:
        updates = engine.step(max_steps=None)
    except (FloatingPointError, ConstraintError):  # that request's last update comes next
        return
    for update in updates:
        if update.completion:
            entry = running[update.request_id]
            entry.samples[update.sample] = update.completion
            if isinstance(update.error, ConstraintError):
                entry.error = str(update.error)
            elif update.error:
                entry.error = "the model's logits were not finite"
            if all(entry.samples):
                del running[update.request_id]


def _result(entry: _Entry) -> dict[str, Any]:
    row = entry.row
    if entry.error is not None:
        error = f"line {row.line}: {entry.error}"
        return {"id": row.id, "error": error, "line": row.line}
    completions = list(filter(None, entry.samples))
    samples = [
        {
            "text": completion.text,
            "token_ids": completion.token_ids,
            "finish_reason": completion.finish_reason,
            "prompt_tokens": len(completion.prompt_token_ids),
            "completion_tokens": len(completion.token_ids),
        }
        | {name: x for name in LOGPROBS if (x := getattr(completion, name)) is not None}
        for completion in completions
    ]
    several = {"samples": samples} if len(samples) > 1 else {}
    return {"id": row.id, **samples[0], **several}
