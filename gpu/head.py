"""The output head and its loss, a slice of rows at a time, so the logits never exist whole."""

from dataclasses import replace

from gpu.layers import Linear, Scope
from gpu.ops.cross_entropy import cross_entropy
from gpu.ops.sum_strips import sum_strips
from gpu.tensor import Tensor, ceil_div

LOGITS_PER_SLICE = 1 << 28


def head_logits(scope: Scope, x: Tensor) -> Tensor:
    """x (rows,C) -> logits (rows, V and its padding)."""
    return Linear(scope, "head.weight").forward(x)


def head_loss(
    scope: Scope,
    x: Tensor,
    targets: Tensor,
    V: int,
    weights: Tensor,
    loss: Tensor,
    logits_per_slice: int,
) -> Tensor:
    """Writes `loss`, or adds to it. In training, also does the head's backward and returns dx."""
    p, rows = scope.p, x.shape[0]
    dx = p.empty(*x.shape)
    height = ceil_div(rows, ceil_div(rows * V, logits_per_slice))
    height = 16 * ceil_div(height, 16)
    for first in range(0, rows, height):
        part = slice(first, first + height)
        accumulate = scope.accumulate or first > 0
        head = Linear(replace(scope, accumulate=accumulate), "head.weight")
        logits = head.forward(x[part])
        sum_strips(p, cross_entropy(p, logits, targets[part], weights, V), loss, accumulate)
        if scope.training:
            head.backward(logits, out=dx[part])
    return dx
