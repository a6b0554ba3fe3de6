"""The feed-forward network with SwiGLU, or with one of its variants."""

from typing import NamedTuple

import numpy as np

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
    if spec.layer_input is None:
        gate, up = np.split(m.linears(spec.inputs, x), 2, axis=-1)
    else:
        assert context.layer_inputs is not None
        gate, up = m.linears(spec.inputs, x), context.layer_inputs[:, :, spec.layer_input]
    hidden = swiglu_forward(gate, up, spec.activation)
    return m.linear(spec.down, hidden), Saved(x, gate, up, hidden)


def backward(dy: Array, s: Saved, spec: GatedMlp, m: Modules, context: Context) -> Array:
    dhidden = m.linear_backward(spec.down, dy, s.hidden)
    dgate, dup = swiglu_backward(dhidden, s.gate, s.up, spec.activation)
    if spec.layer_input is None:
        return m.linears_backward(spec.inputs, np.concatenate([dgate, dup], axis=-1), s.x)
    context.dlayer_inputs[spec.layer_input] = dup
    return m.linears_backward(spec.inputs, dgate, s.x)
