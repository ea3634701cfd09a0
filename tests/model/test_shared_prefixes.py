"""`rollout` and a forked cache read a shared prompt once, without being asked to."""

import functools

import jax
import numpy as np
import pytest

import jaxllm
from jaxllm.core import rollout_loop
from pallas_kernels.attention import mosaic
from tests import models

LENGTHS = np.array([400, 333, 70])
TOKENS = np.random.default_rng(0).integers(128, size=(3, 400))


@pytest.fixture(scope="module")
def model():
    return models.tiny(dtype="float16", hidden_size=256, intermediate_size=256)


@pytest.fixture
def plans(monkeypatch):
    """The batch sizes for which a cascade is planned."""
    made, plan = [], mosaic.plan_cascade
    monkeypatch.setattr(
        mosaic, "plan_cascade", lambda q, keys: made.append(len(q)) or plan(q, keys)
    )
    monkeypatch.setattr(rollout_loop, "CASCADE_SLOTS", 1000)
    return made


def sampled(params, n, **options):
    options |= {"max_new_tokens": 40, "stop_token_ids": range(8), "backend": "mosaic"}
    return jaxllm.rollout(params, TOKENS, LENGTHS, jax.random.key(0), n=n, **options)


def after_a_fork(params, max_new_tokens):
    cache = jaxllm.KVCache.create(params, 3, 448, backend="mosaic")
    cache = jaxllm.prefill(params, cache, TOKENS, LENGTHS)[1]
    branches = cache.fork(5, max_new_tokens=max_new_tokens)
    return jaxllm.decode_step(params, branches, np.arange(15))[0]


@pytest.mark.slow
def test_only_what_shares_pages_is_planned(model, plans):
    jax.eval_shape(functools.partial(sampled, n=1), model)
    jax.eval_shape(functools.partial(after_a_fork, max_new_tokens=None), model)
    assert plans == []
    jax.eval_shape(functools.partial(sampled, n=8), model)
    jax.eval_shape(functools.partial(after_a_fork, max_new_tokens=4), model)
    assert set(plans) == {24, 8, 15}


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"max_batch_size": 24}, {"draft": jaxllm.NGram(2)}])
def test_a_rollout_has_the_logprobs_of_each_sample_alone(model, plans, options):
    """The model is in float16, and the oracle in float32."""
    out = sampled(model, 20, **options)
    with jax.default_matmul_precision("highest"):
        expected = jaxllm.score(
            model, out.sequences, out.sequence_lengths, dtype="float32", backend="xla"
        )
    errors = np.abs(expected - out.sequence_logprobs)[np.asarray(out.loss_mask)]
    assert plans and len(set(out.lengths.tolist())) > 10 and errors.max() < 0.05


@pytest.mark.gpu
def test_a_sharing_fork_has_the_logits_of_a_copy(model, plans):
    np.testing.assert_allclose(after_a_fork(model, 4), after_a_fork(model, None), atol=0.02)
    assert plans == [15]
