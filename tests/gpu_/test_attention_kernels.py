"""What attention's references cannot show: the tiles that a window skips, and a block's size."""

import numpy as np
import pytest

from gradgate.gpu.graph.program import Program
from gradgate.gpu.graph.programs import run_once
from gradgate.gpu.ops.attention import (
    HEAD_SIZES,
    Heads,
    Pattern,
    attention_backward,
    attention_forward,
)
from gradgate.gpu.ops.cached_attention import PAGE, Paged, cached_attention
from gradgate.gpu.ops.slots import Places
from gradgate.gpu.runtimes.architectures import LEAST_SHARED_BYTES
from gradgate.gpu.tensor import INT32
from gradgate.parity.gate.variants import can_run_hopper, forced
from gradgate.parity.samples import document_positions
from tests.gpu_.op_programs import run_poisoned


@pytest.fixture(
    params=[("strict", False, 64), ("fast", False, 64), ("fast", True, 64), ("fast", True, 256)],
    ids=lambda x: f"{'hopper' if x[1] else x[0]}-{x[2]}",
)
def kernels(request, runtime):
    """A program that takes these kernels, and their head size."""
    precision, hopper, N = request.param
    if hopper and not can_run_hopper(runtime, precision):
        pytest.skip("needs Hopper's kernels")
    with forced(runtime, hopper):
        yield Program(runtime, precision), N


def attend(p, q, k, v, dy, window, starts=()):
    """One head's y, dq, dk and dv, each (T,N)."""
    (T, N), upload = q.shape, p.runtime.tensor
    pattern = Pattern(upload(document_positions(1, T, [starts]), INT32), window=window)
    qkv = upload(np.hstack([q, k, v]), p.real)
    attended = attention_forward(p, qkv, pattern, Heads(N))
    dqkv = attention_backward(p, upload(dy, p.real), qkv, pattern, attended, Heads(N))
    run_once(p, run_poisoned)
    y, dqkv = (p.runtime.download(x).astype(float) for x in (attended.y, dqkv))
    return y, *np.hsplit(dqkv, 3)


@pytest.mark.parametrize(
    ("window", "starts", "firsts"),
    [
        (4, (), [0, 0, 0, 0, 1, 2, 3, 4, 5, 6]),
        (4, (7,), [0, 0, 0, 0, 1, 2, 3, 7, 7, 7]),
        (1, (), range(10)),
        (11, (3,), [0, 0, 0, 3, 3, 3, 3, 3, 3, 3]),
    ],
)
def test_a_query_sees_exactly_its_window(kernels, window, starts, firsts):
    """All scores are equal, and each token has a channel to itself, so y and dv show the mask."""
    p, N = kernels
    zeros, one_hot = np.zeros((10, N)), np.eye(10, N)
    y, _, _, dv = attend(p, zeros, zeros, one_hot, one_hot, window, starts)
    seen = np.array([[first <= s <= t for s in range(10)] for t, first in enumerate(firsts)])
    for weights in y[:, :10], dv[:, :10].T:
        np.testing.assert_allclose(weights, seen / seen.sum(axis=1, keepdims=True), rtol=2**-7)


def test_tiles_outside_the_window_are_skipped(kernels, rng):
    """A masked NaN would still spoil a matmul, since 0 · NaN is NaN. Tiles have up to 128 rows."""
    (p, N), T = kernels, 260
    q, k, v, dy = rng.normal(size=(4, T, N))
    k[0] = v[0] = np.nan
    y, dq, _, _ = attend(p, q, k, v, dy, window=8)
    assert np.isnan(y[:8]).all() and np.isfinite([y[256:], dq[256:]]).all()

    q, k, v, dy = rng.normal(size=(4, T, N))
    dy[256:] = np.nan
    _, _, dk, dv = attend(Program(p.runtime, p.precision), q, k, v, dy, window=8)
    assert np.isnan(dv[249:]).all() and np.isfinite([dk[:128], dv[:128]]).all()


def test_the_cache_is_read_only_within_the_window(runtime):
    p, N = Program(runtime, "strict"), 64
    cache = np.stack([np.zeros((PAGE, N)), np.eye(PAGE, N)])[None]
    cache[:, :, :6] = cache[:, :, 10:] = np.nan
    qkv, cache = (runtime.tensor(x, p.real) for x in (np.zeros((1, 3 * N)), cache))
    position, zero = (runtime.tensor([[x]], INT32) for x in (9, 0))
    y = cached_attention(p, qkv, Places(position, zero), Paged(cache, zero), Heads(N), window=4)
    run_once(p, run_poisoned)
    np.testing.assert_allclose(runtime.download(y)[0], np.eye(N)[6:10].mean(axis=0), rtol=1e-6)


@pytest.mark.parametrize("precision", ["strict", "fast"])
def test_the_portable_kernels_fit_the_smallest_gpu(emulator, precision):
    p = Program(emulator, precision)
    with forced(emulator, hopper=False):
        for N in HEAD_SIZES:
            attention_forward(p, p.empty(5, 3 * N), Pattern(p.empty(1, 5, dtype=INT32)), Heads(N))
    assert max(launch.shared_bytes for launch in p.launches) <= LEAST_SHARED_BYTES
