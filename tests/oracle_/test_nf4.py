import ml_dtypes
import numpy as np
import pytest

from gradgate.oracle.ops.nf4 import dequantize, nest, quantize, unnest
from gradgate.oracle.spec.nf4 import BLOCK, NEST, NESTED_VALUES, NF4_VALUES

pytestmark = pytest.mark.filterwarnings("error")


def nearest(x, values):
    return np.abs(x[..., None] - values.astype(np.float64)).argmin(axis=-1)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32, np.float64])
def test_a_weight_becomes_the_nearest_value_of_its_block(rng, dtype):
    weight = rng.normal(size=(8, 40)).astype(dtype)  # blocks run across rows
    blocks = weight.astype(np.float32).reshape(-1, BLOCK)
    absmax = np.abs(blocks).max(axis=1, keepdims=True)
    decoded = dequantize(quantize(weight))
    assert (decoded.shape, decoded.dtype) == (weight.shape, np.float32)
    expected = NF4_VALUES[nearest(blocks / absmax, NF4_VALUES)] * absmax
    assert np.array_equal(decoded.ravel(), expected.ravel())


def test_the_first_weight_is_in_the_high_nibble():
    stored = quantize(3 * NF4_VALUES.reshape(2, 8))
    assert (stored.packed.tobytes().hex(), stored.scales.tolist()) == ("0123456789abcdef", [3])


def test_a_weight_at_a_midpoint_takes_the_lower_value():
    midpoints = (NF4_VALUES[:-1] + NF4_VALUES[1:]) / 2
    weight = np.concatenate([midpoints, np.nextafter(midpoints, 1), [1]])
    assert dequantize(quantize(weight)).tolist() == [*NF4_VALUES[:-1], *NF4_VALUES[1:], 1]


def test_of_65_weights_the_last_has_a_scale_to_itself(rng):
    weight = rng.normal(size=(5, 13)).astype(np.float32)
    weight[-1, -1] = -(2.0**-20)
    stored = quantize(weight)
    assert stored.scales.tolist() == [np.abs(weight).max(), 2.0**-20]
    assert (stored.packed.size, stored.packed[-1]) == (33, 0x07)
    assert dequantize(stored)[-1, -1] == weight[-1, -1]


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("zero", [slice(1, 2), slice(None)], ids=["one-block", "all"])
def test_all_zero_blocks_return_zeros(rng, zero, double):
    weight = rng.normal(size=(3, BLOCK))
    weight[zero] = 0
    decoded = dequantize(quantize(weight, double))
    assert np.isfinite(decoded).all()
    assert np.array_equal(decoded.any(axis=1), weight.any(axis=1))


def test_quantising_a_decoded_matrix_changes_nothing(rng):
    decoded = dequantize(quantize(rng.normal(size=(7, 33))))
    assert np.array_equal(dequantize(quantize(decoded)), decoded)


def test_a_nested_scale_is_the_nearest_value_of_its_group(rng):
    absmax = rng.uniform(1, 2, NEST + 3).astype(np.float32)
    nested = nest(absmax)
    assert nested.offset == pytest.approx(absmax.mean())
    centred = absmax - nested.offset
    largest = [np.abs(group).max() for group in np.split(centred, [NEST])]
    assert nested.absmax.tolist() == largest
    scaled = centred / np.repeat(largest, [NEST, 3])
    assert np.array_equal(nested.codes, nearest(scaled, NESTED_VALUES))
    assert np.abs(unnest(nested) - absmax).max() < max(largest) * np.diff(NESTED_VALUES).max()


def test_equal_scales_are_nested_exactly():
    absmax = np.full(5, 0.3, np.float32)
    assert np.array_equal(unnest(nest(absmax)), absmax)
