"""An upload takes its values when it is queued, however long the stream takes to get to it."""

import numpy as np
import pytest

from gradgate.gpu.tensor import INT32, UINT8


@pytest.mark.parametrize("size", [5, 1 << 16, 3 << 20])
def test_the_source_may_change_while_the_stream_is_busy(runtime, size):
    """A GPU reads pinned memory late, as one that shares the host's memory may read any."""
    values, is_gpu = np.empty(size, INT32), runtime.name == "cuda"
    if is_gpu:
        values = pytest.importorskip("cupyx").empty_pinned(size, INT32)
    tensors = [runtime.zeros((size,), INT32) for _ in range(3)]
    ballast = runtime.zeros((1 << (30 if is_gpu else 4),), UINT8)
    for _ in range(200):
        runtime.clear(ballast)
    for number, tensor in enumerate(tensors):
        values[:] = number
        runtime.upload(tensor, values)
    values[:] = -1
    assert [set(np.unique(runtime.download(x))) for x in tensors] == [{0}, {1}, {2}]
