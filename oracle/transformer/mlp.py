"""The gated feed-forward network."""

from typing import NamedTuple

from gradgate.oracle.ops.swiglu import swiglu_backward, swiglu_forward
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.transformer.modules import Modules


class MlpSaved(NamedTuple):
    x: Array
    gate: Array
    up: Array
    hidden: Array


def mlp_forward(x: Array, m: Modules) -> tuple[Array, MlpSaved]:
    """x (B,T,C) -> (B,T,C)."""
    gate, up = m.project("gate", x), m.project("up", x)
    hidden = swiglu_forward(gate, up)
    return m.project("down", hidden), MlpSaved(x, gate, up, hidden)


def mlp_backward(dy: Array, s: MlpSaved, m: Modules) -> Array:
    """-> dx."""
    dgate, dup = swiglu_backward(m.project_backward("down", dy, s.hidden), s.gate, s.up)
    return m.project_backward("gate", dgate, s.x) + m.project_backward("up", dup, s.x)
