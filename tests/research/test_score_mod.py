"""`with_score_mod`. The oracle is the model with attention written out in full."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxllm
from jaxllm.kv_cache import latent_attention
from jaxllm.layers.execution import ExecutionConfig
from jaxllm.models.sharding import run_model
from tests import models
from tests.models import exhaustive, slow

TOKENS = np.array(models.prompts(24, 24))


def in_full(score_mod, heads, layer):
    q, k, v = heads.apart()
    k, v = (x.repeat(q.shape[2] // x.shape[2], axis=2) for x in (k, v))
    key, head = jnp.arange(q.shape[1]), jnp.arange(q.shape[2])[:, None, None]
    scores, query = jnp.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[3] ** 0.5, key[:, None]
    scores = score_mod(scores, layer, head, query, jnp.minimum(key, query))
    weights = jax.nn.softmax(jnp.where(key <= query, scores, -jnp.inf))
    return jnp.einsum("bhqk,bkhd->bqhd", weights, v), layer


@jax.jit
def expected_logprobs(params, tokens):
    attend, layers = Partial(in_full, params.score_mod), range(params.config.num_hidden_layers)
    inputs = tokens, jnp.arange(tokens.shape[1])[None], jnp.int32(0), attend, list(layers)
    head, _ = run_model(params.with_score_mod(None), ExecutionConfig(), *inputs)
    return jnp.take_along_axis(jax.nn.log_softmax(head.logits())[:, :-1], tokens[:, 1:, None], 2)[
        ..., 0
    ]


def assert_close(found, expected):
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=2e-4, rtol=1e-4), found, expected
    )


@pytest.mark.parametrize(
    "options", [slow({}), exhaustive({"segment_ids": 0 * TOKENS, "remat": True})]
)
def test_score_and_its_gradient(params, options):
    def found(params):
        return jaxllm.score(params, TOKENS, [24, 24], **options).sum()

    expected = jax.value_and_grad(lambda params: expected_logprobs(params, TOKENS).sum())
    params = models.with_fading(params)
    assert_close(jax.jit(jax.value_and_grad(found))(params), jax.jit(expected)(params))


@pytest.mark.parametrize("form", [slow("plain"), *map(exhaustive, ["latent", "selection", "mesh"])])
def test_the_engine_and_rollout(params, form, monkeypatch, tmp_path):
    options, sizes = {}, {**models.SMALL_POOL, "max_num_tokens": 16}
    if form == "latent":
        monkeypatch.setattr(latent_attention, "SPAN", 8)
        params = models.reference("deepseek_v3")[0]
    elif form == "selection":  # of all that there is, but in another order
        options = {"sparse": jaxllm.RocketKV(prompt_budget=None, topk=9)}
    changed = oracle = models.with_fading(params)
    if form == "mesh":
        jaxllm.save(params, tmp_path / "model")
        mesh = jax.make_mesh((2, 2), ("data", "model"))
        changed = models.with_fading(jaxllm.load(tmp_path / "model", dtype="float32", mesh=mesh))
        assert_close(jaxllm.score(changed, TOKENS, [24, 24]), expected_logprobs(oracle, TOKENS))
    prompts, options = TOKENS % params.config.vocab_size, options | {"ignore_eos": True}
    out = jaxllm.rollout(changed, prompts, [24, 24], jax.random.key(0), max_new_tokens=6, **options)
    assert_close(out.logprobs, expected_logprobs(oracle, np.asarray(out.sequences))[:, 23:])
    options |= {"max_new_tokens": 6, "logprobs": True, "temperature": 0, **sizes}
    done = jaxllm.generate(changed, prompts.tolist(), **options)
    texts = np.hstack([prompts, models.tokens_of(done)])
    assert_close(np.array([one.logprobs for one in done]), expected_logprobs(oracle, texts)[:, 23:])


@pytest.mark.exhaustive
def test_cached_pages_never_serve_another_function(params, compilations):
    engine, prompt = jaxllm.Engine(params, **models.SMALL_POOL), TOKENS[0].tolist()
    for changed in (params, models.with_fading(params), models.with_fading(params, seed=1)):
        engine.update_params(changed)
        compilations.clear()
        first, second = (engine.generate([prompt], max_new_tokens=4)[0] for _ in range(2))
        compiled = list(compilations)
        assert (first.cached_tokens, second.cached_tokens) == (0, 16)
        models.assert_greedy(changed, [first, second])
    assert not compiled  # for other arrays


def test_refusals(params, tmp_path):
    changed, policy = models.with_fading(params), jaxllm.SnapKV()
    with pytest.raises(TypeError, match="score_mod must be a function"):
        params.with_score_mod(3)
    with pytest.raises(ValueError, match="must be elementwise"):
        params.with_score_mod(lambda score, *_: score + jnp.ones(4))
    with pytest.raises(TypeError, match="returns a mask"):
        params.with_score_mod(lambda score, layer, head, query, key: query - key < 4)
    with pytest.raises(TypeError, match=r"called as score_mod\(score, layer, head"):
        params.with_score_mod(lambda score, head, query, key: score)
    with pytest.raises(ValueError, match="holds no score_mod"):
        jaxllm.save(changed, tmp_path / "model")
    engine = jaxllm.Engine(params, sparse=policy, **models.SMALL_POOL)
    cache = jaxllm.KVCache.create(params, 2, 32, sparse=policy)
    for call in (
        lambda: jaxllm.generate(changed, "a", sparse=policy),
        lambda: engine.update_params(changed),
        lambda: jaxllm.prefill(changed, cache, TOKENS, [24, 24]),
    ):
        with pytest.raises(ValueError, match="cannot go with a policy that evicts"):
            call()
    assert engine.params.score_mod is None
