"""Checks of Hopper's matmuls, which have LoRA and SwiGLU fused in."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import hopper_matmul as gpu
from gradgate.gpu.ops.hopper_matmul import CLUSTER, COLUMNS, NO_ADAPTER, ROWS, RUN, LoraTerm
from gradgate.gpu.tensor import Tensor
from gradgate.oracle.ops import swiglu
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.layers import Activation
from gradgate.parity.compare.metric import Check
from gradgate.parity.ops.matmul import left_slopes
from gradgate.parity.ops.swiglu import ACTIVATIONS
from gradgate.parity.samples import HUGE, spread
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.case import OpCase
from gradgate.parity.spec.differences import Arrays, check_slopes
from gradgate.parity.spec.reference import Axes, Expected, added, expected, reference
from gradgate.parity.spec.rounding import Rounding, exact
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs, Maker, OpSubject, Uploads

BOX = 64  # the inner indices of one slot, and a worker's rows
BAND = 8 * CLUSTER * ROWS  # the rows that the clusters take before they go further down
FACTORS = ("a", "b", "narrow", "wide")

AXIS_NAMES = {"gate_up": ("tokens", "gate|up"), "*": ("tokens", "channel")}


def _matmul(
    a: Array, b: Array, lora_x: Array | None, lora_w: Array | None, transposed: bool
) -> Array:
    pairs = [(a, b)] if lora_x is None or lora_w is None else [(a, b), (lora_x, lora_w)]
    return np.add.reduce([left @ (right.T if transposed else right) for left, right in pairs])


def _adapted_axes(arguments: Mapping[str, Any]) -> Axes:
    right = "S _" if arguments["transpose_b"] else "_ S"
    return {"a": "S _", "lora_x": "S _", "b": right, "lora_w": right, "*": "S S"}


@reference(_adapted_axes)
def adapted_matmul(
    a: Array,
    b: Array,
    transpose_b: bool,
    lora_x: Array | None,
    lora_w: Array | None,
    add: Array | None,
) -> Expected:
    return {"out": added(add, _matmul(a, b, lora_x, lora_w, transpose_b))}


@reference({"a": "S _", "lora_x": "S _", "gate_up": "S SS", "y": "S S", "*": "SS _"})
def matmul_swiglu_forward(
    a: Array,
    b: Array,
    lora_x: Array | None,
    lora_w: Array | None,
    activation: Activation | None,
    written: Mapping[str, Array],
) -> Expected:
    """Computes y from gate_up as the op stored it, except for NaN, which must not void y."""
    computed, stored = _matmul(a, b, lora_x, lora_w, True), written["gate_up"].astype(a.dtype)
    gate, up = np.hsplit(np.where(np.isfinite(stored), stored, computed), 2)
    return {"gate_up": computed, "y": swiglu.swiglu_forward(gate, up, activation or "silu")}


@reference({"a": "S _", "lora_x": "S _", "gate_up": "S SS", "out": "S S", "*": "_ S"})
def matmul_swiglu_backward(
    a: Array,
    b: Array,
    lora_x: Array | None,
    lora_w: Array | None,
    gate_up: Array,
    activation: Activation | None,
    rounding: Rounding = exact,
) -> Expected:
    """The op rounds the matmul's result before it goes through SwiGLU."""
    dy, (gate, up) = rounding(_matmul(a, b, lora_x, lora_w, False)), np.hsplit(gate_up, 2)
    halves = gate, up, activation or "silu"
    gradients = np.hstack(swiglu.swiglu_backward(dy, *halves))
    return {"gate_up": gradients, "out": swiglu.swiglu_forward(*halves)}


@dataclass(frozen=True)
class FusedMatmulCase(OpCase):
    """Hopper's matmuls, on a layer whose widths are C and F. With `rank` 0 it has no adapter."""

    C: int = 72
    F: int = 264
    rank: int = 8
    sums: bool = True  # those that end in a sum
    swiglu: bool = True  # and those that end in SwiGLU
    activation: Activation = "silu"

    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        def random(*shape: int) -> Tensor:  # at magnitude 1, sums stay within SwiGLU's bend
            size = self.magnitude if shape[0] == rows else 1
            return p.runtime.tensor(spread(rng, shape, size) / 3, p.real)

        def adapter(n: int, transposed: bool) -> LoraTerm:
            if not self.rank:
                return NO_ADAPTER
            lora_w = random(n, self.rank) if transposed else random(self.rank, n)
            return LoraTerm(random(rows, self.rank), lora_w)

        rows, C, F = self.B * self.T, self.C, self.F
        x, widen, down = random(rows, C), random(2 * F, C), random(C, F)
        if self.swiglu:
            gate_up, y = gpu.matmul_swiglu_forward(
                p, x, widen, adapter(2 * F, True), self.activation
            )
        else:
            y = random(rows, F)
        if self.sums:
            gpu.adapted_matmul(p, y, down, True, adapter(C, True), add=x)
        p.phase = "backward"
        if self.swiglu:
            gpu.matmul_swiglu_backward(p, x, down, adapter(F, False), gate_up, self.activation)
        if self.sums:
            gpu.adapted_matmul(p, x, down, False, adapter(F, False), add=y)


class AdaptedMatmul(OpSubject):
    hopper = "only"

    def strategy(self, draw: Draw) -> Inputs:
        (m, n, k), transposed = _sizes(draw), draw.one_in(2)
        x = _factors(draw, m, n, k, transposed) | {"transpose_b": transposed}
        return x | ({"add": draw.values(m, n)} if draw.one_in(2) else {})

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        x = dict(zip(FACTORS, 2 * (make.rows(C), make.fixed(C, C)), strict=True))
        return [x | {"transpose_b": way, "add": make.rows(C)} for way in (True, False)]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        a, b, *adapter = map(up.real, FACTORS)
        gpu.adapted_matmul(p, a, b, x["transpose_b"], LoraTerm(*adapter), up.real("add"))

    def differences(self, x: Inputs) -> list[Check]:
        return left_slopes("adapted_matmul", x)


