"""A jitted function whose compilations are made ahead of time, side by side, and kept on disk."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
from jax.sharding import Sharding
from jax.stages import Compiled, Lowered

from jaxllm import devices
from jaxllm.programs import keys, store

REMEMBERED = 1024  # compilations, so that few outlive their models

# Lowering is Python, which gains nothing from threads, so it goes one at a time and in order.
_lowering = ThreadPoolExecutor(1, "jaxllm-lower")
_compiling = ThreadPoolExecutor(None, "jaxllm-compile")
_compilations: dict[Hashable, "Compilation"] = {}
_lock = threading.Lock()


class Program:
    """Like `jax.jit(function, **options)`, with the keyword-only arguments static.

    With `sharding`, all arguments lie there, and share a compilation whether or not they are
    committed to it.
    """

    def __init__(
        self, function: Callable[..., Any], sharding: Sharding | None = None, **options: Any
    ) -> None:
        parameters = inspect.signature(function).parameters.values()
        static = [one.name for one in parameters if one.kind is one.KEYWORD_ONLY]
        self.jitted = jax.jit(function, static_argnames=static, **options)
        self._function, self._sharding, self._options = function, sharding, options

    def __call__(self, *args: Any, **static: Any) -> Any:
        traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(args))
        if traced or devices.tracing() or jax.config.jax_disable_jit:
            return self.jitted(*args, **static)
        return self.compilation(*args, **static).result()(*args)

    def compilation(self, *args: Any, **static: Any) -> "Compilation":
        """That for arguments of these shapes. It has not begun, unless it was asked for before."""
        leaves, tree = jax.tree.flatten((args, {}))
        types = tuple(_type_of(leaf, self._sharding) for leaf in leaves)
        key = tuple(static.items()), tree, types, keys.settings()
        with _lock:
            if (found := _compilations.pop((self, key), None)) is None:
                stand_ins, _ = jax.tree.unflatten(
                    tree,
                    [
                        jax.ShapeDtypeStruct(shape, dtype, weak_type=weak, sharding=sharding)
                        for shape, dtype, weak, sharding in types
                    ],
                )
                lower = functools.partial(self.jitted.lower, *stand_ins, **static)
                found = Compilation((self._function, self._options, key), tree, lower)
            _compilations[self, key] = found
            if len(_compilations) > REMEMBERED:
                del _compilations[next(iter(_compilations))]
        return found


class Compilation:
    """Whichever thread comes first loads or compiles it. One that fails is tried again."""

    def __init__(
        self, key: Any, tree: jax.tree_util.PyTreeDef, lower: Callable[[], Lowered]
    ) -> None:
        self._key, self._tree, self._lower = key, tree, lower
        self._compiled: Compiled | None = None
        self._building, self._lowered = threading.Lock(), threading.Event()
        self._queued: Future[Future[None] | None] | None = None

    def result(self) -> Compiled:
        """The calling thread must have the settings of JAX under which this was asked for."""
        with self._building:
            self._compiled = self._compiled or self._build()
        return self._compiled

    def start(self) -> None:
        """Builds it in the background, if that can take over this thread's settings of JAX."""
        if self._compiled or self._queued:
            return
        precision, device = jax.config.jax_default_matmul_precision, jax.config.jax_default_device
        x64, mesh, settings = jax.config.jax_enable_x64, jax.sharding.get_mesh(), keys.settings()

        def build() -> None:
            with (
                jax.default_matmul_precision(precision),
                jax.default_device(device),
                jax.enable_x64(x64),
                contextlib.nullcontext() if mesh.empty else jax.set_mesh(mesh),
            ):
                if keys.settings() == settings:
                    self.result()

        def take_turn() -> Future[None] | None:
            if task := submit(_compiling, build):
                task.add_done_callback(lambda _: self._lowered.set())
                self._lowered.wait()
            return task

        self._queued = submit(_lowering, take_turn)

    def wait(self) -> None:
        """For the background, whether that succeeds or not."""
        if self._queued and (task := self._queued.result()):
            task.exception()

    def _build(self) -> Compiled:
        name = keys.name_of(self._key)
        if name and (found := store.load(name, self._tree)):
            return found
        lowered = self._lower()
        self._lowered.set()
        compiled = lowered.compile()
        if name and keys.source_digest() == keys.SOURCE:
            store.save(name, compiled)
        return compiled


def submit[T](pool: ThreadPoolExecutor, task: Callable[[], T]) -> Future[T] | None:
    """None once the main thread has ended, since pools then take no work and Python exits soon.

    A thread that still generates does the work itself, when it needs the result.
    """
    try:
        return pool.submit(task)
    except RuntimeError:
        return None


def _type_of(leaf: Any, sharding: Sharding | None) -> tuple[Any, ...]:
    """An array that is not committed to its devices can go to any."""
    aval = jax.typeof(leaf)
    if sharding is None and isinstance(leaf, jax.Array) and leaf.committed:
        sharding = leaf.sharding
    return aval.shape, aval.dtype, aval.weak_type, sharding
