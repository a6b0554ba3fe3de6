"""The kernels that draw tokens, against the oracle on the same `Sampling`."""

import numpy as np
import pytest

from gradgate.gpu.graph.program import Program
from gradgate.gpu.graph.programs import run_once
from gradgate.gpu.ops.next_token import Rows, next_token, settings_of
from gradgate.gpu.tensor import FLOAT32, INT32
from gradgate.oracle.ops import next_token as oracle
from gradgate.oracle.spec.sampling import Sampling
from gradgate.parity.compare.metric import to_bfloat16
from gradgate.parity.compare.sampling import WHOLE_ROWS
from gradgate.parity.gate.replay import Replay
from gradgate.parity.ops.next_token import PENALTIES, NextTokenCase, accepted
from tests.gpu_.op_programs import failed
from tests.oracle_.test_next_token import DISTRIBUTIONS, LOGITS, assert_frequencies


def drawn(runtime, logits, how, counts=None):
    """A token for each row of logits, whose key is the row's number."""
    (R, V), p = logits.shape, Program(runtime, "fast")
    given = {"slots": np.arange(R), "key_low": np.arange(R), "left": np.ones(R)}
    rows = Rows(*(runtime.tensor(given.get(x, np.zeros(R)), INT32) for x in Rows._fields))
    ids, logprobs = runtime.zeros((R, 1), INT32), runtime.zeros((R, 1), FLOAT32)
    settings = runtime.tensor(settings_of(how, V), FLOAT32)
    counts = None if counts is None else runtime.tensor(counts, INT32)
    next_token(p, runtime.tensor(logits, p.real), V, 0, settings, rows, counts, None, ids, logprobs)
    run_once(p)
    return runtime.download(ids)[:, 0].tolist()


SETTINGS = [
    {},
    {"temperature": 0, "top_k": 5, "top_p": 0.5, "min_p": 0.5},
    *({"temperature": x, "top_p": 0.9} for x in (5e-324, 1e-30, 0.8, 1e30, 1e300)),
    *({"top_k": k, "top_p": 0.8} for k in (1, 2, 20, 1099, 1100, 10**30)),
    *({"top_p": x} for x in (0, 1e-300, 0.1, 1 - 1e-12)),
    *({"min_p": x, "temperature": 1.5} for x in (1e-300, 0.2, 1)),
    *({"known": x, "top_k": 40} for x in (1, 40, 513, 5000)),
    *({"repetition_penalty": x} for x in (1e-30, 0.5, 1.5, 1e300)),
    {"presence_penalty": 1.5, "frequency_penalty": -0.5},
]


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_any_settings_draw_the_oracles_tokens(runtime, rng, settings):
    how, logits = Sampling(**settings), to_bfloat16(rng.normal(size=(12, 1100)))
    logits[::2] = logits[::2].round()
    counts = rng.integers(8, size=logits.shape) * (rng.random(logits.shape) < 0.3)
    expected = [oracle.next_token(x, counts[r], r, 0, how) for r, x in enumerate(logits)]
    assert drawn(runtime, logits, how, counts) == expected


@pytest.mark.parametrize(("how", "kept"), DISTRIBUTIONS)
def test_frequencies_follow_the_distribution(runtime, how, kept):
    places = np.array([0, 3, 4, 130, 511, 512, 513, 599])  # in several lanes and chunks
    logits = np.full((1000, 600), -200.0)
    logits[:, places] = LOGITS
    assert_frequencies(np.searchsorted(places, drawn(runtime, logits, how)), how, kept)


@pytest.mark.parametrize(("top_p", "kept"), [(0.49, 1), (0.51, 2), (0.74, 2), (0.76, 4)])
def test_top_p_keeps_the_token_that_crosses_it_and_its_equals(runtime, top_p, kept):
    logits = np.tile(np.log([4, 2, 1, 1]), (100, 1))
    assert set(drawn(runtime, logits, Sampling(top_p=top_p))) == set(range(kept))


def test_a_sample_of_many_rows_passes_the_gate(runtime):
    case = NextTokenCase("many", B=100, T=1, V=30, samplings=(PENALTIES,))
    (p,) = case.programs(runtime, "fast")
    run_once(p, replay := Replay(sampled=WHOLE_ROWS))
    assert failed(replay.checks()) == []


@pytest.mark.parametrize("how", [Sampling(0, known=3), Sampling(top_k=1, known=3)])
@pytest.mark.parametrize(("second", "expected"), [(5 - 1e-6, 1), (5 - 1e-3, 0)])
def test_the_gate_accepts_another_token_only_in_a_near_tie(how, second, expected):
    assert accepted(1, np.array([5, second, 0]), None, 0, 0, how, moved=True) == expected


def test_the_gate_accepts_only_the_first_of_equals_without_noise():
    assert accepted(1, np.array([5.0, 5, 0]), None, 0, 0, Sampling(0, known=3), moved=True) == 0
