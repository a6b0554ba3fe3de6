"""Checks of the bias, the q/k norm and RoPE's rotation."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import rotary as gpu
from gradgate.gpu.ops.attention import HEAD_SIZES, Heads
from gradgate.gpu.ops.rotary import HeadGradients, HeadVectors, RotaryOptions
from gradgate.gpu.tensor import FLOAT32, Tensor
from gradgate.oracle.ops import rms_norm
from gradgate.oracle.ops.rope import rope_backward, rope_forward, rope_tables
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.rope import Rope
from gradgate.parity.compare.sampling import HeadLayout
from gradgate.parity.ops.rms_norm import EPSILONS
from gradgate.parity.samples import FAR, HUGE, spread
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.case import OpCase
from gradgate.parity.spec.reference import Expected, added, reference
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs, Maker, OpSubject, Uploads

AXIS_NAMES = {"dbias": ("heads",), "d?_norm": ("channel",), "*": ("tokens", "heads")}
AXES = {"dbias": "QKV"} | dict.fromkeys(("raw", "dqkv", "out"), "S QKV")
AXES |= dict.fromkeys(("table", "q_table"), "S _ _")


def _steps(
    table: Array,
    q_table: Array | None,
    norms: tuple[Array | None, Array | None],
    offset: float | None,
    v_norm: bool,
    only_q: bool,
) -> list[tuple[Array | None, Array | None]]:
    """For each of q, k and v, its norm's whole weight and its table, if it has them."""
    q, k = (None if weight is None else (offset or 0) + weight for weight in norms)
    v = np.ones_like(k) if v_norm else None
    return [(q, table if q_table is None else q_table), (k, None if only_q else table), (v, None)]


@reference(AXES)
def rotary_forward(
    raw: Array,
    table: Array,
    bias: Array | None,
    q_norm: Array | None,
    k_norm: Array | None,
    N: int,
    group: int,
    eps: float,
    offset: float | None,
    v_norm: bool,
    only_q: bool,
    q_table: Array | None,
) -> Expected:
    steps, parts = _steps(table, q_table, (q_norm, k_norm), offset, v_norm, only_q), []
    for x, (weight, own) in zip(
        HeadLayout(N=N, group=group).heads_of(added(bias, raw)), steps, strict=True
    ):
        normed = x if weight is None else rms_norm.rms_norm_forward(x, weight, eps)
        parts.append(normed if own is None else rope_forward(normed, own[:, 0], own[:, 1]))
    return {"out": np.hstack(parts).reshape(raw.shape)}


@reference(AXES, sums=("dbias", "dq_norm", "dk_norm"))
def rotary_backward(
    dqkv: Array,
    raw: Array | None,
    table: Array,
    q_norm: Array | None,
    k_norm: Array | None,
    N: int,
    group: int,
    eps: float,
    dbias: Array | None,
    dq_norm: Array | None,
    dk_norm: Array | None,
    accumulate: bool,
    offset: float | None,
    v_norm: bool,
    only_q: bool,
    q_table: Array | None,
) -> Expected:
    heads_of, expected = HeadLayout(N=N, group=group).heads_of, {}
    steps = _steps(table, q_table, (q_norm, k_norm), offset, v_norm, only_q)
    parts, grads = heads_of(dqkv), (dq_norm, dk_norm, None)
    for i, (weight, own) in enumerate(steps):
        if own is not None:
            parts[i] = rope_backward(parts[i], own[:, 0], own[:, 1])
        if weight is not None and raw is not None:
            parts[i], dweight = rms_norm.rms_norm_backward(parts[i], heads_of(raw)[i], weight, eps)
            if grads[i] is not None:
                expected[f"d{'qk'[i]}_norm"] = added(grads[i], dweight, accumulate)
    draw = np.hstack(parts).reshape(dqkv.shape)
    if dbias is not None:
        expected["dbias"] = added(dbias, draw.sum(axis=0), accumulate)
    return {"dqkv": draw} | expected