class MatmulSwiglu(OpSubject):
    """Both matmuls with SwiGLU. The backward's factors have `down_` before their names."""

    hopper = "only"

    def strategy(self, draw: Draw) -> Inputs:
        m, F, C = _sizes(draw)
        down = _factors(draw, m, F, C, transposed=False)
        x = _factors(draw, m, 2 * F, C, transposed=True)
        x |= {f"down_{name}": factor for name, factor in down.items()}
        x["gate_up"] = np.hstack([draw.values(m, F, odds=3) for _ in range(2)])
        return x | {"activation": draw.choice(ACTIVATIONS)}

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        a, names = make.rows(C), [*FACTORS, *(f"down_{name}" for name in FACTORS)]
        factors = 2 * (a, make.fixed(2 * C, C)) + 2 * (a, make.fixed(C, C))
        return [dict(zip(names, factors, strict=True)) | {"gate_up": make.rows(2 * C)}]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        a, b, *adapter = map(up.real, FACTORS)
        gpu.matmul_swiglu_forward(
            p, a, b, LoraTerm(*adapter), activation := x.get("activation", "silu")
        )
        p.phase = "backward"
        a, b, *adapter = (up.real(f"down_{name}") for name in FACTORS)
        gpu.matmul_swiglu_backward(p, a, b, LoraTerm(*adapter), up.real("gate_up"), activation)

    def differences(self, x: Inputs) -> list[Check]:
        down = {name: x.get(f"down_{name}") for name in FACTORS}
        dy = expected("adapted_matmul", down)["out"]

        def terms(inputs: Arrays) -> Array:
            y: Array = expected("swiglu_forward", inputs)["out"]
            return y * dy

        d = expected("matmul_swiglu_backward", {**x, **down, "rounding": exact})
        return check_slopes(terms, x, {"gate_up": d["gate_up"]})


def _sizes(draw: Draw) -> tuple[int, int, int]:
    """Draws m, n and k. A few have more rows than a band, and then a short sum."""
    n = draw.size(2 * COLUMNS + 2 * RUN, BOX, COLUMNS // 2, COLUMNS, step=RUN)
    if draw.one_in(12):
        return BAND - 2 + draw.size(ROWS + 4, ROWS), min(n, COLUMNS + RUN), RUN
    return draw.size(530, 16, BOX, ROWS, CLUSTER * ROWS), n, draw.size(264, BOX, step=RUN)


def _factors(draw: Draw, m: int, n: int, k: int, transposed: bool) -> dict[str, Any]:
    """Draws the factors. Unless one is distorted, their sums are near 1, within SwiGLU's bend."""

    def pair(inner: int) -> tuple[Array, Array]:
        right = draw.values(*((n, inner) if transposed else (inner, n)), odds=8)
        return draw.values(m, inner, odds=8), right / inner**0.5

    rank = 0 if draw.one_in(3) else draw.size(2 * BOX + RUN, 16, BOX, step=RUN)
    return dict(zip(FACTORS, (*pair(k), *(pair(rank) if rank else ())), strict=False))


_FUSED = FusedMatmulCase("hopper-products", B=1, T=259, rank=72, hopper=True, processors=4)
CASES = [
    replace(_FUSED, swiglu=False),
    replace(_FUSED, name="hopper-swiglu", sums=False),
    # More rows than a band of clusters has.
    replace(_FUSED, name="hopper-products-tall", T=2051, C=8, F=8, rank=0),
    replace(_FUSED, name="hopper-products-whole-tiles", T=257, C=256, F=256, rank=64),
    replace(_FUSED, name="hopper-swiglu-saturated", T=37, sums=False, magnitude=40),
    replace(_FUSED, name="hopper-swiglu-huge", T=37, sums=False, magnitude=HUGE),
    replace(_FUSED, name="hopper-geglu", T=9, F=72, sums=False, activation="gelu_tanh"),
    replace(_FUSED, name="hopper-sigmoid-gate", T=9, F=72, sums=False, activation="sigmoid"),
    replace(_FUSED, name="hopper-products-huge", T=37, swiglu=False, magnitude=HUGE),
]
SUBJECTS = {"adapted-matmul": AdaptedMatmul(), "matmul-swiglu": MatmulSwiglu()}

matmul = partial(Bug.of, file="kernels/hopper_matmul.cu", case="hopper-products",
                 op="adapted_matmul")  # fmt: skip
forward = partial(Bug.of, file="kernels/hopper_matmul.cu", case="hopper-products-tall",
                  op="matmul_swiglu_forward")  # fmt: skip
BUGS = [
    matmul("product-adds-nothing", Kind.TERM, "part += widened", "widened"),
    matmul("product-slot-released", Kind.EARLY,
           "wgmma_wait<0>(), shared.pipeline.release(item++);",
           "shared.pipeline.release(item++), wgmma_wait<0>();"),
    matmul("product-dup-is-dgate", Kind.FORMULA, "swiglu.dup(dy)", "swiglu.dgate(dy)",
           case="hopper-swiglu", op="matmul_swiglu_backward"),
    matmul("product-launched-without-rank", Kind.TERM, '"rank": rank}', '"rank": 0}',
           file="ops/hopper_matmul.py"),
    forward("product-up-beside-gate", Kind.INDEX, "j / OUTPUTS * n;", "j / OUTPUTS * OUTPUTS;",
            case="hopper-swiglu", check="matmul_swiglu_forward.gate_up"),
]  # fmt: skip
