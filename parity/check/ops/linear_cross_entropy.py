"""A language model's head fused with its cross-entropy."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
from numpy.random import Generator

from gradgate.oracle.ops.linear import linear_backward, linear_forward
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.batch import IGNORED
from gradgate.parity.check.dtypes import Dtype
from gradgate.parity.check.op import PLAIN, TINY, Case, Problem, Sizes, Table, summed_in_parts
from gradgate.parity.check.ops.cross_entropy import HIGH, LOW, ONE_TARGET, SHARP, CrossEntropy
from gradgate.parity.spec.rounding import Rounding, exact


@dataclass(frozen=True)
class LinearCrossEntropy(CrossEntropy):
    signature = "fn(x, weight, targets) -> loss"
    least: ClassVar = {"T": 1, "C": 4, "V": 4}
    table: ClassVar[Table] = [
        ((1, 32, 64), PLAIN),
        ((2, 7, 5), PLAIN),
        ((5, 8, 33001), PLAIN),
        ((7, 33, 4099), PLAIN),
        ((15, 1025, 31), PLAIN),
        ((16, 64, 32), PLAIN),
        ((17, 31, 33), PLAIN),
        ((31, 128, 1024), PLAIN),
        ((32, 16, 1025), PLAIN),
        ((33, 257, 16), PLAIN),
        ((63, 65, 129), PLAIN),
        ((64, 127, 63), PLAIN),
        ((65, 48, 128), PLAIN),
        ((127, 20, 65), PLAIN),
        ((128, 63, 127), PLAIN),
        ((129, 32, 256), PLAIN),
        ((1031, 24, 48), PLAIN),
        ((18, 32, 70), ONE_TARGET),
        ((19, 48, 96), TINY),
        ((20, 64, 300), SHARP),
        ((22, 32, 200), HIGH),
        ((23, 16, 70), LOW),
    ]
    real: ClassVar[Sizes] = [(4096, 256, 32000)]

    def axes(self, tensor: str) -> tuple[str, ...]:
        rows = {"x": "token", "weight": "class"}.get(tensor.removeprefix("d"))
        return (rows, "channel") if rows else super().axes(tensor)

    def draw(self, case: Case, rng: Generator, dtype: Dtype) -> Problem:
        T, C, V = case.sizes.values()
        problem = super().draw(Case({"T": T, "V": V}, case.values), rng, dtype)
        x, weight = rng.standard_normal((T, C)), rng.standard_normal((V, C)) * 2 / C**0.5
        # In a large vocabulary one class hardly matters, so the first and last are made likely.
        for first, end in enumerate((V - 1, 0), 1):
            push = np.log(V) - x[first::3] @ weight[end]
            x[first::3] += push[:, None] * weight[end] / max(weight[end] @ weight[end], 1)
        targets = np.asarray(problem.fixed["targets"])
        if T < 3 and targets[0] != IGNORED:
            x[0] *= -np.sign(x[0] @ weight[targets[0]])  # a confident hit has nothing to measure
        if case.values == SHARP:
            x *= 8
        elif case.values in (HIGH, LOW):  # whole numbers, since 16 bits hold no finer logits there
            x, weight = x.round(), weight.round()
            x[:, -1], weight[:, -1] = 15, 8 if case.values == HIGH else -8
        by_row = case.values not in (SHARP, HIGH, LOW)
        return replace(problem, inputs={"x": x, "weight": weight}, small={}, by_row=by_row)

    def oracle(self, problem: Problem, rounding: Rounding | None = None) -> dict[str, Array]:
        """The logits and their gradient may be stored, and dweight after each chunk of tokens.

        A chunk's logits need be no smaller than x, so there are at most V / C chunks.
        """
        (x, weight), stored = problem.inputs.values(), rounding or exact
        loss, dlogits = self._loss(stored(linear_forward(x, weight)), problem, rounding)
        dx, dweight = linear_backward(stored(dlogits), x, weight)
        if rounding:
            copies = problem.copies.get("targets", 1)
            chunks = min(-(-len(weight) // x.shape[1]), int(np.sum(np.ones(len(x)) * copies)))
            dx, dweight = rounding(dx), summed_in_parts(dweight, chunks + 1, rounding)
        return {"loss": loss, "dx": dx, "dweight": dweight}

    def elements(self, sizes: Mapping[str, int]) -> int:
        T, C, V = (sizes[size] for size in "TCV")
        return max(T * C, T * V, V * C)
