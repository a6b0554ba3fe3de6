"""References for the elementwise functions."""

from gradgate.oracle.ops.activations import ACTIVATIONS
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.references.registry import Expected, reference


@reference({"*": "S _"})
def activation_forward(x: Array, kind: str) -> Expected:
    return {"x": ACTIVATIONS[kind][0](x)}


@reference({"*": "S _"})
def activation_backward(dy: Array, y: Array, kind: str) -> Expected:
    return {"dy": ACTIVATIONS[kind][1](dy, y)}
