"""A jitted function whose compilations are made ahead of time, side by side, and kept on disk."""

import contextlib
import functools
import inspect
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
from jax.sharding import Sharding
from jax.stages import Compiled, Lowered

from jaxllm import devices
from jaxllm.programs import exporting, keys, store

REMEMBERED = 1024  # compilations, so that few outlive their models
SWITCH_INTERVAL = 2e-4  # seconds that a thread waits for the GIL while another one lowers
SHORT_QUEUE = 3  # programs, which this process lowers sooner than a new one would

# Lowering is Python, which gains nothing from threads, so it goes one at a time and in order.
_lowering = ThreadPoolExecutor(1, "jaxllm-lower")
_in_line: set["Compilation"] = set()  # for that thread
_exporting = ThreadPoolExecutor(exporting.MOST_PROCESSES, "jaxllm-export")  # each runs a process
_compiling = ThreadPoolExecutor(None, "jaxllm-compile")
_compilations: dict[Hashable, "Compilation"] = {}
_intervals: list[float] = []  # a stack, for `_sharing_the_gil`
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
        self._jit = functools.partial(jax.jit, static_argnames=static, **options)
        self.jitted = self._jit(function)
        self._function, self._sharding, self._options = function, sharding, options

    def __call__(self, *args: Any, **static: Any) -> Any:
        if devices.transforming() or jax.config.jax_disable_jit:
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
                export = functools.partial(self._exported, stand_ins, static)
                found = Compilation(
                    (self._function, self._options, key),
                    tree,
                    lower,
                    export if self._sharding else None,  # another process has no mesh
                )
            _compilations[self, key] = found
            if len(_compilations) > REMEMBERED:
                del _compilations[next(iter(_compilations))]
        return found

    def _exported(self, stand_ins: tuple[Any, ...], static: dict[str, Any]) -> Lowered | None:
        function = exporting.exported(self._function, stand_ins, static, give_up=_is_exiting)
        return self._jit(function).lower(*stand_ins, **static) if function else None


