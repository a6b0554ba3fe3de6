"""Attention, dense and under MoBA's selection."""

from functools import partial

import numpy as np
import pytest

from gradgate.oracle.ops.attention import (
    attention_backward,
    attention_forward,
    causal_mask,
    share_heads_backward,
    share_heads_forward,
)
from gradgate.oracle.ops.moba import NO_BLOCK, block_scores, moba_mask, select_blocks
from tests.oracle_.finite_differences import check_gradients
from tests.oracle_.samples import error, normal, packed

H, N, CHUNK = 2, 5, 4


def random_qkv(rng, positions):
    shape = (*positions.shape, H, N)
    return normal(rng, q=shape, k=shape, v=shape)


def attend(q, k, v, positions, top_k):
    """-> y, p."""
    if top_k == 0:
        return attention_forward(q, k, v, causal_mask(positions))
    selected = select_blocks(block_scores(q, k, positions, CHUNK), top_k)
    return attention_forward(q, k, v, moba_mask(selected, positions, CHUNK))


@pytest.mark.parametrize("top_k", [0, 1])
def test_gradients(rng, positions, top_k):
    inputs = random_qkv(rng, positions)
    forward = partial(attend, positions=positions, top_k=top_k)
    backward = partial(attention_backward, p=forward(**inputs)[1], **inputs)
    zero = {"q", "k"} if positions.shape[1] == 1 else set()  # a softmax of one score is 1
    check_gradients(lambda **inputs: forward(**inputs)[0], backward, inputs, zero)


@pytest.mark.parametrize("group", [1, 3])
def test_gradient_of_shared_heads(rng, group):
    forward, backward = (
        partial(f, group=group) for f in (share_heads_forward, share_heads_backward)
    )
    check_gradients(forward, backward, normal(rng, k=(4, 7, H, N)))


def test_neighbouring_query_heads_share_a_head():
    k = np.array([4, 7]).reshape(1, 1, 2, 1)
    assert share_heads_forward(k, 3).ravel().tolist() == [4, 4, 4, 7, 7, 7]


def test_zero_keys_average_the_document_so_far():
    v = np.array([2.0, 4, 9, 1, 7]).reshape(1, 5, 1, 1)
    y, _ = attention_forward(v, 0 * v, v, causal_mask(packed([3, 2])))
    assert y.ravel() == pytest.approx([2, 3, 5, 1, 4])


def test_the_third_block_ignores_exactly_its_worse_predecessor(rng):
    positions = packed([12])
    q, k, v = random_qkv(rng, positions).values()
    seen = attend(q, k, v, positions, top_k=1)[1][0] > 0
    for head, t in np.ndindex(H, 12):
        expected = np.arange(12) <= t
        if t >= 8:
            worse = np.argmin([q[0, t, head] @ k[0, s : s + 4, head].mean(axis=0) for s in (0, 4)])
            expected[4 * worse : 4 * worse + 4] = False
        assert seen[head, t].tolist() == expected.tolist()


@pytest.mark.parametrize("top_k", [0, 1])
def test_future_tokens_never_change_earlier_outputs(rng, top_k):
    positions = packed([12])
    inputs = random_qkv(rng, positions)
    y, _ = attend(**inputs, positions=positions, top_k=top_k)
    for t in range(1, 12):
        changed = {name: np.hstack([x[:, :t], -9 * x[:, t:]]) for name, x in inputs.items()}
        other, _ = attend(**changed, positions=positions, top_k=top_k)
        assert np.array_equal(other[:, :t], y[:, :t])


def test_blocks_are_counted_from_each_document(rng):
    inputs = random_qkv(rng, packed([20]))
    together, _ = attend(**inputs, positions=packed([5, 15]), top_k=1)
    alone, _ = attend(*(x[:, 5:] for x in inputs.values()), packed([15]), top_k=1)
    assert error(together[:, 5:], alone) < 1e-14


@pytest.mark.parametrize("top_k", [3, 1000])
def test_selecting_every_block_is_dense_attention(rng, positions, top_k):
    run = partial(attend, **random_qkv(rng, positions), positions=positions)
    assert np.array_equal(run(top_k=top_k)[0], run(top_k=0)[0])


def test_ties_go_to_the_earlier_block_and_gaps_are_marked():
    same = np.ones((1, 4, 1, N))
    selected = select_blocks(block_scores(same, same, packed([4]), chunk=1), top_k=2)
    assert selected[0, :, 0].tolist() == [[NO_BLOCK, NO_BLOCK], [0, NO_BLOCK], [0, 1], [0, 1]]
