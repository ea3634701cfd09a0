import jax
import pytest

INTERPRETS = jax.__version_info__ >= (0, 12, 1) and jax.default_backend() == "cpu"


@pytest.fixture(params=["xla", "interpret", pytest.param("mosaic", marks=pytest.mark.gpu)])
def backend(request):
    if request.param == "interpret" and not INTERPRETS:
        pytest.skip("kernels are interpreted on the CPU, with JAX 0.12.1 or later")
    return request.param
