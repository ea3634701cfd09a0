"""Decode of batches that mix long and short sequences, which the Mosaic kernels cut into splits."""

import numpy as np
import pytest

from pallas_kernels.attention.mosaic import uneven_splits
from pallas_kernels.mosaic import launch
from tests.kernels.problems import Problem, tree_mask

cut = uneven_splits.cut


@pytest.fixture
def cuts(monkeypatch):
    """The batches that are cut, on a GPU so small that a few sequences fill it."""
    made = []
    monkeypatch.setattr(launch, "multiprocessors", lambda: 4)
    monkeypatch.setattr(uneven_splits, "cut", lambda *a, **k: made.append(a) or cut(*a, **k))
    return made


CASES = {
    "sinks": {"with_sinks": True, "return_lse": True},
    "fp8": {"pool_dtype": "float8_e4m3fn", "window_left": 4100},
    "tree": {"mask": tree_mask(np.random.default_rng(0), 4, 3)},
    "heads of 512": {"d": 512},
    "latent": {"d": 576, "value_d": 512, "heads": (16, 1), "scale": 0.07},
}


@pytest.mark.parametrize("options", CASES.values(), ids=CASES)
def test_one_long_sequence_among_short_ones(backend, cuts, options):
    problem = Problem(
        [70, 4300, 3 if "mask" in options else 0, 300], [3] * 4, page_size=64, **options
    )
    problem.check(problem.decode(backend))
    assert len(cuts) == (backend != "xla")


@pytest.mark.gpu
@pytest.mark.parametrize("pool_dtype", [None, "float8_e4m3fn"])
@pytest.mark.parametrize("q_len", [1, 20])
def test_spread_lengths(pool_dtype, q_len):
    lens = np.random.default_rng(0).permutation(np.geomspace(20, 9000, 24).astype(int)).tolist()
    problem = Problem(lens, [q_len] * 24, (32, 8), page_size=64, pool_dtype=pool_dtype)
    problem.check(problem.decode("mosaic"))
