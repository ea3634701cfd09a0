"""What the documentation promises of the engine, seen through public names alone."""

import contextlib
import functools
import gc
import itertools
import signal
import sys

import jax
import numpy as np
import pytest

import jaxllm
from tests import models
from tests.models import tokens_of

# The tests share these shapes, and so their compilations.
OPTIONS = {"max_batch_size": 2, "max_seq_len": 64, "max_num_tokens": 32}
OPTIONS |= {"page_size": 8, "num_pages": 8}
SHORT, OTHER, LONG = models.prompts(5, 6, 20)


@pytest.fixture
def engine(params):
    return jaxllm.Engine(params, **OPTIONS)


@pytest.fixture
def broken(params):
    """Weights that give NaN for a sequence with the token 1 in it, and are otherwise `params`."""
    embedding = params.weights["embedding"].at[1].set(np.nan)
    return params.replace(weights={**params.weights, "embedding": embedding})


def alone(params, prompt, count, **options):
    engine = jaxllm.Engine(params, **OPTIONS)
    return engine.generate([prompt], max_new_tokens=count, **options)[0]


def steps(engine, count):
    return [update for _ in range(count) for update in engine.step()]


def completions(updates):
    return {update.request_id: update.completion for update in updates if update.completion}


def reported(updates, request):
    return [token for u in updates if u.request_id == request for token in u.token_ids]


@contextlib.contextmanager
def signalled(handler, at_call):
    """Delivers SIGINT as jaxllm enters the function of that number, counting from 0."""
    calls = itertools.count()

    def profile(frame, event, _):
        ours = event == "call" and frame.f_globals.get("__name__", "").startswith("jaxllm.")
        if ours and next(calls) == at_call:
            signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, handler)
    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, previous)


def test_an_idle_engine(engine):
    assert engine.busy is False
    assert engine.step() == []
    assert engine.stats.steps == 0


def test_a_step_runs_the_model_once_and_reports_the_token_of_the_step_before(params, engine):
    expected = alone(params, SHORT, 3)
    request = engine.add(SHORT, max_new_tokens=3)
    assert type(request) is int and engine.busy is True and engine.stats.steps == 0
    assert engine.step() == [] and engine.stats.steps == 1
    for token, runs, last in zip(expected.token_ids, (2, 3, 3), (False, False, True), strict=True):
        (update,) = engine.step()
        assert isinstance(update, jaxllm.Update)
        assert (update.request_id, update.sample, update.token_ids) == (request, 0, [token])
        assert update.completion == (expected if last else None)
        assert (engine.stats.steps, engine.busy) == (runs, not last)
    assert engine.step() == []


def test_each_samples_updates_join_to_its_completion(engine):
    """The third sample finds no room in the batch, and starts later."""
    options = {"n": 3, "temperature": 1.0, "seed": 0, "max_new_tokens": 6}
    expected = engine.generate([SHORT], **options)
    request = engine.add(SHORT, **options)
    updates = models.drain(engine)
    assert {update.request_id for update in updates} == {request}
    for sample, done in enumerate(expected):
        own = [update for update in updates if update.sample == sample]
        assert [update.completion for update in own] == [None] * 5 + [done]
        assert reported(own, request) == done.token_ids
        assert "".join(update.text for update in own) == done.text


def test_generate_keeps_the_updates_of_added_requests_for_step(engine):
    request = engine.add(SHORT, max_new_tokens=2)
    engine.generate([OTHER], max_new_tokens=8)
    assert engine.busy
    (update,) = engine.step()
    assert (update.request_id, update.completion.finish_reason) == (request, "length")
    assert len(update.token_ids) == 2 and not engine.busy


def test_cancel_frees_the_pages_and_the_next_step_reports_the_output(params, engine):
    request = engine.add(SHORT, max_new_tokens=20)
    before = reported(steps(engine, 4), request)
    assert engine.cancel(request) is True
    assert engine.stats.pages_in_use == 0 and engine.busy
    assert engine.cancel(request) is False
    (update,) = engine.step()
    assert update.completion.finish_reason == "cancelled"
    assert update.completion.token_ids == before == alone(params, SHORT, 3).token_ids
    assert update.token_ids == [] and not engine.busy


def test_cancel_ends_every_sample_before_the_first_step(engine):
    assert engine.cancel(engine.add(SHORT, n=3)) is True
    ends = [(u.sample, u.completion.finish_reason, u.completion.token_ids) for u in engine.step()]
    assert sorted(ends) == [(sample, "cancelled", []) for sample in range(3)]
    assert engine.stats.steps == 0 and not engine.busy


def test_cancel_is_false_for_a_finished_or_unknown_request(engine):
    request = engine.add(SHORT, max_new_tokens=1)
    models.drain(engine)
    assert engine.cancel(request) is False and engine.cancel(request + 1000) is False
    assert not engine.busy and engine.add(SHORT) != request


