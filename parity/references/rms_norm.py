"""References for RMSNorm."""

from gradgate.oracle.ops import rms_norm
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.references.registry import Expected, added, reference


@reference({"weight": "_", "*": "S _"})
def rms_norm_forward(x: Array, weight: Array, eps: float) -> Expected:
    return {"out": rms_norm.rms_norm_forward(x, weight, eps)}


# A weight's gradient needs all rows.
@reference(lambda arguments: {} if arguments["dweight"] else {"weight": "_", "*": "S _"})
def rms_norm_backward(
    dy: Array,
    dresidual: Array | None,
    x: Array,
    weight: Array,
    eps: float,
    dweight: Array | None,
    accumulate: bool,
    y: Array | None,
) -> Expected:
    dx, grad = rms_norm.rms_norm_backward(dy, x, weight, eps)
    trainable = {} if dweight is None else {"dweight": added(dweight, grad, accumulate)}
    again = {} if y is None else {"y": rms_norm.rms_norm_forward(x, weight, eps)}
    return {"out": added(dresidual, dx)} | trainable | again