@dataclass(frozen=True)
class RotaryCase(OpCase):
    """Far tokens' rotation of a `fraction` of each head: alone, after a bias, and after norms."""

    N: int = 64
    fraction: float = 1

    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        def vector(size: int) -> Tensor:
            return p.runtime.tensor(spread(rng, (size,), self.magnitude), FLOAT32)

        def table(first: int) -> Tensor:
            angles = rope_tables(first + np.arange(self.T), Rope(fraction=self.fraction), N)
            return p.runtime.tensor(np.stack(angles, axis=1), FLOAT32)

        N = self.N
        heads, C = Heads(N, self.H), (self.H + 2) * N
        for sizes, options in (
            ({}, RotaryOptions(q_table=table(3))),
            ({"bias": C}, RotaryOptions()),
            ({"q_norm": N, "k_norm": N}, RotaryOptions(offset=1)),
            ({"q_norm": N, "k_norm": N}, RotaryOptions(v_norm=True)),
            ({"q_norm": N}, RotaryOptions(only_q=True)),
        ):
            vectors = HeadVectors(**{name: vector(size) for name, size in sizes.items()})
            grads = HeadGradients(**{f"d{name}": vector(size) for name, size in sizes.items()})
            shared = table(FAR), vectors, heads, EPSILONS[0]
            p.phase, raw = "forward", self.random(p, rng, C)
            gpu.rotary_forward(p, raw, *shared, options)
            p.phase, kept = "backward", vectors.q_norm and raw
            gpu.rotary_backward(p, self.random(p, rng, C), kept, *shared, grads, True, options)


class Rotary(OpSubject):
    dout = dinput = "dqkv"

    def strategy(self, draw: Draw) -> Inputs:
        N, group = draw.choice(HEAD_SIZES), draw.choice((1, 2, 3))
        rows, C = draw.matrix(4 * (group + 2) * N, (group + 2) * N)
        rope = Rope(fraction=draw.choice((1, 0.25, 0.75)))
        angles = (rope_tables(draw.rng.integers(2**17, size=rows), rope, N) for _ in range(2))
        table, q_table = (np.stack(x, axis=1).astype(np.float32) for x in angles)
        sizes = draw.choice([{}, {"bias": C}, {"q_norm": N, "k_norm": N}, {"q_norm": N}])
        x: dict[str, Any] = {"q_table": q_table} if draw.one_in(3) else {}
        x |= {"v_norm": "k_norm" in sizes and draw.one_in(2), "only_q": [*sizes] == ["q_norm"]}
        if draw.one_in(2):
            sizes |= {f"d{name}": size for name, size in sizes.items()}
        x |= {name: draw.values(size) for name, size in sizes.items()}
        return x | {
            "raw": draw.values(rows, C, odds=3),
            "dqkv": draw.values(rows, C),
            "table": table,
            "offset": draw.choice((0.0, 1.0)),
            "N": N,
            "group": group,
            "eps": draw.choice(EPSILONS),
            "accumulate": draw.one_in(3),
        }

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        heads = Heads()
        x = {name: make.fixed(heads.N) for name in ("q_norm", "k_norm", "dq_norm", "dk_norm")}
        x |= {
            "raw": make.rows(3 * C),
            "dqkv": make.rows(3 * C),
            "table": make.rows(2, heads.N // 2),
        }
        return [x | heads._asdict() | {"eps": 1e-2, "accumulate": False}]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        raw, vectors = up.real("raw"), HeadVectors(*map(up.float32, HeadVectors._fields))
        shared = up.float32("table"), vectors, Heads(x["N"], x["group"]), x["eps"]
        given = {name: x[name] for name in ("offset", "v_norm", "only_q") if name in x}
        options = RotaryOptions(**given, q_table=up.float32("q_table"))
        gpu.rotary_forward(p, raw, *shared, options)
        p.phase = "backward"
        grads, kept = HeadGradients(*map(up.float32, HeadGradients._fields)), vectors.q_norm and raw
        gpu.rotary_backward(p, up.real("dqkv"), kept, *shared, grads, x["accumulate"], options)


CASES = [
    RotaryCase("rotary-huge", B=1, T=259, H=2, magnitude=HUGE),
    RotaryCase("rotary-partial", B=1, T=5, H=3, N=96, fraction=0.75),
]
SUBJECTS = {"rotary": Rotary()}

bug = partial(Bug.of, file="kernels/rotary.cu", case="qwen2-small", op="rotary_forward")
BUGS = [
    bug("rotary-turns-backwards", Kind.SIGN, "head.weight : x, 1)", "head.weight : x, -1)"),
    bug("rotary-value-bias", Kind.FORMULA, "if (BIAS) dvector", "if (BIAS && head.turns) dvector",
        op="rotary_backward", check="rotary_backward.dbias.v"),
    bug("rotary-pairs-whole-head", Kind.INDEX, "(slot < pairs ? pairs : N / 2)", "N / 2",
        case="rotary-partial"),
]  # fmt: skip
