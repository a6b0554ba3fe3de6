"""Checks of RMSNorm. Its hard cases are norm_shift.py's, which run both norms."""

from functools import partial

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import rms_norm as gpu
from gradgate.oracle.ops import rms_norm
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.reference import Expected, added, reference
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs, Maker, OpSubject, Uploads

EPSILONS = (1e-6, 1e-5, 1e-2)

AXIS_NAMES = {"dweight": ("channel",), "*": ("tokens", "channel")}


@reference({"weight": "_", "*": "S _"})
def rms_norm_forward(
    x: Array, weight: Array, eps: float, offset: float | None, add: Array | None
) -> Expected:
    return {"out": added(add, rms_norm.rms_norm_forward(x, (offset or 0) + weight, eps))}


@reference({"weight": "_", "dweight": "_", "*": "S _"}, sums=("dweight",))
def rms_norm_backward(
    dy: Array,
    dresidual: Array | None,
    x: Array,
    weight: Array,
    eps: float,
    dweight: Array | None,
    accumulate: bool,
    y: Array | None,
    offset: float | None,
) -> Expected:
    weight = (offset or 0) + weight
    dx, grad = rms_norm.rms_norm_backward(dy, x, weight, eps)
    trainable = {} if dweight is None else {"dweight": added(dweight, grad, accumulate)}
    again = {} if y is None else {"y": rms_norm.rms_norm_forward(x, weight, eps)}
    return {"out": added(dresidual, dx)} | trainable | again


class RmsNorm(OpSubject):
    addends = ("dresidual",)

    def strategy(self, draw: Draw) -> Inputs:
        rows, C = draw.matrix(gpu.MAX_WIDTH, gpu.CHANNELS)
        x = {
            "x": draw.values(rows, C, odds=2),
            "weight": draw.values(C),
            "dy": draw.values(rows, C),
        }
        optional = {"dresidual": (rows, C), "dweight": (C,), "add": (rows, C)}
        x |= {name: draw.values(*shape) for name, shape in optional.items() if draw.one_in(2)}
        settings = {"eps": draw.choice(EPSILONS), "accumulate": draw.one_in(3)}
        return x | settings | {"writes_y": draw.one_in(2), "offset": draw.choice((0.0, 1.0))}

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        x = {name: make.rows(C) for name in ("x", "dy", "dresidual", "add")}
        vectors = {name: make.fixed(C) for name in ("weight", "dweight")}
        return [x | vectors | {"eps": 1e-2, "accumulate": False, "writes_y": True}]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        inputs = up.real("x"), up.float32("weight"), x["eps"]
        offset = x.get("offset", 0.0)
        gpu.rms_norm_forward(p, *inputs, offset, up.real("add"))
        p.phase = "backward"
        dy, dresidual, dweight = up.real("dy"), up.real("dresidual"), up.float32("dweight")
        y = p.empty(*dy.shape) if x.get("writes_y") else None
        gpu.rms_norm_backward(p, dy, dresidual, *inputs, dweight, x["accumulate"], y, offset)


SUBJECTS = {"rms-norm": RmsNorm()}

bug = partial(Bug.of, file="kernels/rms_norm.cu", case="norms-extreme", op="rms_norm_backward")
BUGS = [
    bug("rms-epsilon-outside-root", Kind.FORMULA,
        "rsqrtf(across_block<Sum>(sum(input * input)) / C + eps)",
        "1 / (sqrtf(across_block<Sum>(sum(input * input)) / C) + eps)", op="rms_norm_forward"),
    bug("rms-y-without-weight", Kind.TERM, "C, unit * w,", "C, unit,",
        only="rms_norm_backward.y"),
    bug("rms-backward-without-offset", Kind.TERM, "offset + block.read(weight, 0), dweight",
        "block.read(weight, 0), dweight", case="gemma3_text"),
]  # fmt: skip
