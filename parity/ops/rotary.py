"""Checks of the bias, the q/k norm and RoPE's rotation."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import rotary as gpu
from gradgate.gpu.ops.attention import HEAD_SIZES, Heads
from gradgate.gpu.ops.rotary import HeadGradients, HeadVectors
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
AXES = dict.fromkeys(("raw", "dqkv", "out"), "S QKV") | {"table": "S _ _", "dbias": "QKV"}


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
) -> Expected:
    def rotated(x: Array, weight: Array | None) -> Array:
        normed = x if weight is None else rms_norm.rms_norm_forward(x, weight, eps)
        return rope_forward(normed, table[:, 0], table[:, 1])

    q, k, v = HeadLayout(N=N, group=group).heads_of(added(bias, raw))
    return {"out": np.hstack([rotated(q, q_norm), rotated(k, k_norm), v]).reshape(raw.shape)}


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
) -> Expected:
    heads_of, expected = HeadLayout(N=N, group=group).heads_of, {}
    dq, dk, dv = heads_of(dqkv)
    dq, dk = (rope_backward(d, table[:, 0], table[:, 1]) for d in (dq, dk))
    if raw is not None and q_norm is not None and k_norm is not None:
        q, k, _ = heads_of(raw)
        dq, dq_weight = rms_norm.rms_norm_backward(dq, q, q_norm, eps)
        dk, dk_weight = rms_norm.rms_norm_backward(dk, k, k_norm, eps)
        if dq_norm is not None:
            expected["dq_norm"] = added(dq_norm, dq_weight, accumulate)
            expected["dk_norm"] = added(dk_norm, dk_weight, accumulate)
    draw = np.hstack([dq, dk, dv]).reshape(dqkv.shape)
    if dbias is not None:
        expected["dbias"] = added(dbias, draw.sum(axis=0), accumulate)
    return {"dqkv": draw} | expected


@dataclass(frozen=True)
class RotaryCase(OpCase):
    """Far tokens' rotation: alone, after a bias, and after the norms."""

    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        def vector(size: int) -> Tensor:
            return p.runtime.tensor(spread(rng, (size,), self.magnitude), FLOAT32)

        N = 64
        heads, C = Heads(N, self.H), (self.H + 2) * N
        for sizes in ({}, {"bias": C}, {"q_norm": N, "k_norm": N}):
            vectors = HeadVectors(**{name: vector(size) for name, size in sizes.items()})
            grads = HeadGradients(**{f"d{name}": vector(size) for name, size in sizes.items()})
            angles = np.stack(rope_tables(FAR + np.arange(self.T), Rope(), N), axis=1)
            shared = p.runtime.tensor(angles, FLOAT32), vectors, heads, EPSILONS[0]
            p.phase, raw = "forward", self.random(p, rng, C)
            gpu.rotary_forward(p, raw, *shared)
            p.phase, kept = "backward", vectors.q_norm and raw
            gpu.rotary_backward(p, self.random(p, rng, C), kept, *shared, grads, True)


class Rotary(OpSubject):
    dout = dinput = "dqkv"

    def strategy(self, draw: Draw) -> Inputs:
        N, group = draw.choice(HEAD_SIZES), draw.choice((1, 2, 3))
        rows, C = draw.matrix(4 * (group + 2) * N, (group + 2) * N)
        table = np.stack(rope_tables(draw.rng.integers(2**17, size=rows), Rope(), N), axis=1)
        sizes = draw.choice([{}, {"bias": C}, {"q_norm": N, "k_norm": N}])
        if draw.one_in(2):
            sizes |= {f"d{name}": size for name, size in sizes.items()}
        return {name: draw.values(size) for name, size in sizes.items()} | {
            "raw": draw.values(rows, C, odds=3),
            "dqkv": draw.values(rows, C),
            "table": table.astype(np.float32),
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
        gpu.rotary_forward(p, raw, *shared)
        p.phase = "backward"
        grads, kept = HeadGradients(*map(up.float32, HeadGradients._fields)), vectors.q_norm and raw
        gpu.rotary_backward(p, up.real("dqkv"), kept, *shared, grads, x["accumulate"])


CASES = [RotaryCase("rotary-huge", B=1, T=259, H=2, magnitude=HUGE)]
SUBJECTS = {"rotary": Rotary()}

bug = partial(Bug.of, file="kernels/rotary.cu", case="qwen2-small", op="rotary_forward")
BUGS = [
    bug("rotary-turns-backwards", Kind.SIGN, "table, row, 1)", "table, row, -1)"),
    bug("rotary-value-bias", Kind.FORMULA, "head.rotates ? dx : dy;", "dx;", op="rotary_backward",
        check="rotary_backward.dbias.v"),
]  # fmt: skip
