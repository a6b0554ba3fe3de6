"""LayerNorm over the last axis, on RMSNorm's cases."""

from dataclasses import dataclass, replace
from typing import ClassVar

from numpy.random import Generator

from gradgate.oracle.ops.layer_norm import EPS, layer_norm_backward, layer_norm_forward
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.check.dtypes import Dtype
from gradgate.parity.check.op import Case, Problem
from gradgate.parity.check.ops.rms_norm import RmsNorm
from gradgate.parity.spec.rounding import Rounding


@dataclass(frozen=True)
class LayerNorm(RmsNorm):
    eps: float = EPS

    signature = "fn(x, weight, bias) -> y"
    centred: ClassVar = True

    def draw(self, case: Case, rng: Generator, dtype: Dtype) -> Problem:
        problem, bias = super().draw(case, rng, dtype), rng.standard_normal(case.sizes["C"])
        return replace(problem, inputs=problem.inputs | {"bias": bias})

    def oracle(self, problem: Problem, rounding: Rounding | None = None) -> dict[str, Array]:
        x, weight, bias = problem.inputs.values()
        grads = layer_norm_backward(problem.upstream["y"], x, weight, self.eps)
        if rounding:
            rounded = self._rounded(problem, rounding)
            return rounded | {"y": rounded["y"] + bias, "dbias": grads[-1]}
        y = layer_norm_forward(x, weight, bias, self.eps)
        return {"y": y} | dict(zip(problem.gradients, grads, strict=True))
