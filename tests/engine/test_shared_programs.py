"""Calls of `generate` share their programs, and so do engines whose weights are yet to load."""

import functools
import subprocess
import sys
import types

import jax
import pytest

import jaxllm
from jaxllm.engine import api, bucket_programs, buckets, runner
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.request import Request
from jaxllm.engine.sizing import choose_limits
from jaxllm.programs import program
from tests import models

CARD = 79 * 2**30
COMMON_BUCKETS = buckets.common_buckets  # before `few_shapes` replaces it


@pytest.fixture
def on_an_h100(monkeypatch):
    monkeypatch.setattr(jaxllm.devices, "on_cpu", lambda: False)
    monkeypatch.setattr(jaxllm.memory, "memory_bytes", lambda: CARD)


def limits_for(name, work):
    params = models.abstract(jaxllm.Config.named(name))
    return choose_limits(params, EngineOptions(), work, work and max(work))


@pytest.mark.parametrize("name", ["llama-3.1-8b", "llama-3.2-1b", "qwen3-1.7b"])
def test_short_calls_have_the_same_sizes_and_leave_most_of_the_card(name, on_an_h100):
    calls = [[20], [1281] * 16, [1281] * 64, [32_769], [300] * 100]
    (limits,) = {limits_for(name, work) for work in calls}
    assert 64 * 1281 < limits.num_pages * limits.page_size <= 2**17
    assert limits.num_pages < limits_for(name, None).num_pages / 3.5


@pytest.mark.all_shapes
def test_only_quantized_weights_have_a_step_of_16_rows(on_an_h100):
    made = functools.partial(jaxllm.init, jaxllm.Config.named("llama-3.2-1b"), jax.random.key(0))
    for quantize, rows in ((None, 32), ("int4", 16)):
        params = jax.eval_shape(functools.partial(made, quantize=quantize))
        assert buckets.decode_rows(choose_limits(params, EngineOptions()), 12) == rows


def test_a_long_call_gets_all_the_memory(on_an_h100):
    whole = limits_for("llama-3.1-8b", None).num_pages
    assert limits_for("llama-3.1-8b", [4000] * 512).num_pages >= whole


def test_samples_count_their_prompt_once(params):
    asked = {"n": 3, "max_new_tokens": 10}
    work = jaxllm.submission.Submission(params, [1] * 130, None, asked, 512)
    assert api._own_lengths(work, EngineOptions()) == [140, 12, 12]
    assert api._own_lengths(work, EngineOptions(prefix_cache=False)) == [140] * 3


def test_only_long_or_shared_sequences_need_a_cascade(on_an_h100):
    limits = limits_for("llama-3.1-8b", None)
    short, long = Request([1] * 4000, 97), Request([1] * 4000, 98)
    assert not buckets.needs_cascade(limits, [short], shared_slots=1000)
    assert buckets.needs_cascade(limits, [short, long], shared_slots=0)
    assert buckets.needs_cascade(limits, [short], shared_slots=31 * 8192)


def test_a_second_kind_of_call_starts_the_common_sizes(params, on_an_h100, monkeypatch):
    begun = set()

    class Programs(bucket_programs.BucketPrograms):
        def _of_model(self, bucket):
            key = jax.tree.structure(self._model), bucket
            return types.SimpleNamespace(
                is_new=key not in begun,
                is_ready=False,
                result=stop,
                start=lambda **_: begun.add(key),
            )

        def start(self, first, later):
            self.model(first).start()

    def stop():
        raise InterruptedError

    def begins(params, length):
        before = set(begun)
        with pytest.raises(InterruptedError):
            jaxllm.generate(params, [[1] * length], max_new_tokens=2, max_seq_len=512)
        return {(bucket.rows, bucket.tokens) for _, bucket in begun - before}

    monkeypatch.setattr(runner, "BucketPrograms", Programs)
    monkeypatch.setattr(bucket_programs, "_compiled_for", set())
    monkeypatch.setattr(buckets, "PROMPT_TOKENS", (256, 512))
    monkeypatch.setattr(buckets, "common_buckets", COMMON_BUCKETS)
    assert (begins(params, 20), begins(params, 21)) == ({(128, 256)}, set())
    for hook in lambda x, _: x, lambda x, _: 2 * x:
        assert begins(params.with_hooks({0: hook}), 20) == {(128, 256)}
    assert begins(params, 400) == {(128, 512), (128, 8192), (8, None), (64, None), (128, None)}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, models.exhaustive({"quantize": "fp8"})])
def test_programs_compile_while_the_weights_load(options, compilations, monkeypatch):
    monkeypatch.setattr(program, "_compilations", {})
    engines, prompt = [], [1, 2, 3]

    def precompile(shapes):
        assert not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(shapes))
        engines.append(jaxllm.Engine(shapes, **models.SMALL_POOL))
        engines[0].precompile()

    params = jaxllm.load(models.REFERENCE / "models/llama3", meanwhile=precompile, **options)
    engines[0]._loop.runner.programs.wait()
    assert any("model_half" in name for name in compilations)
    compilations.clear()
    engine = jaxllm.Engine(params, **models.SMALL_POOL)
    engine.warmup()
    assert not any("model_half" in name or "decode_steps" in name for name in compilations)
    models.assert_greedy(params, done := engine.generate([prompt], max_new_tokens=4))

    with pytest.raises(ValueError, match="only shapes"):
        engines[0].generate([prompt])
    engines[0].update_params(params)
    assert engines[0].generate([prompt], max_new_tokens=4) == done


@pytest.mark.parametrize("first_step", [5, (1.5, 2), (1, 2, 3), (1, -1)])
def test_a_bad_first_step(params, first_step):
    with pytest.raises((TypeError, ValueError), match="first_step must"):
        jaxllm.Engine(params, **models.SMALL_POOL).precompile(first_step)


@pytest.mark.slow
@pytest.mark.parametrize("draft", [None, models.exhaustive(jaxllm.NGram(3))])
def test_a_narrow_table_holds_all_of_a_short_sequence(params, draft, monkeypatch):
    """The first request fills the narrow table, and the second needs one slot more."""
    monkeypatch.setattr(buckets, "SHORT", 40)
    engine = jaxllm.Engine(params, draft=draft, **models.SMALL_POOL)
    runner, most = engine._loop.runner, 11 - (3 if draft else 0)
    runner._cascade = False
    for count, cascade in ((most, False), (most + 1, True)):
        models.assert_greedy(params, engine.generate(models.prompts(30, 4), max_new_tokens=count))
        assert runner._cascade == cascade


EXITS = """
import time
from jaxllm.programs import program
for n in range(9):
    program.Compilation(lambda: None, None, lambda: print("lowering") or time.sleep(1)).start()
"""


@pytest.mark.slow
def test_a_process_does_not_work_off_its_queue_before_it_exits():
    done = subprocess.run([sys.executable, "-c", EXITS], capture_output=True, text=True, check=True)
    assert done.stdout.count("lowering") <= 2
