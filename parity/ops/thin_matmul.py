"""Checks of the matmul for a decoding step's few tokens."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import thin_matmul as gpu
from gradgate.oracle.ops.activations import squared_relu_forward
from gradgate.oracle.ops.linear import linear_forward
from gradgate.oracle.ops.swiglu import swiglu_forward
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.samples import HUGE, spread
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.decoding import DecodingSubject, Values
from gradgate.parity.spec.reference import Expected, reference
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs, Maker, Uploads

AXIS_NAMES = {"*": ("tokens", "channel")}


def _axes(arguments: Mapping[str, Any]) -> dict[str, str]:
    """Of a plain matmul only some columns are checked, since the head has so many."""
    if arguments["lora_w"] or arguments["activation"] in gpu.GATES:
        return {}
    stack = "_ " * (len(arguments["a"].shape) - 2)
    return {"b": stack + "S _", "add": stack + "_ S", "out": stack + "_ S"}


@reference(_axes)
def thin_matmul(
    a: Array,
    b: Array,
    lora_x: Array | None,
    lora_w: Array,
    scale: float,
    second: int | None,
    third: int | None,
    add: Array | None,
    activation: Any,
) -> Expected:
    y = a @ b.mT
    if lora_x is not None:
        ups = np.split(lora_w, [edge for edge in (second, third) if edge is not None])
        y += scale * np.hstack(list(map(linear_forward, np.hsplit(lora_x, len(ups)), ups)))
    if activation in gpu.GATES:
        gate, up = np.hsplit(y, 2)
        y = swiglu_forward(gate, up, activation)
    elif activation:
        y = squared_relu_forward(y)
    return {"out": y if add is None else y + add}


class ThinMatmul(DecodingSubject):
    far = None  # its rows do not grow

    def inputs(
        self,
        rng: Generator,
        values: Values,
        m: int,
        k: int,
        heights: Sequence[int],
        rank: int = 0,
        activation: str = "",
        squared: bool = False,
        stack: Sequence[int] = (),
        adds: bool = False,
    ) -> Inputs:
        """The `activation` is a gate's. Without one, the ReLU may be `squared`."""
        height, edges = sum(heights), np.cumsum(heights[:-1], dtype=int).tolist()
        x: dict[str, Any] = {
            "a": values(*stack, m, k),
            "b": spread(rng, (*stack, height, k), k**-0.5),
        }
        x |= {"activation": activation} if activation else {"squared": squared}
        x |= {"add": values(*stack, m, height // (2 if activation else 1))} if adds else {}
        if rank:
            x |= {"lora_x": values(m, rank * len(heights)), "scale": 0.003}
            x |= {"lora_w": spread(rng, (height, rank), 100)}
            x |= dict(zip(("second", "third"), edges, strict=False))
        return x

    def strategy(self, draw: Draw) -> Inputs:
        m, k = draw.size(gpu.MOST_ROWS), draw.size(3000, 32, 320, 2560, step=gpu.RUN)
        gate, heights = draw.choice(("", "", "", *gpu.GATES)), [draw.size(40, 8)]
        rank = draw.size(24, step=gpu.RUN) * draw.one_in(2)
        heights += heights if gate else [draw.size(20) for _ in range(draw.size(3) - 1)]
        stack = [draw.size(3)] if not (rank or gate) and draw.one_in(2) else []
        own = rank, gate, draw.one_in(3), stack, draw.one_in(2)
        return self.inputs(draw.rng, draw.values, m, k, heights, *own)

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        x = {"a": make.fixed(3, C), "b": make.fixed(C, C), "add": make.fixed(3, C)}
        return [x | {"lora_x": make.fixed(3, 8), "lora_w": make.fixed(C, 8), "scale": 0.5}]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        factors = up.real("lora_x"), up.real("lora_w"), x.get("scale", 0.0)
        adapter = gpu.ThinAdapter(*factors, x.get("second"), x.get("third"))
        activation = "squared_relu" if x.get("squared") else x.get("activation")
        gpu.thin_matmul(p, up.real("a"), up.real("b"), adapter, up.real("add"), activation)


SUBJECTS = {"thin-matmul": (THIN := ThinMatmul())}
CASES = [
    THIN.case("thin", HUGE, m=8, k=5400, heights=(19, 5, 11), rank=24, adds=True),
    THIN.case("thin-batch", HUGE, m=3, k=72, heights=(17,), stack=(3,), adds=True),
    THIN.case("thin-gated", m=5, k=1288, heights=(9, 9), rank=8, activation="gelu_tanh"),
    THIN.case("thin-squared", m=1, k=8, heights=(267,), squared=True),
]

bug = partial(Bug.of, file="kernels/thin_matmul.cu", case="thin", op="thin_matmul")
BUGS = [
    bug("thin-third-adapter", Kind.INDEX, "+ (own >= third)) *", ") *"),
    bug("thin-gate-is-up", Kind.INDEX, "+ row / OUTPUTS * n", "", case="thin-gated"),
    bug("thin-barrier", Kind.BARRIER, "__syncthreads();", ""),
    bug("strip-half-summed", Kind.TERM, ", mma(sum, a[1], b[1].t())", "",
        file="kernels/direct_tiles.cuh"),
]  # fmt: skip
