"""Checks of Hopper's matmuls, which have LoRA and an activation fused in."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import hopper_matmul as gpu
from gradgate.gpu.ops.fp8 import Forms
from gradgate.gpu.ops.hopper_matmul import (
    CLUSTER,
    COLUMNS,
    NO_ADAPTER,
    ROWS,
    RUN,
    Factors,
    LoraTerm,
)
from gradgate.gpu.tensor import Tensor
from gradgate.oracle.ops import swiglu
from gradgate.oracle.ops.activations import squared_relu_backward, squared_relu_forward
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.fp8 import Fp8
from gradgate.oracle.spec.layers import Activation
from gradgate.parity.compare.metric import Check
from gradgate.parity.ops.fp8_matmul import quantized, uneven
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
from gradgate.parity.spec.tensor_cores import fp8_product

BOX = 64  # the inner indices of one slot, and a worker's rows
BAND = 8 * CLUSTER * ROWS  # the rows that the clusters take before they go further down
FACTORS = ("a", "b", "narrow", "wide")

AXIS_NAMES = {"gate_up": ("tokens", "gate|up"), "*": ("tokens", "channel")}


def _matmul(
    a: Array,
    b: Array,
    lora: tuple[Array | None, Array | None],
    transposed: bool,
    scales: tuple[Array | None, Array | None],
    rounding: Rounding,
) -> Array:
    def product(left: Array | None, right: Array | None) -> Array | float:
        return 0 if left is None or right is None else left @ (right.T if transposed else right)

    a_scales, b_scales = scales
    if a_scales is None or b_scales is None:
        return np.asarray(product(a, b) + product(*lora))
    return fp8_product(Fp8(a, a_scales), Fp8(b, b_scales), rounding) + product(*lora)


def _axes(transposed: bool | None, columns: str = "S", **others: str) -> Callable[..., Axes]:
    """Where b's layout is None, `transpose_b` gives it."""

    def axes(arguments: Mapping[str, Any]) -> Axes:
        by_row, by_column = f"{columns} _", f"_ {columns}"
        right = by_row if arguments.get("transpose_b", transposed) else by_column
        b = right if arguments.get("b_scales") is None else by_row
        left = {"a": "S _", "a_scales": "_ S", "lora_x": "S _"}
        return left | {"b": b, "b_scales": by_column, "lora_w": right, "*": "S S"} | others

    return axes


@reference(_axes(None), rounds_little=True)
def adapted_matmul(
    a: Array,
    b: Array,
    transpose_b: bool,
    lora_x: Array | None,
    lora_w: Array | None,
    add: Array | None,
    a_scales: Array | None,
    b_scales: Array | None,
    rounding: Rounding = exact,
) -> Expected:
    """Only FP8's sums are rounded on the way."""
    result = _matmul(a, b, (lora_x, lora_w), transpose_b, (a_scales, b_scales), rounding)
    return {"out": added(add, result)}


@reference(_axes(True, "SS", gate_up="S SS"), rounds_little=True)
def matmul_swiglu_forward(
    a: Array,
    b: Array,
    lora_x: Array | None,
    lora_w: Array | None,
    activation: Activation | None,
    a_scales: Array | None,
    b_scales: Array | None,
    written: Mapping[str, Array],
    rounding: Rounding = exact,
) -> Expected:
    """Computes y from gate_up as the op stored it, except for NaN, which must not void y."""
    computed = _matmul(a, b, (lora_x, lora_w), True, (a_scales, b_scales), rounding)
    stored = written["gate_up"].astype(computed.dtype)
    gate, up = np.hsplit(np.where(np.isfinite(stored), stored, computed), 2)
    return {"gate_up": computed, "y": swiglu.swiglu_forward(gate, up, activation or "silu")}


@reference(_axes(False, gate_up="S SS"))
def matmul_swiglu_backward(
    a: Array,
    b: Array,
    lora_x: Array | None,
    lora_w: Array | None,
    gate_up: Array,
    activation: Activation | None,
    rounding: Rounding = exact,
) -> Expected:
    """The op rounds the matmul's result before it goes through SwiGLU, as the next two do."""
    dy = rounding(_matmul(a, b, (lora_x, lora_w), False, (None, None), rounding))
    gate, up = np.hsplit(gate_up, 2)
    halves = gate, up, activation or "silu"
    gradients = np.hstack(swiglu.swiglu_backward(dy, *halves))
    return {"gate_up": gradients, "out": swiglu.swiglu_forward(*halves)}


@reference(_axes(True))
def matmul_squared_relu_forward(
    a: Array,
    b: Array,
    lora_x: Array | None,
    lora_w: Array | None,
    a_scales: Array | None,
    b_scales: Array | None,
    rounding: Rounding = exact,
) -> Expected:
    x = rounding(_matmul(a, b, (lora_x, lora_w), True, (a_scales, b_scales), rounding))
    return {"out": squared_relu_forward(x)}


