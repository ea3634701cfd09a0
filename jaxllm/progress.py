"""Progress on standard error: a live bar on a terminal, and plain lines elsewhere."""

import contextlib
import sys
import time
from collections.abc import Iterator
from typing import Protocol

SECONDS_BETWEEN_LINES = 10


class Advance(Protocol):
    def __call__(self, amount: float, note: str = "") -> None: ...


def wanted(progress: bool | None) -> bool:
    """`None` shows progress to a person, that is, when standard error is a terminal."""
    return sys.stderr is not None and sys.stderr.isatty() if progress is None else progress


@contextlib.contextmanager
def task(title: str, total: float | None, progress: bool | None) -> Iterator[Advance]:
    """Shows `title` while the block runs. Without a total, it shows only the time spent."""
    if not wanted(progress):
        yield lambda amount, note="": None
        return
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True)
    columns = (
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeElapsedColumn() if total is None else bars.TimeRemainingColumn(),
        bars.TextColumn("{task.fields[note]}", markup=False),
    )
    live = console.is_interactive
    bar = bars.Progress(
        *columns, console=console, transient=True, redirect_stdout=False, disable=not live
    )
    row = bar.add_task(title, total=total, note="")
    printed = time.monotonic()

    def advance(amount: float, note: str = "") -> None:
        nonlocal printed
        bar.update(row, advance=amount, note=note)
        if not live and time.monotonic() - printed > SECONDS_BETWEEN_LINES:
            printed, state = time.monotonic(), bar.tasks[0]
            left = f"{state.time_remaining:.0f} s left" if state.time_remaining else ""
            parts = filter(None, (f"{state.percentage:.0f}%", left, note))
            print(f"{title}: {', '.join(parts)}", file=sys.stderr, flush=True)

    if not live:
        print(title, file=sys.stderr, flush=True)
    with bar if live else contextlib.nullcontext():
        yield advance
