"""Calls a reference to learn the axes of its outputs, and the sizes that are independent."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.errors import GradgateError
from gradgate.parity.check.cases import typical_cases
from gradgate.parity.check.limits import Limits
from gradgate.parity.check.op import PLAIN, Case, is_real
from gradgate.parity.check.own.inputs import Input, Shape
from gradgate.parity.check.own.op import OwnOp
from gradgate.parity.check.own.reference import NUMPY, Reference, open_reference
from gradgate.parity.check.own.values import OFFSET, draw_inputs

PERIODS, OTHER_PERIOD = {"B": 3, "H": 3}, 31  # primes, so that an index that wraps is seen

FLOAT64 = np.dtype(np.float64)


@np.errstate(all="ignore")
def discover_op(
    fn: Callable[..., Any], inputs: dict[str, Input], limits: Limits, backward: bool
) -> OwnOp:
    """Make an op of a reference, or raise what keeps it from being one."""
    rng, op = np.random.default_rng(0), OwnOp(inputs, Reference(fn, "", NUMPY))
    cases = [case for case in op.cases(limits) if case.values == PLAIN]
    typical = typical_cases(cases)[0]
    arguments = draw_inputs(inputs, typical, rng, FLOAT64)
    reference = open_reference(fn, arguments)
    if not all(np.isfinite(y).all() for y in reference(arguments)):
        raise GradgateError(
            "The reference is not finite on random inputs; declare their ranges, as in "
            "'B T C, from 0.1 to 2'."
        )
    shapes = [[y.shape for y in reference(draw_inputs(inputs, x, rng, FLOAT64))] for x in cases]
    if len({tuple(map(len, outputs)) for outputs in shapes}) > 1:
        raise GradgateError("The reference's outputs must have the same axes at every size.")
    stem, count = "out" if "y" in inputs else "y", len(shapes[0])
    outputs = {
        f"{stem}{i}" if count > 1 else stem: _name_axes([x[i] for x in shapes], cases)
        for i in range(count)
    }
    op = replace(op, reference=reference, outputs=outputs)
    if backward and reference.library == NUMPY and _rounds(reference, arguments):
        raise GradgateError(
            "The reference rounds to less than float64, so finite differences cannot find its "
            "gradients; leave out its casts."
        )
    sizes = [size for size in op.least if _independent(op, size, arguments)]
    periods = {size: limits.fit(size, PERIODS.get(size, OTHER_PERIOD)) for size in sizes}
    plain, offset = (
        reference(
            draw_inputs(inputs, Case(typical.sizes, values), np.random.default_rng(0), FLOAT64)
        )
        for values in (PLAIN, OFFSET)
    )
    return replace(op, repeatable=periods, centred=any(map(np.allclose, plain, offset)))


def _name_axes(shapes: list[tuple[int, ...]], cases: list[Case]) -> Shape:
    """Name each axis of an output after a size that it equals in every case, or else ""."""
    names: list[str] = []
    for found in zip(*shapes, strict=True):
        equal = [s for s in cases[0].sizes if found == tuple(case.sizes[s] for case in cases)]
        names.append(min(equal, key=names.count, default=""))
    return tuple(names)


def _rounds(reference: Reference, arguments: Mapping[str, Array]) -> bool:
    """Whether the outputs follow a small change in the inputs, but not one that float32 loses."""

    def moved(step: float) -> float:
        given = {name: x + step * (1 + x) if is_real(x) else x for name, x in arguments.items()}
        pairs = zip(reference(given), reference(arguments), strict=True)
        return float(np.mean([np.mean(a != b) for a, b in pairs]))

    return moved(2**-36) < 0.1 < moved(2**-16)


def _independent(op: OwnOp, size: str, arguments: Mapping[str, Array]) -> bool:
    """Whether copying one slice along a size over all others does the same to the outputs."""
    shapes = [*(x.shape for x in op.inputs.values()), *op.outputs.values()]
    if any(shape.count(size) > 1 for shape in shapes) or not all(
        size in shape and "" not in shape for shape in op.outputs.values()
    ):
        return False

    def copied(x: Array, shape: Shape, index: int) -> Array:
        if size not in shape:
            return x
        return x.take(np.full(x.shape[shape.index(size)], index), shape.index(size))

    outputs = op.reference(arguments)
    for index in (0, -1):
        given = {name: copied(x, op.inputs[name].shape, index) for name, x in arguments.items()}
        for got, y, shape in zip(op.reference(given), outputs, op.outputs.values(), strict=True):
            if not np.allclose(got, copied(y, shape, index), 1e-6, 1e-6 * np.abs(y).max()):
                return False
    return True
