"""Checks of Muon's kernels. The gate's own cases, which take a model, check how they are joined."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import muon as gpu
from gradgate.gpu.ops.adamw import adamw_decide, settings_of
from gradgate.gpu.tensor import BFLOAT16, FLOAT32, FLOAT64, INT32, Tensor
from gradgate.oracle.optimizers import clipping, muon
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.optimizers import Muon
from gradgate.parity.compare import bounds
from gradgate.parity.compare.metric import largest
from gradgate.parity.samples import HUGE, spread, uniform
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.case import OpCase
from gradgate.parity.spec.reference import Expected, Versus, reference
from gradgate.parity.spec.rounding import Rounding
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Far, Inputs, Maker, OpSubject, Uploads

AXIS_NAMES = {"out": ("matrix", "row", "column"), "gram": ("matrix", "row", "column")}
FLAT = {"settings": "_", "verdict": "_", "*": "S"}


def orthogonalize_rounded(x: Array, rounding: Rounding) -> Array:
    """The oracle's `orthogonalize` in the kernels' algebra, rounded wherever they store."""
    if x.shape[0] > x.shape[1]:
        return orthogonalize_rounded(x.T, rounding).T
    (a, b, c), x, identity = Muon.coefficients, rounding(x), np.eye(len(x))
    y = rounding(x * c**0.25 / max(float(np.linalg.norm(x)), Muon.least_norm))
    for _ in range(Muon.iterations):
        root = rounding(rounding(y @ y.T) + b / (2 * c**0.5) * identity)
        y = rounding(rounding(rounding(root @ root) + (a - b * b / (4 * c)) * identity) @ y)
    return y / c**0.25


@reference(FLAT)
def muon_momentum(m: Array, grad: Array, settings: Array, verdict: Array) -> Expected:
    (norm, applied), direction = verdict, m
    if applied:
        clip = clipping.clip_factor(norm, Muon(*settings[:-1].tolist()).max_grad_norm)
        m, direction = muon.nesterov(grad * clip, m)
    return {"m": m, "direction": direction}


@reference({"x": "H S _", "out": "H"}, as_stored=True, sums=("out",))
def muon_measure(x: Array, written: Mapping[str, Array]) -> Expected:
    """Each matrix is measured against its own sum, or the least that Muon tells from zero."""
    squares = np.array([clipping.global_norm(np.array_split(own, 64)) ** 2 for own in x])
    scales = squares.clip(min=Muon.least_norm**2)
    return {"out": Versus(squares / scales, bounds.GATE, 1, got=written["out"] / scales)}


@reference({"squares": "H", "*": "H S S"})
def muon_normalize(x: Array, squares: Array, norm: float) -> Expected:
    return {"out": x * norm / np.sqrt(squares).clip(min=Muon.least_norm)[:, None, None]}


@reference({"gram": "H S S"})
def muon_shift(gram: Array, shift: float) -> Expected:
    """A sample has the same rows as columns, so its diagonal is part of the whole's."""
    return {"gram": gram + shift * np.eye(gram.shape[-1])}


@reference(FLAT)
def muon_update(
    weight: Array,
    rounded: Array | None,
    orthogonal: Array,
    scale: float,
    lr_scale: float,
    decays: bool,
    settings: Array,
    verdict: Array,
) -> Expected:
    if verdict[1]:
        step = Muon(*settings[:-1].tolist())
        weight = muon.descend(weight, scale * orthogonal, step, lr_scale, decays)
    new = Versus(weight, bounds.ADAMW, scale=max(1, largest(weight)))
    return dict.fromkeys(("weight",) if rounded is None else ("weight", "rounded"), new)


