"""References for the elementwise functions."""

from oracle.ops.activations import ACTIVATIONS
from oracle.spec.arrays import Array
from parity.references.registry import Expected, reference


@reference({"*": "S _"})
def activation_forward(x: Array, kind: str) -> Expected:
    return {"x": ACTIVATIONS[kind][0](x)}


@reference({"*": "S _"})
def activation_backward(dy: Array, y: Array, kind: str) -> Expected:
    return {"dy": ACTIVATIONS[kind][1](dy, y)}
