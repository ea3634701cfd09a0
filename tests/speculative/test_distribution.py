"""Sampling with drafts follows the target's distribution."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import jaxllm
from jaxllm.engine import buckets
from tests.models import exhaustive

pytestmark = pytest.mark.slow

VOCAB, LENGTH, PROMPT = 4, 4, [0, 1, 2, 3, 1, 0, 2]
TEMPERATURE = 0.9


@pytest.fixture(autouse=True)
def little_padding(few_shapes, quick_compilation, monkeypatch):
    """Thousands of steps run here, and each has one short prompt at most."""
    monkeypatch.setattr(buckets, "PROMPT_TOKENS", (128,))
    monkeypatch.setattr(buckets, "DECODE_ROWS", (64,))
    jax.config.update("jax_disable_most_optimizations", False)


def model(seed):
    shape = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "max_position_embeddings": 16}
    config = jaxllm.Config(vocab_size=VOCAB, **shape, **heads)
    params = jaxllm.init(config, jax.random.key(seed), dtype="float32")
    return jax.tree.map(lambda w: w * 14 if w.ndim > 1 else w, params)


def p_value(drafter, top_k, draws):
    """Of a chi-square test over whole outputs."""
    target, outputs = model(0), np.array(list(itertools.product(range(VOCAB), repeat=LENGTH)))
    logits = np.asarray(jaxllm.forward(target, [PROMPT + list(o) for o in outputs]), np.float64)
    weights = np.exp(logits[:, len(PROMPT) - 1 : -1] / TEMPERATURE)
    weights *= weights >= np.sort(weights)[..., -top_k, None]
    chances = np.take_along_axis(weights / weights.sum(2, keepdims=True), outputs[..., None], 2)
    expected = draws * chances.prod(axis=(1, 2))

    sizes = {"max_batch_size": 64, "max_num_tokens": 1024, "page_size": len(PROMPT)}
    engine = jaxllm.Engine(target, draft=drafter and drafter.replace(step_tokens=1024), **sizes)
    asked = {"n": 2500, "temperature": TEMPERATURE, "top_k": top_k, "max_new_tokens": LENGTH}
    sampling = [jaxllm.Sampling(**asked, seed=seed) for seed in range(draws // 2500)]
    results = engine.generate([PROMPT] * len(sampling), sampling=sampling)
    assert 0 < engine.stats.accepted_tokens < engine.stats.drafted_tokens
    cells = np.ravel_multi_index(np.array([r.token_ids for r in results]).T, [VOCAB] * LENGTH)
    found = np.bincount(cells, minlength=len(outputs))
    assert not found[expected == 0].any()
    rare = expected < 5
    found, expected = (
        [*x[~rare], *[x[rare].sum()] * bool(expected[rare].sum())] for x in (found, expected)
    )
    return scipy.stats.chisquare(found, expected).pvalue


class Fixed(jaxllm.Drafter):
    tree = (3, 1)

    def propose(self, tokens, length):
        return jnp.array([1, 1, 2, 0, -1, 3])


@pytest.mark.parametrize(
    ("drafter", "top_k", "draws"),
    [
        exhaustive(lambda: jaxllm.DraftModel(model(1), tree=(3, 2)), 4, 10_000),
        exhaustive(Fixed, 3, 20_000),
        exhaustive(lambda: jaxllm.DraftModel(model(1), num_drafts=2), 2, 50_000),
    ],
    ids=["tree", "fixed tree", "chain"],
)
def test_the_output_follows_the_target(drafter, top_k, draws):
    assert p_value(drafter(), top_k, draws) > 0.001
