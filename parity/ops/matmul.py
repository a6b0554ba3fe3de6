"""Checks of plain matmuls, and of the two kernels with which `strict` splits them into tf32."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import matmul as gpu
from gradgate.gpu.ops.matmul import SHORTEST_SPLIT_SIDE, SIDE
from gradgate.gpu.tensor import FLOAT32, Tensor
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.compare.metric import Check
from gradgate.parity.samples import HUGE, spread
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.case import OpCase
from gradgate.parity.spec.differences import check_slopes
from gradgate.parity.spec.reference import Axes, Expected, added, expected, reference
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs, Maker, OpSubject, Uploads

AXIS_NAMES = {"*": ("tokens", "channel")}


def _matmul_axes(arguments: Mapping[str, Any]) -> Axes:
    # Of a tall stack, such as Muon's, a sample takes a few matrices, as it does of heads.
    stack = "".join("K " if count <= 3 else "H " for count in arguments["a"].shape[:-2])
    return {
        "a": stack + ("_ S" if arguments["transpose_a"] else "S _"),
        "b": stack + ("S _" if arguments["transpose_b"] else "_ S"),
        "*": stack + "S S",
    }


def _drift(x: Mapping[str, Any]) -> dict[str, Array]:
    """A tensor core rounds its sum towards zero after every 16 terms, so a long sum shrinks."""
    a, b = (x[n].astype(float).mT if x[f"transpose_{n}"] else x[n].astype(float) for n in "ab")
    pieces = zip(np.array_split(a, 64, axis=-1), np.array_split(b, 64, axis=-2), strict=True)
    so_far = np.cumsum([left @ right for left, right in pieces], axis=0)
    return {"out": np.abs(so_far).mean(axis=0) * a.shape[-1] / 16 * np.finfo(np.float32).eps}


@reference(_matmul_axes, drift=_drift)
def matmul(a: Array, b: Array, transpose_a: bool, transpose_b: bool, add: Array | None) -> Expected:
    return {"out": added(add, (a.mT if transpose_a else a) @ (b.mT if transpose_b else b))}


@dataclass(frozen=True)
class MatmulCase(OpCase):
    """A linear layer's three matmuls, on B matrices of T rows, large enough to be split."""

    inputs: int = 256
    outputs: int = 256

    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        shapes = (self.T, self.inputs), (self.outputs, self.inputs), (self.T, self.outputs)
        stack = (self.B,) if self.B > 1 else ()
        arrays = [spread(rng, (*stack, *shape)) for shape in shapes]
        # Each sum over the inputs nearly cancels, so that a part which the split loses shows.
        arrays[0] += 30
        arrays[1] -= arrays[1].mean(axis=-1, keepdims=True)
        arrays[0] *= self.magnitude
        arrays[2] *= self.magnitude
        x, weight, dy = (p.runtime.tensor(array, p.real) for array in arrays)
        gpu.matmul(p, x, weight, transpose_b=True, add=dy)
        p.phase = "backward"
        gpu.matmul(p, dy, weight)
        gpu.matmul(p, dy, x, transpose_a=True, out=p.empty(*weight.shape, dtype=FLOAT32))


