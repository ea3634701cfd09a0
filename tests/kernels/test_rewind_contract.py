"""What every backend must do in a rewind."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_kernels

ints = functools.partial(np.array, dtype=np.int32)


def numbered(pages, page_size):
    """Every value of a row is its page times 100, plus its row."""
    rows = 100 * np.arange(pages)[:, None, None, None] + np.arange(page_size)[:, None]
    return np.broadcast_to(rows, (pages, 2, page_size, 16)).astype(np.float32)


def test_one_long_page(backend):
    pool = numbered(1, 128)
    args = ints([[0]]), ints([10]), ints([0, 3]), ints([1, 2, 4]), 5
    k, v, lens = pallas_kernels.rewind(pool, -pool, *args, backend=backend)
    assert k[0, 1, :10, 3].tolist() == [0, 1, 2, 3, 4, 6, 7, 9, 8, 9]
    assert (v == -k).all() and lens.tolist() == [8]


def test_narrow_integers():
    pool = np.arange(100 * 16, dtype=np.float32).reshape(100, 1, 16, 1)
    args = [np.array(x, np.uint8) for x in ([[99]], [5], [0, 1], [2])]
    k, _, lens = pallas_kernels.rewind(pool, pool, *args, 3, backend="xla")
    assert k[99, 0, :3, 0].tolist() == [1584, 1585, 1588] and lens.tolist() == [3]


def test_across_pages(backend):
    pool, table = numbered(8, 4), ints([[7, 2, 5], [0, 1, -1]])
    args = table, ints([9, 6]), ints([0, 2, 2]), ints([1, 3]), ints([4, 3])
    k, _, lens = pallas_kernels.rewind(pool, pool, *args, backend=backend)
    expected = pool.copy()
    expected[2, :, 1], expected[2, :, 2] = 202, 500
    assert (k == expected).all() and lens.tolist() == [7, 3]


@pytest.mark.parametrize(
    ("dtype", "layers", "heads", "d", "page_size", "common"),
    [
        ("bfloat16", 9, 2, 64, 16, True),
        ("float8_e4m3fn", 1, 8, 128, 3, False),
        ("uint8", 1, 3, 64, 128, True),
        ("float32", 1, 32, 256, 5, False),
        ("bfloat16", 1, 2, 512, 16, False),
    ],
)
@pytest.mark.interpreted(2)
def test_random_bytes_and_unsorted_indices(backend, dtype, layers, heads, d, page_size, common):
    rng, dtype = np.random.default_rng(0), jnp.dtype(dtype)
    batch, width = 2 if backend == "interpret" else 20, -(-30 // page_size)
    table = ints(rng.permutation(batch * width).reshape(batch, width))
    shape = (2, layers, table.size, heads, page_size, d * dtype.itemsize)
    before = rng.integers(256, size=shape, dtype=np.uint8)
    lens, drafts = (
        rng.integers(9, 31, batch),
        np.full(batch, 9) - (0 if common else np.arange(batch) % 9),
    )
    accepted = [rng.permutation(n)[: rng.integers(n // 2, n + 1)] for n in drafts]
    expected = before.copy()
    for row, indices in enumerate(accepted):
        for place, index in enumerate(indices):
            (p, r), (q, s) = (
                divmod(lens[row] - drafts[row] + i, page_size) for i in (place, index)
            )
            expected[:, :, table[row, p], :, r] = before[:, :, table[row, q], :, s]

    counts = [len(indices) for indices in accepted]
    k, v, new_lens = pallas_kernels.rewind(
        *map(list, before.view(dtype)),
        *map(ints, (table, lens, np.cumsum([0, *counts]), np.concatenate(accepted))),
        9 if common else ints(drafts),
        backend=backend,
    )
    assert (np.array([k, v]).view(np.uint8) == expected).all() and (expected != before).any()
    assert new_lens.tolist() == (lens - drafts + counts).tolist()


def test_values_out_of_range_touch_no_other_slot(backend):
    pool, table = numbered(4, 4), ints([[1, 0], [2, 99], [3, -1]])
    offsets, indices = ints([0, 5, 6, 2**30]), ints([-1, 2**31 - 1, 0, 1, 1, 2, 1])
    args = table, ints([4, 5, 2]), offsets, indices, ints([3, 3, 7])
    k, _, lens = pallas_kernels.rewind(pool, pool, *args, backend=backend)
    expected = pool.copy()
    expected[1, :, 3], expected[3, :, 0] = 101, 301
    assert (k == expected).all() and lens.tolist() == [4, 3, 1]


def test_nothing_accepted(backend):
    pool = numbered(1, 8)
    args = ints([[0]]), ints([6]), ints([0, 0]), ints([]), 4
    k, _, lens = pallas_kernels.rewind(pool, pool, *args, backend=backend)
    assert (k == pool).all() and lens.tolist() == [2]


@pytest.mark.parametrize("name", ["xla", pytest.param("mosaic", marks=pytest.mark.gpu)])
def test_donated_pools_change_in_place(name):
    dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
    pools = [jax.ShapeDtypeStruct((4096, 2, 16, 64), dtype)] * 10
    args = ints([[0, 1]]), ints([20]), ints([0, 2]), ints([1, 3])
    run = jax.jit(
        lambda *args: pallas_kernels.rewind(*args, 4, backend=name), donate_argnums=(0, 1)
    )
    memory = run.lower(pools, pools, *args).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2**20 and memory.alias_size_in_bytes >= 20 * 2**24


GOOD = {
    "k_pages": numbered(2, 4),
    "v_pages": numbered(2, 4),
    "page_table": ints([[0, 1]]),
    "kv_lens": ints([6]),
    "accepted_offsets": ints([0, 1]),
    "accepted_indices": ints([1]),
    "num_drafts": 2,
}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"v_pages": numbered(3, 4)}, "all pools are alike"),
        ({"v_pages": numbered(2, 4).astype(np.float16)}, "one type"),
        ({"k_pages": [numbered(2, 4)] * 2}, "have 2 and 1"),
        ({"accepted_offsets": ints([1])}, "one more entry"),
        ({"accepted_indices": np.ones(1)}, "must hold integers"),
        ({"accepted_indices": ints([[1]])}, r"must be \[accepted\]"),
        ({"num_drafts": ints([2, 2])}, "one per sequence"),
        ({"num_drafts": -1}, "at least 0"),
        ({"num_drafts": 2.0}, "Python int"),
        (
            {"accepted_indices": ints([0] * 9999), "num_drafts": ints([2]), "backend": "interpret"},
            "might accept",
        ),
    ],
)
def test_refusals(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pallas_kernels.rewind(**GOOD | changes)
