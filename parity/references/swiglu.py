"""References for SwiGLU."""

import numpy as np

from gradgate.oracle.ops import swiglu
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.references.registry import Expected, reference


@reference({"*": "S _"})
def swiglu_forward(gate_up: Array) -> Expected:
    return {"out": swiglu.swiglu_forward(*np.hsplit(gate_up, 2))}


@reference({"*": "S _"})
def swiglu_backward(dy: Array, gate_up: Array, y: Array | None) -> Expected:
    halves = np.hsplit(gate_up, 2)
    again = {} if y is None else {"y": swiglu.swiglu_forward(*halves)}
    return {"gate_up": np.hstack(swiglu.swiglu_backward(dy, *halves))} | again
