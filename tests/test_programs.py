"""Compiled programs on disk: never stale, never unsafe, and never more than a loss of time."""

import dataclasses
import functools
import os
import subprocess
import sys
import threading
import time
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.compilation_cache import compilation_cache

import jaxllm
from jaxllm import files
from jaxllm.programs import exporting, keys, program, store
from tests import models

TOKENS = np.array(models.prompts(9, 9))


def use_jax_cache(folder):
    jax.config.update("jax_compilation_cache_dir", folder)
    compilation_cache.reset_cache()


@pytest.fixture
def home(tmp_path, monkeypatch):
    """Without the cache of JAX that the other tests share."""
    shared = jax.config.jax_compilation_cache_dir
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(program, "_compilations", {})
    use_jax_cache(None)
    yield tmp_path
    use_jax_cache(shared)


@pytest.fixture
def loads(home, monkeypatch):
    """A list that gains, for each program that is looked for on disk, whether it was there."""
    found, load = [], store.load

    def spy(*args):
        found.append((loaded := load(*args)) is not None)
        return loaded

    monkeypatch.setattr(store, "load", spy)
    return found


def as_a_new_process(function, *args, **static):
    program._compilations.clear()
    return np.asarray(function(*args, **static))


def scaled(x, *, factor):
    return (
        x * factor
        + os.environ.get("OFFSET", "").count("1")
        + jax.random.bits(jax.random.key(0), (2,))[1] % 97
    )


scaled.__module__ = "jaxllm.stand_in"
SCALED = program.Program(scaled)


def run(x=np.ones(2, np.float32), factor=2):  # noqa: B008
    return as_a_new_process(SCALED, x, factor=factor)


def test_a_program_is_loaded_without_tracing(params, loads, monkeypatch):
    expected = as_a_new_process(jaxllm.forward, params, TOKENS)
    monkeypatch.setattr("jax.stages.Lowered.compile", None)
    other = models.with_defaults(params.replace(tokenizer=None), top_k=3)
    np.testing.assert_array_equal(as_a_new_process(jaxllm.forward, other, TOKENS), expected)
    assert loads == [False, True]


@pytest.mark.slow
def test_a_rollout_is_kept_for_each_generator(params, loads):
    def sampled(key):
        return jaxllm.rollout(params, TOKENS, [9, 9], key, max_new_tokens=4, temperature=1).tokens

    each = jax.random.key(0), jax.random.PRNGKey(0), jax.random.key(0, impl="rbg")
    first, again, _ = (as_a_new_process(sampled, key) for key in each)
    np.testing.assert_array_equal(again, first)
    assert loads == [False, True, False]


@pytest.mark.parametrize(
    "part",
    ["source", "versions", "XLA_FLAGS", "device", "host", "settings", "static", "shape", "type"],
)
def test_each_part_of_the_key_gives_a_new_program(part, loads, monkeypatch):
    """`OFFSET` stands for whatever the part changes in the program."""
    before, arguments = run(), {}
    monkeypatch.setenv("OFFSET", "1")
    SCALED.jitted.clear_cache()
    np.testing.assert_array_equal(run(), before)  # it is in no key, so this one is the stored one
    match part:
        case "source":
            monkeypatch.setattr(keys, "SOURCE", "edited")
        case "versions":
            monkeypatch.setattr(keys, "_versions", lambda: ["0.99"])
        case "XLA_FLAGS":
            monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_autotune_level=1")
        case "device":
            arguments["x"] = jax.device_put(np.ones(2, np.float32), jax.devices("cpu")[1])
        case "host":
            monkeypatch.setattr(keys.platform, "node", lambda: "another")
        case "static":
            arguments["factor"] = 2.0
        case "shape" | "type":
            arguments["x"] = np.ones(1, np.float32) if part == "shape" else np.ones(2, np.float16)
    with jax.default_matmul_precision("bfloat16" if part == "settings" else None):
        assert run(**arguments)[0] == before[0] + 1
    assert loads == [False, True, False]
    SCALED.jitted.clear_cache()


def test_another_config_gives_a_new_program(params, loads):
    other = params.replace(config=dataclasses.replace(params.config, logits_scaling=2.0))
    first, second = (as_a_new_process(jaxllm.forward, each, TOKENS) for each in (params, other))
    np.testing.assert_allclose(second, first / 2, atol=1e-5)