class Matmul(OpSubject):
    far = None  # our kernels here take only small factors

    def strategy(self, draw: Draw) -> Inputs:
        m, n, k = (draw.size(300, 8, 64) for _ in range(3))
        if draw.one_in(3):  # `strict` splits these
            m, n, k = (SHORTEST_SPLIT_SIDE - 1 + draw.size(70, SIDE) for _ in range(3))
        processors: dict[str, Any] = {}
        if min(m, n, k) >= SHORTEST_SPLIT_SIDE and draw.one_in(2):  # or takes small_matmul.cu
            m, n, k = (x + -x % 4 for x in (m, n, k))
            processors = {"processors": draw.choice((132, 16))}
        stack, transpose_a, transpose_b = draw.choice([(), (3,)]), draw.one_in(2), draw.one_in(2)
        return (
            processors
            | {
                "a": draw.values(*stack, *((k, m) if transpose_a else (m, k))),
                "b": draw.values(*stack, *((n, k) if transpose_b else (k, n))),
                "transpose_a": transpose_a,
                "transpose_b": transpose_b,
                "to_gradient": draw.one_in(2),
            }
            | ({"add": draw.values(*stack, m, n)} if draw.one_in(2) else {})
        )

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        """The three matmuls of a head with C logits."""
        x, weight, dy = make.rows(32), make.fixed(C, 32), make.rows(C)
        plain = dict.fromkeys(("transpose_a", "transpose_b", "to_gradient"), False)
        return [
            plain | {"a": x, "b": weight, "transpose_b": True},
            plain | {"a": dy, "b": weight},
            plain | {"a": dy, "b": x, "transpose_a": True, "to_gradient": True},
        ]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        """Record the matmul. With `to_gradient` the result is float32, and is added to in place."""
        a, b = up.real("a"), up.real("b")
        factors = a, b, x["transpose_a"], x["transpose_b"]
        if not x["to_gradient"]:
            gpu.matmul(p, *factors, add=up.real("add"))
            return
        *stack, m = a.shape[:-2] + a.shape[-1:] if x["transpose_a"] else a.shape[:-1]
        shape, add = (*stack, m, b.shape[-2 if x["transpose_b"] else -1]), up.float32("add")
        gpu.matmul(p, *factors, add=add, out=add or p.empty(*shape, dtype=FLOAT32))


def left_slopes(op: str, x: Inputs) -> list[Check]:
    """Finite differences for a matmul, whose backward is itself with `b` transposed."""
    dy = np.random.default_rng(0).normal(size=expected(op, x)["out"].shape)
    swapped = {**x, "a": dy, "transpose_b": not x["transpose_b"], "narrow": None, "add": None}
    grads = {"a": expected(op, swapped)["out"]}
    if "narrow" in x:
        grads["narrow"] = expected(op, swapped | {"b": x["wide"]})["out"]
    return check_slopes(lambda inputs: expected(op, inputs)["out"] * dy, x, grads)


_SMALL = MatmulCase("products-small", 1, 260, inputs=252, outputs=268, hopper=False, processors=132)
CASES = [
    _SMALL,
    replace(_SMALL, name="products-small-huge", B=2, T=132, processors=8, magnitude=HUGE / 30),
    MatmulCase("products", B=2, T=259, inputs=290, outputs=261),
    MatmulCase("products-huge", B=1, T=256, magnitude=HUGE / 30),
    MatmulCase("products-tall", B=1, T=8225),  # over 256 of the split's squares
    MatmulCase("products-long", B=1, T=3, inputs=24, outputs=8267),  # dx is summed in pieces
]
SUBJECTS = {"matmul": Matmul()}

bug = partial(Bug.of, file="kernels/split.cu", case="products", op="matmul", precisions=("strict",))
small = partial(bug, file="kernels/small_matmul.cu", case="products-small")
BUGS = [
    small("small-product-stage-barrier", Kind.BARRIER, "__syncthreads();", "",
          before="start_loading"),
    small("small-product-barrier-before-parts", Kind.BARRIER, "__syncthreads();", "",
          after="fresh[i]; }"),
    small("small-product-barrier-after-parts", Kind.BARRIER, "__syncthreads();", "",
          before="int c"),
    small("small-product-waits-too-little", Kind.WAIT, "<STAGES - 2>", "<STAGES - 1>"),
    small("small-product-first-matrix", Kind.INDEX, "b + matrix * k * n", "b",
          case="products-small-huge"),
    bug("split-loses-remainder", Kind.NUMERICS, "whole - highs", "whole - whole"),
    bug("split-barrier", Kind.BARRIER, "__syncthreads();", ""),
    bug("split-remainders-meet", Kind.NUMERICS, "not transpose_b, 1)", "not transpose_b, 0)",
        file="ops/matmul.py"),
]  # fmt: skip
