"""Holds the oracle's backward pass to directional finite differences of its forward pass."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from gradgate.oracle.spec.arrays import Array
from gradgate.parity.compare import bounds
from gradgate.parity.compare.metric import Check

# Rounding spoils a small step and curvature a large one. A right gradient agrees at one of these,
# and a wrong one at none. The last is for a zero key, whose length is clamped at 1e-12.
STEPS = (1e-5, 1e-6, 1e-4, 1e-7, 1e-3, 1e-8, 1e-9, 1e-10, 1e-14)

Arrays = Mapping[str, Array]


def check_slopes(terms: Callable[[Arrays], Array], inputs: Arrays, grads: Arrays) -> list[Check]:
    """Checks each of `grads`, the gradients of the sum of `terms(inputs)`, in one direction.

    An element moves in proportion to its size, so a tensor of any magnitude stays like itself.
    """
    rng = np.random.default_rng(0)
    faintest = bounds.FAINTEST_SLOPE * float(np.linalg.norm(terms(inputs)))

    def check(name: str) -> Check:
        x, grad = inputs[name], grads[name].reshape(inputs[name].shape)
        size = np.abs(x) if x.any() else np.ones_like(x)
        direction = size * rng.choice([-1, 1], x.shape) * rng.uniform(0.5, 1.5, x.shape)
        slope = float(np.vdot(grad, direction))
        scale = max(float(np.linalg.norm(grad * size)), faintest) or 1  # 1 if all is zero
        best = math.inf, math.nan, math.nan
        for step in STEPS:
            above, below = (terms({**inputs, name: x + s * direction}) for s in (step, -step))
            measured = float((above - below).sum()) / (2 * step)
            best = min(best, (abs(measured - slope) / scale, measured, step))
            if best[0] < bounds.DIFFERENCES:
                break
        detail = (
            f"the backward pass gives a slope of {slope:.9g}, a step of {best[2]:g} {best[1]:.9g}"
        )
        return Check(f"d{name}", best[0], bounds.DIFFERENCES, detail)

    return [check(name) for name in grads]
