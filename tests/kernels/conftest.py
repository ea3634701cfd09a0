import jax
import pytest

from pallas_kernels import backends
from tests.kernels import triton_interpreter

ON_CPU = jax.default_backend() == "cpu"
MOSAIC = ["interpret", pytest.param("mosaic", marks=pytest.mark.gpu)]
TRITON = ["triton_interpreted", pytest.param("triton", marks=pytest.mark.gpu)]


def pytest_itemcollected(item):
    """The quick run interprets plain decode and prefill in Mosaic, and leaves the rest."""
    params = item.callspec.params.values() if hasattr(item, "callspec") else ()
    if item.path.name != "test_contract.py" and "interpret" in map(str, params):
        item.add_marker("slow")


def served(name):
    if name == "interpret" and not (ON_CPU and jax.__version_info__ >= (0, 12, 1)):
        pytest.skip("kernels are interpreted on the CPU, with JAX 0.12.1 or later")
    if name == "triton_interpreted":
        if not (ON_CPU and backends.has_triton()):
            pytest.skip("Triton is interpreted on the CPU, where jax-triton is installed")
        with triton_interpreter.interpreted():
            yield "triton"
    else:
        yield name


@pytest.fixture(params=["xla", *MOSAIC])
def backend(request):
    """For the ops that Triton does not serve."""
    yield from served(request.param)


@pytest.fixture(params=["xla", *MOSAIC, *TRITON])
def any_backend(request):
    yield from served(request.param)


@pytest.fixture
def interpreted(request):
    """Whether an interpreter runs the kernel, and so the problem must be small."""
    return "interpret" in request.node.callspec.params.get("any_backend", "")
