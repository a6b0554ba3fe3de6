"""References for the products that are ours: with an adapter, with SwiGLU, and on 4 bits."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from oracle.ops import nf4, swiglu
from oracle.ops.linear import linear_backward
from oracle.rounding import Rounding, exact
from oracle.spec.arrays import Array
from oracle.spec.nf4 import Nf4
from parity.references.registry import Axes, Expected, added, reference

WIDENED_ROWS = 128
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


# Never sampled, since dy is summed along both its axes. So it is widened a few rows at a time.
@reference({}, as_stored=True)
def lora_backward(
    dy: Array, narrow: Array, b: Array, widths: list[int], scale: float, db: Array, accumulate: bool
) -> Expected:
    edges, dnarrow, change = np.cumsum(widths)[:-1], np.empty(narrow.shape), np.zeros(b.shape)
    bs = np.split(b.astype(np.float64), edges)
    for first in range(0, len(dy), WIDENED_ROWS):
        rows = slice(first, first + WIDENED_ROWS)
        dys = np.hsplit(dy[rows].astype(np.float64), edges)
        narrows = np.hsplit(narrow[rows].astype(np.float64), len(widths))
        dnarrows, dbs = zip(*map(linear_backward, dys, narrows, bs), strict=True)
        dnarrow[rows] = scale * np.hstack(dnarrows)
        change += scale * np.vstack(dbs)
    return {"out": dnarrow, "db": added(db, change, accumulate)}


def _nf4_axes(arguments: Mapping[str, Any]) -> Axes:
    weights, out = ("S _", "S S") if arguments["transpose_b"] else ("_ _", "S _")
    return {"a": "S _", "packed": weights, "scales": weights, "*": out}


@reference(_nf4_axes)
def nf4_matmul(
    a: Array,
    packed: Array,
    scales: Array,
    transpose_b: bool,
    add: Array | None,
    rounding: Rounding = exact,
) -> Expected:
    """The decoded weights are rounded. They are made a few rows at a time."""
    out = np.zeros((len(a), len(packed) if transpose_b else 2 * packed.shape[1]), a.dtype)
    scales = scales.reshape(len(packed), -1)
    for first in range(0, len(packed), WIDENED_ROWS):
        rows = slice(first, first + WIDENED_ROWS)
        shape = len(packed[rows]), 2 * packed.shape[1]
        b = rounding(nf4.dequantize(Nf4(shape, packed[rows].ravel(), scales[rows].ravel())))
        if transpose_b:
            out[:, rows] = a @ b.T
        else:
            out += a[:, rows] @ b
    return {"out": added(add, out)}
