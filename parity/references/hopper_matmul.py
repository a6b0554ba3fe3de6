"""References for a layer's products with the adapter's share and SwiGLU folded in."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gradgate.oracle.ops import swiglu
from gradgate.oracle.rounding import Rounding, exact
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.references.registry import Axes, Expected, added, reference

BY_ROW = {"b": "_ _", "wide": "_ _", "*": "S _"}


def _product(a: Array, b: Array, narrow: Array | None, wide: Array | None, turned: bool) -> Array:
    pairs = [(a, b)] if narrow is None or wide is None else [(a, b), (narrow, wide)]
    return np.add.reduce([left @ (right.T if turned else right) for left, right in pairs])


def _adapted_axes(arguments: Mapping[str, Any]) -> Axes:
    right = "S _" if arguments["transpose_b"] else "_ S"
    return {"a": "S _", "narrow": "S _", "b": right, "wide": right, "*": "S S"}


@reference(_adapted_axes)
def adapted_matmul(
    a: Array,
    b: Array,
    transpose_b: bool,
    narrow: Array | None,
    wide: Array | None,
    add: Array | None,
) -> Expected:
    return {"out": added(add, _product(a, b, narrow, wide, transpose_b))}


@reference(BY_ROW)
def matmul_swiglu_forward(
    a: Array, b: Array, narrow: Array | None, wide: Array | None, written: Mapping[str, Array]
) -> Expected:
    """y follows from gate_up as it was stored. NaN that the op left there must not void y."""
    product, stored = _product(a, b, narrow, wide, True), written["gate_up"].astype(a.dtype)
    halves = np.hsplit(np.where(np.isfinite(stored), stored, product), 2)
    return {"gate_up": product, "y": swiglu.swiglu_forward(*halves)}


@reference(BY_ROW)
def matmul_swiglu_backward(
    a: Array,
    b: Array,
    narrow: Array | None,
    wide: Array | None,
    gate_up: Array,
    rounding: Rounding = exact,
) -> Expected:
    """The product is rounded before it goes through SwiGLU."""
    dy, halves = rounding(_product(a, b, narrow, wide, False)), np.hsplit(gate_up, 2)
    gradients = np.hstack(swiglu.swiglu_backward(dy, *halves))
    return {"gate_up": gradients, "out": swiglu.swiglu_forward(*halves)}
