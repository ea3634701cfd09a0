"""Threads for the work that would hold up the event loop, such as parsing and tokenising.

Each size of work has threads of its own, so small work never waits behind large. Large work has
few, which bounds both its memory and its share of the GIL.
"""

import asyncio
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_BY_BYTES = {
    2**15: ThreadPoolExecutor(None, "jaxllm-small"),
    2**19: ThreadPoolExecutor(2, "jaxllm-medium"),
    math.inf: ThreadPoolExecutor(1, "jaxllm-large"),
}
_CONSTRAINTS = ThreadPoolExecutor(4, "jaxllm-constraints")


async def by_size[T](size: int, function: Callable[..., T], *args: Any) -> T:
    """`size` is about how many bytes of JSON the function reads or writes."""
    threads = next(threads for most, threads in _BY_BYTES.items() if size <= most)
    return await asyncio.wrap_future(threads.submit(function, *args))


async def compiling[T](function: Callable[[], T]) -> T:
    """For a function that compiles a constraint, whose size says little of how long that takes."""
    return await asyncio.wrap_future(_CONSTRAINTS.submit(function))
