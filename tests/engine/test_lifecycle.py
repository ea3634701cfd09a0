"""An engine that is left running: cancelled, interrupted, misused and shared."""

import concurrent.futures
import contextlib
import gc
import inspect
import itertools
import signal
import subprocess
import sys
import threading
import weakref

import jax
import numpy as np
import pytest

import jaxllm
from jaxllm.engine import runner
from jaxllm.engine.device_state import empty_state
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.sizing import choose_limits
from tests import models
from tests.models import tokens_of

OPTIONS = {"max_batch_size": 8, "steps_per_launch": 1, "page_size": 8, "num_pages": 16}


@pytest.fixture
def engine(params):
    engine = jaxllm.Engine(params, **OPTIONS)
    yield engine
    assert engine.stats.pages_in_use == 0
    models.assert_greedy(params, engine.generate(["still works"], max_new_tokens=5))


def test_add_step_and_cancel(engine):
    expected = engine.generate(["one", "two"], max_new_tokens=12)
    kept, cut = (engine.add(text, max_new_tokens=12) for text in ("one", "two"))
    unstarted = engine.add("three")
    assert engine.cancel(unstarted)
    updates = [update for _ in range(4) for update in engine.step()]
    assert engine.cancel(cut) and not engine.cancel(cut)
    engine.generate(["another caller"], max_new_tokens=3)
    updates += models.drain(engine)
    done = {u.request_id: u.completion for u in updates if u.completion}
    assert done[kept] == expected[0]
    assert "".join(u.text for u in updates if u.request_id == kept) == expected[0].text
    assert (done[cut].finish_reason, done[cut].token_ids) == (
        "cancelled",
        expected[1].token_ids[:3],
    )
    assert (done[unstarted].finish_reason, done[unstarted].token_ids) == ("cancelled", [])
    assert engine.step() == []


def test_a_stream_interval_gathers_tokens(engine):
    (expected,) = engine.generate(["one"], max_new_tokens=12)
    engine.add("one", max_new_tokens=12)
    updates = []
    while engine.busy:
        updates += engine.step(stream_interval=4)
    assert [len(update.token_ids) for update in updates] == [1, 4, 4, 3]
    assert "".join(update.text for update in updates) == expected.text
    with pytest.raises(ValueError, match="stream_interval"):
        engine.step(stream_interval=0)


def test_the_host_runs_ahead_of_the_device(engine, monkeypatch):
    events, launch, read = [], runner.Runner._launch, runner.LaunchOutput
    monkeypatch.setattr(runner.Runner, "_launch", lambda *a: events.append("L") or launch(*a))
    monkeypatch.setattr(runner, "LaunchOutput", lambda *a: events.append("w") or read(*a))
    engine.generate(["a"], max_new_tokens=4)
    assert "".join(events) == "LLwLwLww"


def test_abandoned_streams(engine):
    engine.stream("never started")
    pieces = engine.stream("dropped", max_new_tokens=50)
    next(pieces)
    assert engine.stats.pages_in_use > 0
    del pieces
    gc.collect()


def test_interleaved_streams(engine):
    expected = [done.text for done in engine.generate(["a", "b"], max_new_tokens=20)]
    a, b = (engine.stream(text, max_new_tokens=20) for text in "ab")
    first = next(a)
    assert ["".join(b), first + "".join(a)] == expected[::-1]


@contextlib.contextmanager
def ctrl_c_at(call, presses=1):
    """Sends SIGINT as the engine enters its function of that number. Yields whether it has."""
    calls, sent = itertools.count(), []

    def profile(frame, event, _):
        ours = event == "call" and frame.f_globals["__name__"].startswith("jaxllm.engine")
        # Python drops an exception that is raised while it closes a generator.
        if ours and not frame.f_code.co_flags & inspect.CO_GENERATOR and next(calls) == call:
            sent.append(True)
            for _ in range(presses):
                signal.raise_signal(signal.SIGINT)

    sys.setprofile(profile)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield sent
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("presses", [1, 2])
@pytest.mark.slow
def test_ctrl_c_anywhere_in_generate(engine, presses):
    """The interrupted call's requests go; one that was added before it carries on."""
    options = {"max_new_tokens": 4, "logprobs": True, "stop": "never"}
    (expected,) = engine.generate(["survivor"], **options)
    for call in itertools.count(step=5):
        engine.add("survivor", **options)
        with ctrl_c_at(call, presses) as sent:
            engine.generate(["interrupted"], **options)
        done = models.drain(engine)[-1].completion
        assert done.token_ids == expected.token_ids and done.text == expected.text
        np.testing.assert_allclose(done.logprobs, expected.logprobs, atol=1e-4)
        assert engine.stats.pages_in_use == 0, call
        if not sent:
            break
    assert call > 100 and signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.parametrize("presses", [1, 2])
