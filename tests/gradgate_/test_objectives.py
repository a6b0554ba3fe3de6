"""Log-probabilities, a weight for each token, and the objectives that are made of those."""

import numpy as np
import pytest

import gradgate
from gradgate import GradgateError
from gradgate.backends import RunRequirements
from gradgate.distributed.coordinator import Coordinator
from gradgate.distributed.ranks import Ranks
from gradgate.objectives.base import Objective
from gradgate.objectives.cross_entropy import CrossEntropy
from gradgate.oracle.spec.batch import IGNORED, Batch
from gradgate.oracle.spec.engine import RunShapes
from gradgate.oracle.spec.optimizers import AdamW
from tests.gradgate_.models import QWEN3, random_weights
from tests.oracle_.samples import error, worst_error

IDS = np.array([[5, 9, 7, 3, 1], [8, 8, 2, 6, 4]])
TARGETS = np.array([[9, IGNORED, 3, 1, 0], [IGNORED, 2, 6, 4, IGNORED]])
WEIGHTS = np.array([[2, np.nan, -1.5, 0, 1], [7, 0.25, -1, 0, 3]])  # ignored ones do not count
TRAINED = TARGETS != IGNORED


@pytest.fixture(params=["cpu", "emulated"])
def model(request, qwen3):
    return gradgate.load(qwen3, backend=request.param, precision="strict")


def test_logprobs_are_the_log_softmax_at_the_targets(model):
    logits = model.logits(IDS).astype(float)
    log_softmax = logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))
    expected = np.take_along_axis(log_softmax, TARGETS.clip(0)[..., None], -1)[..., 0] * TRAINED
    logprobs = model.logprobs(IDS, TARGETS)
    assert error(logprobs, expected) < 1e-6
    assert not logprobs[~TRAINED].any()
    assert not model.logprobs(IDS, np.full_like(IDS, IGNORED)).any()


def test_weights_of_any_sign_multiply_each_targets_loss_and_gradient(model):
    result = model.loss_and_grads(IDS, TARGETS, weights=WEIGHTS)
    terms = -model.logprobs(IDS, TARGETS)[TRAINED] * WEIGHTS[TRAINED]
    assert result.loss == pytest.approx(terms.sum() / TRAINED.sum(), rel=1e-5)

    expected = dict.fromkeys(result.grads, 0)
    for place in map(tuple, np.argwhere(TRAINED)):
        alone = np.full_like(TARGETS, IGNORED)
        alone[place] = TARGETS[place]
        for name, grad in model.loss_and_grads(IDS, alone).grads.items():
            expected[name] += WEIGHTS[place] * grad / TRAINED.sum()
    assert worst_error(result.grads, expected) < 1e-5


def test_weights_of_zero_give_no_loss_and_no_gradient(model):
    result = model.loss_and_grads(IDS, TARGETS, weights=np.zeros(IDS.shape, bool))
    assert (result.loss, any(grad.any() for grad in result.grads.values())) == (0, False)


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        (WEIGHTS[:1], r"weights has shape \(1, 5\)"),
        (WEIGHTS[::-1], r"weights\[1, 1\] is nan, not a finite"),
        (np.full(IDS.shape, 1e39), "not a finite float32"),
        ([["a"] * 5] * 2, "weights must hold numbers"),
    ],
)
def test_bad_weights_are_named(qwen3, weights, cause):
    with pytest.raises(GradgateError, match=cause):
        gradgate.load(qwen3, backend="cpu").loss_and_grads(IDS, TARGETS, weights=weights)


class TwoPasses(CrossEntropy):
    step = Objective.step


class Margin(Objective):
    """The first micro-batch should be likelier than the second, as in learning from preferences."""

    def loss_and_grads(self, logprobs, batches):
        margin = logprobs[0].sum() - logprobs[1].sum()
        slope = -1 / (1 + np.exp(margin))
        return float(np.logaddexp(0, -margin)), [
            np.full(x.shape, s * slope) for x, s in zip(batches, (1, -1), strict=True)
        ]


BATCHES = [Batch.of(QWEN3.vocab_size, IDS[[row]], TARGETS[[row]]) for row in range(2)]
STILL = AdamW(lr=0, beta1=0, max_grad_norm=1e9)  # so that its first moment is the gradient


def loaded(backend, weights):
    model = Coordinator(Ranks())
    model.open(backend, "strict", tunes=False)
    model.load(RunRequirements(QWEN3, RunShapes({(1, 5)}, {(1, 5)}), 2), lambda: weights, print)
    return model


def taken(objective, backend):
    model = loaded(backend, random_weights(QWEN3))
    report = objective.step(model, BATCHES, STILL, tuple)
    return report, dict(model.trained_state()[1].moments["m"])


@pytest.mark.parametrize("backend", ["cpu", "emulated"])
def test_cross_entropy_in_two_passes_is_its_fused_pass(backend):
    (fused, expected), (report, grads) = (taken(x(), backend) for x in (CrossEntropy, TwoPasses))
    assert report.applied
    assert (report.loss, report.grad_norm) == pytest.approx((fused.loss, fused.grad_norm), rel=1e-5)
    assert worst_error(grads, expected) < 1e-5


@pytest.mark.parametrize("backend", ["cpu", "emulated"])
def test_another_objectives_step_has_the_slope_of_its_loss(rng, backend):
    weights = {name: x.astype(float) for name, x in random_weights(QWEN3).items()}
    direction = {name: rng.normal(size=x.shape) for name, x in weights.items()}

    def loss(distance):
        moved = {name: x + distance * direction[name] for name, x in weights.items()}
        return Margin().loss_and_grads(loaded("cpu", moved).logprobs(BATCHES), BATCHES)[0]

    report, grads = taken(Margin(), backend)
    assert report.loss == pytest.approx(loss(0), rel=1e-4)
    slope = sum((grads[name] * direction[name]).sum() for name in weights)
    assert slope == pytest.approx((loss(1e-6) - loss(-1e-6)) / 2e-6, rel=1e-3)


def test_cross_entropy_keeps_a_batchs_own_weights_in_both_ways():
    batches = [Batch.of(QWEN3.vocab_size, IDS, TARGETS, weights=WEIGHTS)]
    fused, apart = (
        kind().step(loaded("cpu", random_weights(QWEN3)), batches, STILL, tuple)
        for kind in (CrossEntropy, TwoPasses)
    )
    assert (apart.loss, apart.grad_norm) == pytest.approx((fused.loss, fused.grad_norm))


@pytest.mark.parametrize("backend", ["cpu", "emulated"])
def test_a_step_whose_loss_is_not_finite_is_skipped_although_its_gradient_is(backend):
    class Infinite(Margin):
        def loss_and_grads(self, logprobs, batches):
            return np.inf, super().loss_and_grads(logprobs, batches)[1]

    assert not taken(Infinite(), backend)[0].applied


def test_a_failure_to_read_ahead_leaves_the_step_whole():
    def upcoming():
        raise MemoryError

    assert (
        CrossEntropy().step(loaded("cpu", random_weights(QWEN3)), BATCHES, STILL, upcoming).applied
    )
