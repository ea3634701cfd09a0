"""In float32, how a request is scheduled never changes its tokens."""

import jax
import pytest

import jaxllm
from jaxllm.core.step import LONG_STEP
from jaxllm.engine.runner import Runner
from tests import models
from tests.models import SMALL_POOL, slow, tokens_of

(SHARED,) = models.prompts(37, seed=1)
PROMPTS = [SHARED + tail for tail in models.prompts(1, 9, 30)] + models.prompts(1, 5, 70, seed=2)
SAMPLING = [
    jaxllm.Sampling(max_new_tokens=30),
    jaxllm.Sampling(max_new_tokens=25, temperature=0.9, seed=1),
    jaxllm.Sampling(max_new_tokens=40, repetition_penalty=1.5),
    jaxllm.Sampling(max_new_tokens=35, temperature=1.2, top_p=0.9, top_k=20, seed=2),
    jaxllm.Sampling(max_new_tokens=1),
    jaxllm.Sampling(max_new_tokens=20, temperature=1, min_p=0.1, repetition_penalty=2, seed=3),
]


@pytest.fixture(scope="module")
def alone(params):
    results = [
        jaxllm.generate(params, [prompt], sampling=sampling)[0]
        for prompt, sampling in zip(PROMPTS, SAMPLING, strict=True)
    ]
    models.assert_greedy(params, [results[0], results[4]])
    return tokens_of(results)


@pytest.mark.parametrize(
    ("options", "fired"),
    [
        ({"prefix_cache": False}, lambda s: s.steps == 40 and not s.prefix_hit_tokens),
        models.exhaustive({"max_num_tokens": 1}, lambda s: s.steps == s.computed_tokens),
        slow(
            {"max_num_tokens": 7, "prefix_cache": False}, lambda s: s.steps > s.computed_tokens / 7
        ),
        ({"page_size": 8, "num_pages": 128}, lambda s: s.prefix_hit_tokens == 64),
        ({"page_size": 8, "num_pages": 16}, lambda s: s.preemptions and s.prefix_hit_tokens),
        ({"page_size": 8, "num_pages": 16, "prefix_cache": False}, lambda s: s.preemptions),
        slow({"cache_layout": "contiguous"}, lambda s: s.peak_pages == 6),
    ],
    ids=["batched", "chunks of 1", "chunks of 7", "hits", "both", "preempted", "contiguous"],
)
def test_like_alone(params, alone, options, fired):
    engine = jaxllm.Engine(params, **{"max_batch_size": 8} | options)
    assert tokens_of(engine.generate(PROMPTS, sampling=SAMPLING)) == alone
    assert fired(engine.stats), engine.stats
    assert engine.stats.pages_in_use == 0


