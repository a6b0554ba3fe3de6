"""Muon on the kernels, beyond the gate's cases."""

from dataclasses import replace

import numpy as np
import pytest

from gradgate.gpu.engine import KernelEngine
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.optimizers import Muon
from tests.gradgate_.models import LLAMA, RWKV7, random_weights


def batch_for(config, rng):
    return Batch.of(config.vocab_size, *rng.integers(config.vocab_size, size=(2, 1, 5)))


def test_a_step_that_is_not_finite_changes_nothing(runtime, rng):
    config = replace(LLAMA, layers=1, layer_types=LLAMA.layer_types[:1])
    engine = KernelEngine(runtime, config, random_weights(config), "fast", optimizer=Muon)
    batch, store = batch_for(config, rng), engine.store

    def state():
        held = store.master, store.real, *store.moments.values()
        return [runtime.download(x).tobytes() for x in held]

    assert engine.step([batch], Muon(lr=0.01)).applied
    before, allocated = state(), runtime.allocated_bytes
    assert engine.step([batch], Muon(lr=0.01)).applied
    assert (state() != before, runtime.allocated_bytes) == (True, allocated)

    before = state()
    spoilt = replace(batch, weights=np.full(batch.shape, 1e30))
    assert not engine.step([spoilt], Muon(lr=0.01)).applied
    assert not engine.step([], Muon(lr=0.01)).applied
    assert (state(), engine.updates) == (before, 2)


@pytest.mark.slow
def test_a_state_alone_leaves_muon_nothing(runtime, rng):
    config = replace(RWKV7, train_only="state")
    engine = KernelEngine(runtime, config, random_weights(config), "fast", optimizer=Muon)
    assert engine.step([batch_for(config, rng)], Muon(lr=0.01)).applied
    assert not any(call.name.startswith("muon") for call in engine.last_program.calls)
