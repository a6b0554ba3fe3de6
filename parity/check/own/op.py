"""An op whose oracle is the user's reference."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import cycle
from typing import Any

import numpy as np
from numpy.random import Generator

from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.errors import GradgateError
from gradgate.parity.check.dtypes import Dtype, is_half, shifted_grids
from gradgate.parity.check.op import PLAIN, Case, Op, Problem, Sizes, Table, UndefinedError, is_real
from gradgate.parity.check.own.differences import Forward, plan_differences
from gradgate.parity.check.own.inputs import (
    Input,
    Shape,
    awkward_sizes,
    least_sizes,
    lengths,
    model_sizes,
)
from gradgate.parity.check.own.reference import NUMPY, TORCH, Reference
from gradgate.parity.check.own.values import OUTLIERS, draw_inputs, hard_values
from gradgate.parity.compare.metric import largest
from gradgate.parity.spec.rounding import Rounding

AXES = {"B": "batch", "T": "token", "H": "head", "C": "channel"}
NEGLIGIBLE = 1e-5  # a gradient below this share of dy y / x is zero but for the oracle's noise


@dataclass(frozen=True)
class OwnOp(Op):
    """`outputs` has the names of each output's sizes, and `repeatable` each period."""

    inputs: dict[str, Input]
    reference: Reference
    outputs: dict[str, Shape] = field(default_factory=dict)
    repeatable: dict[str, int] = field(default_factory=dict)
    centred: bool = False  # whether an output ignores the mean of the first input

    @property
    def name(self) -> str:
        return self.reference.name

    @property
    def signature(self) -> str:
        return f"fn({', '.join(self.inputs)}) -> {', '.join(self.outputs)}"

    @property
    def options(self) -> dict[str, object]:
        return {"reference": f"in {self.reference.library}"}

    @property
    def least(self) -> dict[str, int]:
        return least_sizes(self.inputs)

    @property
    def table(self) -> Table:
        plain = [tuple(sizes.values()) for sizes in awkward_sizes(self.inputs)]
        hard = zip(cycle(plain[5:7] + plain[9:11]), hard_values(self.inputs, self.centred))
        return [*((sizes, PLAIN) for sizes in plain), *hard]

    @property
    def real(self) -> Sizes:
        shapes = [tuple(filter(None, shape)) for shape in self.outputs.values()]
        return [tuple(model_sizes(self.inputs, shapes, self.repeatable).values())]

    @property
    def periods(self) -> dict[str, tuple[str, int]]:
        return {size: (AXES.get(size, size), n) for size, n in self.repeatable.items()}

    def elements(self, sizes: Mapping[str, int]) -> int:
        return max(int(np.prod(lengths(x.shape, sizes), dtype=float)) for x in self.inputs.values())

    def axes(self, tensor: str) -> tuple[str, ...]:
        shapes = {name: x.shape for name, x in self.inputs.items()}
        shape = ({f"d{name}": x for name, x in shapes.items()} | shapes | self.outputs)[tensor]
        return tuple(
            AXES.get(size, size)
            if size.isidentifier() and size not in shape[:i]
            else f"axis {i} at"
            for i, size in enumerate(shape)
        )

    def draw(self, case: Case, rng: Generator, dtype: Dtype) -> Problem:
        drawn = draw_inputs(self.inputs, case, rng, dtype)
        inputs = {name: x for name, x in drawn.items() if self.inputs[name].varied}
        fixed: dict[str, Any] = {name: x for name, x in drawn.items() if name not in inputs}
        problem = Problem(inputs, {}, fixed, order=tuple(drawn)).rounded_to(dtype)
        outputs = self._forward(problem.arguments, dtype)
        upstream = {name: np.asarray(rng.standard_normal(y.shape)) for name, y in outputs.items()}
        known = {"dtype": dtype, "values": case.values}
        ranges = {name: x.within for name, x in self.inputs.items() if x.within}
        return replace(problem, upstream=upstream, by_row=False, ranges=ranges, oracle_only=known)

    def adopt_choices(self, problem: Problem, got: Mapping[str, Array], dtype: Dtype) -> Problem:
        """Plan finite differences for the gradients that were returned, if there is no autograd."""
        plans: dict[str, Any] = {name: None for name in problem.inputs if f"d{name}" in got}
        rng, upstream = np.random.default_rng(0), list(problem.upstream.values())
        for name in plans if self.reference.library == NUMPY else ():
            forward, x = self._by(name, problem.arguments), problem.inputs[name]
            axes = [self.axes(y) for y in self.outputs]
            names = [axis if axis.isidentifier() else "" for axis in self.axes(name)]
            plans[name] = plan_differences(forward, x, names, axes, rng)
            if (dx := got[f"d{name}"]).shape == x.shape:
                plans[name] = plans[name].with_worst_column(forward, x, upstream, dx, rng)
        return replace(problem, oracle_only=problem.oracle_only | {"plans": plans})

    def roundings(self, problem: Problem, dtype: Dtype) -> list[Rounding]:
        """Nobody chose the hard values for this op, so they may be too hard even for float32."""
        if is_half(dtype) or problem.oracle_only["values"] == PLAIN:
            return super().roundings(problem, dtype)
        return list(shifted_grids(np.dtype(np.float32), 2))

    def oracle(self, problem: Problem, rounding: Rounding | None = None) -> dict[str, Array]:
        """Where a kernel rounds is not known, so let each input and each result be a rounding off.

        A stable algorithm's errors amount to that, and the op amplifies both alike.
        """
        arguments, upstream = problem.arguments, list(problem.upstream.values())
        plans, dtype = problem.oracle_only["plans"], problem.oracle_only["dtype"]
        if rounding:
            arguments |= {name: rounding(x) for name, x in arguments.items() if is_real(x)}
            upstream = list(map(rounding, upstream))
        results = dict(zip(self.outputs, self.reference(arguments), strict=True))
        for name, plan in plans.items():
            if plan:
                gradient = plan.gradient(self._by(name, arguments), arguments[name], upstream)
                results[f"d{name}"] = gradient
        if plans and self.reference.library == TORCH:
            autograd = self.reference.autograd if rounding else self.reference.smooth_autograd
            grads = autograd(arguments, list(plans), upstream)
            results |= {f"d{name}": x for name, x in zip(plans, grads, strict=True)}
        if rounding:
            return {name: np.asarray(rounding(x)) for name, x in results.items()}
        _require_finite({name: np.nan_to_num(x) for name, x in results.items()}, dtype)
        if is_half(dtype) and problem.oracle_only["values"] == OUTLIERS:
            # They magnify the rounding of whatever the backward reads, so it need only be finite.
            results |= {f"d{name}": np.full(arguments[name].shape, np.nan) for name in plans}
        return results

    def other_scale(self, tensor: str, problem: Problem, exact: Mapping[str, Array]) -> float:
        if tensor in self.outputs:
            return 0 if exact[tensor].any() else 1
        natural = max(largest(dy) * largest(exact[y]) for y, dy in problem.upstream.items())
        natural = natural / max(largest(problem.inputs[tensor[1:]]), 1) or 1
        return natural if largest(exact[tensor]) < NEGLIGIBLE * natural else 0

    def _forward(self, arguments: Mapping[str, Array], dtype: Dtype) -> dict[str, Array]:
        outputs = self.reference(arguments)
        if len(outputs) != len(self.outputs):
            raise GradgateError("The reference must always return the same number of arrays.")
        return _require_finite(dict(zip(self.outputs, outputs, strict=True)), dtype)

    def _by(self, name: str, arguments: Mapping[str, Array]) -> Forward:
        return lambda x: self.reference({**arguments, name: x})


def _require_finite(results: dict[str, Array], dtype: Dtype) -> dict[str, Array]:
    for name, x in results.items():
        if not np.isfinite(x.astype(dtype)).all():
            raise UndefinedError(f"the reference's {name} is not finite in {dtype}")
    return results
