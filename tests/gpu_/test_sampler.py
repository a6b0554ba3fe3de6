"""The sampler finds and fetches the same entries as NumPy does in a download."""

import numpy as np
import pytest

from gradgate.gpu import sampler
from gradgate.gpu.sampler import Sampler
from gradgate.gpu.tensor import BFLOAT16, FLOAT32, FLOAT64, INT32, UINT8


@pytest.fixture(params=[0, sampler.SMALL_BYTES], ids=["kernels", "downloads"])
def own(request, runtime, monkeypatch):
    monkeypatch.setattr(sampler, "SMALL_BYTES", request.param)
    monkeypatch.setattr(sampler, "LEAST_STAGED_BYTES", 0)
    monkeypatch.setattr(sampler, "MOST_INDICES", 7)
    return Sampler(runtime)


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32, FLOAT64, INT32, UINT8])
@pytest.mark.parametrize("shape", [(35,), (9, 35), (3, 5, 4, 11)])
def test_a_view_is_gathered_in_pieces(own, rng, dtype, shape):
    array = rng.integers(200, size=(2, *shape)).astype(dtype)
    indices = [np.sort(rng.permutation(n)[: n * 2 // 3]) for n in shape]
    got = own.take(own.runtime.tensor(array, dtype)[1], indices)
    assert got.dtype == dtype
    assert np.array_equal(got, array[1][np.ix_(*indices)])


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32])
@pytest.mark.parametrize(("high", "low"), [(0, 5002), (5002, 2048), (31, 32)])
def test_the_extremes_are_found_and_nan_is_both(own, rng, dtype, high, low):
    array = rng.uniform(4, 5, size=(2, 5003))
    array[0], array[1, [high, low]] = 99, (6, 3)
    assert own.extremes(own.runtime.tensor(array, dtype)[1]) == [(6, high), (-3, low)]
    array[1, 777] = np.nan
    assert own.extremes(own.runtime.tensor(array, dtype)[1]) == [(np.inf, 777)] * 2


def test_an_entry_past_two_to_the_31_is_reached(runtime, monkeypatch):
    monkeypatch.setattr(sampler, "LEAST_STAGED_BYTES", 0)
    rows = 2**15 + 2 if runtime.name == "cuda" else 4
    x = runtime.zeros((rows, 2**16), BFLOAT16)
    runtime.upload(x[rows - 1][:2], [3, -2])
    last, own = (rows - 1) * 2**16, Sampler(runtime)
    assert own.extremes(x) == [(3, last), (2, last + 1)]
    assert own.take(x, [np.array([rows - 1]), np.arange(3)]).tolist() == [[3, -2, 0]]
