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
