"""After `warmup`, no request waits for the programs of another."""

import threading

import jax
import pytest

import jaxllm
from jaxllm.programs import program
from tests import models


@pytest.mark.parametrize("draft", [models.slow(jaxllm.NGram(2)), models.exhaustive(None)])
@pytest.mark.all_shapes
def test_nothing_compiles_afterwards(params, compilations, draft):
    sizes = {"max_batch_size": 3, "max_num_tokens": 48, "page_size": 8, "max_seq_len": 104}
    engine = jaxllm.Engine(params, draft=draft, **sizes)
    engine.add(*models.prompts(20), max_new_tokens=8)
    updates = engine.step() + engine.step()
    engine.warmup()
    assert compilations
    compilations.clear()

    while engine.busy:
        updates += engine.step()
    done = [updates[-1].completion]
    for lengths in ([1], [5, 70], [40, 3, 9, 20]):
        done += engine.generate(models.prompts(*lengths, seed=1), max_new_tokens=5)
    asked = {"temperature": 1, "top_k": 5, "top_p": 0.9, "repetition_penalty": 1.2, "n": 2}
    engine.generate(models.prompts(11), max_new_tokens=3, **asked)
    assert compilations == [] and engine.stats.pages_in_use == 0
    models.assert_greedy(params, done)


SNAP = jaxllm.SnapKV(window_size=4, kernel_size=3, prompt_budget=24)


@pytest.mark.parametrize(
    ("options", "asked", "length"),
    [
        ({}, {"top_logprobs": 3, "prompt_logprobs": True}, 9),
        models.exhaustive({}, {"choices": ["yes", "no"]}, 9),
        models.slow({"sparse": SNAP}, {}, 40),
    ],
)
@pytest.mark.slow
def test_a_request_that_needs_a_program_waits_alone(params, options, asked, length, monkeypatch):
    monkeypatch.setattr(program, "_compilations", {})
    engine = jaxllm.Engine(params, **models.SMALL_POOL, **options)
    engine.warmup()
    may_compile, compile_ = threading.Event(), jax.stages.Lowered.compile

    def in_the_background(lowered):
        assert threading.current_thread() is not threading.main_thread()
        assert may_compile.wait(60)
        return compile_(lowered)

    monkeypatch.setattr(jax.stages.Lowered, "compile", in_the_background)
    (long, short), asked = models.prompts(length, 5), asked | {"max_new_tokens": 6}
    try:
        waits, cancelled = engine.add(long, **asked), engine.add(long, **asked)
        assert len(engine.generate([short], max_new_tokens=6)[0].token_ids) == 6
        assert engine.cancel(cancelled)
        assert [update.request_id for update in engine.step()] == [cancelled]
    finally:
        may_compile.set()
    other = engine.add(short, max_new_tokens=30)
    done = {update.request_id: update.completion for update in models.drain(engine)}
    assert done.keys() == {waits, other} and engine.stats.pages_in_use == 0
    assert done[waits].token_ids == engine.generate([long], **asked)[0].token_ids