def test_a_signal_handler_may_cancel_anywhere_in_a_step(params):
    expected = [alone(params, prompt, 5) for prompt in (SHORT, OTHER)]
    engine = jaxllm.Engine(params, **OPTIONS)
    for at_call in itertools.count():
        cut, kept = (engine.add(prompt, max_new_tokens=5) for prompt in (SHORT, OTHER))
        updates, answers = steps(engine, 2), []
        with signalled(lambda *_, to=answers, cut=cut: to.append(engine.cancel(cut)), at_call):
            updates += engine.step()
        updates += models.drain(engine)
        if not answers:  # The step has fewer calls than this.
            break
        done = completions(updates)
        assert answers == [True] and done[cut].finish_reason == "cancelled", at_call
        assert reported(updates, cut) == done[cut].token_ids, at_call
        assert done[cut].token_ids == expected[0].token_ids[: len(done[cut].token_ids)], at_call
        assert done[kept] == expected[1] and engine.stats.pages_in_use == 0, at_call
    assert at_call > 0


@pytest.mark.parametrize("call", ["generate", "stream"])
def test_ctrl_c_cancels_only_the_interrupted_call(params, engine, call):
    expected = alone(params, SHORT, 12)
    request = engine.add(SHORT, max_new_tokens=12)
    updates = steps(engine, 2)
    with pytest.raises(KeyboardInterrupt), signalled(signal.default_int_handler, 100):
        list(getattr(engine, call)("interrupted", max_new_tokens=30))
    updates += models.drain(engine)
    assert completions(updates) == {request: expected}
    assert reported(updates, request) == expected.token_ids
    assert engine.stats.pages_in_use == 0


def test_step_raises_for_logits_that_are_not_finite(params, broken):
    engine = jaxllm.Engine(broken, **OPTIONS)
    good, bad = (engine.add(prompt, max_new_tokens=4) for prompt in (SHORT, [40, 1]))
    assert engine.step() == []
    with pytest.raises(FloatingPointError, match="the prompt"):
        engine.step()
    updates = models.drain(engine)
    done = completions(updates)
    assert (done[bad].finish_reason, done[bad].token_ids) == ("cancelled", [])
    assert done[good] == alone(params, SHORT, 4)
    assert reported(updates, good) == done[good].token_ids
    assert engine.stats.pages_in_use == 0


def test_generate_and_stream_raise_for_logits_that_are_not_finite(params, broken):
    engine = jaxllm.Engine(broken, **OPTIONS)
    with pytest.raises(FloatingPointError, match="prompt 1"):
        engine.generate([SHORT, [40, 1]], max_new_tokens=4)
    with pytest.raises(FloatingPointError, match="the prompt"):
        list(engine.stream([40, 1], max_new_tokens=4))
    assert engine.stats.pages_in_use == 0 and not engine.busy
    assert engine.generate([SHORT], max_new_tokens=4) == [alone(params, SHORT, 4)]


def test_a_stream_that_is_closed_or_dropped_frees_its_pages(engine):
    closed, dropped = (engine.stream(prompt, max_new_tokens=20) for prompt in (SHORT, OTHER))
    next(closed)
    assert engine.stats.pages_in_use > 0
    closed.close()
    assert engine.stats.pages_in_use == 0
    next(dropped)
    assert engine.stats.pages_in_use > 0
    del dropped
    gc.collect()
    assert engine.stats.pages_in_use == 0 and not engine.busy


def test_a_stop_string_is_held_back_and_left_out(params, engine):
    whole = alone(params, SHORT, 12).text
    stop = whole[5:8]
    (done,) = engine.generate([SHORT], max_new_tokens=12, stop=stop)
    assert (done.text, done.finish_reason) == (whole[: whole.index(stop)], "stop")
    assert "".join(engine.stream(SHORT, max_new_tokens=12, stop=stop)) == done.text
    never = whole[-2:] + "é"
    pieces = list(engine.stream(SHORT, max_new_tokens=12, stop=never))
    assert "".join(pieces) == whole and pieces[-1].endswith(whole[-2:])


def test_generate_gives_what_an_engine_gives(params, engine):
    expected = engine.generate(["one", "two"], max_new_tokens=4, logprobs=False)
    assert jaxllm.generate(params, ["one", "two"], max_new_tokens=4, **OPTIONS) == expected
    done = expected[0]
    assert isinstance(done, jaxllm.Completion)
    assert done.prompt_token_ids == params.tokenizer.encode("one")
    assert done.text == params.tokenizer.decode(done.token_ids)
    assert (done.finish_reason, done.logprobs) == ("length", None)


def test_sampling_wins_over_the_keywords(engine):
    settings = [jaxllm.Sampling(max_new_tokens=2), jaxllm.Sampling()]
    done = engine.generate([SHORT, OTHER], sampling=settings, max_new_tokens=4)
    assert list(map(len, tokens_of(done))) == [2, 4]


def test_a_request_beyond_the_context_is_refused_before_any_runs(engine):
    with pytest.raises(ValueError, match=r"prompt 1.*64"):
        engine.generate([SHORT, LONG], max_new_tokens=45)
    with pytest.raises(ValueError, match=r"prompt.*64"):
        engine.add([40] * 64)
    assert engine.stats.steps == 0 and not engine.busy
    assert len(engine.generate([LONG])[0].token_ids) == 44


