"""`matmul_logsumexp` and its gradient, against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.gemm import matmul_logsumexp
from tests.kernels.test_matmul_contract import TOLERANCE


def written_out(x, weight, targets, scale):
    logits = x @ weight.T * scale
    picked = jnp.where(jnp.arange(len(weight)) == targets[:, None], logits, 0)
    return jax.nn.logsumexp(logits, axis=1), picked.sum(axis=1)


def pulled(function, targets, given, *inputs):
    out, pull = jax.vjp(lambda x, weight, scale: function(x, weight, targets, scale), *inputs)
    return out, pull(given)


@pytest.mark.slow
@pytest.mark.parametrize("keep_softmax", [False, True])
def test_values_and_gradients(backend, small, keep_softmax):
    """Neither size is a whole number of tiles, and some targets are another shard's."""
    if backend == "xla":
        pytest.skip("the LM head has slices of its own for XLA")
    rng, (rows, outputs, inputs) = (
        np.random.default_rng(0),
        (70, 328, 64) if small else (3001, 20_040, 512),
    )
    x, weight = (rng.normal(0, 2, (n, inputs)).astype(jnp.bfloat16) for n in (rows, outputs))
    targets, given = rng.integers(-30, outputs + 60, rows), tuple(rng.random((2, rows), "f"))
    inputs = given, x, weight, np.float32(inputs**-0.5)

    def fused(*inputs):
        return matmul_logsumexp(*inputs, keep_softmax=keep_softmax, backend=backend)

    run = jax.jit(pulled, static_argnums=0)
    found, gradients = jax.device_get(run(fused, targets, *inputs))
    with jax.enable_x64():
        exact = jax.device_get(run(written_out, targets, *jax.tree.map(np.float64, inputs)))
    np.testing.assert_allclose(found, exact[0], atol=1e-4)
    for a, b in zip(gradients, exact[1], strict=True):
        assert np.linalg.norm(np.float64(a) - b) <= TOLERANCE["bfloat16"] * np.linalg.norm(b)