@pytest.mark.slow
def test_a_long_step_whose_last_layer_runs_on_few_tokens(params):
    seen = []

    def hook(hidden, positions):
        seen.append(hidden.shape[:-1])
        return hidden + jax.numpy.sin(positions[..., None] + jax.numpy.arange(hidden.shape[-1]))

    hooked, sizes = params.with_hooks({-1: hook}), {"max_num_tokens": LONG_STEP, "num_pages": 64}
    prompts = models.prompts(*range(LONG_STEP // 16 - 16, LONG_STEP // 16))
    engine = jaxllm.Engine(hooked, max_batch_size=16, **sizes)
    models.assert_greedy(hooked, engine.generate(prompts, max_new_tokens=1))
    assert engine.stats.steps == 1 and seen[0] == (16,)


@pytest.mark.parametrize("steps", [3, 32])
@pytest.mark.parametrize("num_pages", [128, 16])
def test_steps_per_launch_change_no_token(params, alone, steps, num_pages, monkeypatch):
    launches, launch = [], Runner._launch
    monkeypatch.setattr(Runner, "_launch", lambda *a: launches.append(1) or launch(*a))
    options = {"max_batch_size": 8, "page_size": 8, "num_pages": num_pages}
    engine = jaxllm.Engine(params, steps_per_launch=steps, **options)
    assert tokens_of(engine.generate(PROMPTS, sampling=SAMPLING)) == alone
    assert len(launches) < engine.stats.steps and engine.stats.pages_in_use == 0
    assert bool(engine.stats.preemptions) == (num_pages == 16)


def test_a_request_ends_within_a_launch_where_it_does_step_by_step(params, alone):
    """The device knows 16 end tokens, and the host catches the others and the stop strings."""
    text = params.tokenizer.decode(alone[0])
    each = [
        jaxllm.Sampling(stop_token_ids=[alone[0][9]]),
        jaxllm.Sampling(stop_token_ids=[*range(32), alone[0][9]]),
        jaxllm.Sampling(stop=text[11:14]),
        jaxllm.Sampling(max_new_tokens=7),
    ]
    options = {"max_batch_size": 8, "page_size": 8, "num_pages": 128}
    single, several = (jaxllm.Engine(params, steps_per_launch=n, **options) for n in (1, 16))
    expected = single.generate(PROMPTS[:1] * 4, sampling=each)
    assert several.generate(PROMPTS[:1] * 4, sampling=each) == expected
    assert [done.finish_reason for done in expected] == ["stop", "stop", "stop", "length"]
    several = jaxllm.Engine(params, steps_per_launch=16, **options)
    (done,) = several.generate(PROMPTS[:1], sampling=each[0])
    # The launch that ran ahead finds the request ended, and leaves after one step.
    assert several.stats.steps == len(done.token_ids) + 1


def test_a_request_that_has_ended_writes_nothing_in_a_step_that_reads_a_prompt(params):
    """It is still in the launch that ran ahead, where its slot would be the last of page 0."""
    victim, ender, long = models.prompts(9, 2, 60)
    options = {**SMALL_POOL, "max_num_tokens": 16, "max_new_tokens": 8}
    (first,) = jaxllm.generate(params, [ender], **options)
    sampling = [None, jaxllm.Sampling(stop_token_ids=first.token_ids[:1]), None]
    together = jaxllm.generate(params, [victim, ender, long], sampling=sampling, **options)
    models.assert_greedy(params, together)


@pytest.mark.parametrize("restart", ["sleep", "update_params"])
def test_a_restart_after_every_step_leaves_room_for_progress(params, restart):
    engine = jaxllm.Engine(params, **SMALL_POOL, max_num_tokens=16)
    engine.add(SHARED, max_new_tokens=6)  # the prompt takes three steps
    rounds = []
    for _ in range(7):
        rounds.append(engine.step())
        getattr(engine, restart)(*[params] * (restart == "update_params"))
    assert [len(updates) for updates in rounds] == [0, 1, 1, 1, 1, 1, 1] and not engine.busy
    models.assert_greedy(params, [rounds[-1][0].completion])


def test_only_requests_with_one_salt_share_pages(params):
    engine = jaxllm.Engine(params, **SMALL_POOL)
    done = [
        engine.generate([SHARED], max_new_tokens=1, cache_salt=salt)[0]
        for salt in (None, "a", "a", "None")
    ]
    assert [each.cached_tokens for each in done] == [0, 0, 32, 0]


def test_step_runs_several_steps_only_if_it_may(params, alone):
    options = {"max_batch_size": 8, "page_size": 8, "num_pages": 128}
    engine = jaxllm.Engine(params, steps_per_launch=8, **options)
    engine.add(PROMPTS[0], sampling=SAMPLING[0])
    gains = [engine.step(most) for most in (1, 1, 3, None, 1)][1:]
    assert [len(update.token_ids) for (update,) in gains] == [1, 1, 3, 8]
    assert [token for (update,) in gains for token in update.token_ids] == alone[0][:13]


def test_first_and_last_of_eight(params, alone):
    prompts = [PROMPTS[1], *models.prompts(*range(2, 8)), PROMPTS[1]]
    results = tokens_of(jaxllm.generate(params, prompts, sampling=SAMPLING[1]))
    assert results[0] == results[-1] == alone[1]


@pytest.mark.parametrize(
    ("options", "peak_pages"),
    [
        ({"page_size": 8, "num_pages": 128}, 4 + 8 * 2),
        ({"page_size": 8, "num_pages": 128, "prefix_cache": False}, 4 + 8 * 2),
        slow({"cache_layout": "contiguous"}, 8),
    ],
)
def test_eight_samples_differ_repeat_and_share_one_prefill(params, options, peak_pages):
    engine = jaxllm.Engine(params, max_batch_size=8, **options)
    asked = {"n": 8, "temperature": 1, "seed": 5, "max_new_tokens": 6, "repetition_penalty": 1.5}
    samples = tokens_of(engine.generate([SHARED], **asked))
    assert len(set(map(tuple, samples))) == 8
    assert (engine.stats.computed_tokens, engine.stats.peak_pages) == (37 + 8 * 5, peak_pages)
    # In so small a pool some samples cannot fork, and read the prompt for themselves.
    crowded = jaxllm.generate(params, [[1], SHARED], **SMALL_POOL, **asked)
    assert tokens_of(crowded)[8:] == samples


def test_two_requests_finish_in_a_pool_that_holds_one(params):
    engine = jaxllm.Engine(params, **SMALL_POOL)
    with pytest.raises(ValueError, match="prompt 0 has 140 tokens, but the pool of 16 pages"):
        engine.generate(models.prompts(140))
    results = engine.generate(models.prompts(60, 60), max_new_tokens=40)
    assert [len(result.token_ids) for result in results] == [40, 40]
    models.assert_greedy(params, results)


@pytest.mark.exhaustive
def test_a_sliding_window_frees_the_pages_behind_it():
    params = models.tiny(sliding_window=12)
    engine = jaxllm.Engine(params, **SMALL_POOL)
    results = engine.generate(models.prompts(200, 3), max_new_tokens=38)
    assert [len(result.token_ids) for result in results] == [38, 38]
    models.assert_greedy(params, results)


def test_pages_that_held_nan_are_safe_to_reuse(params, alone):
    engine = jaxllm.Engine(params, max_batch_size=8, page_size=8, num_pages=16)
    engine.update_params(jax.tree.map(lambda w: w * float("nan"), params))
    with pytest.raises(FloatingPointError, match=r"prompt 0 was cancelled.*not finite"):
        engine.generate(models.prompts(120))
    engine.update_params(params)
    runner = engine._loop.runner
    runner._caches = jax.tree.map(lambda pool: pool * float("nan"), runner._caches)
    assert tokens_of(engine.generate(PROMPTS, sampling=SAMPLING)) == alone


def test_new_weights_drop_old_prefixes_and_compile_nothing(params, compilations):
    other, options = models.tiny(seed=1), {"max_batch_size": 8, "page_size": 8, "num_pages": 128}
    cold = jaxllm.Engine(other, **options).generate([SHARED], max_new_tokens=8)
    engine = jaxllm.Engine(params, **options)
    before = engine.generate([SHARED], max_new_tokens=8)
    committed = jax.device_put(other, jax.devices()[0])
    compilations.clear()
    engine.update_params(committed)
    assert engine.generate([SHARED], max_new_tokens=8) == cold != before
    assert engine.stats.prefix_hit_tokens == 0 and not compilations
    with pytest.raises(ValueError, match="shapes and the type"):
        engine.update_params(jax.tree.map(lambda w: w.astype("bfloat16"), params))


@pytest.mark.all_shapes
@pytest.mark.slow
def test_fifty_calls_compile_once(params, compilations):
    weights = [params, models.tiny(seed=1)]
    jaxllm.generate(params, models.prompts(3, 4, 5), max_new_tokens=2)
    compilations.clear()
    for call in range(50):
        prompts = models.prompts(2 + call % 9, 1 + call % 5, 7, *[3] * (call % 2), seed=call)
        options = {"temperature": call % 3 / 2, "top_k": call % 4, "top_p": 1 - call / 100}
        options |= {"repetition_penalty": 1 + call % 2, "stop_token_ids": range(call)}
        jaxllm.generate(weights[call % 2], prompts, seed=call, max_new_tokens=2 + call, **options)
    assert not compilations


@pytest.mark.exhaustive
@pytest.mark.all_shapes
def test_how_a_batch_drains_compiles_nothing(params, compilations):
    prompts = models.prompts(*[4] * 32)
    jaxllm.generate(params, prompts, max_new_tokens=3)
    compilations.clear()
    for seed in range(3):
        options = {"temperature": 2, "seed": seed, "stop_token_ids": range(30)}
        results = jaxllm.generate(params, prompts, max_new_tokens=40, **options)
        assert len({len(result.token_ids) for result in results}) > 3
    assert not compilations


@pytest.mark.exhaustive
@pytest.mark.all_shapes
def test_steps_shrink_with_the_batch_and_a_smaller_call_compiles_nothing(
    params, compilations, monkeypatch
):
    rows, step = [], Runner._run_bucket
    monkeypatch.setattr(Runner, "_run_bucket", lambda *a: rows.append(a[1].rows) or step(*a))
    each = [jaxllm.Sampling(max_new_tokens=n) for n in [2] * 24 + [4] * 7 + [6]]
    jaxllm.generate(params, models.prompts(*[4] * 32), sampling=each, steps_per_launch=1)
    assert rows[1:] == [32, 8, 8, 1, 1]
    compilations.clear()
    jaxllm.generate(params, models.prompts(*[9] * 11), max_new_tokens=90)
    assert not compilations


@pytest.mark.slow
def test_an_fp8_cache_gives_what_it_gives_in_the_core(params):
    options = {"max_new_tokens": 1, "logprobs": True}
    (done,) = jaxllm.generate(params, [SHARED], kv_cache_dtype="fp8", **options)
    cache = jaxllm.KVCache.create(params, 1, 64, dtype="fp8")
    logits, _ = jaxllm.prefill(params, cache, [SHARED], [len(SHARED)])
    expected = float(jax.nn.log_softmax(logits[0])[done.token_ids[0]])
    assert done.logprobs[0] == pytest.approx(expected, abs=1e-4)
    (exact,) = jaxllm.generate(params, [SHARED], **options)
    assert done.logprobs[0] != pytest.approx(exact.logprobs[0], abs=1e-3)
