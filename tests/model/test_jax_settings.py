"""JAX's 64-bit mode, and its strict rules of promotion, change no result."""

import contextlib
import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxllm
from pallas_kernels import QuantizedWeight, matmul
from tests import models
from tests.kernels import test_lowering
from tests.model.test_on_kernels import abstract_step, kernels_in
from tests.sparse.test_engine import ROCKET
from tests.speculative.test_engine import DRAFTERS, SIZES

TOKENS, LENGTHS = np.array(models.prompts(20, 20)), np.array([20, 13])
STRICT = {
    "jax_enable_x64": True,
    "jax_numpy_rank_promotion": "raise",
    "jax_numpy_dtype_promotion": "strict",
}
pytestmark = pytest.mark.filterwarnings("error::FutureWarning", "error:Explicitly requested dtype")


@contextlib.contextmanager
def strict():
    """For every thread, as a user's flags are."""
    before = {name: getattr(jax.config, name) for name in STRICT}
    try:
        for name, value in STRICT.items():
            jax.config.update(name, value)
        yield
    finally:
        for name, value in before.items():
            jax.config.update(name, value)


def generate(params):
    sampling = {"temperature": 0.9, "top_k": 9, "top_p": 0.9, "repetition_penalty": 1.2, "seed": 1}
    options = SIZES | {"sparse": ROCKET, "draft": DRAFTERS["chain"](params), "max_new_tokens": 5}
    found = jaxllm.generate(params, models.prompts(40, 13), n=2, **sampling, **options)
    return models.tokens_of(found)


def rollout(params):
    options = {"sparse": ROCKET, "max_new_tokens": 4, "temperature": 0.9, "top_k": 9, "n": 2}
    return jaxllm.rollout(params, TOKENS, LENGTHS, jax.random.key(0), **options).tokens


def gradient(params):
    return jax.grad(lambda p: jaxllm.score(p, TOKENS, LENGTHS).sum())(params).weights["head"]


def core(params):
    cache = jaxllm.KVCache.create(params, 2, 32, dtype="fp8", kv_scales=(0.5, 0.5))
    _, cache = jaxllm.prefill(params, cache, TOKENS, LENGTHS, positions=TOKENS)
    _, cache = jaxllm.verify(params, cache.fork(1), TOKENS[:, :3], [-1, 0, 0])
    cache = jaxllm.rewind(cache, 3, [[0, 2], [0, 1]], [2, 1])
    return jaxllm.decode_step(params, cache, TOKENS[:, 0])[0]


def test_a_model_with_states_is_laid_out_in_its_own_type():
    net, layers = (
        jaxllm.DeltaNetConfig(conv_size=3),
        [jaxllm.LayerSpec(recurrent=True), jaxllm.LayerSpec()],
    )
    with strict():
        params = models.abstract(
            dataclasses.replace(models.tiny().config, delta_net=net, layers=layers)
        )
        cache = jax.eval_shape(lambda: jaxllm.KVCache.create(params, 1, 8))
    assert {x.dtype.name for x in jax.tree.leaves(cache.pools[0])} == {"bfloat16", "float32"}


@pytest.mark.slow
@pytest.mark.parametrize("run", [core, gradient, *map(models.exhaustive, (generate, rollout))])
def test_the_same_results(params, run):
    expected = np.asarray(run(params))
    with strict():
        found = np.asarray(run(params))
    assert found.dtype == expected.dtype
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_model_can_be_made_saved_and_loaded(tmp_path):
    with strict():
        jaxllm.save(models.tiny(intermediate_size=16), tmp_path)
        params = jaxllm.load(tmp_path, quantize="fp8")
        assert jaxllm.forward(params, TOKENS).dtype == jnp.float32


@pytest.mark.exhaustive
def test_the_kernels_lower():
    with strict():
        args = abstract_step(jaxllm.Config.named("llama-3.1-8b"), 256, 8, None)
        assert kernels_in(*args) == {"matmul", "paged_decode", "rope_and_append", "thresholds"}
        test_lowering.test_top_k(8192, 63)
        test_lowering.test_sparse_decode("float8_e4m3fn", 128, 8)
        test_lowering.test_trees(11, 99)
        test_lowering.test_rewind("bfloat16", 8, 128)
        test_lowering.test_ragged(192, 128, "float8_e4m3fn")
        test_lowering.test_mla((2, 3, 32), 128, test_lowering.EVERYTHING | test_lowering.ALIBI)
        test_lowering.test_options(128, None, test_lowering.ALIBI | {"window_left": 99})
        test_lowering.lower(
            lambda x, *parts, backend: matmul(x, QuantizedWeight(*parts), backend=backend),
            ((1, 4096), "bfloat16"),
            ((4096, 1024), "uint16"),
            *(((32, 4096), dtype) for dtype in ("bfloat16", "uint8")),
        )
