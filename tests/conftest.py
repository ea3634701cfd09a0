import contextlib
import gc
import io
import os
import signal
import sys
import types
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import pytest

import jaxllm
from jaxllm.engine import buckets
from jaxllm.entrypoints.cli import main
from jaxllm.kv_cache import paged_cache
from jaxllm.programs import program
from tests import models

jax.config.update("jax_num_cpu_devices", 4)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
gc.set_threshold(100_000)  # importing and tracing make many objects, and few of them are garbage

HOPPER = getattr(jax.devices()[0], "compute_capability", None) == "9.0"


def pytest_configure(config):
    """Compiling takes most of the time. So the workers, the commands that they start and later
    runs all share one compilation cache, which `--cache-clear` empties. It is JAX's, since a
    program that jaxllm had stored would not see a test's patches."""
    settings = {
        "jax_compilation_cache_dir": str(config.cache.mkdir("xla")),
        "jax_persistent_cache_min_compile_time_secs": 0,
    }
    for name, value in settings.items():
        jax.config.update(name, value)
        os.environ[name.upper()] = str(value)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("exhaustive"):
            item.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # or every collection of garbage would walk through all that was imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HOPPER:
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(autouse=True)
def exact_float32(request):
    """A GPU multiplies float32 in TF32 unless told otherwise."""
    native = request.node.get_closest_marker("gpu") or jax.default_backend() == "cpu"
    with jax.default_matmul_precision(None if native else "highest"):
        yield


@pytest.fixture(autouse=True)
def quick_compilation(request, monkeypatch):
    """Tiny models take longer to compile than to run. A real one gets the usual machine code."""
    tiny = jax.default_backend() == "cpu" and not request.node.get_closest_marker("hub")
    jax.config.update("jax_disable_most_optimizations", tiny)
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(tiny))  # for the commands it starts


@pytest.fixture(autouse=True)
def few_shapes(request, monkeypatch):
    """An engine compiles one step with prompts, and for a small batch one without. It compiles
    each only when it needs it, since many tests end before the steps that might follow."""
    monkeypatch.setattr(buckets, "common_buckets", lambda *args: [])
    if jax.default_backend() == "cpu" and not request.node.get_closest_marker("all_shapes"):
        monkeypatch.setattr(buckets, "PROMPT_TOKENS", ())
        monkeypatch.setattr(buckets, "DECODE_ROWS", (8, 64))
        monkeypatch.setattr(buckets, "likely_buckets", lambda *args: [])


@pytest.fixture(scope="session", autouse=True)
def pools_start_as_nan():
    """On a GPU an engine's pools start as whatever the memory held, and this is the worst case."""

    def worst(shape, dtype):
        return jnp.full(shape, 255 if dtype == jnp.uint8 else jnp.nan, dtype)

    with mock.patch.object(paged_cache, "empty", worst):
        yield


@pytest.fixture(scope="session")
def recent_compilations():
    with compiled_names() as names:
        yield names


@pytest.fixture(autouse=True)
def room_for_machine_code(recent_compilations):
    """Each compiled function holds memory mappings, and Linux gives a process 65,530. Counting
    them takes longer than most tests do, so that waits until something has been compiled."""
    maps = Path("/proc/self/maps")
    if recent_compilations and maps.exists() and maps.read_bytes().count(b"\n") > 45_000:
        jax.clear_caches()
        program._compilations.clear()
    recent_compilations.clear()


@pytest.fixture(scope="session")
def params():
    return models.tiny()


@pytest.fixture(scope="session")
def folder(params, tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    jaxllm.save(params, path, format="hf")
    return path


@contextlib.contextmanager
def compiled_names():
    names = []

    def listen(event, duration, **details):
        if event.endswith("backend_compile_duration"):
            names.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture
def compilations():
    """A list that gains the name of everything that XLA compiles."""
    for compilation in list(program._compilations.values()):  # that other tests left running
        compilation.wait()
    with compiled_names() as names:
        yield names


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the command in this process, where compilations are shared."""

    def run(*args, stdin=""):
        monkeypatch.setattr(sys, "argv", ["jaxllm", *map(str, args)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        with pytest.raises(SystemExit) as exit_info:
            main()
        out, err = capsys.readouterr()
        return types.SimpleNamespace(status=exit_info.value.code, out=out, err=err)

    return run
