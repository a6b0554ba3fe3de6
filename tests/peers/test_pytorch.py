"""The PyTorch baseline must compute what we compute, or its time means nothing."""

import itertools
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from gradgate.oracle.engine import OracleEngine
from gradgate.oracle.ops.wkv import wkv_backward, wkv_forward
from gradgate.oracle.spec.batch import IGNORED
from gradgate.oracle.spec.families import stored_config
from tests.oracle_.samples import (
    CONFIG,
    packed,
    random_batch,
    random_weights,
    wkv_inputs,
    worst_error,
)

torch = pytest.importorskip("torch")

from gradgate.parity.peers.pytorch import model, timing  # noqa: E402

torch.set_num_threads(1)  # at these sizes, threads only wait for each other

CPU = torch.device("cpu")
DENSE = replace(CONFIG, top_k=0)
SPEC = {"B": 1, "T": 70, "H": 2, "steps": 3, "recompute": False, "config": stored_config(DENSE)[1]}


def leaves(arrays, dtype):
    return {name: torch.tensor(x, dtype=dtype, requires_grad=True) for name, x in arrays.items()}


def gradients(tensors):
    return {name: x.grad.double().numpy() for name, x in tensors.items()}


def loss_and_grads(batch, weights, config, dtype, recompute=False):
    """Autocast leaves float64 alone."""
    tensors = leaves(weights, dtype)
    input_ids, targets = (torch.tensor(x).long() for x in (batch.input_ids, batch.targets))
    with torch.autocast("cpu", torch.bfloat16):
        loss = model.model_loss(input_ids, targets, tensors, config, recompute)
    loss.backward()
    return loss.item(), gradients(tensors)


@pytest.mark.parametrize("T", [2, 64, 150])
@pytest.mark.parametrize("strongest_decay", [False, True])
def test_wkv_matches_the_oracle(rng, T, strongest_decay):
    inputs, positions = wkv_inputs(rng, B=2, T=T), packed([T], [T])
    zero, dy = 0 * inputs.pop("state"), rng.normal(size=inputs["v"].shape)
    if strongest_decay:
        inputs["w"][:] = -0.5
    y, states = wkv_forward(**inputs, state=zero, positions=positions)
    *grads, _ = wkv_backward(dy, zero, states, **inputs, positions=positions)

    tensors = leaves(inputs, torch.float64)
    output = model.wkv(**tensors)
    output.backward(torch.tensor(dy))
    actual = gradients(tensors) | {"y": output.detach().numpy()}
    assert worst_error(actual, dict(zip(inputs, grads, strict=True), y=y)) < 1e-12


@pytest.mark.parametrize(("attention_blocks", "recompute"), [(0, False), (2, False), (2, True)])
def test_model_matches_the_oracle(rng, attention_blocks, recompute):
    config = replace(DENSE, attention_blocks=attention_blocks)
    weights, batch = random_weights(rng, config), random_batch(rng, packed([131], [131]))
    batch.targets[0, ::3] = IGNORED
    expected_loss, expected = OracleEngine(config, weights, "strict").loss_and_grads(batch)
    loss, grads = loss_and_grads(batch, weights, config, torch.float64, recompute)
    assert loss == pytest.approx(expected_loss, rel=1e-12)
    assert worst_error(grads, expected) < 1e-10


def test_bfloat16_gradients_point_the_same_way(rng):
    weights, batch = random_weights(rng, DENSE), random_batch(rng, packed([131]))
    expected_loss, expected = OracleEngine(DENSE, weights, "strict").loss_and_grads(batch)
    loss, grads = loss_and_grads(batch, weights, DENSE, torch.float32)
    assert loss == pytest.approx(expected_loss, rel=2**-8)
    for name, grad in grads.items():
        lengths = np.linalg.norm(grad) * np.linalg.norm(expected[name])
        assert np.vdot(grad, expected[name]) / lengths > 0.99, name


@pytest.fixture
def clock(monkeypatch):
    """Three runs take 9 s each, then 1, 5 and 2 s."""
    ticks = itertools.accumulate([0, 9, 0, 9, 0, 9, 0, 1, 0, 5, 0, 2])
    monkeypatch.setattr(
        "gradgate.parity.peers.timing.time", SimpleNamespace(perf_counter=ticks.__next__)
    )


@pytest.mark.parametrize("kind", ["wkv", "gradients", "step"])
def test_the_time_is_the_median_after_three_warm_ups(clock, kind):
    assert timing.measure(SPEC | {"kind": kind}, CPU, lambda: None) == {"ms": 2000}


@pytest.mark.parametrize(
    ("recomputing_fits", "alone"), [(True, True), (False, True), (True, False)]
)
def test_a_model_that_does_not_fit_alone_is_recomputed(monkeypatch, recomputing_fits, alone):
    def scarce_loss(input_ids, targets, weights, config, recompute):
        if not (recompute and recomputing_fits):
            raise torch.OutOfMemoryError
        return model.model_loss(input_ids, targets, weights, config, recompute)

    monkeypatch.setattr(timing, "model_loss", scarce_loss)
    answer = timing.measure(SPEC | {"kind": "step", "steps": 1, "alone": alone}, CPU, lambda: None)
    if recomputing_fits and alone:
        assert answer.pop("ms") > 0
        assert answer == {"variant": "recomputing"}
    else:
        assert answer == {"error": "It ran out of GPU memory."}