class Elementwise(OpSubject):
    """Each of the kernels on a stack of matrices, of which the flat ones skip `start` elements."""

    far = Far(C=16)

    def strategy(self, draw: Draw) -> Inputs:
        K, side = draw.size(3), draw.size(40, 8)
        shape = K, side, draw.size(300, 8, 64)
        return {
            "weight": draw.between(-1, 1, *shape),
            "grad": draw.values(*shape, odds=2),
            "m": draw.values(*shape, odds=3) / 1000,
            "x": draw.values(*shape, odds=2),
            "orthogonal": draw.between(-1, 1, *shape),
            "gram": draw.values(K, side, side),
            "squares": draw.choice((1e6, 0.25)),  # clipped or not
            "is_skipped": draw.one_in(4),
            "start": draw.choice((0, 0, 1, 2)) % (K * side),
            "decays": draw.one_in(2),
        }

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        x = {name: make.rows(2, C) for name in ("weight", "grad", "m", "x", "orthogonal")}
        return [x | {"gram": make.rows(4, 4), "squares": 4.0, "start": 0, "decays": True}]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        def flat(whole: Tensor) -> Tensor:
            return whole.reshape(-1)[x["start"] :]

        runtime, stack, weight = p.runtime, up.real("x"), flat(up.float32("weight"))
        trained = 0 if x.get("is_skipped") else 1
        settings = runtime.tensor(settings_of(bounds.ADAMW_SETTINGS, trained), FLOAT64)
        squares, loss = (runtime.tensor([value], FLOAT32) for value in (x["squares"], 0))
        updates, verdict = runtime.tensor([6], INT32), runtime.zeros((2,), FLOAT32)
        factors = adamw_decide(p, squares, loss, settings, updates, verdict)
        moving = flat(up.float32("m")), flat(up.float32("grad")), flat(p.empty(stack.size))
        gpu.muon_momentum(p, *moving, settings, verdict, factors)
        gpu.muon_normalize(p, stack, gpu.muon_measure(p, stack), 1.25, p.empty(*stack.shape))
        gpu.muon_shift(p, up.real("gram"), -1.5)
        rounded = flat(p.empty(stack.size)) if p.real == BFLOAT16 else None
        step = flat(up.real("orthogonal")), 3.0, 2.0, bool(x["decays"])
        gpu.muon_update(p, weight, rounded, *step, settings, verdict)


@dataclass(frozen=True)
class ElementwiseCase(OpCase):
    """B matrices of T rows. The second is zero, and the third is fainter than `least_norm`."""

    columns: int = 64
    start: int = 0

    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        shape = self.B, self.T, self.columns
        x = {name: spread(rng, shape, self.magnitude) for name in ("grad", "x", "orthogonal")}
        x["x"][1:2], x["x"][2:3] = 0, x["x"][2:3] * Muon.least_norm / 300
        x["weight"] = self.magnitude * uniform(rng, shape, -1, 1)
        x["m"] = spread(rng, shape, self.magnitude / 10)
        x["gram"] = spread(rng, (self.B, self.T, self.T))
        inputs = x | {"squares": 25.0, "start": self.start, "decays": bool(self.start)}
        Elementwise().record(p, Uploads(p, inputs), inputs)


CASES = [
    ElementwiseCase("muon-huge", B=2, T=128, magnitude=HUGE),
    ElementwiseCase("muon-unaligned", B=4, T=67, columns=131, start=3),
]
SUBJECTS = {"muon": Elementwise()}

bug = partial(Bug.of, file="kernels/muon.cu", case="muon-unaligned")
wiring = partial(Bug.of, case="muon", precisions=("strict",), check="qkv_proj.weight", only="muon ")
BUGS = [
    bug("muon-not-clipped", Kind.TERM, "left) * factors[CLIP]", "left)", op="muon_momentum"),
    bug("muon-not-nesterov", Kind.TERM, "mean + (g - mean) * rate, left", "mean, left",
        op="muon_momentum"),
    bug("muon-momentum-ignores-refusal", Kind.TERM, "if (!verdict[APPLIED]) g = mean;", "",
        op="muon_momentum", case="muon-refusals"),
    bug("muon-squares-overwritten", Kind.OVERWRITE, "total += some", "total = some",
        op="muon_measure"),
    bug("muon-zero-divides", Kind.NUMERICS, "fmaxf(sqrtf(squares[k]), least_norm)",
        "sqrtf(squares[k])", op="muon_normalize"),
    bug("muon-shifts-a-column", Kind.INDEX, "side + row % side", "side", op="muon_shift"),
    bug("muon-always-decays", Kind.TERM, "lr_scale, decays)", "lr_scale, 1)", op="muon_update",
        case="muon-huge"),
    bug("step-verdict-misread", Kind.INDEX, "GRAD_NORM, APPLIED }", "APPLIED, GRAD_NORM }",
        file="kernels/step.cuh", op="adamw_decide"),
    wiring("muon-iterations-cut", Kind.SHORT, "range(Muon.iterations)",
           "range(Muon.iterations - 1)", file="optimizers/newton_schulz.py",
           precisions=("strict", "fast")),
    wiring("muon-scaled-by-the-short-side", Kind.FORMULA, "max(matrix.shape)", "min(matrix.shape)",
           file="optimizers/muon.py"),
    wiring("muon-stack-mixed-up", Kind.INDEX, "matrix, y[k])", "matrix, y[0])",
           file="optimizers/muon.py", precisions=("strict", "fast")),
]  # fmt: skip
