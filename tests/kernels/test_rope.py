"""RoPE, against multiplication by complex numbers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels
from pallas_kernels.kv_cache import HeadNorm, rope_and_append, split_and_rotate
from tests.kernels.conftest import MOSAIC

X = np.random.default_rng(0).standard_normal((2, 5, 3, 12), np.float32)
ANGLES = np.arange(5, dtype=np.float32)[:, None] * np.float32([1, 0.3, 0.1, 0.01])


@pytest.mark.parametrize(
    ("interleaved", "real", "imaginary"),
    [(False, [0, 1, 2, 3], [4, 5, 6, 7]), (True, [0, 2, 4, 6], [1, 3, 5, 7])],
)
def test_the_pairs_rotate_and_the_rest_stays(interleaved, real, imaginary):
    rotated = (X[..., real] + 1j * X[..., imaginary]) * np.exp(1j * ANGLES[:, None])
    expected = X.copy()
    expected[..., real], expected[..., imaginary] = rotated.real, rotated.imag
    found = pallas_kernels.apply_rope(X, np.cos(ANGLES), np.sin(ANGLES), interleaved=interleaved)
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("angles", [ANGLES[:4], np.tile(ANGLES, 2), ANGLES[None, None]])
def test_angles_of_the_wrong_shape(angles):
    with pytest.raises(ValueError, match="at most d / 2 pairs"):
        pallas_kernels.apply_rope(X, angles, angles)


@pytest.mark.parametrize("backend", MOSAIC)
@pytest.mark.parametrize(
    ("kv_heads", "group", "d", "q_len"), [(1, 8, 512, 2), (3, 4, 64, 1), (4, 2, 128, 4)]
)
def test_the_kernel_that_also_appends(backend, kv_heads, group, d, q_len):
    rng, slots = np.random.default_rng(0), jnp.array([3, -1, 8, 0])

    def normal(*shape):
        return jnp.asarray(rng.standard_normal(shape), "bfloat16")

    angles, pools = normal(4, d // 2).astype("float32"), normal(2, 2, kv_heads, 8, d)
    norms = HeadNorm(normal(d), 1e-6, 1, 0.7), *(pallas_kernels.Norm(normal(d), 1e-6) for _ in "kv")
    inputs = normal(4, kv_heads, group + 2, d), jnp.cos(angles), jnp.sin(angles)
    found, expected = (
        rope_and_append(
            *inputs, *pools, slots, dtype=pools.dtype, norms=norms, q_len=q_len, backend=name
        )
        for name in (backend, "xla")
    )
    for ours, theirs in zip(found, expected, strict=True):  # XLA also rounds before it rotates
        np.testing.assert_allclose(np.float32(ours), np.float32(theirs), rtol=2**-6, atol=2**-5)


@pytest.mark.parametrize("backend", MOSAIC)
def test_the_gradient_of_a_gain_has_its_factor(backend):
    rng = np.random.default_rng(0)
    qkv, along = (jnp.asarray(rng.standard_normal((8, 2, 4, 128)), "bfloat16") for _ in "xy")
    angles = rng.standard_normal((8, 64), np.float32)

    def loss(scale, backend):
        norms = HeadNorm(scale, 1e-6, 1, 0.25), pallas_kernels.Norm(jnp.ones(128), 1e-6)
        q, _, _ = split_and_rotate(qkv, norms, np.cos(angles), np.sin(angles), backend)
        return jnp.vdot(q.astype("float32"), along[:, :, :2].astype("float32"))

    found, expected = (jax.grad(loss)(jnp.ones(128), name) for name in (backend, "xla"))
    assert np.linalg.norm(found - expected) < 0.01 * np.linalg.norm(expected)
