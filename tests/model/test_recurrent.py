"""Layers that keep a state, beside `forward`, in the core and in the engine."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxllm
from jaxllm import LayerSpec
from jaxllm.engine.options import EngineOptions
from jaxllm.engine.sizing import choose_limits
from tests import models
from tests.models import exhaustive, slow

TOKENS = np.array(models.prompts(40, 40)) % 64
SIZES = {"page_size": 4, "num_pages": 64, "max_batch_size": 4, "max_num_tokens": 32}
GPU = pytest.mark.gpu
GREEDY = {"max_new_tokens": 6, "temperature": 0, "ignore_eos": True}


class MovingAverage(jaxllm.Block):
    @nn.compact
    def __call__(self, x, norm, residual, recur):
        width = self.config.hidden_size // self.config.num_shards

        def step(mean, value):
            mean = 0.9 * mean + 0.1 * value
            return mean, mean

        y = recur.scan(
            step, jnp.zeros(width, "float32"), self.linear("state_in", 1, width)(x, norm)
        )
        out = self.linear("state_out", self.config.hidden_size, row_parallel=True)
        return out(y.astype(x.dtype), residual=residual)


def model(name):
    if name == "own":
        return models.tiny(layers=[LayerSpec(recurrent=True, attention=MovingAverage), LayerSpec()])
    if name == "windows":
        layers = [LayerSpec(windowed=True), LayerSpec(recurrent=True, attention=MovingAverage)]
        return models.tiny(layers=layers, sliding_window=6)
    if name == "mesh":
        mesh = jax.make_mesh((2,), ("model",), devices=jax.devices()[:2])
        return jaxllm.load(models.REFERENCE / "models/qwen3_5", dtype="float32", mesh=mesh)
    return models.reference(name)[0]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    "name", [slow("own"), *map(exhaustive, ["qwen3_5", "lfm2", "mesh", "windows"])]
)
def test_drafts_and_forks_in_the_core(name):
    params, rows = model(name), np.arange(2)
    expected = np.asarray(jaxllm.forward(params, TOKENS))
    cache = jaxllm.KVCache.create(params, 2, 40, page_size=4)
    _, cache = jaxllm.prefill(params, cache, TOKENS[:, :9], at := np.array([9, 2]))
    for nodes, counts in (4, [3, 0]), (1, [0, 1]), (4, [4, 1]):
        columns = at[:, None] + np.arange(nodes)
        logits, cache = jaxllm.verify(params, cache, TOKENS[rows[:, None], columns])
        assert_close(logits, expected[rows[:, None], columns])
        cache, at = jaxllm.rewind(cache, nodes, columns - at[:, None], counts), at + counts

    # Drafts that nobody takes back are kept.
    _, cache = jaxllm.verify(params, cache, TOKENS[rows[:, None], at[:, None] + np.arange(4)])
    rows = np.array([1, 0, 1])
    cache, at = cache.fork(rows, max_new_tokens=4), at[rows] + 4
    for _ in range(2):
        logits, cache = jaxllm.decode_step(params, cache, TOKENS[rows, at])
        assert_close(logits, expected[rows, at])
        at += 1


@pytest.mark.parametrize("backend", [exhaustive("interpret"), pytest.param("mosaic", marks=GPU)])
def test_a_delta_net_with_an_adapter_on_its_kernels(backend):
    sizes = {"hidden_size": 128, "head_dim": 64, "layers": [LayerSpec(recurrent=True), LayerSpec()]}
    net = jaxllm.DeltaNetConfig(num_key_heads=1, num_value_heads=2)
    params = models.tiny(dtype="float16", delta_net=net, **sizes)
    adapter = jaxllm.lora.init(params, jax.random.key(0), rank=2)
    params = params.with_adapter(jax.tree.map(lambda x: x + 0.02, adapter))
    expected = jaxllm.forward(jax.tree.map(lambda x: x.astype("float32"), params), TOKENS[:, :12])
    cache = jaxllm.KVCache.create(params, 2, 64, backend=backend)
    _, cache = jaxllm.prefill(params, cache, TOKENS[:, :9], at := np.array([9, 2]))
    for own in (np.arange(2), at), (np.arange(2), at + 1):
        logits, cache = jaxllm.decode_step(params, cache, TOKENS[own])
        assert np.linalg.norm(logits - expected[own]) < 0.01 * np.linalg.norm(expected[own])


@pytest.mark.exhaustive
def test_an_adapter_on_a_delta_net_trains_in_16_bits():
    exact = model("qwen3_5")
    adapter = jax.tree.map(lambda x: x + 0.02, jaxllm.lora.init(exact, jax.random.key(0), rank=2))

    def gradient(dtype):
        def loss(adapter):
            params = exact.with_adapter(adapter)
            return jaxllm.score(params, TOKENS[:, :8], [8, 8], dtype=dtype).sum()

        return np.concatenate(jax.tree.leaves(jax.jit(jax.grad(loss))(adapter)), axis=None)

    expected = gradient("float32")
    assert np.linalg.norm(gradient("float16") - expected) < 0.05 * np.linalg.norm(expected)


def test_what_a_state_cannot_do_is_refused():
    params = model("own")
    cache = jaxllm.KVCache.create(params, 2, 40, page_size=4)
    _, cache = jaxllm.prefill(params, cache, TOKENS[:, :9], [9, 2])
    with pytest.raises(ValueError, match="recurrent layers verifies chains only"):
        jaxllm.verify(params, cache, TOKENS[:, :3], [-1, 0, 0])
    with pytest.raises(ValueError, match="recurrent layers verifies chains only"):
        jaxllm.Engine(params, draft=jaxllm.DraftModel(models.tiny(), tree=(2, 1)))
    with pytest.raises(ValueError, match="0 of those wait, not 1"):
        jaxllm.rewind(cache, 1, [[0], [0]], [0, 0])
    with pytest.raises(ValueError, match="needs a target that has some too"):
        jaxllm.Engine(models.tiny(), draft=jaxllm.DraftModel(params))
    with pytest.raises(ValueError, match="a recurrent state or shared keys"):
        jaxllm.KVCache.create(params, 1, 8, sparse=jaxllm.KVzip())
    with pytest.raises(ValueError, match="other kinds or sizes of layer"):
        jaxllm.decode_step(models.tiny(), cache, [1, 2])
    with pytest.raises(ValueError, match="at least one layer that is not recurrent"):
        dataclasses.replace(params.config, layers=params.config.layers[:1])


@pytest.mark.parametrize("name", [slow("own"), *map(exhaustive, ["mesh", "windows"])])
def test_snapshots_lie_where_prompts_end_and_branch(name):
    params, text = model(name), TOKENS[0].tolist()
    engine = jaxllm.Engine(params, **SIZES)

    def cached(*prompts):
        models.assert_greedy(params, done := engine.generate(list(prompts), **GREEDY))
        return [one.cached_tokens for one in done]

    assert cached(text[:22]) == [0]
    assert cached(text[:22], text[:30]) == [20, 20]
    # The first finds keys and no state where it branches, and the others wait for its snapshot.
    assert cached(*([*text[:13], *[end] * 6] for end in range(3))) == [0, 12, 12]
    engine.update_params(params)
    assert cached(text[:22]) == [0]
    # A prompt that branches leaves one there, and another at its end.
    assert cached(branch := [*text[:13], *[7] * 14]) == [0]
    assert cached([*branch, 8], [*text[:13], 9]) == [24, 12]


@pytest.mark.exhaustive
def test_questions_share_a_cut_and_the_states_there():
    params, context = model("qwen3_5"), TOKENS[0, :23].tolist()
    policy = jaxllm.SnapKV(prompt_budget=8, window_size=2, kernel_size=1)
    engine, options = jaxllm.Engine(params, sparse=policy, **SIZES), GREEDY | {"evict_at": 23}
    engine.generate([context], **options)
    shared, alone = (
        engine.generate([[*context, 5, 6]], cache_salt=salt, logprobs=True, **options)[0]
        for salt in (None, "alone")
    )
    assert (shared.cached_tokens, alone.cached_tokens) == (23, 0)
    assert_close(shared.logprobs, alone.logprobs)


def test_states_take_at_most_half_of_the_cache(monkeypatch):
    monkeypatch.setattr(jaxllm.memory, "memory_bytes", lambda: 40 * 2**30)
    params = models.abstract(jaxllm.Config.named("qwen3.5-9b"))
    limits = choose_limits(params, EngineOptions(kv_cache_fraction=0.9))
    spec = EngineOptions().cache_specs(params)[0]
    pages, states = map(spec.nbytes, limits.groups, limits.pool_sizes)
    assert spec.nbytes(spec.recurrent, 1) == 24 * (32 * 128 * 128 * 4 + 3 * 8192 * 2)
    assert 5 * 2**30 < states < 11 * 2**30 and pages + states < 22 * 2**30
    assert limits.pool_sizes[1] < limits.max_batch_size

    limits = choose_limits(params, EngineOptions(kv_cache_fraction=0.3))
    left = 40 * 2**30 - jaxllm.memory.nbytes(params.weights)
    assert 0.2 < sum(map(spec.nbytes, limits.groups, limits.pool_sizes)) / left < 0.3


@pytest.mark.slow
def test_a_bad_token_spoils_only_the_rest_of_its_row():
    params, bad = model("qwen3_5"), jnp.array(TOKENS).at[0, 30].set(-1)
    found, expected = (jax.jit(jaxllm.forward)(params, x) for x in (bad, TOKENS))
    assert np.isnan(found[0, 30:]).all()
    assert_close(found[1], expected[1])


def test_mistakes_in_a_block_with_a_state_are_named():
    def block(body):
        def call(self, x, norm, residual, recur):
            return body(x, recur) + (0 if residual is None else residual)

        return type("Own", (jaxllm.Block,), {"__call__": call})

    def model_with(body, recurrent=True):
        return models.tiny(
            layers=[LayerSpec(recurrent=recurrent, attention=block(body)), LayerSpec()]
        )

    def two_outputs(x, recur):
        return sum(recur.scan(lambda s, x: (s + x, (s, x)), jnp.zeros(32), x))

    with pytest.raises(TypeError, match="a state must be one array, not a tuple"):
        model_with(lambda x, recur: recur.scan(None, (x[0], x[0]), x))
    with pytest.raises(AttributeError, match=r"needs LayerSpec\(recurrent=True\)"):
        model_with(two_outputs, recurrent=False)
    with pytest.raises(ValueError, match="Own keeps no state"):
        jaxllm.KVCache.create(model_with(lambda x, recur: x), 1, 8)
    cache = jaxllm.KVCache.create(params := model_with(two_outputs), 2, 8)
    logits, _ = jaxllm.decode_step(params, cache, TOKENS[:, 0])
    assert_close(logits, jaxllm.forward(params, TOKENS[:, :1])[:, 0])
    with pytest.raises(ValueError, match="other kinds or sizes of layer"):
        jaxllm.decode_step(model("own"), cache, [1, 2])


class OwnDeltaRule(jaxllm.Block):
    @nn.compact
    def __call__(self, x, norm, residual, recur):
        qkv = self.linear("state_in", 2, 3, 8)(x, norm).reshape(*x.shape[:-1], 2, 3, 8)
        q, k, v = jnp.unstack(qkv, axis=-2)
        y = recur.delta_rule(q, k, v, -jnp.exp(q[..., 0]), jax.nn.sigmoid(k[..., 0]))
        out = self.linear("state_out", self.config.hidden_size, row_parallel=True)
        return out(y.reshape(*x.shape[:-1], -1), residual=residual)


@pytest.mark.slow
def test_a_block_of_ones_own_with_the_delta_rule():
    params = models.tiny(layers=[LayerSpec(recurrent=True, attention=OwnDeltaRule), LayerSpec()])
    engine = jaxllm.Engine(params, max_batch_size=2, max_num_tokens=16)
    models.assert_greedy(params, engine.generate(models.prompts(21, 9), max_new_tokens=6))
