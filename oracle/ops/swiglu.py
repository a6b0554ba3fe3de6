"""SwiGLU and its variants: `up`, times an activation of the gate.

silu        gate · sigmoid(gate)
gelu_tanh   gate · (1 + tanh(√(2/π) (gate + 0.044715 gate³))) / 2, which makes it GeGLU
sigmoid     sigmoid(gate)
"""

import math

from gradgate.oracle.ops.activations import sigmoid_forward
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.layers import Activation


def swiglu_forward(gate: Array, up: Array, activation: Activation = "silu") -> Array:
    return activate(gate, activation)[0] * up


def swiglu_backward(
    dy: Array, gate: Array, up: Array, activation: Activation = "silu"
) -> tuple[Array, Array]:
    """-> dgate, dup."""
    value, slope = activate(gate, activation)
    return dy * up * slope, dy * value


def activate(x: Array, activation: Activation) -> tuple[Array, Array]:
    """-> the activation's value and its slope."""
    inner: Array = x
    dinner: Array | float = 1.0
    if activation == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        c, cubic = 2 * math.sqrt(2 / math.pi), 0.044715
        inner, dinner = c * x * (1 + cubic * x * x), c * (1 + 3 * cubic * x * x)
    sigmoid = sigmoid_forward(inner)
    slope = dinner * sigmoid * sigmoid_forward(-inner)
    return (sigmoid, slope) if activation == "sigmoid" else (x * sigmoid, sigmoid + x * slope)
