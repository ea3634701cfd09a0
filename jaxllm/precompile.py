"""Compiles steps in the background, side by side, while the engine runs those that are ready.

A compilation made here lands in JAX's own cache, where the jitted function finds it when it is
called. One that fails is simply not there, so that call compiles again and raises the error.
"""

import contextlib
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor

import jax

REMEMBERED = 1024  # compilations, so that few keys outlive their models

# The outer future is done once the step is lowered, and the inner one once it is compiled.
type Compilation = Future[Future[None] | None] | None

# Lowering is Python, which gains nothing from threads, so it goes one at a time and in order.
_lowering = ThreadPoolExecutor(1, "jaxllm-lower")
_compiling = ThreadPoolExecutor(None, "jaxllm-compile")
_started: dict[Hashable, Compilation] = {}
_lock = threading.Lock()


def start(key: Hashable, lower: Callable[[], jax.stages.Lowered]) -> Compilation:
    """Queues a compilation, unless one with this key has been queued before."""
    # These settings belong to the calling thread, and are part of what JAX's cache is keyed on.
    precision, device = jax.config.jax_default_matmul_precision, jax.config.jax_default_device
    x64, mesh, lowered = jax.config.jax_enable_x64, jax.sharding.get_mesh(), threading.Event()

    def compile_() -> None:
        meshed = contextlib.nullcontext() if mesh.empty else jax.set_mesh(mesh)
        with (
            jax.default_matmul_precision(precision),
            jax.default_device(device),
            jax.enable_x64(x64),
            meshed,
        ):
            try:
                program = lower()
            finally:
                lowered.set()
            program.compile()

    def take_turn() -> Future[None] | None:
        if future := submit(_compiling, compile_):
            lowered.wait()
        return future

    key = (key, precision, device, x64, mesh)
    with _lock:
        if key not in _started:
            _started[key] = submit(_lowering, take_turn)
            if len(_started) > REMEMBERED:
                del _started[next(iter(_started))]
        return _started[key]


def wait(compilation: Compilation) -> None:
    if compilation and (compiling := compilation.result()):
        compiling.exception()


def submit[T](pool: ThreadPoolExecutor, task: Callable[[], T]) -> Future[T] | None:
    """None once the main thread has ended, since pools then take no work and Python exits soon.

    A thread that still generates does the work itself, when it needs the result.
    """
    try:
        return pool.submit(task)
    except RuntimeError:
        return None
