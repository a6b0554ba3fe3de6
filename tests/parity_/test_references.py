"""Where the references stand, and that the restated ops, the selection check and sampling hold."""

import re
from dataclasses import replace
from importlib import import_module

import numpy as np
import pytest

from gradgate.gpu.sources import KERNELS
from gradgate.oracle.ops import attention, delta_rule, moba, wkv
from gradgate.parity.compare import sampling
from gradgate.parity.compare.metric import compare
from gradgate.parity.ops import REFERENCES, by_name
from gradgate.parity.ops.attention import split_qkv
from gradgate.parity.ops.attention_rounded import BlockwiseAttention
from gradgate.parity.ops.delta_rule_rounded import ChunkedDeltaRule
from gradgate.parity.ops.moba import moba_select
from gradgate.parity.ops.wkv_rounded import ChunkedWkv
from gradgate.parity.samples import document_positions
from gradgate.parity.spec.reference import TOKEN_REFERENCES
from gradgate.parity.spec.rounding import exact


def assert_equal(got, expected):
    for a, b in zip(got, expected, strict=True):
        assert compare("x", a, b, 1e-11).passed


@pytest.mark.parametrize("op", REFERENCES)
def test_an_ops_launcher_kernel_and_reference_stand_in_files_of_one_name(op):
    file = REFERENCES[op].function.__module__.rpartition(".")[2]
    assert (
        getattr(import_module(f"gradgate.gpu.ops.{file}"), op).__module__
        == f"gradgate.gpu.ops.{file}"
    )
    assert (KERNELS / f"{file}.cu").exists() or op == "matmul"  # which is cuBLASLt's


@pytest.mark.parametrize(
    "file", sorted((KERNELS.parent / "ops").glob("[a-z]*.py")), ids=lambda f: f.stem
)
def test_every_op_has_a_reference_and_a_subject(file):
    launchers = re.findall(r"^@op\ndef (\w+)", file.read_text(), re.MULTILINE)
    assert set(launchers) <= REFERENCES.keys()
    assert not launchers or import_module(f"gradgate.parity.ops.{file.stem}").SUBJECTS


def test_a_name_cannot_be_used_twice():
    with pytest.raises(ValueError, match="'nf4'"):
        by_name([("nf4", object()), ("nf4", object())])


@pytest.mark.parametrize("T", [15, 16, 17, 70])
def test_chunked_wkv_is_the_token_loop(rng, T):
    positions = document_positions(3, T, [[t for t in (3, 5, 16, 47) if t < T], [T - 1]])
    r, k, v, a, b, dy = rng.normal(0, 0.2, (6, 3, T, 2, 64))
    w = rng.uniform(-4, -0.5, r.shape)
    state, dfinal = rng.normal(size=(2, 3, 2, 64, 64))
    y, states = wkv.wkv_forward(r, w, k, v, a, b, state, positions)
    chunked = ChunkedWkv(r, w, k, v, a, b, positions, exact)
    assert_equal(chunked.forward(state), (y, states[-1]))
    expected = wkv.wkv_backward(dy, dfinal, states, r, w, k, v, a, b, positions)
    assert_equal(chunked.backward(dy, dfinal), expected)


@pytest.mark.parametrize("T", [15, 64, 65, 150])
def test_the_chunked_delta_rule_is_the_token_loop(rng, T):
    positions = document_positions(3, T, [[], [t for t in (3, 5, 64, 111) if t < T], [T - 1]])
    positions[0] += 7  # so that it continues from the state
    (q, k), (v, dy) = (rng.normal(0, 0.2, (2, 3, T, heads, 16)) for heads in (2, 6))
    beta, g = rng.random((3, T, 6)), -np.exp(rng.uniform(-7, 0, (3, T, 6)))
    g[:, 9, 0] = -100
    state, dfinal = rng.normal(size=(2, 3, 6, 16, 16))
    state[1:] = 0
    inputs = *(attention.share_heads_forward(x, 3) for x in (q, k)), v, beta, g
    y, states = delta_rule.delta_rule_forward(*inputs, state, positions)
    chunked = ChunkedDeltaRule(q, k, beta, g, positions, exact)
    assert_equal(chunked.forward(v, state), (y, states[-1]))
    dq, dk, *others, dstate = delta_rule.delta_rule_backward(dy, dfinal, states, *inputs, positions)
    dstate[1:] = 0
    shared = (attention.share_heads_backward(d, 3) for d in (dq, dk))
    assert_equal(chunked.backward(dy, dfinal), [*shared, *others, dstate])


@pytest.mark.parametrize(("top_k", "window"), [(0, 0), (2, 0), (0, 2), (0, 20), (0, 65), (0, 151)])
def test_blockwise_attention_is_the_masked_softmax(rng, top_k, window):
    positions = document_positions(2, 150, [[9, 100]])
    q, k, v, dy = rng.normal(size=(4, 2, 150, 2, 64))
    selected, visible = None, attention.causal_mask(positions, window)
    if top_k:
        selected = moba.select_blocks(moba.block_scores(q, k, positions, 7), top_k)
        visible = moba.moba_mask(selected, positions, 7)
    y, p = attention.attention_forward(q, k, v, visible)
    blockwise = BlockwiseAttention(q, k, v, positions, selected, 7, exact, window)
    assert_equal([blockwise.forward()], [y])
    assert_equal(blockwise.backward(dy, y), attention.attention_backward(dy, p, q, k, v))