class Compilation:
    """Whichever thread comes first loads, lowers or compiles it. One that fails is tried again.

    A thread that calls it must have the settings of JAX under which it was asked for. `export` is
    like `lower`, but leaves the work to another process, which may give nothing.
    """

    def __init__(
        self,
        key: Any,
        tree: jax.tree_util.PyTreeDef,
        lower: Callable[[], Lowered],
        export: Callable[[], Lowered | None] | None = None,
    ) -> None:
        self._key, self._tree, self._lower, self._export = key, tree, lower, export
        self._lowered: Lowered | None = None
        self._compiled: Compiled | None = None
        self._lowering, self._building = threading.Lock(), threading.Lock()
        self._saving: Future[None] | None = None
        self._queued: Future[Future[Compiled | None] | None] | None = None

    def result(self) -> Compiled:
        with self._building:
            self._compiled = self._compiled or self._load() or self._compile()
            self._lowered = None
        return self._compiled

    def out_info(self) -> Any:
        """The shapes of its results, for which it need not be compiled."""
        return (self._lower_unless_stored(self._lower) or self.result()).out_info

    def start(self, *, if_elsewhere: bool = False) -> None:
        """Builds it in the background, if that can take over this thread's settings of JAX.

        Args:
            if_elsewhere: Starts it only if that takes none of this process's Python.
        """
        if self._compiled or self._is_queued:
            return
        as_here = _with_these_settings()
        elsewhere = (if_elsewhere or len(_in_line) >= SHORT_QUEUE) and self._can_export()
        ways: list[Any] = [self._export] * elsewhere + [self._lower] * (not if_elsewhere)

        def take_turn() -> Future[Compiled | None] | None:
            with _sharing_the_gil(), contextlib.suppress(Exception):  # `result` raises it again
                for way in ways:
                    if not _is_exiting():
                        as_here(functools.partial(self._lower_unless_stored, way))
            _in_line.discard(self)
            if if_elsewhere and not (self._lowered or self._is_built):
                self._export = None  # it would give nothing again
                return None
            return submit(_compiling, lambda: as_here(self.result))

        if elsewhere:
            self._queued = submit(_exporting, take_turn)
        elif not if_elsewhere:
            _in_line.add(self)
            self._queued = submit(_lowering, take_turn)

    @property
    def is_ready(self) -> bool:
        return self._compiled is not None

    @property
    def is_new(self) -> bool:
        """Whether it has yet to be begun, by this process or by an earlier one."""
        return not (self._is_queued or self._is_built)

    @property
    def in_progress(self) -> bool:
        """In the background."""
        if self._compiled or not self._queued:
            return False
        return not self._queued.done() or bool((task := self._queued.result()) and not task.done())

    def wait(self) -> None:
        """For the background, whether that succeeds or not."""
        if self._queued and (task := self._queued.result()):
            task.exception()
        if self._saving:
            self._saving.result()

    @functools.cached_property
    def _name(self) -> str | None:
        return keys.name_of(self._key)

    @property
    def _is_queued(self) -> bool:
        """And was not dropped when its turn came."""
        return bool(self._queued and (not self._queued.done() or self._queued.result()))

    @property
    def _is_built(self) -> bool:
        return bool(self._compiled or (self._name and store.has(self._name)))

    def _load(self) -> Compiled | None:
        return store.load(self._name, self._tree) if self._name else None

    def _can_export(self) -> bool:
        """What has a name is made of jaxllm alone, so any process can trace it."""
        return bool(self._export and exporting.pays() and self._name and keys.current_mesh().empty)

    def _lower_unless_stored(self, way: Callable[[], Lowered | None]) -> Lowered | None:
        return None if self._is_built else self._lower_once(way)

    def _lower_once[T: Lowered | None](self, way: Callable[[], T]) -> Lowered | T:
        with self._lowering:
            self._lowered = lowered = self._lowered or way()
        return lowered

    def _compile(self) -> Compiled:
        """One that was started in the background is saved there too."""
        compiled = self._lower_once(self._lower).compile()
        if self._name and keys.source_digest() == keys.SOURCE:
            save = functools.partial(store.save, self._name, compiled)
            self._saving = submit(_compiling, save) if self._queued else None
            if not self._saving:
                save()
        return compiled


def _with_these_settings() -> Callable[[Callable[[], Any]], Any]:
    """A function that runs a task under this thread's settings of JAX, or not at all."""
    precision, device = jax.config.jax_default_matmul_precision, jax.config.jax_default_device
    x64, mesh, settings = jax.config.jax_enable_x64, keys.current_mesh(), keys.settings()

    def run(task: Callable[[], Any]) -> Any:
        with (
            jax.default_matmul_precision(precision),
            jax.default_device(device),
            jax.enable_x64(x64),
            contextlib.nullcontext() if mesh.empty else jax.set_mesh(mesh),
        ):
            return task() if keys.settings() == settings else None

    return run


def start_all(compilations: Iterable[Compilation]) -> Compilation | None:
    """Returns the last of them that the background is still working on, if any."""
    started = list(compilations)
    for compilation in started:
        compilation.start()
    return next((one for one in reversed(started) if one.in_progress), None)


@contextlib.contextmanager
def _sharing_the_gil() -> Iterator[None]:
    """An engine's thread takes the GIL dozens of times in a step, and would wait 5 ms each time."""
    with _lock:
        _intervals.append(before := sys.getswitchinterval())
        sys.setswitchinterval(min(before, SWITCH_INTERVAL))
    try:
        yield
    finally:
        with _lock:
            sys.setswitchinterval(_intervals.pop())  # the last thread to leave gets the user's


def _is_exiting() -> bool:
    """Python then waits for the work in the pools."""
    return not submit(_compiling, lambda: None)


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
    if sharding is None and getattr(leaf, "committed", isinstance(leaf, jax.ShapeDtypeStruct)):
        sharding = leaf.sharding
    is_array = hasattr(leaf, "committed") and hasattr(leaf, "weak_type")
    aval = leaf if is_array else jax.typeof(leaf)  # which takes much longer
    return aval.shape, aval.dtype, aval.weak_type, sharding