def test_stats_count_and_are_a_snapshot(engine):
    def counts(stats):
        tokens = stats.computed_tokens, stats.generated_tokens, stats.prefix_hit_tokens
        return stats.steps, *tokens, stats.peak_pages

    before = engine.stats
    engine.generate([LONG], max_new_tokens=4)
    first = engine.stats
    engine.generate([LONG], max_new_tokens=4)
    second = engine.stats
    assert counts(before) == (0, 0, 0, 0, 0)
    assert counts(first) == (4, 23, 4, 0, 3)
    assert counts(second) == (8, 30, 8, 16, 3)
    assert second.pages_in_use == second.preemptions == 0
    assert second.drafted_tokens == second.accepted_tokens == 0


def test_a_long_prompt_never_stalls_a_decode(engine):
    decoding = engine.add(SHORT, max_new_tokens=4)
    engine.step()
    engine.add(*models.prompts(40, seed=1), max_new_tokens=1)
    for computed in (5 + 32, 5 + 32 + 10, 5 + 32 + 10 + 1):
        assert len(reported(engine.step(), decoding)) == 1
        assert engine.stats.computed_tokens == computed


def test_the_newest_request_is_preempted_and_goes_on_with_the_same_output(params, engine):
    old, new = (engine.add(prompt, max_new_tokens=40) for prompt in (SHORT, OTHER))
    done = completions(models.drain(engine))
    assert list(done) == [old, new] and engine.stats.preemptions > 0
    assert list(done.values()) == [alone(params, prompt, 40) for prompt in (SHORT, OTHER)]


def test_the_least_recently_used_prefix_goes_first(engine):
    """Each prompt leaves three full pages, and the pool has eight."""
    first, second, third = models.prompts(25, 25, 25, seed=2)

    def hits(prompt):
        before = engine.stats.prefix_hit_tokens
        engine.generate([prompt], max_new_tokens=1)
        return engine.stats.prefix_hit_tokens - before

    assert [hits(p) for p in (first, second, first, third, first)] == [0, 0, 24, 0, 24]
    assert hits(second) < 24


def test_live_requests_go_on_under_new_weights(params, engine):
    other = jax.tree.map(lambda w: -w if w.ndim > 1 else w[::-1], models.similar(params))
    request = engine.add(LONG, max_new_tokens=8)
    updates = steps(engine, 4)
    kept = reported(updates, request)
    engine.update_params(other)
    updates += models.drain(engine)
    expected = kept + alone(other, LONG + kept, 5).token_ids
    assert reported(updates, request) == completions(updates)[request].token_ids == expected
    assert expected != alone(params, LONG, 8).token_ids


def test_new_weights_drop_the_prefixes(params, engine):
    engine.generate([LONG], max_new_tokens=1)
    engine.update_params(params)
    engine.generate([LONG], max_new_tokens=1)
    assert engine.stats.prefix_hit_tokens == 0 and engine.stats.generated_tokens == 2


def test_weights_of_another_type_are_refused(params, engine):
    with pytest.raises(ValueError, match="type"):
        engine.update_params(jax.tree.map(lambda w: np.asarray(w, np.float16), params))
    assert engine.generate([SHORT], max_new_tokens=3) == [alone(params, SHORT, 3)]


def test_the_default_page_and_context(params):
    small, whole = jaxllm.Engine(params, num_pages=1), jaxllm.Engine(params, num_pages=8)
    for engine, longest in ((small, 64), (whole, 255)):
        engine.add([40] * longest)
        with pytest.raises(ValueError, match="prompt"):
            engine.add([40] * (longest + 1))


@pytest.mark.slow
def test_the_default_batch(params):
    engine = jaxllm.Engine(params, page_size=8, num_pages=512)
    for _ in range(257):
        engine.add([40], max_new_tokens=1)
    engine.step()
    assert engine.stats.computed_tokens == 256


@pytest.mark.parametrize(
    "options",
    [
        {"num_pages": 4, "kv_cache_fraction": 0.5},
        {"cache_layout": "contiguous", "page_size": 16},
        {"cache_layout": "contiguous", "num_pages": 4},
        {"cache_layout": "contiguous", "sparse": jaxllm.SnapKV()},
        {"page_size": 6, "sparse": jaxllm.RocketKV()},
    ],
)
def test_options_that_do_not_go_together(params, options):
    with pytest.raises(ValueError):
        jaxllm.Engine(params, **options)


def test_an_unknown_option_is_refused(params):
    engine = jaxllm.Engine(params, num_pages=2)
    for call in (
        functools.partial(jaxllm.Engine, params),
        functools.partial(jaxllm.generate, params, []),
        functools.partial(jaxllm.stream, params, "a"),
        functools.partial(engine.generate, ["a"]),
        functools.partial(engine.stream, "a"),
        functools.partial(engine.add, "a"),
    ):
        with pytest.raises(TypeError, match="no_such_option"):
            call(no_such_option=1)
