"""RWKV-7's rows, a segment at a time."""

from dataclasses import replace

import numpy as np
import pytest

from gradgate.gpu.budget import plan_memory
from gradgate.gpu.engine import KernelEngine
from gradgate.gpu.runtimes.dry import DryRuntime
from gradgate.oracle.spec.batch import IGNORED
from gradgate.oracle.spec.engine import RunShapes
from gradgate.oracle.spec.families.rwkv import RwkvConfig
from gradgate.oracle.spec.optimizers import AdamW
from gradgate.parity.gate.cases import RWKV7
from gradgate.parity.samples import document_positions, random_batch, random_weights


@pytest.mark.parametrize("segment", [1, 32, 50])
def test_segments_give_the_loss_and_gradients_of_one_pass(runtime, rng, segment):
    T = min(64, 5 * segment)
    weights = random_weights(rng, RWKV7)
    batch = random_batch(rng, RWKV7.vocab_size, document_positions(1, T))
    batch.targets[:, :segment] = IGNORED  # so the first segment learns only through the seam
    whole, cut = (
        KernelEngine(runtime, replace(RWKV7, segment=n), weights, "strict") for n in (0, segment)
    )
    (loss, grads), (own_loss, own) = (engine.loss_and_grads(batch) for engine in (whole, cut))
    assert (own_loss, cut.loss(batch)) == pytest.approx((loss, loss), rel=1e-5)
    for name, grad in grads.items():
        assert np.abs(own[name] - grad).max() < 1e-4 * np.abs(grad).max(), name


def test_a_run_stays_within_its_plan(emulator, rng):
    config, shape = replace(RWKV7, segment=8), (2, 43)
    plan = plan_memory(emulator, config, "fast", RunShapes({shape}, {shape}))
    weights, before = random_weights(rng, config), emulator.allocated_bytes
    engine = KernelEngine(emulator, config, weights, "fast", scratch_bytes=plan.scratch)
    batch = random_batch(rng, config.vocab_size, document_positions(*shape), ignored=0.5)
    assert engine.step([batch], AdamW(1e-3)).applied
    engine.loss(batch)
    assert 0.9 * plan.total < emulator.allocated_bytes - before <= plan.total


def test_a_longer_row_costs_only_its_seams(emulator):
    config = replace(RwkvConfig.rwkv7(blocks=4, width=256), segment=1024)
    short, long = (
        plan_memory(DryRuntime(emulator), config, "fast", RunShapes({(1, count * 1024)}))
        for count in (2, 102)
    )
    assert long.total - short.total == 100 * 4 * (2 + 64) * 256 * 4
