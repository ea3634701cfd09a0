"""NVFP4, against a statement of it in NumPy."""

import numpy as np
import pytest

import pallas_kernels
from tests.kernels import oracle


def test_ties_go_to_the_even_code():
    row = np.float32([12, 5, 0.5, 1.5, 2.5, 3.5, 7, 10, -12, -5, 0, 1, 2, 3, 4, 8])
    codes, scales = pallas_kernels.quantize_nvfp4(row[None, None])
    assert scales.tolist() == [[2]] and codes[0, 0, 0] == 7 + 16 * 4
    decoded = [12, 4, 0, 2, 2, 4, 8, 8, 12, 4, 0, 1, 2, 3, 4, 8]
    assert (oracle.E2M1[oracle.unpacked(codes)[0, 0] & 7] * 2).tolist() == decoded


@pytest.mark.parametrize("global_scale", [1, 0.25, 64])
def test_random_rows_from_tiny_to_huge(global_scale):
    rng = np.random.default_rng(0)
    x = np.float32(rng.standard_normal((9, 4, 24)) * np.geomspace(1e-5, 1e5, 9)[:, None, None])
    codes, scales = pallas_kernels.quantize_nvfp4(x, global_scale)
    expected = oracle.nvfp4(x.reshape(9, -1), global_scale)
    np.testing.assert_array_equal(oracle.unpacked(codes).reshape(9, -1), expected[0])
    np.testing.assert_array_equal(scales, expected[1])
    assert (float(scales.min()), float(scales.max())) == (0, 448)


@pytest.mark.parametrize("start_row", [0, 100])
def test_scales_in_tiles(start_row):
    x = np.float32(np.random.default_rng(0).standard_normal((70, 3, 32)))
    plain = np.float32(pallas_kernels.quantize_nvfp4(x)[1])
    tiled = np.float32(pallas_kernels.quantize_nvfp4(x, start_row=start_row)[1])
    assert tiled.shape == (256 if start_row else 128, 8)
    expected = np.zeros(tiled.size)
    for (token, column), value in np.ndenumerate(plain):
        (down, r), (across, c) = divmod(token + start_row, 128), divmod(column, 4)
        expected[512 * (2 * down + across) + 16 * (r % 32) + 4 * (r // 32) + c] = value
    np.testing.assert_array_equal(tiled.ravel(), expected)
