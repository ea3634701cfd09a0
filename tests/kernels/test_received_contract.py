"""`received_attention` against float64."""

import numpy as np
import pytest

import pallas_kernels
from tests.kernels.problems import Problem

pytestmark = pytest.mark.slow


def expected(problem, reduce):
    found, size = np.zeros(problem.k_pages.shape[:3]), problem.page_size
    for q, k, table in zip(problem.q, problem.keys, problem.table, strict=True):
        if not (len(q) and len(k)):
            continue
        q, k = np.float64(q).reshape(len(q), k.shape[1], -1, q.shape[2]), np.float64(k)
        scores, slots = np.einsum("qhgd,khd->khgq", q, k) / problem.d**0.5, np.arange(len(k))
        seen = (slots[:, None] <= slots[len(k) - len(q) :]) if problem.causal else np.bool_([[1]])
        weights = np.exp(scores) * seen[:, None, None]
        found[table[slots // size], :, slots % size] = reduce(weights / weights.sum(0), axis=(2, 3))
    return found


@pytest.mark.parametrize(
    ("reduce", "options"),
    [
        ("sum", {}),
        ("max", {"causal": False, "pool_dtype": "float8_e4m3fn", "page_size": 64}),
        ("max", {"d": 128, "dtype": "float16", "page_size": 128}),
        ("sum", {"d": 256, "causal": False}),
        ("sum", {"d": 512, "pool_dtype": "float8_e4m3fn"}),
    ],
    ids=str,
)
def test_each_key_gets_its_share_of_every_query(backend, small, reduce, options):
    """A whole prompt, a later chunk, a decode, and sequences without queries or keys."""
    long = 1 if small else 23
    problem = Problem(
        [70 * long, 150 * long, 5, 40, 0], [70 * long, 75, 1, 0, 3], (4, 2), **options
    )
    q = np.concatenate([*problem.q, np.full_like(problem.q[0][:5], np.nan)])
    starts, (k, _, *where) = np.cumsum([0, *problem.q_lens]), problem.paged
    found = pallas_kernels.received_attention(
        q, k, *where, starts, reduce=reduce, causal=problem.causal, backend=backend
    )
    np.testing.assert_allclose(found, expected(problem, getattr(np, reduce)), rtol=2e-3, atol=1e-6)


def test_a_given_lse_is_used_and_bad_arguments_are_named():
    problem = Problem([9], [9])
    (k, v, *where), q = problem.paged, problem.q[0]
    where.append(np.array([0, 9]))
    _, lse = pallas_kernels.paged_prefill(q, k, v, *where, return_lse=True)
    halves = pallas_kernels.received_attention(q, k, *where, lse=lse + np.log(2))
    np.testing.assert_allclose(2 * halves, expected(problem, np.sum), rtol=1e-4)
    with pytest.raises(ValueError, match="reduce must be 'sum' or 'max'"):
        pallas_kernels.received_attention(q, k, *where, reduce="mean")
    with pytest.raises(ValueError, match="lse"):
        pallas_kernels.received_attention(q, k, *where, lse=lse[:3])