@pytest.mark.parametrize(
    "own",
    [
        lambda params: params.with_hooks({0: jnp.minimum}),
        lambda params: jaxllm.SparsePolicy(len, prompt_budget=64),
        lambda params: jaxllm.LayerSpec(mlp=type("MLP", (jaxllm.Block,), {})),
        lambda params: type("Own", (jaxllm.NGram,), {})(),
    ],
    ids=["hook", "policy", "block", "drafter"],
)
def test_a_users_own_code_is_not_kept(params, home, own):
    def name(value):
        leaves, tree = jax.tree.flatten(value)
        return keys.name_of((tree, [leaf for leaf in leaves if not hasattr(leaf, "shape")]))

    params = params.replace(tokenizer=None)
    assert name((params, jaxllm.NGram(), jaxllm.RocketKV())) and not name(own(params))


def test_nothing_is_kept_once_the_source_has_been_edited(home, monkeypatch):
    monkeypatch.setattr(keys, "source_digest", lambda: "edited")
    run()
    assert not list(home.iterdir())


@pytest.mark.parametrize("damage", [lambda data: data[:100], lambda data: data[:-9] + b"x" * 9])
def test_a_damaged_file_is_replaced(loads, damage):
    expected, (path,) = run(), store.folder().iterdir()
    path.write_bytes(damage(path.read_bytes()))
    with warnings.catch_warnings(action="error"):
        np.testing.assert_array_equal([run(), run()], [expected] * 2)
    assert loads == [False, False, True]


@pytest.mark.parametrize("fault", ["mode", "owner"])
def test_a_folder_that_others_can_write_is_not_read(loads, fault, monkeypatch):
    expected = run()
    assert store.folder().stat().st_mode & 0o777 == 0o700
    if fault == "mode":
        store.folder().chmod(0o770)
    else:
        monkeypatch.setattr(os, "getuid", lambda: store.folder().stat().st_uid + 1)
    with pytest.warns(UserWarning, match="others can write"):
        np.testing.assert_array_equal(run(), expected)
    assert loads == [False, False]


