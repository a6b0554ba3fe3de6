"""The feed-forward network with SwiGLU."""

from typing import NamedTuple

from gradgate.oracle.blocks.context import Context
from gradgate.oracle.blocks.modules import Modules
from gradgate.oracle.ops.swiglu import swiglu_backward, swiglu_forward
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.layers import GatedMlp


class Saved(NamedTuple):
    x: Array
    gate: Array
    up: Array
    hidden: Array


def forward(x: Array, spec: GatedMlp, m: Modules, context: Context) -> tuple[Array, Saved]:
    gate, up = m.linear(spec.gate, x), m.linear(spec.up, x)
    hidden = swiglu_forward(gate, up)
    return m.linear(spec.down, hidden), Saved(x, gate, up, hidden)


def backward(dy: Array, s: Saved, spec: GatedMlp, m: Modules, context: Context) -> Array:
    dgate, dup = swiglu_backward(m.linear_backward(spec.down, dy, s.hidden), s.gate, s.up)
    return m.linear_backward(spec.gate, dgate, s.x) + m.linear_backward(spec.up, dup, s.x)
