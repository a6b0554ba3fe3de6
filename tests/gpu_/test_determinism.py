"""Every sum has a fixed order, so a step can be repeated bit for bit."""

from dataclasses import replace

import numpy as np
import pytest

from gradgate.gpu.engine import KernelEngine
from gradgate.gpu.graph.program import Program
from gradgate.gpu.graph.programs import run_once
from gradgate.gpu.ops.embedding import PIECE, embedding_backward
from gradgate.gpu.tensor import FLOAT32, INT32
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.optimizers import AdamW
from gradgate.parity.gate.cases import LLAMA, PRECISIONS, SMALL
from gradgate.parity.gate.cases.model import same_step
from gradgate.parity.samples import random_weights, spread

MODELS = {"rwkvx": SMALL, "llama": replace(LLAMA, layers=1)}


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("model", MODELS)
def test_two_engines_take_the_same_steps(runtime, rng, model, precision):
    config = MODELS[model]
    weights, T = random_weights(rng, config), 2048 if runtime.name == "cuda" else 20
    ids, targets = rng.zipf(1.5, (2, 2, T)) % config.vocab_size
    batch = Batch.of(config.vocab_size, ids, targets)

    def trained():
        engine = KernelEngine(runtime, config, weights, precision)
        reports = [engine.step([batch], AdamW(1e-2)) for _ in range(2)]
        assert all(report.applied for report in reports)
        return reports, {name: x.tobytes() for name, x in engine.weights().items()}

    assert trained() == trained()


def test_a_tokens_rows_are_added_first_to_last(runtime, rng):
    """Too few rows for a piece, and of such different sizes that another order rounds otherwise."""
    rows, V, C = 1100, 4, 64
    dy = spread(rng, (rows, C)) * 2 ** spread(rng, (rows, C), 4)
    ids, chosen = rng.integers(1, V, size=rows), np.sort(rng.permutation(rows)[: PIECE - 1])
    ids[chosen] = 0
    p, dtable = Program(runtime, "strict"), runtime.zeros((V, C), FLOAT32)
    embedding_backward(p, runtime.tensor(dy, FLOAT32), runtime.tensor(ids, INT32), dtable, False)
    run_once(p)
    forwards, backwards = (np.cumsum(dy[order], axis=0)[-1] for order in (chosen, chosen[::-1]))
    assert not np.array_equal(forwards, backwards)
    assert np.array_equal(runtime.download(dtable)[0], forwards)


def test_a_graph_that_differs_in_one_last_bit_fails():
    checked = {"x": np.array([1e30, 1e-30], np.float32), "zeros": np.zeros(2, np.float32)}
    nudged = {name: np.array([x[0], np.nextafter(x[1], 1)]) for name, x in checked.items()}
    assert [(c.passed, c.share) for c in same_step(checked, checked)] == [(True, 0)] * 2
    assert [c.passed for c in same_step(nudged, checked)] == [False] * 2
