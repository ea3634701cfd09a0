"""Under batch invariance, each op is right, and a row has the same bits in any call."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels
from pallas_kernels import Norm, backends
from pallas_kernels.attention.mosaic import fixed_splits, grid
from pallas_kernels.invariance import batch_invariant, row_sum
from tests.kernels.problems import Problem
from tests.models import exhaustive

pytestmark = pytest.mark.slow

BF16 = jnp.bfloat16


class Product:
    """Stands in for `np.matmul` in the interpreter, whose BLAS rounds a row by its place. Like a
    wgmma, it adds 16 products at a time to the accumulator."""

    __array_ufunc__ = None

    def __init__(self, a, b, dtype):
        self.a, self.b = np.float64(a), np.float64(b)

    def __radd__(self, sums):
        for first in range(0, len(self.b), 16):
            sums = np.float32(sums + self.a[:, first : first + 16] @ self.b[first : first + 16])
        return sums


@pytest.fixture
def backend(backend, small, monkeypatch):
    if backend == "xla" and not small:
        pytest.skip("on a GPU only the kernels are invariant")
    if backend == "interpret":
        monkeypatch.setattr(np, "matmul", Product)
    return backend


@pytest.fixture(autouse=True)
def invariant():
    with batch_invariant(True):
        yield


def assert_same_bits(found, expected):
    np.testing.assert_array_equal(np.float32(found), np.float32(expected), strict=True)


def normal(seed, *shape, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape, np.float32) * scale).astype(BF16)


@pytest.mark.parametrize("count", [1, 7, 4096, 200_000])
def test_a_sum_does_not_depend_on_the_order_of_its_terms(count):
    rng = np.random.default_rng(0)
    terms = np.float32(np.exp(rng.normal(0, 6, (4, count))) * [[1], [1e-20], [1e15], [0]])
    found = jax.jit(row_sum)(terms)
    assert_same_bits(row_sum(rng.permuted(terms, axis=1)), found)
    np.testing.assert_allclose(found[:, 0], terms.sum(axis=1, dtype=np.float64), rtol=1e-6)
    terms[:2, -1] = np.nan, np.inf
    assert np.isnan(row_sum(terms)[:, 0]).tolist() == [True, True, False, False]


@pytest.mark.parametrize(
    ("outputs", "inputs", "steps"),
    [
        (512, 256, ("norm", "gated")),
        exhaustive(512, 128, ("bias", "residual")),
        exhaustive(768, 256, ("norm", "float32")),
        (12, 40, ("norm", "bias", "residual")),
        exhaustive(256, 192, ("norm", "offset", "gated", "bias", "residual")),
    ],
)
def test_matmul(backend, small, outputs, inputs, steps, monkeypatch):
    """On the CPU, a GPU of three multiprocessors lets few rows reach each kernel."""
    if small:
        monkeypatch.setattr(backends, "H100_MULTIPROCESSORS", 3)
    elif outputs > 12:
        outputs, inputs = 8 * outputs, 16 * inputs
    counts, gated = (
        ([130, 1, 70] if small else [4100, 1, 5, 12, 64, 70, 256, 700]),
        "gated" in steps,
    )
    x, weight = normal(0, counts[0], inputs), normal(1, outputs, inputs, scale=inputs**-0.5)
    arrays = {
        "norm": Norm(normal(2, inputs), 1e-5, int("offset" in steps)),
        "bias": normal(3, outputs),
        "residual": normal(4, len(x), outputs // (1 + gated)),
    }
    arrays = x, weight, {name: y for name, y in arrays.items() if name in steps}

    def last_rows(count, x, weight, fused, backend=backend):
        fused = {name: y[-count:] if name == "residual" else y for name, y in fused.items()}
        options = {"gated": gated, "out_dtype": "float32" if "float32" in steps else None}
        return pallas_kernels.matmul(x[-count:], weight, **fused, **options, backend=backend)

    def with_gradients(arrays, backend):
        y, pull = jax.vjp(functools.partial(last_rows, len(x), backend=backend), *arrays)
        return y, pull(normal(5, *y.shape).astype(y.dtype))

    found = with_gradients(arrays, backend)
    for count in counts:
        assert_same_bits(last_rows(count, *arrays), found[0][-count:])
    with batch_invariant(False), jax.default_matmul_precision("highest"):
        expected = with_gradients(jax.tree.map(np.float32, arrays), "xla")
    for ours, exact in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert np.linalg.norm(np.float32(ours) - exact) < 0.02 * np.linalg.norm(exact)


@pytest.fixture
def short_splits(monkeypatch, small):
    """How many keys a split has."""
    if not small:
        yield fixed_splits.SPLIT
        return
    for module in (fixed_splits, grid):
        monkeypatch.setattr(module, "SPLIT", 128)
    yield 128
    for op in ("paged_decode", "paged_prefill"):
        getattr(pallas_kernels.attention.mosaic, op).clear_cache()


@pytest.mark.parametrize(
    "options",
    [
        {"with_sinks": True},
        {"window_left": 70, "page_size": 64, "logits_soft_cap": 5.0},
        exhaustive({"d": 128, "heads": (4, 2), "dtype": "float16"}),
        exhaustive({"d": 128, "heads": (24, 24)}),  # too many for a decode to part their values
        exhaustive({"d": 256, "pool_dtype": "float8_e4m3fn"}),
        exhaustive({"d": 512}),
    ],
    ids=str,
)
@pytest.mark.interpreted(0)
def test_attention(backend, short_splits, options):
    """A query's result is the same from a decode, with drafts, from a chunk and without pages.

    It is in float16, since bfloat16 would hide more of the differences.
    """
    lens = [2 * short_splits + 30, 5, short_splits + 1]
    problem = Problem(lens, [40, 5, 3], **options, out_dtype="float16")
    options = problem.options | {"out_dtype": "float16", "backend": backend}
    problem.check(found := problem.prefill(backend, before=3))
    assert_same_bits(problem.ragged(backend, after=5), found)
    k, v, table, lens = problem.paged
    for count, skipped in (3, 0), (1, 2):
        q = np.stack([own[-count - skipped :][:count] for own in problem.q])
        rows = np.cumsum(problem.q_lens)[:, None] - skipped + np.arange(-count, 0)
        inputs = q, k, v, table, lens - skipped
        decoded = pallas_kernels.paged_decode(*inputs, **options)
        assert_same_bits(decoded, found[rows])
    narrow = q[1:2], k, v, table[1:2, :1], lens[1:2] - skipped
    decoded = pallas_kernels.paged_decode(*narrow, **options)
    assert_same_bits(decoded, found[rows[1:2]])


@pytest.mark.exhaustive
def test_experts(backend, small):
    tokens, width = (20, 64) if small else (3000, 512)
    x, logits = normal(0, tokens, width), np.float32(normal(1, tokens, 4))
    matrices = normal(2, 4, 2, width, width, scale=0.1), normal(3, 4, width, width, scale=0.1)

    def last_rows(count, x, backend=backend):
        choices = pallas_kernels.route(logits[-count:], 2)
        return pallas_kernels.fused_experts(x[-count:], *matrices, *choices, backend=backend)

    found, pull = jax.vjp(functools.partial(last_rows, tokens), x)
    for count in (1, 7) if small else (1, 7, 60, 200, tokens):
        assert_same_bits(last_rows(count, x), found[-count:])
    with batch_invariant(False):
        expected, usual = jax.vjp(functools.partial(last_rows, tokens, backend="xla"), x)
    for ours, theirs in (found, expected), (pull(x)[0], usual(x)[0]):
        assert np.linalg.norm(np.float32(ours - theirs)) < 0.02 * np.linalg.norm(np.float32(theirs))
