"""SwiGLU: `up`, gated by silu(gate) = gate · sigmoid(gate)."""

from gradgate.oracle.ops.activations import sigmoid_backward, sigmoid_forward
from gradgate.oracle.spec.arrays import Array


def swiglu_forward(gate: Array, up: Array) -> Array:
    return gate * sigmoid_forward(gate) * up


def swiglu_backward(dy: Array, gate: Array, up: Array) -> tuple[Array, Array]:
    """-> dgate, dup."""
    sigmoid, dsilu = sigmoid_forward(gate), dy * up
    return dsilu * sigmoid + sigmoid_backward(dsilu * gate, sigmoid), dy * gate * sigmoid
