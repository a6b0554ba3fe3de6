import numpy as np
import pytest

from gradgate.oracle.ops.fp8 import dequantize, quantize, transpose


def test_a_block_is_scaled_to_448_and_ties_go_to_even():
    codes, scales = quantize(np.array([[896, -896, 34, 38, 2**-8, 2**-9, 0]]))
    assert scales.tolist() == [[2]]
    assert codes[0, :8].tolist() == [0x7E, 0xFE, 0x58, 0x5A, 1, 0, 0, 0]
    assert dequantize(quantize(np.array([[896, 34, 38]])))[0, :3].tolist() == [896, 32, 40]


def test_an_outlier_costs_only_its_own_block(rng):
    x = rng.uniform(0.5, 1, (3, 300))
    x[1, 200] = 1e7
    errors = np.abs(dequantize(quantize(x))[:, :300] / x - 1)
    assert errors[1, 128:256].max() == 1
    errors[1, 128:256] = 0
    assert 2**-6 < errors.max() <= 2**-4


@pytest.mark.parametrize("size", [0, 1e-37])
def test_a_block_of_almost_nothing_stays_finite(size):
    assert not dequantize(quantize(np.full((2, 5), size))).any()


def test_a_tiled_matrix_is_transposed_exactly(rng):
    x = rng.normal(size=(200, 300)) * rng.uniform(0.1, 1, (200, 1))
    turned, direct = transpose(quantize(x, tiled=True)), quantize(x.T, tiled=True)
    np.testing.assert_array_equal(turned.codes[:300], direct.codes)
    np.testing.assert_array_equal(turned.scales[:, :300], direct.scales)


def test_blocks_are_transposed_within_one_more_rounding(rng):
    x = quantize(rng.uniform(0.5, 1, (200, 128)) * rng.uniform(0.1, 1, (200, 1)))
    errors = np.abs(dequantize(transpose(x))[:, :200].T / dequantize(x) - 1)
    assert 2**-6 < errors.max() <= 2**-4
