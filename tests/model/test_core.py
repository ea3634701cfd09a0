"""The functional core: a cache that is a value, and steps that are pure."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxllm
from jaxllm.kv_cache import write
from jaxllm.layers.fused_qkv import FusedQKV
from jaxllm.layers.rope import rotation
from pallas_kernels import apply_rope
from tests import models

TOKENS = np.array(models.prompts(20, 20))


def filled(params, lengths=(20, 7), max_len=32, **options):
    cache = jaxllm.KVCache.create(params, 2, max_len, page_size=16, **options)
    return jaxllm.prefill(params, cache, TOKENS, np.array(lengths))


def test_an_old_cache_stays_valid(params):
    _, cache = filled(params)
    first, _ = jaxllm.decode_step(params, cache, [1, 2])
    other, _ = jaxllm.decode_step(params, cache, [3, 4])
    again, after = jaxllm.decode_step(params, cache, [1, 2])
    np.testing.assert_array_equal(first, again)
    assert not np.allclose(first, other)
    assert (cache.kv_lens.tolist(), after.kv_lens.tolist()) == ([20, 7], [21, 8])


@pytest.mark.parametrize("lengths", [(1, 20), (1, 1), (20, 1), (0, 1)])
def test_rows_of_one_token_or_none(params, lengths):
    logits, _ = filled(params, lengths)
    whole = jaxllm.forward(params, TOKENS)
    for row, length in enumerate(lengths):
        expected = whole[row, length - 1] if length else 0
        np.testing.assert_allclose(logits[row], expected, atol=1e-4)


def test_padding_writes_nothing(params):
    _, cache = filled(params, (3, 0))
    written = np.abs(np.asarray(cache.pools[0].k)).sum(axis=(1, 3)) > 0
    assert np.argwhere(written).tolist() == [[0, 0], [0, 1], [0, 2]]


def test_running_out_of_room(params):
    _, cache = filled(params, max_len=20)
    with pytest.raises(ValueError, match="sequence 0 would reach 21 tokens"):
        jaxllm.decode_step(params, cache, [1, 2])
    logits, after = jax.jit(jaxllm.decode_step)(params, cache, np.array([1, 2]))
    assert (after.overflowed.tolist(), after.kv_lens.tolist()) == ([True, False], [20, 8])
    np.testing.assert_array_equal(after.pools[1].v[:2], cache.pools[1].v[:2])
    expected, _ = jaxllm.decode_step(params, filled(params)[1], [1, 2])
    np.testing.assert_allclose(logits[1], expected[1], atol=1e-5)


@pytest.mark.parametrize("dtype", [None, "fp8"])
@pytest.mark.slow
def test_a_donated_step_copies_no_pool(params, dtype):
    def temporaries(max_len):
        create = lambda: jaxllm.KVCache.create(params, 2, max_len, dtype=dtype)  # noqa: E731
        step = jax.jit(jaxllm.decode_step, donate_argnums=1)
        compiled = step.lower(params, jax.eval_shape(create), TOKENS[:, 0]).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporaries(2**14) == temporaries(2**18) < 2**19


@pytest.mark.slow
def test_fp8_cache_and_its_scales(params):
    exact, cache = filled(params)
    for scales in (None, (0.05, 0.02), [(0.05, 0.02), (1, 3)]):
        logits, small = filled(params, dtype="fp8", kv_scales=scales)
        assert 0 < np.linalg.norm(logits - exact) < 0.15 * np.linalg.norm(exact)
        scale = np.ravel(scales or 1)[0]
        real = np.asarray(small.pools[0].k, np.float32) * scale
        np.testing.assert_allclose(real, cache.pools[0].k, rtol=2**-4, atol=2**-10 * scale)
    assert small.pools[0].k.nbytes * 4 == cache.pools[0].k.nbytes


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_fp8_writes_saturate(params, dtype):
    pools = jaxllm.KVCache.create(params, 1, 4, page_size=4, dtype=dtype).pools[0]
    huge = jnp.array([1e6, -1e6])[:, None, None, None] * jnp.ones((2, 2, 3, 8))
    unrotated = rotation(params.config, jnp.zeros(2, int), jnp.int32(0))
    _, pools = write.append(pools, FusedQKV(huge, unrotated), jnp.arange(2), "xla")
    most = float(jnp.finfo(dtype).max)
    assert np.asarray(pools.k, np.float32)[0, 0, :2, 0].tolist() == [most, -most]


def test_keys_of_a_thousand_give_finite_logits_in_fp8(params):
    loud = jax.tree.map(lambda w: w * 1000 if w.ndim == 4 else w, params)
    logits, cache = filled(loud, dtype="fp8")
    assert np.asarray(cache.pools[0].k, np.float32).max() == 448
    assert np.isfinite(logits).all()


def test_angles_stay_float32_in_a_bfloat16_model(params):
    half = jax.tree.map(lambda w: w.astype(jnp.bfloat16), params)
    rotate = rotation(half.config, jnp.array([100_000, 100_001]), jnp.int32(0))
    angles = np.array([[100_000], [100_001]]) * 10_000 ** (-np.arange(4) / 4)
    assert rotate.cos.dtype == jnp.float32
    np.testing.assert_allclose(rotate.cos, np.cos(angles), atol=2e-3)


def test_partial_rotation_leaves_the_other_channels(params):
    config = dataclasses.replace(params.config, partial_rotary_factor=0.5)
    rotate = rotation(config, jnp.array([3]), jnp.int32(0))
    rotated = apply_rope(jnp.ones((1, 1, 8)), *rotate)[0, 0]
    angles = 3 * np.array([1, 0.01])
    expected = [*(np.cos(angles) - np.sin(angles)), *(np.cos(angles) + np.sin(angles)), 1, 1, 1, 1]
    np.testing.assert_allclose(rotated, expected, atol=1e-6)


def test_params_take_gradients(params):
    gradient = jax.grad(lambda p: jaxllm.forward(p, TOKENS).var())(params)
    assert isinstance(gradient, jaxllm.Params) and gradient.tokenizer == params.tokenizer
    assert all(0 < np.abs(leaf).max() < np.inf for leaf in jax.tree.leaves(gradient))


def test_named_shapes_have_the_published_sizes():
    for name, count in (("llama-3.1-8b", 8_030_261_248), ("llama-3.2-1b", 1_235_814_400)):
        assert jaxllm.models.params.count_weights(jaxllm.Config.named(name)) == count


def test_a_model_too_large_is_refused_with_what_fits(monkeypatch):
    monkeypatch.setattr(jaxllm.memory, "memory_bytes", lambda: 20 * 2**30)
    config = jaxllm.Config.named("llama-3.1-8b")
    with pytest.raises(ValueError, match=r"29.9 GiB in float32.*bfloat16' it takes 15.0 GiB"):
        jaxllm.init(config, jax.random.key(0), dtype="float32")


def test_bad_arguments(params):
    cache = jaxllm.KVCache.create(params, 2, 32)
    dynamic = models.tiny(rope_scaling={"rope_type": "dynamic", "factor": 2})
    deeper = models.tiny(num_hidden_layers=1)
    for message, call in {
        r"tokens must be \[batch=2, length\]": lambda: jaxllm.prefill(params, cache, [1], [1, 1]),
        "lengths must lie in 0..20": lambda: jaxllm.prefill(params, cache, TOKENS, [21, 1]),
        r"tokens\[1\] is 258, outside": lambda: jaxllm.decode_step(params, cache, [0, 258]),
        r"tokens\[0, 0\] is -1, outside": lambda: jaxllm.forward(params, [[-1]]),
        "pad them on the right": lambda: jaxllm.forward(params, [[1], [1, 2]]),
        "range of int32": lambda: jaxllm.forward(params, [[2**32 + 5]]),
        "the cache would take": lambda: jaxllm.KVCache.create(params, 2**20, 2**20),
        "must hold integers": lambda: jaxllm.decode_step(params, cache, [0.5, 1]),
        "made for another model": lambda: jaxllm.decode_step(deeper, cache, [0, 1]),
        "pass total_lengths": lambda: jaxllm.prefill(dynamic, cache, TOKENS, [1, 1], final=False),
        "must come from jaxllm.load": lambda: jaxllm.forward(params.weights, TOKENS),
        "max_len must be at least 1": lambda: jaxllm.KVCache.create(params, 1, 0),
        "belong to an fp8 cache": lambda: jaxllm.KVCache.create(params, 1, 8, kv_scales=(1, 1)),
        "must be a multiple": lambda: models.tiny(num_key_value_heads=3),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
