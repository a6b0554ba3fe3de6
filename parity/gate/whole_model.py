"""Compares a whole model's loss and gradients with the oracle's."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from gradgate.oracle.model import loss_and_grads, model_logits
from gradgate.oracle.spec.arrays import Array, Grads, Weights
from gradgate.oracle.spec.batch import Batch, Totals
from gradgate.oracle.spec.config import ModelConfig, Precision
from gradgate.parity.compare import bounds
from gradgate.parity.compare.metric import (
    LEAST_SCALE,
    Check,
    compare,
    compare_all,
    compare_direction,
    largest,
)
from gradgate.parity.compare.position import Frame, Tokens
from gradgate.parity.gate.conditioning import E4M3_BITS, OPERAND_BITS, rounding_to
from gradgate.parity.gate.replay import WORKERS
from gradgate.parity.spec.fp8 import Fp8Rounding
from gradgate.parity.spec.rounding import rounded_like_kernels

# Takes the loss, the first micro-batch's logits and the gradients.
Checker = Callable[[float, Array, Grads], list[Check]]


class Problem(NamedTuple):
    """One step's inputs. `selections` are the GPU's own, which the replay has checked."""

    config: ModelConfig
    weights: Weights
    batches: Sequence[Batch]
    l2wrap: bool
    selections: Sequence[Array]
    zeros: Sequence[str]  # patterns of the parameters whose gradient is zero by structure


def check_values(problem: Problem, loss: float, logits: Array, grads: Grads) -> list[Check]:
    return value_checker(problem)(loss, logits, grads)


def value_checker(problem: Problem) -> Checker:
    """Runs the oracle once, and returns a function that holds results in `strict` to it."""
    expected_loss, expected_logits, expected = oracle_values(problem)
    results = {"loss": np.array(expected_loss), "logits": expected_logits}
    scale = _zero_scales(problem, results).get
    frame = Frame(("batch", "token", "logit"), Tokens(problem.batches[0].positions))

    def check(loss: float, logits: Array, grads: Grads) -> list[Check]:
        return [
            compare("loss", np.array(loss), results["loss"], bounds.GATE, scale("loss", 0)),
            compare("logits", logits, expected_logits, bounds.GATE, scale("logits", 0), frame),
            *compare_all(grads, expected, bounds.GATE, _zero_scales(problem, expected)),
        ]

    return check


def check_gradients(problem: Problem, grads: Grads) -> list[Check]:
    return compare_all(grads, _oracle(problem)[1], bounds.GATE)


def check_directions(problem: Problem, grads: Grads, precision: Precision = "fast") -> list[Check]:
    return direction_checker(problem, precision)(grads)


def direction_checker(
    problem: Problem, precision: Precision = "fast"
) -> Callable[[Grads], list[Check]]:
    """Returns the cosine check. Each gradient's bound is what rounding does to it."""
    expected = _oracle(problem)[1]
    scales, drawn = _zero_scales(problem, expected), list[list[float]]()

    def distances(draw: int) -> list[float]:
        with rounded_as_in(precision, draw), np.errstate(all="ignore"):
            rounded = _oracle(problem)[1]
        return [x.error for x in compare_all(rounded, expected, 1, scales, compare_direction)]

    def check(grads: Grads) -> list[Check]:
        for draws in bounds.DRAWS:
            with ThreadPoolExecutor(WORKERS) as pool:
                drawn.extend(pool.map(distances, range(len(drawn), draws)))
            limits = dict(zip(expected, bounds.cosine_bounds(np.array(drawn[:draws])), strict=True))
            checks = compare_all(grads, expected, limits, scales, compare_direction)
            if all(x.passed or not x.error < bounds.COSINE_CEILING for x in checks):
                break
        return checks

    return check


def rounded_as_in(precision: Precision, draw: int) -> AbstractContextManager[None]:
    """Within this block, the oracle rounds as the kernels do, on a grid of this `draw`."""
    coarse = rounding_to(E4M3_BITS, draw)
    fp8 = Fp8Rounding(coarse, coarse).substitutes() if precision == "fp8" else {}
    return rounded_like_kernels(rounding_to(OPERAND_BITS[precision], draw), fp8)


def oracle_values(problem: Problem) -> tuple[float, Array, Grads]:
    """The loss, the first micro-batch's logits and the gradients, rounded as the caller has set."""
    (loss, grads), (batch, selections) = _oracle(problem), micro_batches(problem)[0]
    return loss, model_logits(batch, _widened(problem.weights), problem.config, selections), grads


def micro_batches(problem: Problem) -> list[tuple[Batch, Sequence[Array]]]:
    """Each micro-batch with its MoBA selections, one for each attention layer."""
    each = len(problem.selections) // len(problem.batches)
    return [
        (batch, problem.selections[index * each :][:each])
        for index, batch in enumerate(problem.batches)
    ]


def _oracle(problem: Problem) -> tuple[float, Grads]:
    weights = _widened(problem.weights)
    shares = Totals.of(problem.batches).loss_scales(problem.l2wrap)
    outcomes = [
        loss_and_grads(batch, weights, problem.config, shares, selections)
        for batch, selections in micro_batches(problem)
    ]
    losses, grads = zip(*outcomes, strict=True)
    return sum(losses), {name: np.add.reduce([x[name] for x in grads]) for name in grads[0]}


def _widened(weights: Weights) -> Weights:
    return {name: x.astype(np.float64) for name, x in weights.items()}


def _zero_scales(problem: Problem, expected: Grads) -> dict[str, float]:
    """The scale of each declared zero: the largest gradient of its layer, or else of any.

    If all that is trained has none, a share of the logits' gradient is the only scale left.
    """
    sizes, scales = {name: largest(grad) for name, grad in expected.items()}, {}
    overall = max(sizes.values()) or LEAST_SCALE
    noise = bounds.ORACLE_NOISE * overall
    trained = sum(batch.trained for batch in problem.batches)
    if trained and overall < bounds.ORACLE_NOISE / trained:
        overall, noise = bounds.FAINTEST_RESULT / trained, bounds.ORACLE_NOISE / trained
    for name, size in sizes.items():
        if size <= noise and any(fnmatchcase(name, pattern) for pattern in problem.zeros):
            layer = name.removesuffix(".weight").rpartition(".")[0] + "."
            nearby = max((x for n, x in sizes.items() if n.startswith(layer)), default=0)
            scales[name] = nearby if nearby > noise else overall
    return scales
