"""Holds a hand-written backward pass to central differences of its forward pass."""

import numpy as np

TOLERANCE = 1e-7
# Rounding spoils a small step where an input has little effect, and curvature a large one where
# it has much. A right gradient agrees at one of these, and a wrong one at none.
STEPS = (1e-5, 1e-6, 1e-4, 1e-7)  # the likeliest first


def check_gradients(forward, backward, inputs, zero=(), directions=3):
    """Check each input's gradient by itself, along random directions in that input.

    `forward(**inputs)` returns an array or a tuple of them, and `backward` takes a random
    gradient for each. It returns the inputs' gradients: by name, in order, or the only one.
    Exactly the gradients named in `zero` must vanish.
    """
    rng = np.random.default_rng(1)
    upstream = [rng.normal(size=np.shape(y)) for y in _as_tuple(forward(**inputs))]
    grads = backward(*upstream)
    if not isinstance(grads, dict):
        grads = dict(zip(inputs, _as_tuple(grads), strict=True))
    assert {name: g.shape for name, g in grads.items()} == {n: x.shape for n, x in inputs.items()}

    def slope(name, direction, step):
        above = _as_tuple(forward(**inputs | {name: inputs[name] + step * direction}))
        below = _as_tuple(forward(**inputs | {name: inputs[name] - step * direction}))
        pairs = zip(upstream, above, below, strict=True)
        return sum(np.vdot(dy, high - low) for dy, high, low in pairs) / (2 * step)

    # Along a standard normal direction, a slope is about as large as the gradient is long.
    lengths = {name: np.linalg.norm(grad) for name, grad in grads.items()}
    longest = max(lengths.values())
    for name, grad in grads.items():
        assert np.isfinite(grad).all(), f"d{name} is not finite"
        assert (lengths[name] < 1e-12 * longest) == (name in zero), f"d{name} is {lengths[name]}"
        scale = longest if name in zero else lengths[name]
        for direction in rng.normal(size=(directions, *grad.shape)):
            error = np.inf
            for step in STEPS:
                miss = abs(slope(name, direction, step) - np.vdot(grad, direction))
                if (error := np.minimum(error, miss / scale)) < TOLERANCE:  # a NaN stays
                    break
            assert error < TOLERANCE, f"d{name} is off by {error:.1e}"


def _as_tuple(values):
    return values if isinstance(values, tuple) else (values,)
