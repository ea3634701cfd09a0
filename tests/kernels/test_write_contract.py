"""RoPE and the writes to the cache, on every backend, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.kv_cache import write
from jaxllm.kv_cache.layer_cache import LayerCache
from jaxllm.layers.fused_qkv import FusedQKV
from jaxllm.layers.rope import Rotation
from pallas_kernels import Norm
from pallas_kernels.kv_cache import write_pages

append = jax.jit(write.append, static_argnames="backend", donate_argnames="layer")


def new_heads(tokens, kv_heads, group, d, dtype, pairs=None):
    rng = np.random.default_rng(0)
    fused = rng.standard_normal((tokens, kv_heads, group + 2, d)).astype(jnp.dtype(dtype))
    angles = rng.uniform(0, 7, (tokens, pairs or d // 2)).astype(np.float32)
    return FusedQKV(fused, Rotation(np.cos(angles), np.sin(angles)))


def rotated(x, rotate):
    a, b, rest = np.split(x.astype(np.float64), np.array([1, 2]) * rotate.cos.shape[1], axis=-1)
    z = (a + 1j * b) * (rotate.cos + 1j * rotate.sin)[:, None]
    return np.concatenate([z.real, z.imag, rest], axis=-1)


def normalized(x, norm):
    x = x.astype(np.float64)
    gain = norm.scale.astype(np.float64) + norm.offset
    return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + norm.epsilon) * gain


@pytest.mark.parametrize(
    ("kv_heads", "group", "d", "pairs", "dtype"),
    [
        (2, 3, 128, 64, "bfloat16"),
        (4, 4, 256, 32, "bfloat16"),
        (8, 4, 64, 32, "bfloat16"),
        (2, 1, 256, 128, "float16"),
        (3, 2, 64, 32, "float16"),
        (2, 4, 512, 256, "bfloat16"),
        (1, 2, 512, 64, "float16"),
    ],
)
@pytest.mark.interpreted(2)
def test_only_the_named_slots_change(backend, kv_heads, group, d, pairs, dtype):
    heads, shape = new_heads(5, kv_heads, group, d, dtype, pairs), (3, kv_heads, 16, d)
    pages, slots = np.array([2, 0, 1, 2, 3]), np.array([47, 16, -1, 0, 1])  # two have no place
    pools = LayerCache(jnp.full(shape, 5, dtype), jnp.full(shape, 7, dtype), None, jnp.dtype(dtype))
    q, pools = append(pools, heads, np.where(slots < 0, -1, pages * 16 + slots % 16), backend)

    k, v = np.full(shape, 5.0), np.full(shape, 7.0)
    real = [0, 1, 3]
    k[pages[real], :, slots[real] % 16] = rotated(heads.fused[:, :, -2], heads.rotate)[real]
    v[pages[real], :, slots[real] % 16] = heads.fused[real, :, -1]
    queries = rotated(heads.fused[:, :, :-2].reshape(5, -1, d), heads.rotate)
    rounding = {"rtol": float(jnp.finfo(dtype).eps) / 2, "atol": 1e-6}
    np.testing.assert_allclose(np.asarray(q, np.float64), queries, **rounding)
    np.testing.assert_allclose(np.asarray(pools.k, np.float64), k, **rounding)
    np.testing.assert_array_equal(np.asarray(pools.v, np.float64), v)


@pytest.mark.parametrize(
    ("kv_heads", "group", "d", "offset"),
    [(4, 8, 128, 0), (8, 2, 256, 1), (1, 3, 64, 0), (1, 16, 512, 0)],
)
def test_the_norms_come_before_rope(backend, kv_heads, group, d, offset):
    half, heads = jnp.dtype("float16"), new_heads(3, kv_heads, group, d, "float16")
    scales = np.random.default_rng(1).uniform(-2, 2, (2, d))
    norms = (
        Norm(scales[0].astype(np.float32), 0.3, offset),
        Norm(scales[1].astype(half), 0.1, offset),
        *[Norm(scales[0].astype(half), 0.2)] * offset,  # that case has one of the values too
    )
    pools = LayerCache(*(jnp.zeros((1, kv_heads, 16, d), half) for _ in "kv"), None, half)
    q, pools = append(pools, heads._replace(norms=norms), np.arange(3), backend)

    plain = heads.fused[:, :, :-2].reshape(3, -1, d), heads.fused[:, :, -2]
    for found, x, norm in zip((q, pools.k[0, :, :3].swapaxes(0, 1)), plain, norms, strict=False):
        expected = rotated(normalized(x, norm), heads.rotate)
        # A backend may round between the two steps, and a pair's errors can then add up.
        sizes = np.tile(np.hypot(*np.split(expected, 2, axis=-1)), 2)
        assert (abs(np.asarray(found, np.float64) - expected) <= sizes * 2**-10 + 1e-6).all()
    values = heads.fused[:, :, -1]
    values = normalized(values, norms[2]) if offset else values
    np.testing.assert_allclose(pools.v[0, :, :3].swapaxes(0, 1), values, rtol=offset * 2**-10)


@pytest.mark.parametrize(
    ("dtype", "shape"),
    [
        ("bfloat16", (3, 48, 128)),
        ("float8_e4m3fn", (2, 16, 64)),
        ("int32", (2, 64)),
        ("int32", (5,)),
    ],
    ids=str,
)
@pytest.mark.interpreted(3)
def test_only_the_named_pages_change(backend, dtype, shape):
    rng, pages = np.random.default_rng(0), np.array([3, -1, 0, 4], np.int32)  # -1 and 4 are outside
    pools, new = rng.integers(-8, 8, (2, 3, 4, *shape)).astype(jnp.dtype(dtype))
    found = write_pages(list(map(jnp.asarray, pools)), list(new), pages, backend=backend)
    pools[:, [3, 0]] = new[:, [0, 2]]
    np.testing.assert_array_equal(np.array(found, np.float32), pools.astype(np.float32))


def test_summaries_follow(backend):
    half = jnp.dtype("bfloat16")
    empty = [jnp.zeros((1, 1, 16, 128), half) for _ in "kv"]
    pools = LayerCache(*empty, None, half, jnp.zeros((1, 1, 4, 256), half), half)
    _, pools = append(pools, new_heads(4, 1, 1, 128, half), np.arange(4), backend)
    keys = np.asarray(pools.k, np.float32)[0, 0, :4]
    assert keys.all()
    np.testing.assert_array_equal(pools.summaries[0, 0, 0], np.hstack([keys.min(0), keys.max(0)]))


@pytest.mark.gpu
def test_the_last_page_of_a_pool_above_two_billion_elements():
    half, heads = jnp.dtype("bfloat16"), new_heads(1, 8, 4, 128, "bfloat16")
    pools = LayerCache(*(jnp.zeros((2**15 + 9, 8, 64, 128), half) for _ in "kv"), None, half)
    args = (pools, heads, np.array([(2**15 + 8) * 64 + 63]), "mosaic")
    assert append.lower(*args).compile().memory_analysis().temp_size_in_bytes < 2**20
    np.testing.assert_array_equal(append(*args)[1].v[-1, :, -1], heads.fused[0, :, -1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kv_heads", "group", "d", "pairs", "normed"),
    [
        (2, 2, 128, 32, True),
        (2, 2, 128, 64, True),
        (8, 3, 64, 32, False),
        (3, 1, 256, 128, True),
        (2, 4, 512, 256, True),
    ],
)
def test_heads_apart_and_their_gradient(backend, kv_heads, group, d, pairs, normed):
    heads, rng = new_heads(11, kv_heads, group, d, "float16", pairs), np.random.default_rng(1)
    scales = rng.uniform(-2, 2, (2, d)).astype("f")
    given = tuple(rng.standard_normal((11, kv_heads * n, d)).astype("e") for n in (group, 1, 1))

    def apart(fused, scales):
        norms = (Norm(scales[0], 0.3, 1), Norm(scales[1], 0.1)) if normed else None
        return heads._replace(fused=fused, norms=norms).apart(backend)

    def written_out(fused, scales):
        parts = [fused[:, :, :-2].reshape(11, -1, d), fused[:, :, -2], fused[:, :, -1]]
        for index, (epsilon, gain) in enumerate([(0.3, scales[0] + 1), (0.1, scales[1])]):
            x = parts[index]
            x = x / jnp.sqrt((x * x).mean(axis=2, keepdims=True) + epsilon) * gain if normed else x
            z = (x[..., :pairs] + 1j * x[..., pairs : 2 * pairs]) * turns[:, None]
            parts[index] = jnp.concatenate([z.real, z.imag, x[..., 2 * pairs :]], axis=2)
        return tuple(parts)

    def pulled(function, given, *inputs):
        out, pull = jax.vjp(function, *inputs)
        return out, pull(given)

    turns, inputs = heads.rotate.cos + 1j * heads.rotate.sin, (given, heads.fused, scales)
    found = jax.device_get(jax.jit(pulled, static_argnums=0)(apart, *inputs))
    with jax.enable_x64():
        exact = jax.jit(pulled, static_argnums=0)(written_out, *jax.tree.map(np.float64, inputs))
    for a, b in zip(*map(jax.tree.leaves, (found, jax.device_get(exact))), strict=True):
        assert np.linalg.norm(np.float64(a) - b) <= 2**-10 * np.linalg.norm(b)
