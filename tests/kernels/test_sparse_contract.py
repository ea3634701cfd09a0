"""What every backend must compute in sparse decode."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels
from tests import rocketkv
from tests.kernels import oracle
from tests.kernels.problems import TOLERANCE, Problem
from tests.models import exhaustive


def paged_summaries(rng, counts, kv_heads, rows, d, dtype, draw):
    """Returns each sequence's rows [kv_heads, count, 2d], a pool of NaN around them, its table."""
    width = max(counts) // rows + 2
    pool = np.full((len(counts) * width, kv_heads, rows, 2 * d), np.nan, jnp.dtype(dtype))
    table = rng.choice([-1, 2**30], (len(counts), width)).astype(np.int32)
    free, sequences = iter(rng.permutation(len(pool))), []
    for row, count in enumerate(counts):
        sequences.append(draw((kv_heads, count, 2 * d)).astype(pool.dtype))
        for start in range(0, count, rows):
            page = table[row, start // rows] = next(free)
            part = sequences[-1][:, start : start + rows]
            pool[page, :, : part.shape[1]] = part
    return [rows.astype(np.float64) for rows in sequences], pool, table


@pytest.mark.parametrize(
    ("dtype", "stored", "heads", "d", "rows", "topr"),
    [
        ("bfloat16", "bfloat16", (8, 2), 128, 16, None),
        ("bfloat16", "float8_e4m3fn", (4, 1), 128, 16, 128),
        ("float16", "float16", (9, 3), 64, 4, 16),
        ("bfloat16", "bfloat16", (2, 1), 256, 16, 128),
        ("bfloat16", "bfloat16", (64, 1), 256, 16, None),
        ("bfloat16", "bfloat16", (2, 2), 96, 16, 32),
        ("float16", "bfloat16", (1, 1), 64, 96, 1),
        ("bfloat16", "float8_e5m2", (70, 1), 64, 2, 500),
    ],
)
def test_scores(backend, dtype, stored, heads, d, rows, topr):
    rng, counts = np.random.default_rng(0), [0, 1, 64, 330]
    sequences, pool, table = paged_summaries(
        rng, counts, heads[1], rows, d, stored, rng.standard_normal
    )
    # Eighths are exact in every type, and make the channels' sizes tie.
    q = (rng.integers(-12, 13, (len(counts), heads[0], d)) / 8).astype(jnp.dtype(dtype))
    q[2, 0] = 0
    found = pallas_kernels.score_summaries(
        q, pool, table, np.array(counts), topr=topr, backend=backend
    )
    expected = np.zeros((len(counts), heads[1], table.shape[1] * rows))
    for b, h in np.ndindex(expected.shape[:2]):
        group = q[b].astype(np.float64).reshape(heads[1], -1, d)[h]
        expected[b, h, : counts[b]] = rocketkv.summary_scores(group, sequences[b][h], topr)
    np.testing.assert_allclose(found, expected, rtol=1e-4)


def test_equal_summaries_tie_and_the_lower_index_wins(backend):
    rng = np.random.default_rng(0)

    def few_kinds(shape):
        return rng.integers(-2, 3, (7, shape[2]))[rng.integers(7, size=shape[:2])]

    (rows,), pool, table = paged_summaries(rng, [200], 1, 16, 64, "float8_e4m3fn", few_kinds)
    q, counts = rng.integers(-2, 3, (1, 4, 64)).astype(jnp.bfloat16), np.array([200])
    scores = pallas_kernels.score_summaries(q, pool, table, counts, backend=backend)
    expected = rocketkv.summary_scores(q[0].astype(np.float64), rows[0], None)
    assert len(set(expected)) == 7
    found = pallas_kernels.top_k(scores, counts, 40, backend=backend)
    assert found[0, 0].tolist() == rocketkv.best(expected, 40)


SCORES = {
    "distinct": lambda rng, shape: rng.standard_normal(shape),
    "ties": lambda rng, shape: rng.integers(-3, 4, shape),
    "equal": lambda rng, shape: np.ones(shape),
    "neighbours": lambda rng, shape: 1 + rng.integers(400, size=shape) * 2.0**-23,
    "extremes": lambda rng, shape: rng.choice(
        [np.nan, -np.inf, -0.0, 0.0, 1e-37, 3e38, np.inf], shape, p=[0.4, 0.4, *[0.04] * 5]
    ),
}


@pytest.mark.parametrize(("kind", "k"), [*((kind, 63) for kind in SCORES), ("ties", 150)])
@pytest.mark.interpreted(5)
def test_top_k(backend, kind, k):
    counts = [0, 5, 63, 64, 200, 2048, 2049, 9000]
    shape = (len(counts), 1 if backend == "interpret" else 8, max(counts) + 3)
    scores = SCORES[kind](np.random.default_rng(0), shape).astype(np.float32)
    for row, count in enumerate(counts):
        scores[row, :, count:] = np.inf
    found = pallas_kernels.top_k(scores, np.array(counts), k, backend=backend)
    for b, h in np.ndindex(shape[:2]):
        row = scores[b, h, : counts[b]]
        expected = rocketkv.best(np.where(np.isnan(row), -np.inf, row), k)
        assert found[b, h].tolist() == expected + [-1] * (k - len(expected))


def test_top_k_picks_the_scores_that_a_gradient_reaches(backend):
    def best_two(scores):
        best = pallas_kernels.top_k(scores, np.array([4]), 2, backend=backend)
        return jnp.take_along_axis(scores, best, axis=2).sum()

    assert jax.grad(best_two)(np.float32([[[1, 4, 2, 3]]])).tolist() == [[[0, 1, 0, 1]]]


def test_top_k_of_none_and_of_more_than_there_are(backend):
    scores, counts = np.array([[[1, 3, 2]]], np.float16), np.array([7])
    assert pallas_kernels.top_k(scores, counts, 0, backend=backend).shape == (1, 1, 0)
    assert pallas_kernels.top_k(scores, counts, 5, backend=backend).tolist() == [
        [[0, 1, 2, -1, -1]]
    ]


@pytest.mark.parametrize(
    ("dtype", "stored", "heads", "d", "page_size", "size", "k"),
    [
        ("bfloat16", "float8_e4m3fn", (4, 1), 128, 64, 4, 20),
        ("bfloat16", None, (8, 2), 128, 64, 4, 63),
        ("float16", None, (3, 1), 64, 16, 8, 9),
        ("bfloat16", None, (2, 1), 256, 64, 4, 20),
        ("float16", None, (2, 2), 64, 48, 12, 0),
    ],
)
def test_attention_reads_only_the_selected_slots(
    any_backend, small, dtype, stored, heads, d, page_size, size, k
):
    lens = [0, 1, 330] if small else [0, 1, 2, 48, 49, 330, 2047]
    problem = Problem(lens, [1] * len(lens), heads, d, page_size, dtype, stored)
    rng, q = np.random.default_rng(0), np.concatenate(problem.q)
    selected = np.full((len(lens), heads[1], k), -1, np.int32)
    expected = np.zeros((len(lens), heads[1], heads[0] // heads[1], d))
    for b, h in np.ndindex(selected.shape[:2]):
        if not lens[b]:
            continue
        own = (lens[b] - 1) // size
        chosen = rng.permutation(own)[:k]
        selected[b, h] = [*chosen, own, -1, *[0] * k][:k]
        seen = rocketkv.slots(chosen, lens[b], size)
        for slot in set(range(lens[b])) - set(seen):
            where = problem.table[b, slot // page_size], h, slot % page_size
            problem.k_pages[where] = problem.v_pages[where] = np.nan
        arrays = (
            q[b].reshape(heads[1], -1, d)[h],
            problem.keys[b][seen, h],
            problem.values[b][seen, h],
        )
        expected[b, h] = rocketkv.attention(*(x.astype(np.float64) for x in arrays))
    out = pallas_kernels.sparse_decode(
        q, *problem.paged, selected, summary_size=size, backend=any_backend
    )
    assert (out.shape, out.dtype) == (q.shape, q.dtype)
    tolerance = TOLERANCE[dtype]
    np.testing.assert_allclose(
        np.asarray(out, np.float64), expected.reshape(q.shape), atol=tolerance, rtol=tolerance
    )


@pytest.mark.parametrize("size", [16, exhaustive(4)])
def test_a_score_mod_sees_the_true_heads_and_slots(backend, size):
    problem = Problem([0, 7, 200], [1] * 3, (4, 2), 64, 32, "bfloat16", "bfloat16")
    q, slopes = np.concatenate(problem.q), jnp.array([0.02, -0.01, 0.05, 0.0])
    selected = np.full((3, 2, 6), -1, np.int32)
    selected[2] = [[9, 0, 3, 11, 5, 1], [2, 10, 7, 4, -1, -1]]

    def score_mod(score, head, query, key):
        return jnp.where((query - key) % 5 == 4, -jnp.inf, score + slopes[head] * key)

    found = pallas_kernels.sparse_decode(
        q, *problem.paged, selected, summary_size=size, score_mod=score_mod, backend=backend
    )
    expected = np.zeros(q.shape)
    for b, head in itertools.product((1, 2), range(4)):
        chosen, length = selected[b, head // 2], len(problem.keys[b])
        seen = np.array(rocketkv.slots(chosen[chosen >= 0], length, size))
        k, v = (x[b][seen, head // 2].astype(np.float64) for x in (problem.keys, problem.values))
        weights = np.exp(k @ q[b, head].astype(np.float64) / 8 + float(slopes[head]) * seen)
        weights *= (length - 1 - seen) % 5 != 4
        expected[b, head] = weights @ v / weights.sum()
    np.testing.assert_allclose(np.asarray(found, "f8"), expected, atol=TOLERANCE["bfloat16"])


def test_with_everything_selected_sinks_act_as_in_dense_attention():
    rng = np.random.default_rng(0)
    q, (k, v) = rng.normal(size=(1, 4, 8)), rng.normal(size=(2, 1, 2, 12, 8)).astype(np.float32)
    sinks, selected = np.float32([-1, 0, 2, 5]), np.tile(np.arange(2), (1, 2, 1))
    where = np.zeros((1, 1), int), np.array([11]), selected
    found = pallas_kernels.sparse_decode(
        q.astype(np.float32), k, v, *where, summary_size=4, sinks=sinks, backend="xla"
    )
    expected, _ = oracle.attention(q, *(x[0, :, :11].swapaxes(0, 1) for x in (k, v)), sinks=sinks)
    np.testing.assert_allclose(found, expected, atol=1e-5)
