"""What every backend must compute."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels
from pallas_kernels.attention import mosaic
from pallas_kernels.attention.mosaic import splits
from pallas_kernels.attention.mosaic.widen import with_widened_pages
from pallas_kernels.attention.operands import AttentionConfig, PagedKV
from tests.kernels.conftest import MOSAIC
from tests.kernels.problems import Problem, tree_mask
from tests.models import exhaustive, slow

HEADS = [(9, 3), (8, 1), *map(exhaustive, [(24, 8), (28, 4), (32, 32)])]
VARIANTS = [
    ("bfloat16", 128, 64),
    ("bfloat16", 64, 128),
    ("float16", 128, 16),
    exhaustive("float16", 64, 32),
    slow("bfloat16", 64, 48),
    slow("bfloat16", 128, 256),
]


@pytest.mark.parametrize(("dtype", "d", "page_size"), VARIANTS)
@pytest.mark.interpreted(2)
def test_decode_types_and_pages(any_backend, dtype, d, page_size):
    problem = Problem([1, 127, 129, 192, 330], [1] * 5, d=d, page_size=page_size, dtype=dtype)
    problem.check(problem.decode(any_backend))


@pytest.mark.parametrize(("dtype", "d", "page_size"), VARIANTS)
def test_prefill_types_and_pages(any_backend, dtype, d, page_size):
    problem = Problem([1, 127, 430], [1, 127, 150], d=d, page_size=page_size, dtype=dtype)
    problem.check(problem.prefill(any_backend))


@pytest.mark.parametrize(
    ("dtype", "pool_dtype", "d", "page_size"),
    [
        ("bfloat16", "float8_e4m3fn", 128, 64),
        ("float16", "float8_e4m3fn", 64, 16),
        ("bfloat16", "float8_e5m2", 128, 256),
    ],
)
def test_fp8_pools(any_backend, dtype, pool_dtype, d, page_size):
    options = {"d": d, "page_size": page_size, "dtype": dtype, "pool_dtype": pool_dtype}
    problem = Problem([0, 17, 430], [1] * 3, **options)
    problem.check(problem.decode(any_backend))
    problem = Problem([17, 430], [17, 150], **options)
    problem.check(problem.prefill(any_backend, after=9))


@pytest.mark.parametrize(
    ("longest", "options"),
    [
        (430, {}),
        (4500, {}),
        (430, {"layout": "NHD", "window_left": 70, "return_lse": True, "dtype": "float16"}),
    ],
    ids=["widened first", "too long to widen first", "widened first, with options"],
)
def test_fp8_pools_under_many_queries(backend, longest, options):
    """The padding counts as queries. A sequence without queries needs no room."""
    options = {"page_size": 64, "pool_dtype": "float8_e4m3fn", **options}
    heads = (2, 2) if "layout" in options else (1, 1)
    problem = Problem([17, 5000, longest, 64], [17, 0, 100, 3], heads, **options)
    problem.check(problem.prefill(backend, before=5, after=2000))


def test_unpaged_fp8_keys_under_many_queries(backend):
    problem = Problem([17, 200], [17, 100], (1, 1), pool_dtype="float8_e4m3fn")
    problem.check(problem.ragged(backend, after=2000))


@pytest.mark.parametrize(
    ("queries", "lens", "widens"),
    [(2048, [4032, 64, 9999], True), (2048, [4033, 64, 0], False), (2047, [9, 9, 0], False)],
)
def test_pages_are_widened_first_if_those_of_sequences_with_queries_fit(queries, lens, widens):
    pool = jnp.zeros((2, 1, 64, 8), "float8_e4m3fn")
    keys = PagedKV(pool, pool, jnp.zeros((3, 256), int), jnp.array(lens))
    q, starts = jnp.zeros((queries, 1, 8), "bfloat16"), jnp.array([0, 5, 9, 9])
    found = with_widened_pages(lambda keys: keys.k.dtype == jnp.float16, q, keys, starts)
    assert found == widens


@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_head_counts(any_backend, small, heads):
    # The interpreter takes a fraction of a second for each head of each sequence.
    lens = [129] if small else [1, 127, 129, 192]
    problem = Problem(lens, [1] * len(lens), heads, page_size=64)
    problem.check(problem.decode(any_backend))
    problem = Problem(lens, [20] if small else lens, heads, page_size=64)
    problem.check(problem.prefill(any_backend))


@pytest.mark.parametrize(("heads", "q_len"), [((6, 2), 5), ((8, 1), 9)], ids=str)
def test_decode_of_several_queries(any_backend, heads, q_len):
    problem = Problem([3, q_len, 130], [q_len] * 3, heads, page_size=32)
    problem.check(problem.decode(any_backend))


@pytest.mark.parametrize(
    ("heads", "q_len", "window_left", "pool_dtype"),
    [((8, 2), 11, -1, None), ((3, 1), 40, 2, None), ((2, 1), 5, 70, "float8_e4m3fn")],
    ids=str,
)
@pytest.mark.interpreted(2)
def test_decode_of_trees(any_backend, heads, q_len, window_left, pool_dtype):
    rng, lens = np.random.default_rng(0), [q_len, 66, 300]
    mask = tree_mask(rng, len(lens), q_len)
    options = {"window_left": window_left, "pool_dtype": pool_dtype, "mask": mask}
    problem = Problem(lens, [q_len] * len(lens), heads, page_size=32, **options)
    problem.check(problem.decode(any_backend))


def test_decode_splits_one_long_sequence(any_backend):
    problem = Problem([700], [1], page_size=64, scale=0.3)
    problem.check(problem.decode(any_backend))


@pytest.mark.parametrize("backend", MOSAIC, indirect=True)
def test_a_batch_beyond_the_grids_limit_is_halved(backend, monkeypatch):
    monkeypatch.setattr(splits, "MOST_SEQUENCES", 1)
    problem = Problem([70, 9], [3, 3], mask=tree_mask(np.random.default_rng(0), 2, 3))
    problem.check(problem.decode(backend))


def test_empty_sequence_and_empty_splits(any_backend):
    problem = Problem([0, 1, 300], [1] * 3, page_size=64)
    if any_backend in ("xla", "triton"):
        out = problem.decode(any_backend)
    else:
        args = (
            np.stack(problem.q),
            PagedKV(*problem.paged),
            None,
            AttentionConfig(problem.q[0].dtype, (0.125, 1)),
        )
        out = mosaic.paged_decode(*args, splits=8, interpret=any_backend == "interpret")[0][:, 0]
    assert (np.asarray(out[0]) == 0).all()
    problem.check(out)


def test_nan_in_the_pool_changes_no_bit(any_backend):
    hostile, zeroed = (Problem([17], [17], fill=fill) for fill in (np.nan, 0))
    np.testing.assert_array_equal(hostile.prefill(any_backend), zeroed.prefill(any_backend))
    out = hostile.decode(any_backend)
    np.testing.assert_array_equal(out, zeroed.decode(any_backend))
    hostile.check(out)


def test_prefill_padding_and_empty_sequences(any_backend):
    problem = Problem([40, 9, 0, 2, 200], [3, 0, 0, 5, 70], page_size=64, scale=0.3)
    problem.check(problem.prefill(any_backend, before=5, after=139))


@pytest.mark.interpreted(0)
def test_chunks_equal_one_pass(any_backend):
    problem = Problem([100], [100])
    chunks = [
        pallas_kernels.paged_prefill(
            problem.q[0][start:stop],
            *problem.paged[:3],
            np.array([stop]),
            np.array([0, stop - start]),
            backend=any_backend,
        )
        for start, stop in ((0, 64), (64, 100))
    ]
    problem.check(np.concatenate(chunks))
    np.testing.assert_array_equal(np.concatenate(chunks), problem.prefill(any_backend))


def test_window_of_four_sees_slots_six_to_nine(any_backend):
    """With equal scores and one-hot values, the output lists the slots that were seen."""
    keys = jnp.zeros((1, 1, 16, 64), jnp.bfloat16)
    values = jnp.eye(16, 64, dtype=jnp.bfloat16)[None, None]
    paged = (keys, values, np.array([[0]]), np.array([10]))
    q = jnp.ones((10, 1, 64), jnp.bfloat16)
    options = {"window_left": 3, "backend": any_backend}
    prefilled = pallas_kernels.paged_prefill(q, *paged, np.array([0, 10]), **options)[9, 0]
    decoded = pallas_kernels.paged_decode(q[None, :1], *paged, **options)[0, 0, 0]
    for out in (prefilled, decoded):
        assert out.tolist() == [0.25 if 6 <= slot <= 9 else 0 for slot in range(64)]


@pytest.mark.parametrize("window_left", [37, 0, 400])
def test_window_reads_no_page_that_it_has_passed(any_backend, window_left):
    options = {"page_size": 32, "window_left": window_left}
    problem = Problem([5, 700], [2, 2], **options)
    problem.check(problem.decode(any_backend))
    problem = Problem([5, 700], [5, 140], **options)
    problem.check(problem.prefill(any_backend))


def test_scores_far_from_zero(any_backend):
    problem = Problem([200], [2], page_size=64, scale=50.0)
    problem.check(problem.decode(any_backend))
    problem.check(problem.prefill(any_backend))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.interpreted(0)
def test_random_batches(any_backend, small, seed):
    rng = np.random.default_rng(seed)
    count, longest = (3, 300) if small else (12, 1500)
    kv_lens = rng.integers(0, longest, count).tolist()
    q_lens = [int(rng.integers(0, min(n, 400) + 1)) for n in kv_lens]
    options = {"heads": (2, 1) if small else (16, 4), "d": 128, "seed": seed}
    problem = Problem(kv_lens, q_lens, page_size=64, **options)
    problem.check(problem.prefill(any_backend, after=int(rng.integers(20))))
    problem = Problem(kv_lens, [1] * count, page_size=64, **options)
    problem.check(problem.decode(any_backend))


@pytest.mark.parametrize("page_size", [1, 5, 16, 384])
def test_xla_takes_float32_and_any_size(page_size):
    options = {"heads": (6, 2), "d": 20, "page_size": page_size, "dtype": "float32"}
    problem = Problem([0, 7, 400], [0, 7, 130], **options)
    problem.check(problem.prefill("xla", after=3))
    problem = Problem([0, 7, 400], [2, 2, 2], **options)
    problem.check(problem.decode("xla"))


@pytest.mark.parametrize("name", ["xla", pytest.param("mosaic", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("op", ["paged_decode", "paged_prefill"])
def test_temporaries_do_not_follow_the_pool(name, op):
    dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16

    def temporaries(pages):
        pool = jax.ShapeDtypeStruct((pages, 2, 16, 64), dtype)
        table = np.zeros((2, 64), np.int32)
        if op == "paged_decode":
            args = (jnp.zeros((2, 1, 4, 64), dtype), pool, pool, table, table[:, 0])
        else:
            args = (jnp.zeros((32, 4, 64), dtype), pool, pool, table, table[:, 0], table[0, :3])
        run = jax.jit(lambda *args: getattr(pallas_kernels, op)(*args, backend=name))
        return run.lower(*args).compile().memory_analysis().temp_size_in_bytes

    assert temporaries(1024) == temporaries(16 * 1024) < 1024 * 2 * 16 * 64


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["xla", "mosaic", "triton"])
def test_last_pages_of_a_pool_above_two_billion_elements(name):
    problem = Problem([100], [3], (16, 8), d=128, page_size=128)
    expected = problem.decode(name), problem.prefill(name)
    offset = 2**31 // (8 * 128 * 128) + 5
    padding = ((offset, 0), (0, 0), (0, 0), (0, 0))
    problem.k_pages, problem.v_pages = (jnp.pad(pool, padding) for pool in problem.paged[:2])
    problem.table[0, 0] += offset
    np.testing.assert_array_equal(problem.decode(name), expected[0])
    np.testing.assert_array_equal(problem.prefill(name), expected[1])
    problem.check(expected[0])
