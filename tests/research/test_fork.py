"""Prefill once, and branch."""

import jax
import numpy as np
import pytest

import jaxllm
from tests import models
from tests.models import exhaustive

TOKENS, LENGTHS = np.array(models.prompts(12, 12, 12)), np.array([12, 7, 1])
POLICY = jaxllm.RocketKV(prompt_budget=9, window_size=4, kernel_size=3, topk=2, page_size=2)


def filled(params, rows=(0, 1, 2), final=True, **options):
    cache = jaxllm.KVCache.create(params, len(rows), 20, page_size=4, **options)
    return jaxllm.prefill(params, cache, TOKENS[list(rows)], LENGTHS[list(rows)], final=final)[1]


def decoded(params, cache, count, seed=0):
    found = []
    for column in np.array(models.prompts(*[cache.batch_size] * count, seed=seed)):
        logits, cache = jaxllm.decode_step(params, cache, column)
        found.append(logits)
    return np.array(found), cache


@pytest.mark.parametrize(
    ("room", "options"),
    [(None, {}), exhaustive(6, {"sparse": POLICY, "dtype": "fp8", "max_prompt_len": 12})],
)
def test_branches_go_on_as_if_each_had_its_own_prefill(params, room, options):
    rows = [1, 0, 1, 2, 0]
    parent = filled(params, **options)
    found, _ = decoded(params, parent.fork(rows, max_new_tokens=room), 6)
    expected, _ = decoded(params, filled(params, rows, **options), 6)
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.exhaustive
def test_a_fork_before_eviction_and_a_fork_of_a_fork(params):
    def finished(cache):
        return jaxllm.prefill(params, cache, np.full((6, 2), 40), [2] * 6)[1]

    cache = finished(filled(params, final=False, sparse=POLICY).fork(2))
    plain = finished(filled(params, (0, 0, 1, 1, 2, 2), final=False, sparse=POLICY))
    for seed, again in enumerate((3, 3, None)):
        found, cache = decoded(params, cache.fork(1, max_new_tokens=again), 2, seed)
        expected, plain = decoded(params, plain, 2, seed)
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_rows_share_their_full_pages(params):
    cache = filled(params).fork(2, max_new_tokens=1)
    assert cache.page_table[:4, :4].tolist() == [
        [0, 1, 2, 15],
        [0, 1, 2, 16],
        [5, 17, 17, 17],
        [5, 18, 18, 18],
    ]
    assert len(cache.pools[0].k) == 15 + 6


def test_a_copying_fork_can_be_scanned(params):
    def step(cache, rows):
        logits, cache = jaxllm.decode_step(params, cache.fork(rows), np.array([40, 41, 42]))
        return cache, logits

    cache, logits = jax.lax.scan(step, filled(params), np.array([[1, 1, 0], [1, 2, 3]]))
    expected = jaxllm.forward(params, [[*TOKENS[1, :7], 41, 40]])[0, -1]
    np.testing.assert_allclose(logits[1, 0], expected, atol=1e-4)
    assert cache.overflowed.tolist() == [False, False, True]  # there is no row 3


def test_a_branch_never_writes_beyond_its_own_pages(params):
    _, cache = decoded(params, filled(params).fork(2, max_new_tokens=2), 2)
    tokens, path = np.full(6, 40), np.full((6, 1), 2)
    with pytest.raises(ValueError, match="would gain 3 tokens after its fork"):
        jaxllm.decode_step(params, cache, tokens)
    with pytest.raises(ValueError, match="the drafts came before a fork"):
        jaxllm.rewind(cache, 3, path, [1] * 6)
    stepped = jax.jit(jaxllm.decode_step)(params, cache, tokens)[1]
    rewound = jax.jit(jaxllm.rewind, static_argnums=1)(cache, 3, path, np.ones(6, int))
    for after in (stepped, rewound):
        assert after.overflowed.all() and (after.kv_lens == cache.kv_lens).all()
        np.testing.assert_array_equal(after.pools[0].k, cache.pools[0].k)


def test_bad_arguments(params):
    with pytest.raises(ValueError, match="share them only after it"):
        filled(params, final=False, sparse=POLICY).fork(2, max_new_tokens=1)
    cache = filled(params)
    for message, args in {
        "rows must lie in 0..2": ([0, 3], None),
        "rows must be at least 1": (0, None),
        "rows must hold integers": ([0.5], None),
        "max_new_tokens must be at least 1": (2, 0),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            cache.fork(args[0], max_new_tokens=args[1])
