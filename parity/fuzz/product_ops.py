"""The products that are ours: with an adapter, with SwiGLU, and on 4 bits."""

from typing import Any

import numpy as np

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops.hopper_matmul import (
    CLUSTER,
    COLUMNS,
    ROWS,
    RUN,
    Factors,
    adapted_matmul,
    matmul_swiglu_backward,
    matmul_swiglu_forward,
)
from gradgate.gpu.ops.lora import RANKS, lora_backward
from gradgate.gpu.ops.nf4_matmul import nf4_matmul
from gradgate.oracle.ops.linear import linear_forward
from gradgate.oracle.ops.nf4 import quantize
from gradgate.oracle.rounding import exact
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.nf4 import BLOCK
from gradgate.parity.compare.metric import Check
from gradgate.parity.fuzz.dice import Dice
from gradgate.parity.fuzz.differences import Arrays, check_slopes
from gradgate.parity.fuzz.op_subject import OpSubject, Uploads, expected
from gradgate.parity.fuzz.trial import Inputs
from gradgate.parity.gate.cases.products import packed_matrix

BOX = 64  # the inner indices of one slot, and a worker's rows
BAND = 8 * CLUSTER * ROWS  # the rows that the clusters take before they go further down
FACTORS = ("a", "b", *Factors._fields)


class AdaptedMatmul(OpSubject):
    def draw(self, dice: Dice) -> Inputs:
        (m, n, k), transposed = _sizes(dice), dice.one_in(2)
        x = _factors(dice, m, n, k, transposed) | {"transpose_b": transposed}
        return x | ({"add": dice.values(m, n)} if dice.one_in(2) else {})

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        a, b, *adapter = map(up.real, FACTORS)
        adapted_matmul(p, a, b, x["transpose_b"], Factors(*adapter), up.real("add"))

    def differences(self, x: Inputs) -> list[Check]:
        return _left_slopes("adapted_matmul", x)


class MatmulSwiglu(OpSubject):
    """The backward's factors, which are another matrix's, have `down_` before their names."""

    def draw(self, dice: Dice) -> Inputs:
        m, F, C = _sizes(dice)
        down = _factors(dice, m, F, C, transposed=False)
        x = _factors(dice, m, 2 * F, C, transposed=True)
        x |= {f"down_{name}": factor for name, factor in down.items()}
        return x | {"gate_up": np.hstack([dice.values(m, F, odds=3) for _ in range(2)])}

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        a, b, *adapter = map(up.real, FACTORS)
        matmul_swiglu_forward(p, a, b, Factors(*adapter))
        p.phase = "backward"
        a, b, *adapter = (up.real(f"down_{name}") for name in FACTORS)
        matmul_swiglu_backward(p, a, b, Factors(*adapter), up.real("gate_up"))

    def differences(self, x: Inputs) -> list[Check]:
        down = {name: x.get(f"down_{name}") for name in FACTORS}
        dy = expected("adapted_matmul", down)["out"]

        def terms(inputs: Arrays) -> Array:
            y: Array = expected("swiglu_forward", inputs)["out"]
            return y * dy

        d = expected("matmul_swiglu_backward", {**down, "gate_up": x["gate_up"], "rounding": exact})
        return check_slopes(terms, x, {"gate_up": d["gate_up"]})


class Nf4Matmul(OpSubject):
    """The oracle quantises `weight`."""

    def draw(self, dice: Dice) -> Inputs:
        m, transposed = dice.size(270, 16, BOX, ROWS), dice.one_in(2)
        shape = dice.size(530, BLOCK, 128, 256, step=RUN), dice.size(9 * BLOCK, step=BLOCK)
        n, k = shape if transposed else shape[::-1]
        x = {"a": dice.values(m, k), "weight": dice.values(*shape, odds=3)}
        x |= {"add": dice.values(m, n)} if dice.one_in(2) else {}
        return x | {"transpose_b": transposed}

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        matrix = packed_matrix(p.runtime, x["weight"])
        nf4_matmul(p, up.real("a"), matrix, x["transpose_b"], up.real("add"))

    def differences(self, x: Inputs) -> list[Check]:
        stored = quantize(x["weight"])
        packed, scales = stored.packed.reshape(len(x["weight"]), -1), np.asarray(stored.scales)
        x = {**x, "packed": packed, "scales": scales, "rounding": exact}
        return _left_slopes("nf4_matmul", x)


class LoraBackward(OpSubject):
    def draw(self, dice: Dice) -> Inputs:
        m, rank = dice.size(270, 16, BOX), dice.choice(RANKS)
        widths = [dice.size(530, 128, 256, 512, step=RUN) for _ in range(dice.size(3))]
        n = sum(widths)
        x = {name: dice.values(n, rank) for name in ("b", "db")}
        x |= {"dy": dice.values(m, n), "narrow": dice.values(m, rank * len(widths))}
        scale = dice.choice((1.0, 2.0, 3**-0.5))
        return x | {"widths": np.array(widths), "scale": scale, "accumulate": dice.one_in(2)}

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        dy, narrow, b = map(up.real, ("dy", "narrow", "b"))
        widths = x["widths"].tolist()
        lora_backward(p, dy, narrow, b, widths, x["scale"], up.float32("db"), x["accumulate"])

    def differences(self, x: Inputs) -> list[Check]:
        def terms(inputs: Arrays) -> Array:
            bs = np.split(inputs["b"], np.cumsum(x["widths"])[:-1])
            outputs = map(linear_forward, np.hsplit(inputs["narrow"], len(bs)), bs)
            return x["scale"] * np.hstack(list(outputs)) * x["dy"]

        d = expected("lora_backward", {**x, "accumulate": False})
        return check_slopes(terms, x, {"narrow": d["out"], "b": d["db"]})


def _sizes(dice: Dice) -> tuple[int, int, int]:
    """m, n and k. A few have more rows than a band, and then a short sum."""
    n = dice.size(2 * COLUMNS + 2 * RUN, BOX, COLUMNS // 2, COLUMNS, step=RUN)
    if dice.one_in(12):
        return BAND - 2 + dice.size(ROWS + 4, ROWS), min(n, COLUMNS + RUN), RUN
    return dice.size(530, 16, BOX, ROWS, CLUSTER * ROWS), n, dice.size(264, BOX, step=RUN)


def _factors(dice: Dice, m: int, n: int, k: int, transposed: bool) -> dict[str, Any]:
    """Their sums are near 1 unless a factor is twisted, and so within SwiGLU's bend."""

    def pair(inner: int) -> tuple[Array, Array]:
        right = dice.values(*((n, inner) if transposed else (inner, n)), odds=8)
        return dice.values(m, inner, odds=8), right / inner**0.5

    rank = 0 if dice.one_in(3) else dice.size(2 * BOX + RUN, 16, BOX, step=RUN)
    return dict(zip(FACTORS, (*pair(k), *(pair(rank) if rank else ())), strict=False))


def _left_slopes(op: str, x: Inputs) -> list[Check]:
    """A product's backward pass is the same op with its right factor the other way round."""
    dy = np.random.default_rng(0).normal(size=expected(op, x)["out"].shape)
    turned = {**x, "a": dy, "transpose_b": not x["transpose_b"], "narrow": None, "add": None}
    grads = {"a": expected(op, turned)["out"]}
    if "narrow" in x:
        grads["narrow"] = expected(op, turned | {"b": x["wide"]})["out"]
    return check_slopes(lambda inputs: expected(op, inputs)["out"] * dy, x, grads)
