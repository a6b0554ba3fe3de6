"""A whole model's loss and gradients against the oracle's."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatchcase
from typing import NamedTuple

import numpy as np

from oracle.rounding import Rounding, exact, rounded_products
from oracle.rwkv.model import forward_and_backward
from oracle.spec.arrays import Array, Grads, Weights
from oracle.spec.batch import Batch, loss_weights
from oracle.spec.config import RwkvConfig
from parity import bounds
from parity.metric import Check, compare_all, compare_direction, largest, to_bfloat16


class Problem(NamedTuple):
    """One step's inputs. `selections` are the GPU's own, which the replay has checked."""

    config: RwkvConfig
    weights: Weights
    batches: Sequence[Batch]
    l2wrap: bool
    selections: Sequence[Array]
    zeros: Sequence[str]  # patterns of the parameters whose gradient is zero by structure


def check_values(problem: Problem, loss: float, logits: Array, grads: Grads) -> list[Check]:
    """For `strict`. `logits` are the first micro-batch's."""
    expected = _oracle(problem, exact)
    got = {"loss": np.array(loss), "logits": logits} | grads
    return compare_all(got, expected, bounds.GATE, _zero_scales(problem, expected))


def check_gradients(problem: Problem, grads: Grads) -> list[Check]:
    return compare_all(grads, _gradients(problem, exact), bounds.GATE)


def check_directions(problem: Problem, grads: Grads) -> list[Check]:
    """For `fast`: each gradient may turn only so much further than rounding alone turns any."""

    def worst_distance(draw: int) -> float:
        stretch = 1 + draw / 7  # moves the grid of bfloat16 values, and so redraws every error
        rounded = _gradients(problem, lambda x: to_bfloat16(x * stretch) / stretch)
        return max(c.error for c in compare_all(rounded, expected, 1, scales, compare_direction))

    expected = _gradients(problem, exact)
    scales = _zero_scales(problem, expected)
    with ThreadPoolExecutor() as pool:
        bound = bounds.cosine_bound(max(pool.map(worst_distance, range(bounds.COSINE_DRAWS))))
    return compare_all(grads, expected, bound, scales, compare_direction)


def _gradients(problem: Problem, rounding: Rounding) -> Grads:
    return {n: x for n, x in _oracle(problem, rounding).items() if n not in ("loss", "logits")}


def _oracle(problem: Problem, rounding: Rounding) -> dict[str, Array]:
    weights = {name: x.astype(np.float64) for name, x in problem.weights.items()}
    shares = loss_weights(problem.batches, problem.l2wrap)
    per_batch, outcomes = len(problem.selections) // len(problem.batches), []
    for index, batch in enumerate(problem.batches):
        selections = dict(enumerate(problem.selections[index * per_batch :][:per_batch]))
        with rounded_products(rounding):
            outcomes.append(
                forward_and_backward(batch, weights, problem.config, shares, selections)
            )
    grads = {name: np.add.reduce([x.grads[name] for x in outcomes]) for name in outcomes[0].grads}
    return {"loss": np.array(sum(x.loss for x in outcomes)), "logits": outcomes[0].logits} | grads


def _zero_scales(problem: Problem, expected: Grads) -> dict[str, float]:
    """A declared zero is measured against the largest gradient of its layer."""
    scales = {}
    for name, grad in expected.items():
        if any(fnmatchcase(name, pattern) for pattern in problem.zeros) and not grad.any():
            layer = name.removesuffix(".weight").rpartition(".")[0] + "."
            scales[name] = max(largest(x) for n, x in expected.items() if n.startswith(layer))
    return scales