@pytest.mark.parametrize(
    ("token", "choice", "passes"),
    [
        (4, [0, 1], True),
        (4, [2, 0], True),  # a tie, in another order
        (4, [0, 3], False),  # a worse block
        (4, [1, 2], False),
        (4, [0, 0], False),
        (4, [0, -1], False),
        (4, [0, 4], False),  # its own block
        (4, [0, 99], False),
        (4, [0, -2], False),
        (1, [0, 1], False),  # there is only one earlier block
        (1, [0, 0], False),
        (1, [-1, -1], False),
    ],
)
def test_a_selection_must_be_a_top_k(token, choice, passes):
    qkv = np.ones((5, 3, 64))
    qkv[:, 1] *= np.array([3, 2, 2, 1, 9])[:, None]  # each token is a block with this score
    selected = np.array([[-1, -1], [0, -1], [0, 1], [0, 1], [0, 1]])
    selected[token] = choice
    written = {"out": selected.reshape(1, 5, 1, 2)}
    versus = moba_select(qkv.reshape(5, -1), np.arange(5)[None], 1, written)["out"]
    assert compare("x", versus.got, versus.expected, versus.bound).passed == passes


@pytest.mark.parametrize(("N", "group"), [(64, 1), (16, 3)])
def test_samples_include_the_last_row_and_head_and_agree_between_tensors(N, group):
    B, T, G = 5, 3, 7
    geometry = sampling.HeadLayout(B, N, group)

    def sampled(array, labels):
        return array[np.ix_(*sampling.Sample(geometry, "SBH").indices(array.shape, labels))]

    row, _, head, _ = np.indices((B, T, G, N))
    k = 100 * row + head
    q = k.repeat(group, axis=2)
    picked = sampled(k[:, 0, :, 0], ["B", "H"])
    assert picked[-1, -1] == 406
    wanted = np.broadcast_to(picked.repeat(T, axis=0)[..., None], (2 * T, 2, N))
    qkv = sampled(np.concatenate([q, k + 10, k + 20], axis=2).reshape(B * T, -1), ["BT", "3HN"])
    got_q, got_k, got_v = geometry.heads_of(qkv)
    assert np.array_equal([got_k, got_v], [wanted + 10, wanted + 20])
    assert np.array_equal(got_q, wanted.repeat(group, axis=1))
    assert np.array_equal(sampled(q.reshape(B * T, -1), ["BT", "HN"]).ravel(), got_q.ravel())


@pytest.mark.parametrize(
    ("label", "length"),
    [
        ("S", 999),
        ("SS", 998),
        ("B", 5),
        ("BT", 1500),
        ("Bt", 1500),
        ("H1", 21),
        ("HN", 336),
        ("3HN", 560),
    ],
)
def test_any_index_can_be_brought_into_a_sample(label, length):
    plain = sampling.Sample(sampling.HeadLayout(5, 16, 3), "SBHt")
    for index in range(0, length, 7):
        notable = {choice: [i] for choice, i in plain.choices_for(label, length, index).items()}
        (kept,) = replace(plain, notable=notable).indices((length,), [label])
        assert index in kept
        assert kept.size < length


@pytest.mark.parametrize(("group", "top_k", "window"), [(1, 0, 0), (3, 0, 0), (1, 2, 0), (2, 0, 7)])
def test_attention_on_some_tokens_equals_the_oracle_on_those(rng, group, top_k, window):
    (B, T, G, N), chunk, tokens = (2, 45, 2, 16), 4, np.array([0, 7, 20, 21, 44])
    positions = document_positions(B, T, [(20, 22)])
    qkv, dy = rng.normal(size=(B * T, (group + 2) * G * N)), rng.normal(size=(B * T, group * G * N))
    scores = moba.block_scores(*split_qkv(qkv, positions, N, group)[:2], positions, chunk)
    x = {"qkv": qkv, "positions": positions, "chunk": chunk, "N": N, "group": group}
    x |= {"selected": moba.select_blocks(scores, top_k) if top_k else None, "window": window}
    forward, backward = (TOKEN_REFERENCES[f"attention_{n}ward"].function for n in ("for", "back"))
    stored = forward(**x, picked=np.arange(T), dtype=float)
    got = forward(**x, picked=tokens, dtype=float)["y"]
    dgot = backward(dy, **stored, **x, picked=tokens, dtype=float)["out"]
    y = REFERENCES["attention_forward"].function(**x)["y"]
    dqkv = REFERENCES["attention_backward"].function(dy, **x)["out"]
    rows = (T * np.arange(B)[:, None] + tokens).ravel()
    assert_equal([got, dgot], [y[rows], dqkv[rows]])
