"""Keeps Ctrl-C from stopping work that must not be left half done."""

import signal
import threading
from collections.abc import Callable
from typing import Any


def holding_ctrl_c[T](action: Callable[[], T]) -> T:
    """Delivers Ctrl-C when `action` has returned. A second one gets through at once."""
    handler, held = signal.getsignal(signal.SIGINT), []
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        return action()

    def hold(*signal_and_frame: Any) -> None:
        held.append(signal_and_frame)
        if len(held) > 1:
            held.clear()
            handler(*signal_and_frame)

    try:
        signal.signal(signal.SIGINT, hold)
        return action()
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])