def test_a_full_disk_costs_only_time(home, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(files.os, "fsync", full)
    with pytest.warns(UserWarning, match="not kept.*No space left"):
        assert run(factor=3)[0] == run(factor=2)[0] + 1
    assert not list(store.folder().iterdir())


def test_the_least_recently_used_programs_go(loads, monkeypatch):
    run(factor=2), run(factor=3)
    for path in store.folder().iterdir():
        os.utime(path, (0, 0))
    monkeypatch.setattr(store, "MOST_BYTES", 2.5 * path.stat().st_size)
    for factor in (2, 4, 2, 3):
        run(factor=factor)
    assert loads[2:] == [True, False, True, False]


def test_one_setting_turns_it_off(home):
    jax.config.update("jax_enable_compilation_cache", False)
    try:
        run()
    finally:
        jax.config.update("jax_enable_compilation_cache", True)
    assert not list(home.iterdir())


def test_the_background_builds_under_the_callers_settings(home):
    def bits(partitionable):
        with jax.threefry_partitionable(partitionable):
            compilation = SCALED.compilation(x := np.zeros(2, np.float32), factor=1)
            compilation.start()
            compilation.wait()
            return compilation.result()(x)[0], SCALED.jitted(x, factor=1)[0]

    (found, expected), (other, other_expected) = bits(True), bits(False)
    assert found == expected != other == other_expected


def test_only_a_long_queue_and_optional_programs_go_to_other_processes(home, monkeypatch):
    lowered, queued = {}, threading.Event()
    monkeypatch.setattr(exporting, "pays", lambda: True)
    monkeypatch.setattr(store, "save", lambda *_: None)
    monkeypatch.setattr(program, "_in_line", set())

    def compilation(name, key=None):
        def lower(where):
            queued.wait()
            lowered[name] = where
            fails = where == "there" and "fails" in name
            return None if fails else types.SimpleNamespace(compile=lambda: name)

        return program.Compilation(key or name, None, lambda: lower("here"), lambda: lower("there"))

    optional = [compilation("optional"), compilation("optional, with a hook", lambda: 0)]
    optional.append(compilation("optional, fails"))
    needed = [*map(compilation, [*"abcd", "fails"]), compilation("with a hook", lambda: 0)]
    interval = sys.getswitchinterval()
    for each in optional + needed:
        each.start(if_elsewhere=each in optional)
    queued.set()
    for each in optional + needed:
        each.wait()
    here = dict.fromkeys(["a", "b", "c", "fails", "with a hook"], "here")
    assert lowered == here | dict.fromkeys(["optional", "optional, fails", "d"], "there")
    assert sys.getswitchinterval() == interval and optional[2].is_new
    optional[2].start()
    optional[2].wait()
    assert optional[2].is_ready and lowered["optional, fails"] == "here"


@pytest.fixture
def exports(home, monkeypatch):
    """Sends every program that can go to another process, and notes whether it came back."""
    found, exported = [], exporting.exported

    def spy(*args, **named):
        found.append((function := exported(*args, **named)) is not None)
        return function

    monkeypatch.setattr(exporting, "exported", spy)
    monkeypatch.setattr(exporting, "pays", lambda: True)
    monkeypatch.setattr(program, "SHORT_QUEUE", 0)
    return found


def sampled_in_other_processes(params, exports, monkeypatch, **options):
    def sampled():
        program._compilations.clear()
        engine = jaxllm.Engine(params, max_batch_size=1, max_seq_len=64, num_pages=4, **options)
        engine.precompile()
        engine._loop.runner.programs.wait()
        (done,) = engine.generate(
            [[3, 4, 5] * 4], max_new_tokens=8, temperature=1, seed=0, logprobs=True
        )
        return done.token_ids, done.logprobs

    there = sampled()
    assert exports and all(exports)
    monkeypatch.setattr(keys, "name_of", lambda _: None)
    assert sampled() == there


@pytest.mark.slow
def test_another_process_lowers_the_same_programs(params, exports, monkeypatch):
    sampled_in_other_processes(params, exports, monkeypatch)


@pytest.mark.gpu
@pytest.mark.parametrize("quantize", [None, "int4", "w8a8"])
def test_another_process_lowers_the_same_kernels(quantize, exports, monkeypatch):
    config = jaxllm.Config.named("llama-3.2-1b")
    config = dataclasses.replace(config, num_hidden_layers=1, layers=config.layers[:1])
    params = jaxllm.init(config, jax.random.key(0), quantize=quantize)
    sampled_in_other_processes(params, exports, monkeypatch)


@pytest.mark.slow
def test_what_another_process_cannot_trace_is_left_to_this_one(home, monkeypatch):
    """As are its errors and warnings. If the process itself fails, a warning says why."""
    shapes = (jax.ShapeDtypeStruct((2,), "float32"),)
    widened = functools.partial(exporting.exported, jnp.asarray, shapes, {"dtype": "float64"}, bool)
    monkeypatch.setattr(sys, "path", [*sys.path, home])  # scripts add a Path, which Python ignores
    assert widened() is None  # it warns
    with jax.enable_x64():  # the other process takes over the settings
        assert widened()(jnp.ones(2, "float32")).dtype == "float64"
    monkeypatch.setattr(keys, "SOURCE", "as it was before an edit")
    with pytest.warns(UserWarning, match="takes longer.*has changed"):
        assert widened() is None


def test_a_process_that_is_stuck_or_no_longer_wanted_is_ended(home, monkeypatch):
    sleeps = functools.partial(exporting.exported, functools.partial(time.sleep, 1000), (), {})
    assert sleeps(give_up=lambda: True) is None
    monkeypatch.setattr(exporting, "PATIENCE", 0)
    with pytest.warns(UserWarning, match="takes longer.*status is -9"):
        assert sleeps(give_up=lambda: False) is None


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], models.exhaustive(["--tensor-parallel-size=2"])], ids=str)
def test_two_commands_share_the_folder_and_a_third_compiles_nothing(folder, home, flags):
    def command(_):
        env = os.environ | {"JAX_LOG_COMPILES": "1", "JAX_NUM_CPU_DEVICES": "2"}
        asked = ["generate", folder, "a", "--max-new-tokens=3", *flags]
        command = [sys.executable, "-m", "jaxllm", *asked]
        return subprocess.run(command, env=env, capture_output=True, text=True, check=True)

    with ThreadPoolExecutor() as threads:
        first, second = threads.map(command, range(2))
    third = command(2)
    assert first.stdout == second.stdout == third.stdout and "warning" not in third.stderr
    assert (
        "jit(model_half)" in first.stderr + second.stderr and "jit(model_half)" not in third.stderr
    )


@pytest.mark.slow
def test_calls_under_grad_whose_arguments_are_not_traced(params):
    def loss(factor):
        (done,) = jaxllm.generate(params, [[1, 2]], max_new_tokens=2, **models.DEFAULT_SIZES)
        return factor * jaxllm.score(params, [done.token_ids], [2]).sum()

    assert jax.grad(loss)(3.0) == loss(1.0)