@reference(_axes(False))
def matmul_squared_relu_backward(
    a: Array,
    b: Array,
    lora_x: Array | None,
    lora_w: Array | None,
    y: Array,
    a_scales: Array | None,
    b_scales: Array | None,
    rounding: Rounding = exact,
) -> Expected:
    dy = rounding(_matmul(a, b, (lora_x, lora_w), False, (a_scales, b_scales), rounding))
    return {"out": squared_relu_backward(dy, y)}


@dataclass(frozen=True)
class FusedMatmulCase(OpCase):
    """Hopper's matmuls, on a layer whose widths are C and F. With `rank` 0 it has no adapter."""

    C: int = 72
    F: int = 264
    rank: int = 8
    sums: bool = True  # those that end in a sum
    swiglu: bool = True  # and those that end in SwiGLU
    squared_relu: bool = False
    activation: Activation = "silu"
    forms: Forms = Forms.VALUES  # of the activations' results

    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        def random(m: int, n: int) -> Tensor:  # at magnitude 1, sums stay within SwiGLU's bend
            size = self.magnitude if m == rows else 1
            values = uneven(rng, m, n, size) if self.fp8 else spread(rng, (m, n), size)
            return p.runtime.tensor(values / 3, p.real)

        def factors(a: Tensor, b: Tensor, transposed: bool) -> dict[str, Any]:
            n, lora = b.shape[not transposed], NO_ADAPTER
            if self.rank:
                lora_w = random(n, self.rank) if transposed else random(self.rank, n)
                lora = LoraTerm(random(rows, self.rank), lora_w)
            own = quantized(p, a, b, transposed) if self.fp8 else Factors(a, b)
            return own._asdict() | {"lora": lora}

        rows, C, F, kind = self.B * self.T, self.C, self.F, self.activation
        forms = self.forms
        x, widen, down = random(rows, C), random(2 * F, C), random(C, F)
        if self.swiglu:
            gate_up, y = gpu.matmul_swiglu_forward(
                p, **factors(x, widen, True), activation=kind, forms=forms
            )
        elif self.squared_relu:
            y = gpu.matmul_squared_relu_forward(
                p, **factors(x, widen[:F], True), forms=forms | Forms.VALUES
            )
        else:
            y = random(rows, F)
        if self.sums:
            gpu.adapted_matmul(p, **factors(y, down, True), transpose_b=True, add=x)
        p.phase = "backward"
        if self.swiglu and not self.fp8:
            gpu.matmul_swiglu_backward(p, x, down, factors(x, down, False)["lora"], gate_up, kind)
        elif self.squared_relu:
            gpu.matmul_squared_relu_backward(p, **factors(x, down, False), y=y, forms=forms)
        if self.sums:
            gpu.adapted_matmul(p, **factors(x, down, False), transpose_b=False, add=y)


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


class FusedFp8(OpSubject):
    """The forward matmuls on FP8 and the squared ReLU's backward. b has a row for each output."""

    hopper, fp8 = "only", True

    def strategy(self, draw: Draw) -> Inputs:
        m, n = draw.size(300, 16, ROWS), draw.size(3 * ROWS, ROWS, step=draw.choice((RUN, ROWS)))
        x = _factors(draw, m, 2 * n, draw.size(300, ROWS), transposed=True)
        return x | {"y": np.abs(draw.values(m, 2 * n)), "forms": draw.choice((1, 2, 3))}

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        x = dict(zip(FACTORS, 2 * (make.rows(C), make.fixed(2 * C, C)), strict=True))
        return [x | {"y": make.rows(2 * C, low=0), "forms": 1}]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        a, b, *adapter = map(up.real, FACTORS)
        (a, b, scales), lora, y = quantized(p, a, b), LoraTerm(*adapter), up.real("y")
        gpu.adapted_matmul(p, a, b, True, lora, y, scales)
        if y.shape[1] % (2 * ROWS) == 0:
            gpu.matmul_swiglu_forward(p, a, b, lora, "silu", scales, x["forms"])
        gpu.matmul_squared_relu_forward(p, a, b, lora, scales, x["forms"] | Forms.VALUES)
        gpu.matmul_squared_relu_backward(p, a, b, NO_ADAPTER, y, scales, x["forms"])

    def differences(self, x: Inputs) -> list[Check]:
        return _squared_relu_slopes(x, {"a": x["a"], "b": x["b"].T})