@pytest.mark.slow
def test_ctrl_c_in_step_loses_no_update(engine, presses):
    (expected,) = engine.generate(["kept"], max_new_tokens=2)
    for call in itertools.count():
        engine.add("kept", max_new_tokens=2)
        updates = []
        with ctrl_c_at(call, presses) as sent:
            while engine.busy:
                updates += engine.step()
        updates += models.drain(engine)
        assert [token for update in updates for token in update.token_ids] == expected.token_ids
        assert [update.completion for update in updates if update.completion] == [expected]
        if not sent:
            break


def test_ctrl_c_waits_for_the_step_and_so_keeps_the_prefix_cache(engine):
    prompts = models.prompts(30)
    engine.generate(prompts, max_new_tokens=1)
    with ctrl_c_at(200) as sent:
        engine.generate(["interrupted"], max_new_tokens=50)
    engine.generate(prompts, max_new_tokens=1)
    assert sent and engine.stats.prefix_hit_tokens == 24


def test_a_failed_step_keeps_its_pools_or_gets_new_ones(engine, monkeypatch):
    def fail(consume):
        def step(self, *_):
            for leaf in jax.tree.leaves(self._caches) if consume else ():
                leaf.delete()
            raise MemoryError

        with monkeypatch.context() as patch, pytest.raises(MemoryError):
            patch.setattr(runner.Runner, "_run_bucket", step)
            engine.generate(["a"])
        assert engine.stats.pages_in_use == 0
        return engine._loop.runner._caches

    before = engine._loop.runner._caches
    assert fail(consume=False) is before
    fail(consume=True)
    models.assert_greedy(engine.params, engine.generate(["a"], max_new_tokens=4))


def test_only_cancel_works_in_the_middle_of_a_step(engine, monkeypatch):
    """As from a signal handler."""
    request, read = engine.add("a"), runner.LaunchOutput

    def handler(*launch):
        engine.cancel(request)
        for call in (engine.step, lambda: engine.generate(["b"])):
            with pytest.raises(RuntimeError, match="takes only cancel"):
                call()
        return read(*launch)

    with monkeypatch.context() as patch:
        patch.setattr(runner, "LaunchOutput", handler)
        assert models.drain(engine)[-1].completion.finish_reason == "cancelled"


def with_nan(params, token):
    embedding = params.weights["embedding"].at[token].set(np.nan)
    return params.replace(weights={**params.weights, "embedding": embedding})


def test_only_the_caller_of_a_failed_request_gets_its_error(params):
    """This thread runs every step, those of the other thread's request too."""
    engine = jaxllm.Engine(with_nan(params, 1), **OPTIONS)
    (prompt,) = models.prompts(20)
    (expected,) = engine.generate([prompt], max_new_tokens=40)
    pieces = engine.stream(prompt, max_new_tokens=40)
    text = next(pieces)
    with concurrent.futures.ThreadPoolExecutor(1) as pool, engine._loop._lock:
        failing = pool.submit(engine.generate, [[40, 1]])
        while not engine._loop._inbox:
            threading.Event().wait(0.01)
        text += "".join(pieces)
        with pytest.raises(FloatingPointError, match="prompt 0 was cancelled"):
            failing.result()
    # With a restart, the stream's tokens would have been computed again.
    assert text == expected.text and engine.stats.computed_tokens <= 59 + (4 + 39) + 3


def test_an_added_requests_last_update_has_its_error(params):
    engine = jaxllm.Engine(with_nan(params, 1), **OPTIONS)
    shared = models.prompts(16)[0]
    bad, good = (engine.add([*shared, token], max_new_tokens=3) for token in (1, 40))
    with pytest.raises(FloatingPointError):
        models.drain(engine)
    ends = {update.request_id: update for update in models.drain(engine) if update.completion}
    assert isinstance(ends[bad].error, FloatingPointError) and ends[good].error is None
    assert engine.stats.prefix_hit_tokens == 16
    models.assert_greedy(params, [ends[good].completion])


def test_step_raises_once_for_each_failed_request(params):
    engine = jaxllm.Engine(with_nan(params, 1), **OPTIONS)
    engine.add([40, 1]), engine.add([41, 1]), engine.step()
    for _ in range(2):
        with pytest.raises(FloatingPointError):
            engine.step()
    assert [update.completion.finish_reason for update in engine.step()] == ["cancelled"] * 2


def test_a_dropped_engine_frees_its_pools_without_the_garbage_collector(params):
    engine = jaxllm.Engine(params, **OPTIONS)
    engine.generate(["compiled"], max_new_tokens=2)
    engine.add("live"), engine.step()
    pool = weakref.ref(engine._loop.runner._caches[0].pools[0].stored_k)
    gc.disable()
    try:
        del engine
        assert pool() is None
    finally:
        gc.enable()


def test_a_small_pool_needs_no_room_for_the_whole_context(params):
    assert choose_limits(params, EngineOptions(max_seq_len=2**26, num_pages=16)).num_pages == 16


