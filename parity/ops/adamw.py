"""Checks of gradient clipping and AdamW. Their cases take a model, so they are the gate's own."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import adamw as gpu
from gradgate.gpu.ops.adamw import SEGMENT, AdamWState, settings_of
from gradgate.gpu.tensor import FLOAT32, FLOAT64, INT32
from gradgate.oracle.optimizers import adamw, clipping
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.optimizers import AdamW
from gradgate.parity.compare import bounds
from gradgate.parity.compare.metric import LEAST_SCALE, largest
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.reference import Expected, Versus, reference
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs, Maker, OpSubject, Uploads

PIECE = 1 << 14  # segments; a large model's gradient is never widened to float64 whole

AXIS_NAMES = {"*": ("segment", "element")}


@reference({"grad": "S _"}, as_stored=True, sums=("out",))
def adamw_measure(grad: Array) -> Expected:
    norm = clipping.global_norm(grad[first : first + PIECE] for first in range(0, len(grad), PIECE))
    # Float32 loses each square that is below its normal numbers, as of a gradient under 1e-19.
    lost = grad.size * LEAST_SCALE if norm else 0
    return {"out": Versus(np.array([norm**2]), bounds.GATE, max(norm**2, lost / bounds.GATE))}


@reference({"verdict": "K"}, internal=("out",))
def adamw_decide(squares: Array, loss: Array, settings: Array, updates: Array) -> Expected:
    norm = np.sqrt(squares[0])
    applied = np.isfinite(norm + loss[0]) and settings[-1] > 0
    count = Versus(updates + applied, bound=0)  # any relative bound lets a long run's count slip
    return {"verdict": np.array([norm, applied]), "updates": count}


@reference({"settings": "_", "updates": "_", "verdict": "_", "*": "S _"})
def adamw_update(
    weight: Array,
    m: Array,
    v: Array,
    rounded: Array | None,
    grad: Array,
    groups: Array,
    settings: Array,
    updates: Array,
    verdict: Array,
    written: Mapping[str, Array] | None,
) -> Expected:
    step, (norm, applied) = AdamW(*settings[:-1].tolist()), verdict
    if applied:
        clipped = grad * clipping.clip_factor(norm, step.max_grad_norm)
        weight, m, v = adamw.adamw_update(
            weight, clipped, (m, v), int(updates[0]), step, groups[:, :1], groups[:, 1:]
        )
        if written and step.eps:
            # Where float32 loses v, the step may be anything up to the one that eps alone limits.
            longest = step.lr * groups[:, :1] * abs(m) / (1 - step.beta1 ** updates[0]) / step.eps
            slack = np.where(v < LEAST_SCALE / bounds.GATE**2, longest, 0)
            weight = weight + np.nan_to_num(written["weight"] - weight).clip(-slack, slack)
    new = Versus(weight, bounds.ADAMW, scale=max(1, largest(weight)))
    copies = ("weight",) if rounded is None else ("weight", "rounded")
    return {"m": m, "v": v, **dict.fromkeys(copies, new)}


class Update(OpSubject):
    def strategy(self, draw: Draw) -> Inputs:
        segments = draw.size(200, 16, 64)
        settings = AdamW(
            lr=bounds.ADAMW_SETTINGS.lr,
            beta2=draw.choice((0.99, 0.999)),
            eps=draw.choice((1e-8, 1e-18)),
            weight_decay=draw.choice((0.1, 0)),
            max_grad_norm=draw.choice((1, 1e6)),
        )
        m = draw.values(segments, SEGMENT, odds=3) / 1000
        groups = [draw.rng.choice(options, segments) for options in ([1, 2], [0, 1])]
        return {
            "weight": draw.between(-1, 1, segments, SEGMENT),
            "grad": draw.values(segments, SEGMENT, odds=2),
            "m": m,
            "v": m * m * draw.between(1, 4, *m.shape),  # a mean's square is below the mean square
            "groups": np.stack(groups, axis=1).astype(np.float32),
            "settings": np.array(settings_of(settings, trained=1)),
            "updates": draw.choice((0, 1, 6, 100_000)),
        }

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        x = {name: make.rows(SEGMENT) for name in ("weight", "grad", "m")}
        x |= {"v": make.rows(SEGMENT, low=1, high=2), "groups": make.rows(2, low=0.5, high=1)}
        settings = np.array(settings_of(bounds.ADAMW_SETTINGS, trained=1))
        return [x | {"settings": settings, "updates": 6}]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        runtime, grad = p.runtime, up.float32("grad")
        rounded = None if p.real == FLOAT32 else up.real("weight")
        state = AdamWState(up.float32("weight"), up.float32("m"), up.float32("v"), rounded)
        settings = runtime.tensor(x["settings"].reshape(7), FLOAT64)
        shared = settings, runtime.tensor([x["updates"]], INT32), runtime.zeros((2,), FLOAT32)
        squares, loss = gpu.adamw_measure(p, grad), runtime.zeros((1,), FLOAT32)
        factors = gpu.adamw_decide(p, squares, loss, *shared)
        gpu.adamw_update(p, state, grad, up.float32("groups"), *shared, factors)


SUBJECTS = {"adamw": Update()}

decide = partial(Bug.of, file="kernels/adamw.cu", case="adamw-gentle", op="adamw_decide")
update = partial(Bug.of, file="kernels/adamw.cu", case="adamw-gentle", op="adamw_update")
BUGS = [
    decide("adamw-counter-wraps", Kind.NUMERICS, "++*updates", "*updates = u8(*updates + 1)",
           case="adamw-millionth-step"),
    update("adamw-corrections-wrap", Kind.NUMERICS, "[BETA2], double(*updates)",
           "[BETA2], double(short(*updates))", case="adamw-step-65536"),
    update("adamw-ignores-refusal", Kind.TERM, "|| !verdict[APPLIED]", ""),
    update("adamw-norm-overwritten", Kind.OVERWRITE, "total += g * g", "total = g * g",
           op="adamw_measure"),
]  # fmt: skip