class MatmulSquaredRelu(OpSubject):
    """Both matmuls with the squared ReLU. The backward's factors' names begin with `down_`."""

    hopper = "only"

    def strategy(self, draw: Draw) -> Inputs:
        m, F, C = _sizes(draw)
        down = {f"down_{name}": x for name, x in _factors(draw, m, F, C, transposed=False).items()}
        return _factors(draw, m, F, C, transposed=True) | down

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        names = [*FACTORS, *(f"down_{name}" for name in FACTORS)]
        return [dict(zip(names, 4 * (make.rows(C), make.fixed(C, C)), strict=True))]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        a, b, *adapter = map(up.real, FACTORS)
        y = gpu.matmul_squared_relu_forward(p, a, b, LoraTerm(*adapter))
        p.phase = "backward"
        a, b, *adapter = (up.real(f"down_{name}") for name in FACTORS)
        gpu.matmul_squared_relu_backward(p, a, b, LoraTerm(*adapter), y)

    def differences(self, x: Inputs) -> list[Check]:
        return _squared_relu_slopes(x, {name: x.get(f"down_{name}") for name in FACTORS})


def _squared_relu_slopes(x: Inputs, down: Inputs) -> list[Check]:
    """Finite differences in the forward's `a`. The product of `down` is the upstream gradient."""

    def forward(inputs: Arrays) -> Array:
        y: Array = expected("matmul_squared_relu_forward", {**inputs, "rounding": exact})["out"]
        return y

    dy = expected("adapted_matmul", down)["out"]
    d = expected("matmul_squared_relu_backward", {**down, "y": forward(x), "rounding": exact})
    return check_slopes(lambda inputs: forward(inputs) * dy, x, {"a": d["out"] @ x["b"]})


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
_RELU = replace(
    _FUSED, name="hopper-squared-relu", T=131, sums=False, swiglu=False, squared_relu=True
)
_FP8_SWIGLU = replace(
    _FUSED,
    name="hopper-fp8-swiglu",
    C=136,
    F=384,
    T=131,
    sums=False,
    processors=2,
    fp8=True,
    forms=Forms.BOTH,
)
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
    _RELU,
    replace(_FUSED, name="hopper-fp8-adapted", C=136, T=131, swiglu=False, processors=2, fp8=True),
    _FP8_SWIGLU,
    replace(
        _FP8_SWIGLU, name="hopper-fp8-swiglu-huge", T=9, rank=0, forms=Forms.CODES, magnitude=HUGE
    ),
    replace(
        _FP8_SWIGLU,
        name="hopper-fp8-squared-relu",
        T=9,
        rank=0,
        swiglu=False,
        squared_relu=True,
        forms=Forms.CODES,
    ),
]
SUBJECTS = {
    "adapted-matmul": AdaptedMatmul(),
    "matmul-swiglu": MatmulSwiglu(),
    "matmul-squared-relu": MatmulSquaredRelu(),
    "fused-fp8": FusedFp8(),
}

matmul = partial(Bug.of, file="kernels/hopper_matmul.cu", case="hopper-products",
                 op="adapted_matmul")  # fmt: skip
forward = partial(Bug.of, file="kernels/hopper_matmul.cu", case="hopper-products-tall",
                  op="matmul_swiglu_forward")  # fmt: skip
BUGS = [
    matmul("product-adds-nothing", Kind.TERM, "tile_of(sums, t) + widened", "widened",
           file="kernels/hopper_epilogue.cuh"),
    matmul("product-stored-too-soon", Kind.EARLY, "wait_for_tma_stores(), arrive(drained);",
           "arrive(drained), wait_for_tma_stores();", file="kernels/hopper_epilogue.cuh"),
    matmul("product-slope-of-gradient", Kind.FORMULA, "(unpack(inputs[i][0]))",
           "(load<RUN>(result(i, 0)))", after="squared_relu_slope",
           file="kernels/hopper_epilogue.cuh", case="hopper-squared-relu",
           op="matmul_squared_relu_backward"),
    matmul("product-relu-not-squared", Kind.FORMULA, "0 : e * e", "0 : e",
           file="kernels/squared_relu.cuh", case="hopper-squared-relu",
           op="matmul_squared_relu_forward"),
    matmul("product-adapter-of-first-rows", Kind.INDEX, "consumer_top(), rank);", "0, rank);"),
    matmul("product-slot-released", Kind.EARLY,
           "wgmma_wait<0>(), shared.pipeline.release(item++);",
           "shared.pipeline.release(item++), wgmma_wait<0>();"),
    matmul("product-dup-is-dgate", Kind.FORMULA, "swiglu.dup(dy)", "swiglu.dgate(dy)",
           file="kernels/hopper_epilogue.cuh", case="hopper-swiglu", op="matmul_swiglu_backward"),
    matmul("product-launched-without-rank", Kind.TERM, '"rank": rank}', '"rank": 0}',
           file="ops/hopper_matmul.py"),
    forward("product-up-beside-gate", Kind.INDEX, "j / OUTPUTS * n;", "j / OUTPUTS * OUTPUTS;",
            file="kernels/hopper_matmul.cuh", case="hopper-swiglu",
            check="matmul_swiglu_forward.gate_up"),
]  # fmt: skip