def test_sizes_that_follow_from_memory(params, monkeypatch):
    """A slot takes 256 bytes, and about 100,000 of them fit."""
    monkeypatch.setattr(jaxllm.memory, "memory_bytes", lambda: 26 * 10**6)
    monkeypatch.setattr(jaxllm.devices, "on_cpu", lambda: True)
    for length in range(9000, 45_000, 997):
        limits = choose_limits(params, EngineOptions(max_seq_len=10**5, max_batch_size=1), [length])
        assert limits.num_pages * limits.page_size >= length
    contiguous = EngineOptions(cache_layout="contiguous", max_batch_size=50)
    limits = choose_limits(params, contiguous)
    assert (limits.max_batch_size, limits.max_seq_len) == (50, 128)


def test_the_requests_tokens_count_against_the_pool(params, monkeypatch):
    monkeypatch.setattr(jaxllm.memory, "memory_bytes", lambda: 10**9)
    options = EngineOptions(max_seq_len=131_072, kv_cache_fraction=1)
    limits = choose_limits(params, options)
    state = jax.eval_shape(lambda: empty_state(limits))
    assert 134e6 < jaxllm.memory.nbytes(state) < 10**9 - limits.num_pages * limits.page_size * 256


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_thread_generates_after_the_main_thread_has_ended():
    program = """
import threading, jaxllm
from tests import models
def work():
    threading.main_thread().join()
    print(len(jaxllm.generate(models.tiny(), "a", max_new_tokens=1)[0].token_ids))
threading.Thread(target=work).start()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "1\n", done.stderr


def test_threads_share_an_engine(engine):
    prompts = models.prompts(*range(3, 15))
    expected = tokens_of(engine.generate(prompts, max_new_tokens=15))
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        results = pool.map(lambda p: engine.generate([p], max_new_tokens=15)[0], prompts)
    assert tokens_of(results) == expected


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        (["a", ""], {}, "prompt 1: it is empty"),
        ([[]], {}, "prompt 0: it is empty"),
        ([[1], [models.VOCAB]], {}, "prompt 1: token id 258 is outside the vocabulary"),
        ([[-1]], {}, "token id -1 is outside"),
        ([[1.5]], {}, "token ids are integers"),
        ([1, 2], {}, "wrap one prompt's ids"),
        ([{"role": "user", "content": "a"}], {}, "wrap one prompt's ids or messages"),
        ([[{"role": "user"}]], {}, "message 0 needs a 'role' and a 'content'"),
        (["\ud800"], {}, "lone surrogate"),
        (None, {}, "must be a list of prompts"),
        ([[1] * 129], {}, "the pool of 16 pages holds 128"),
        (["a" * 10**6], {}, "characters exceed the context"),
        ([[1] * 100], {"max_new_tokens": 99}, "ask for at most 29"),
        (["a"], {"temprature": 1}, "did you mean 'temperature'"),
        (["a"], {"max_tokens": 4}, "did you mean 'max_new_tokens'"),
        (["a"], {"min_tokens": 4}, "'min_tokens'; did you mean 'min_new_tokens'"),
        (["a"], {"beams": 4}, "'beams'; known: "),
        (["a"], {"temperature": -1}, "temperature must be at least 0"),
        (["a"], {"temperature": float("nan")}, "temperature must be"),
        (["a"], {"top_p": 0}, "top_p must be above 0 and at most 1"),
        (["a"], {"top_k": 1.5}, "top_k must be an integer"),
        (["a"], {"n": 0}, "n must be at least 1"),
        (["a"], {"stop": [""]}, "non-empty strings"),
        (["a"], {"stop_token_ids": [999]}, "stop token id 999 is outside"),
        (["a"], {"sampling": [None, None]}, "2 entries for 1 prompts"),
    ],
)
def test_bad_requests(engine, prompts, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        engine.generate(prompts, **options)
    assert engine.stats.steps == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pagesize": 16}, "did you mean 'page_size'"),
        ({"beams": 4}, "'beams'; known: "),
        ({"steps_per_launch": 33}, "steps_per_launch must be at most 32"),
        ({"num_pages": 2**30}, "the device has room for"),
        ({"kv_cache_fraction": 1e-12}, "less than one page"),
        ({"kv_cache_dtype": "int8"}, "must be one of 'fp8'"),
        ({"cache_layout": "contiguous", "prefix_cache": True}, "needs cache_layout='paged'"),
        ({"backend": "mosaic"}, "not float32"),
        ({"max_seq_len": 2}, r"the context \(max_seq_len\) is 2"),
    ],
)
def test_bad_options(params, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jaxllm.generate(params, "a", **options)


def test_defaults_give_way_to_the_context(params):
    assert jaxllm.generate(params, []) == []
    (done,) = jaxllm.generate(params, np.ones((1, 250), int))
    assert (len(done.token_ids), done.finish_reason, done.logprobs) == (6, "length", None)


def test_without_a_tokenizer(params):
    bare = params.replace(tokenizer=None)
    assert jaxllm.generate(bare, [[1, 2]], max_new_tokens=2)[0].text == ""
    for call in (lambda: jaxllm.generate(bare, "a"), lambda: jaxllm.stream(bare, [1])):
        with pytest.raises(ValueError, match="needs a tokenizer"):
            call()
