"""Training steps on the `cpu` back end. A test takes RWKV-X, unless it is for `each_model`."""

import math
from dataclasses import replace

import numpy as np
import pytest

from gradgate.oracle.engine import OracleEngine
from gradgate.oracle.ops.cross_entropy import cross_entropy_forward
from gradgate.oracle.optimizers.clipping import global_norm
from gradgate.oracle.spec.batch import IGNORED, Batch
from gradgate.oracle.spec.engine import StepReport
from gradgate.oracle.spec.lora import Lora
from gradgate.oracle.spec.optimizers import AdamW
from tests.oracle_.samples import (
    CONFIG,
    QWEN3,
    error,
    packed,
    random_batch,
    random_weights,
    worst_error,
)

ADAMW = AdamW(lr=1e-2, weight_decay=0.1)
# After this step from zero moments, m is the raw gradient and the weights are as they were.
OBSERVE = AdamW(lr=0, beta1=0, max_grad_norm=math.inf)
QLORA = replace(QWEN3, lora=Lora(rank=3, alpha=2), quantize="nf4-double")

each_model = pytest.mark.parametrize(
    "config", [CONFIG, QWEN3, QLORA], ids=["rwkvx", "qwen3", "qlora"]
)


@pytest.fixture
def config():
    return CONFIG


@pytest.fixture
def weights(rng, config):
    return random_weights(rng, config)


@pytest.fixture
def engine(config, weights):
    return OracleEngine(config, weights, "strict")


@pytest.fixture
def batch(rng):
    """Two rows, with 1 and 9 targets."""
    batch = random_batch(rng, packed([9], [9]))
    batch.targets[0, :-1] = IGNORED
    return batch


def rows(batch):
    pairs = zip(batch.input_ids, batch.targets, strict=True)
    return [Batch.of(CONFIG.vocab_size, [ids], [targets]) for ids, targets in pairs]


def snapshot(engine):
    state = engine.optimizer_state()
    tensors = [
        *engine.weights().values(),
        *state.moments["m"].values(),
        *state.moments["v"].values(),
    ]
    return state.updates, hash(b"".join(tensor.tobytes() for tensor in tensors))


def gradients(engine, batches, l2wrap=False):
    assert engine.step(batches, OBSERVE, l2wrap).applied
    return engine.optimizer_state().moments["m"]


@each_model
def test_micro_batches_share_one_divisor(engine, batch):
    loss, grads = engine.loss_and_grads(batch)
    total = cross_entropy_forward(engine.logits(batch), batch.targets).sum()
    report = engine.step(rows(batch), OBSERVE)
    assert [loss, engine.loss(batch), report.loss] == pytest.approx([total / 10] * 3, rel=1e-14)
    assert report.grad_norm == pytest.approx(global_norm(grads.values()), rel=1e-12)
    assert worst_error(engine.optimizer_state().moments["m"], grads) < 1e-12


@each_model
def test_a_micro_batch_without_targets_adds_nothing(engine, batch):
    masked = Batch.of(CONFIG.vocab_size, batch.input_ids)
    assert engine.step([batch, masked], OBSERVE) == engine.step([batch], OBSERVE)
    assert worst_error(gradients(engine, [masked, batch]), gradients(engine, [batch])) == 0


def test_splitting_a_batch_leaves_the_l2wrap_penalty_unchanged(engine, batch):
    def penalty(batches):
        plain, wrapped = (gradients(engine, batches, l2wrap) for l2wrap in (False, True))
        return {name: wrapped[name] - plain[name] for name in plain}

    # The penalty is 1e-4 of the gradients that it is the difference of.
    assert worst_error(penalty(rows(batch)), penalty([batch])) < 1e-12 / 1e-4


def test_the_first_step_clips_and_follows_the_optimiser_groups(engine, weights, batch):
    _, grads = engine.loss_and_grads(batch)
    norm = engine.step([batch], ADAMW).grad_norm
    assert norm > ADAMW.max_grad_norm
    assert global_norm(engine.optimizer_state().moments["m"].values()) == pytest.approx(
        1 - ADAMW.beta1
    )
    # Adam's first update is the rate times the gradient's sign.
    for suffix, rate, decay in [("w0", 2e-2, 0), ("w1", 1e-2, 0), ("key.weight", 1e-2, 1e-3)]:
        name = f"rwkv.blocks.1.att.{suffix}"
        expected = weights[name] * (1 - decay) - rate * np.sign(grads[name])
        assert error(engine.weights()[name], expected) < 1e-9


@each_model
@pytest.mark.parametrize("l2wrap", [False, True])
def test_a_step_without_targets_changes_nothing(engine, batch, l2wrap):
    engine.step([batch], ADAMW)
    before, masked = snapshot(engine), Batch.of(CONFIG.vocab_size, batch.input_ids)
    report = engine.step([masked], ADAMW, l2wrap)
    assert (report.loss, report.applied) == (0, False)
    assert engine.loss(masked) == 0
    assert snapshot(engine) == before


@pytest.mark.parametrize("l2wrap", [False, True])
def test_a_step_without_batches_is_one_without_targets(engine, l2wrap):
    assert engine.step([], ADAMW, l2wrap) == StepReport(0, 0, applied=False)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "value", "finite_loss"),
    [
        ("rwkv.blocks.0.att.key.weight", np.nan, False),
        ("moba.0.att.key.weight", np.inf, False),
        ("rwkv.head.weight", 1e200, True),
    ],
)
def test_a_non_finite_step_changes_nothing(engine, batch, name, value, finite_loss):
    engine.step([batch], ADAMW)
    weights = engine.weights()
    weights[name][0, 0] = value
    engine.restore(weights, engine.optimizer_state())
    before = snapshot(engine)
    report = engine.step([batch], ADAMW)
    assert not report.applied
    assert (math.isfinite(report.loss), math.isfinite(report.grad_norm)) == (finite_loss, False)
    assert snapshot(engine) == before


@each_model
def test_a_restored_engine_continues_identically(engine, config, weights, batch):
    engine.step([batch], ADAMW)
    resumed = OracleEngine(config, weights, "strict")
    resumed.restore(engine.weights(), engine.optimizer_state())
    assert resumed.step([batch], ADAMW) == engine.step([batch], ADAMW)
    assert snapshot(resumed) == snapshot(engine)


def test_the_engine_shares_no_memory_with_its_caller(engine, weights):
    before, state = snapshot(engine), engine.optimizer_state()
    for tensors in (weights, engine.weights(), state.moments["m"], state.moments["v"]):
        tensors["rwkv.head.weight"] += 1
    assert snapshot(engine) == before


def test_fast_computes_the_same_in_float32(engine, weights, batch):
    fast = OracleEngine(CONFIG, weights, "fast")
    assert fast.logits(batch).dtype == np.float32
    assert worst_error(fast.loss_and_grads(batch)[1], engine.loss_and_grads(batch)[1]) < 1e-4


def test_training_memorises_a_batch(weights, batch):
    engine = OracleEngine(CONFIG, weights, "fast")
    losses = [engine.step([batch], AdamW(lr=2e-3), l2wrap=True).loss for _ in range(20)]
    assert losses[0] > 3
    assert losses[-1] < 0.1
