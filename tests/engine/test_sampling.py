"""Which tokens are drawn, how often, and where generation ends."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import jaxllm
from jaxllm.sampling import sampler
from jaxllm.sampling.adjustments import History, Progress
from jaxllm.sampling.metadata import NEUTRAL
from tests import models

DRAWS = 20_000


def settings(rows, temperature=1.0, **given):
    numbers = {
        n: jnp.full(rows, x, "float32")
        for n, x in (NEUTRAL | {"temperature": temperature} | given).items()
    }
    return sampler.SamplingMetadata(
        settings=numbers,
        bias_ids=jnp.zeros((rows, 1), int),
        bias_values=jnp.zeros((rows, 1)),
        end_tokens=jnp.full((rows, 1), -1),
        seed=jnp.zeros((rows, 2), jnp.uint32),
        sample=jnp.zeros(rows, int),
    )


def history(logits):
    positions = jnp.arange(len(logits))
    return History(
        Progress(positions, positions, positions), lambda _: jnp.zeros(logits.shape, int)
    )


@jax.jit
def sample(logits, sampling):
    filtered = sampler.distribution(logits, sampling, history(logits), "xla").filtered
    return (filtered + sampler.noise(sampling, jnp.arange(len(logits)), logits.shape[1])).argmax(1)


@jax.jit
def kept_tokens(logits, sampling):
    return sampler.distribution(logits, sampling, history(logits), "xla").filtered > -jnp.inf


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.2, 0.5, 0.3]),
        ({"temperature": 0.5}, [0.04, 0.25, 0.09]),
        ({"top_k": 2}, [0, 5, 3]),
        ({"top_k": 99}, [2, 5, 3]),
        ({"top_p": 0.7}, [0, 5, 3]),
        ({"top_p": 0.81}, [2, 5, 3]),
        ({"min_p": 0.5}, [0, 5, 3]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0]),
        ({"temperature": 0.0}, [0, 1, 0]),
        ({"temperature": 1e-30}, [0, 1, 0]),
        ({"top_p": 1e-45}, [0, 1, 0]),
        ({"top_k": 2, "temperature": 1e9}, [0, 1, 1]),
        ({"top_p": 0.5, "temperature": 1e9}, [0, 1, 1]),
        ({"top_k": 2, "top_p": 0.4, "temperature": 1e30}, [0, 1, 0]),
    ],
    ids=str,
)
def test_frequencies(options, expected):
    logits = jnp.log(jnp.tile(jnp.array([0.2, 0.5, 0.3]), (DRAWS, 1))) + 7
    tokens = sample(logits, settings(DRAWS, **options))
    counts, expected = np.bincount(tokens, minlength=3), np.array(expected) / sum(expected)
    possible = expected > 0
    assert not counts[~possible].any()
    if possible.sum() > 1:
        assert stats.chisquare(counts[possible], expected[possible] * DRAWS).pvalue > 1e-3


@pytest.mark.parametrize(("top_k", "top_p"), [(50, 1.0), (0, 0.9), (300, 0.5), (1, 1.0)])
def test_filters_equal_those_by_sorting(top_k, top_p):
    logits = np.random.default_rng(0).normal(0, 3, (8, 5000))
    weights = np.exp(logits - logits.max(1, keepdims=True)).astype(np.float32)
    kept = np.asarray(kept_tokens(logits, settings(8, top_k=top_k, top_p=top_p)))
    for row, found in zip(weights, kept, strict=True):
        order = np.argsort(-row)[: top_k or None]
        mass = np.cumsum(row[order], dtype=np.float64)
        count = np.searchsorted(mass, top_p * mass[-1]) + 1
        assert set(np.flatnonzero(found)) == set(order[:count])


def test_the_engine_draws_from_the_models_distribution(params):
    options = {"temperature": 1.3, "n": 2048, "seed": 0, "max_new_tokens": 1, **models.SMALL_POOL}
    counts = np.bincount([c.token_ids[0] for c in jaxllm.generate(params, [[65]], **options)])
    probabilities = np.asarray(
        jax.nn.softmax(jaxllm.forward(params, [[65]])[0, 0] / 1.3), np.float64
    )
    groups = np.array_split(np.argsort(probabilities), 16)
    counts = np.pad(counts, (0, len(probabilities) - len(counts)))
    expected = [2048 * probabilities[group].sum() / probabilities.sum() for group in groups]
    assert stats.chisquare([counts[group].sum() for group in groups], expected).pvalue > 1e-3


def test_logprobs_follow_penalty_and_temperature_but_not_filters(params):
    options = {"temperature": 0.6, "top_k": 3, "repetition_penalty": 1.4, "seed": 0}
    (done,) = jaxllm.generate(params, "hello", max_new_tokens=20, logprobs=True, **options)
    tokens = done.prompt_token_ids + done.token_ids
    logits = np.array(jaxllm.forward(params, [tokens + [0] * (128 - len(tokens))])[0])
    for index, logprob in enumerate(done.logprobs, len(done.prompt_token_ids)):
        row, seen = logits[index - 1], list(set(tokens[:index]))
        row[seen] *= np.where(row[seen] > 0, 1 / 1.4, 1.4)
        assert tokens[index] in np.argsort(-row)[:3]
        assert logprob == pytest.approx(special.log_softmax(row / 0.6)[tokens[index]], abs=1e-4)


@pytest.mark.slow
def test_the_penalty_covers_a_long_text():
    """Token 1 is only at the start, and token 2 only at the end."""
    params = models.tiny(num_hidden_layers=1, max_position_embeddings=4096)
    prompt = [1, *models.prompts(2100)[0], 2]
    asked = {"temperature": 2, "repetition_penalty": 3, "logprobs": True, "max_new_tokens": 1}
    (done,) = jaxllm.generate(params, [prompt], seed=0, **asked)
    row, seen = np.array(jaxllm.forward(params, [prompt])[0, -1]), list(set(prompt))
    row[seen] *= np.where(row[seen] > 0, 1 / 3, 3)
    expected = special.log_softmax(row / 2)[done.token_ids[0]]
    assert done.logprobs[0] == pytest.approx(expected, abs=1e-4)


def test_end_tokens(params):
    (free,) = jaxllm.generate(params, "hello", max_new_tokens=12)
    end = free.token_ids[5]
    cut = free.token_ids.index(end)
    ending = models.with_defaults(params, eos_token_id=[models.EOS, end])
    for model, options in ((ending, {}), (params, {"stop_token_ids": [end]})):
        (done,) = jaxllm.generate(model, "hello", max_new_tokens=12, **options)
        assert (done.token_ids, done.text) == (free.token_ids[: cut + 1], free.text[:cut])
        assert done.finish_reason == "stop"
    assert jaxllm.generate(ending, "hello", max_new_tokens=12, ignore_eos=True) == [free]


def test_the_checkpoint_fills_in_what_is_left_out(params):
    def run(model, **options):
        return jaxllm.generate(model, "hello", seed=0, **options)[0].token_ids

    values = {"temperature": 0.7, "top_k": 5, "max_new_tokens": 9}
    sampled, greedy = run(params, **values), run(params, max_new_tokens=9)
    assert run(models.with_defaults(params, do_sample=True, **values)) == sampled != greedy
    assert run(models.with_defaults(params, do_sample=True, **values), temperature=0) == greedy
    assert run(models.with_defaults(params, **values)) == greedy
    assert run(models.with_defaults(params, **values), temperature=0.7) == sampled


def test_one_seed_does_not_tie_prompts_together(params):
    options = {"temperature": 1e6, "seed": 0, "max_new_tokens": 8}
    a, b, again = models.tokens_of(jaxllm.generate(params, ["a", "b", "a"], **options))
    assert a == again != b


def test_unseeded_samples_differ(params):
    a, b = jaxllm.generate(params, ["a", "a"], temperature=2, max_new_tokens=20)
    assert a.token_ids != b.token_ids


def test_top_k_holds_at_any_temperature(params):
    asked = {
        "top_k": 2,
        "temperature": 1e9,
        "n": 64,
        "seed": 0,
        "max_new_tokens": 1,
        **models.SMALL_POOL,
    }
    drawn = {done.token_ids[0] for done in jaxllm.generate(params, [[65]], **asked)}
    assert drawn == set(np.argsort(jaxllm.forward(params, [[65]])[0, 0])[-2:].tolist())


def test_top_k_ranks_logits_far_below_the_greatest():
    logits = jnp.array([[-300.0, 0, -500, -200]])
    assert kept_tokens(logits, settings(1, 1e3, top_k=2)).tolist() == [[False, True, False, True]]


def test_the_checkpoints_banned_tokens_never_come(params):
    (prompt,), most = models.prompts(9), {"max_new_tokens": 12}
    free = jaxllm.generate(params, [prompt], **most)[0].token_ids
    for setting in ({"suppress_tokens": [*free, 10**6]}, {"bad_words_ids": [[t] for t in free]}):
        strict = models.with_defaults(params, **setting)
        banned = jaxllm.generate(params, [prompt], logit_bias=dict.fromkeys(free, -1e9), **most)
        assert jaxllm.generate(strict, [prompt], **most) == banned
        assert jaxllm.generate(strict, [prompt], suppress_tokens=[], **most)[0].token_ids == free

    strict = models.with_defaults(params, begin_suppress_tokens=[7])
    (done,) = jaxllm.generate(strict, [prompt], logit_bias={7: 100}, max_new_tokens=3)
    assert done.token_ids[0] != 7 and done.token_ids[1:] == [7, 7]


def test_the_checkpoints_min_length_counts_the_prompt(params):
    strict = models.with_defaults(params, min_length=12, eos_token_id=7, bad_words_ids=[[7]])
    done = jaxllm.generate(strict, models.prompts(9, 20), logit_bias={7: 100})
    assert [len(each.token_ids) for each in done] == [4, 1]
    short = models.with_defaults(params, min_length=50, max_new_tokens=5, eos_token_id=7)
    assert len(jaxllm.generate(short, models.prompts(9), logit_bias={7: 100})[0].token_ids) == 5
