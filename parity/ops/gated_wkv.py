"""Checks of RWKV's fused time-mix: the gates, WKV and the readout."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import gated_wkv as gpu
from gradgate.gpu.ops.carried_state import CarriedState
from gradgate.gpu.ops.gated_wkv import VECTORS, Projections
from gradgate.gpu.ops.norm_shift import norm_shift_backward, norm_shift_forward
from gradgate.gpu.ops.spans import SPANS, longest_span
from gradgate.gpu.tensor import FLOAT32, INT32, Tensor
from gradgate.oracle.ops import gates, readout
from gradgate.oracle.ops.unit_length import SHORTEST, unit_length_forward
from gradgate.oracle.ops.value_blend import value_blend_backward, value_blend_forward
from gradgate.oracle.spec.arrays import Array, Weights
from gradgate.oracle.spec.layers import HEAD_SIZE
from gradgate.parity.compare.metric import Check
from gradgate.parity.ops.wkv import STATE, by_head, draw_division, run_wkv
from gradgate.parity.samples import FAR, HUGE, document_positions, spread, uniform
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.case import OpCase
from gradgate.parity.spec.reference import Expected, added, expected, reference
from gradgate.parity.spec.rounding import Rounding, exact
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs, Maker, OpSubject, Uploads

# Beyond this, every token's state is too much to keep, and the unrounded chunks are the truth.
MOST_TOKENS = 4096

GATES = ("raw_w", "raw_a", "v_gate")

AXES = {"positions": "B _", "vectors": "_ HN", "dvectors": "K HN", "*": "BT HN"}
AXES |= dict.fromkeys(("before", "after", "dafter", "dbefore"), "B H _ _")
AXIS_NAMES = {"after": STATE, "dbefore": STATE, "dvectors": ("heads",), "*": ("tokens", "heads")}


@reference(AXES, internal=("saved",))
def gated_wkv_forward(
    r: Array,
    raw_k: Array,
    raw_w: Array,
    raw_a: Array,
    raw_v: Array,
    g: Array,
    v_first: Array | None,
    v_gate: Array,
    vectors: Array,
    positions: Array,
    training: bool,
    before: Array | None,
    after: Array | None,
    learnt: bool,
    rounding: Rounding | None = None,
) -> Expected:
    p, stored = _weights(vectors), rounding or exact
    w, k, a, b = gates.gates_forward(gates.Raw(raw_k, raw_w, raw_a), p)
    v = raw_v if v_first is None else value_blend_forward(raw_v, v_first, v_gate, p["v0"])
    r, w, k, v, a, b, g = by_head(positions, r, w, k, v, a, b, g)
    takes = _takes_state(positions, learnt)
    state, form = None if before is None else takes * before, _form(positions, rounding)
    y, final, _ = run_wkv([r, w, k, stored(v), a, b], state, positions, form)
    out = readout.readout_forward(stored(y), r, k, stored(v), g, p)
    results = {"out": out, "y": y} if training else {"out": out}
    expected = {name: x.reshape(raw_k.shape) for name, x in results.items()}
    return expected | ({} if after is None else {"after": final})


@reference(AXES, sums=("dvectors",))
def gated_wkv_backward(
    dout: Array,
    dv_later: Array | None,
    r: Array,
    raw_k: Array,
    raw_w: Array,
    raw_a: Array,
    raw_v: Array,
    g: Array,
    v_first: Array | None,
    v_gate: Array,
    vectors: Array,
    positions: Array,
    y: Array,
    dvectors: Array | None,
    accumulate: bool,
    before: Array | None,
    dafter: Array | None,
    dbefore: Array | None,
    learnt: bool,
    rounding: Rounding | None = None,
) -> Expected:
    p, stored, raw = _weights(vectors), rounding or exact, gates.Raw(raw_k, raw_w, raw_a)
    w, k, a, b = gates.gates_forward(raw, p)
    v = raw_v if v_first is None else value_blend_forward(raw_v, v_first, v_gate, p["v0"])
    r, w, k, v, a, b, g, y, dout = by_head(positions, r, w, k, v, a, b, g, y, dout)

    dy, dr_bonus, dk_bonus, dv_bonus, dg, grads = readout.readout_backward(dout, y, r, k, v, g, p)
    takes = _takes_state(positions, learnt)
    state, form = None if before is None else takes * before, _form(positions, rounding)
    *_, backward = run_wkv([r, w, k, stored(v), a, b], state, positions, form)
    dr, dw, dk, dv, da, db, dstate = backward(stored(dy), dafter)
    totals = dr + dr_bonus, dw, dk + dk_bonus, dv + stored(dv_bonus), da, db, dg
    dr, dw, dk, dv, da, db, dg = (d.reshape(raw_k.shape) for d in totals)

    d, gate_grads = gates.gates_backward(gates.Gated(dw, dk, da, db), raw, p)
    expected = {"dr": dr, "draw_k": d.k, "draw_w": d.w, "draw_a": d.a, "dg": dg}
    if v_first is None:
        expected["draw_v"] = added(dv_later, dv)
    else:
        expected["draw_v"], dv_first, expected["dv_gate"], grads["v0"] = value_blend_backward(
            dv, raw_v, v_first, v_gate, p["v0"]
        )
        expected["dv_first"] = added(dv_later, dv_first)
    if dbefore is not None:
        expected["dbefore"] = takes * dstate
    if dvectors is not None:
        stacked = np.stack([(grads | gate_grads)[name].ravel() for name in p])
        expected["dvectors"] = added(dvectors, stacked, accumulate)
    return expected


def _form(positions: Array, rounding: Rounding | None) -> Rounding | None:
    """The rounding for `run_wkv`, which for many tokens must take the chunked form."""
    return rounding or (exact if positions.size > MOST_TOKENS else None)


def _takes_state(positions: Array, learnt: bool) -> Array:
    """For each row, whether it starts from the state before it."""
    return (bool(learnt) | (positions[:, 0] > 0))[:, None, None, None]


def _weights(vectors: Array) -> Weights:
    p = dict(zip(VECTORS, vectors, strict=False))
    return p | {"r_k": p["r_k"].reshape(-1, HEAD_SIZE)}


def _vectors(p: Program, vectors: Array, magnitude: float) -> Tensor:
    """Uploads them, scaled so that neither WKV's output nor the bonus hides the other."""
    vectors[:2] *= magnitude**1.25
    vectors[VECTORS.index("r_k")] /= magnitude**1.75
    return p.runtime.tensor(vectors, FLOAT32)


@dataclass(frozen=True)
class GatesCase(OpCase):
    """The time-mix. If `extreme`, keys are zero or too short to normalise, and exp overflows.

    The gates' inputs and biases are multiplied by `saturation`, and the keys by `keys`.
    """

    extreme: bool = False
    saturation: float = 1
    keys: float = 1
    span: int = SPANS[-1]  # or the longest that the GPU holds

    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        shape, C = (self.B * self.T, self.H, HEAD_SIZE), self.H * HEAD_SIZE
        projections = spread(rng, (len(Projections._fields), *shape), self.magnitude)
        _, k, w, a, *_, v_gate = projections
        k *= self.keys
        for gate in (w, a, v_gate):
            gate *= self.saturation / self.magnitude
        if self.extreme:
            k[1], k[2] = 0, unit_length_forward(k[2]) * SHORTEST / 2
            for gate in (w, a, v_gate):
                gate[3] *= 100
        x = Projections(*(self.upload(p, array) for array in projections))
        dout = self.random(p, rng, C)
        dv_later = self.upload(p, spread(rng, shape, self.magnitude**2.25))
        parameters = uniform(rng, (len(VECTORS), C), 0.5, 1.5)
        parameters[[VECTORS.index(bias) for bias in ("w0", "a0", "v0")]] *= self.saturation
        vectors = _vectors(p, parameters, self.magnitude)
        inputs = x, vectors, positions, min(self.span, longest_span(p))

        _, y, saved = gpu.gated_wkv_forward(p, *inputs)
        assert y and saved
        p.phase = "backward"
        drk = p.empty(2, *y.shape)
        results = drk[0], drk[1], p.empty(*vectors.shape, dtype=FLOAT32)
        gpu.gated_wkv_backward(p, dout, dv_later, *inputs, y, saved, *results, False)


@dataclass(frozen=True)
class CarriedStateCase(OpCase):
    """The token shift and the time-mix on a middle segment, with state carried in and out.

    Every row but the second continues a document, which in the last has `earlier` more tokens.
    If the state is `lasting`, it decays so slowly that it outlives a piece of the row.
    """

    earlier: int = 0
    lasting: bool = False
    span: int = SPANS[-1]  # or the longest that the GPU holds

    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        B, rows, C = self.B, self.B * self.T, self.H * HEAD_SIZE
        places = document_positions(B, self.T + 1, self.documents)[:, 1:]
        places[1] = np.arange(self.T)
        places[-1] += self.earlier
        positions = p.runtime.tensor(places, INT32)

        def carried(sizes: tuple[float, float], *entry: int) -> CarriedState:
            before, dafter = (
                p.runtime.tensor(spread(rng, (B, *entry), size), FLOAT32) for size in sizes
            )
            after, dbefore = (p.empty(B, *entry, dtype=FLOAT32) for _ in range(2))
            return CarriedState(before, after, dafter, dbefore)

        def vectors(count: int, lasting: bool = False) -> Tensor:
            parameters = uniform(rng, (count, C), 0.2, 1)
            if lasting:
                parameters[VECTORS.index("w0")] -= 5
            return _vectors(p, parameters, size)

        size = self.magnitude
        sizes = (1 if name in GATES else size for name in ("x", "dy", *Projections._fields))
        x, dy, *projections = (self.upload(p, spread(rng, (rows, C), own)) for own in sizes)
        norm, shift = (x, positions, vectors(3)), carried((size, size), C)
        span = min(self.span, longest_span(p))
        mix = Projections(*projections), vectors(len(VECTORS), self.lasting), positions, span
        state = carried((size**2, size), self.H, HEAD_SIZE, HEAD_SIZE)

        stats = norm_shift_forward(p, *norm, shift).stats
        _, y, saved = gpu.gated_wkv_forward(p, *mix, True, state)
        assert y and saved
        p.phase = "backward"
        norm_shift_backward(p, dy.reshape(1, rows, C), None, *norm, stats, vectors(3), False, shift)
        results = p.empty(rows, C), p.empty(rows, C), vectors(len(VECTORS))
        gpu.gated_wkv_backward(p, dy, None, *mix, y, saved, *results, False, state)


class GatedWkv(OpSubject):
    intricate = True
    dout = "dout"
    addends = ("dv_later",)

    def strategy(self, draw: Draw) -> Inputs:
        B, T, C = draw.size(2), draw.size(140, *SPANS), draw.size(3) * HEAD_SIZE
        blends = draw.one_in(2)
        names = [*Projections._fields[: None if blends else -2], "dout"]
        names += ["dv_later"] * draw.one_in(2)
        vectors = [draw.values(C, odds=10) for _ in VECTORS[: None if blends else -1]]
        return {name: draw.values(B * T, C, odds=10) for name in names} | {
            "positions": draw.positions(B, T, *SPANS),
            **draw_division(draw),
            "vectors": np.stack(vectors),
            "dvectors": draw.values(len(vectors), C),
            "accumulate": draw.one_in(3),
        }

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        """Three tensors stand in for ten, so that a huge batch fits on the device."""
        x = dict.fromkeys(("r", "raw_w", "raw_v", "v_gate"), make.rows(C))
        x |= dict.fromkeys(("raw_k", "raw_a", "g", "v_first"), make.rows(C))
        x |= dict.fromkeys(("dout", "dv_later"), make.rows(C))
        vectors = {name: make.fixed(len(VECTORS), C) for name in ("vectors", "dvectors")}
        return [x | vectors | {"span": 32, "accumulate": False}]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        projections = Projections(*map(up.real, Projections._fields))
        inputs = projections, up.float32("vectors"), up.positions(), up.span()
        _, y, saved = gpu.gated_wkv_forward(p, *inputs)
        assert y and saved
        p.phase = "backward"
        dout, dv_later, dvectors = up.real("dout"), up.real("dv_later"), up.float32("dvectors")
        results = p.empty(*y.shape), p.empty(*y.shape), dvectors
        gpu.gated_wkv_backward(p, dout, dv_later, *inputs, y, saved, *results, x["accumulate"])

    def differences(self, x: Inputs) -> list[Check]:
        """Replaces all-zero keys by faint ones, and removes the bias that would drown them.

        Around zero, WKV is linear in them only for steps that float64 cannot see beside the bias.
        """
        if not x["raw_k"].any():
            vectors = x["vectors"].copy()
            vectors[VECTORS.index("ln_x.bias")] = 0
            x = {**x, "raw_k": np.full_like(x["raw_k"], SHORTEST / 100), "vectors": vectors}
        y = expected("gated_wkv_forward", {**x, "training": True})["y"]
        return super().differences({**x, "y": y})


CASES = [
    GatesCase("gates-extreme", B=1, T=7, H=3, extreme=True),
    # The spans of GPUs with less shared memory, across documents.
    GatesCase("gates-short-spans", B=2, T=75, H=2, documents=((21, 23, 32),), span=32),
    CarriedStateCase("seams", B=3, T=75, H=2, documents=((21, 75),), hopper=False),
    CarriedStateCase("gates-pieces", B=3, T=53, documents=((30,),), lasting=True, span=16,
                     hopper=False, processors=12),
    GatesCase("gates-saturated", B=1, T=75, saturation=40),
    GatesCase("gates-faint-keys", B=1, T=7, keys=1e-8),
    GatesCase("gates-huge", B=1, T=75, magnitude=HUGE),
    CarriedStateCase("seams-far", B=3, T=37, earlier=FAR - 20, magnitude=1000),
]  # fmt: skip
SUBJECTS = {"gated-wkv": GatedWkv()}

forward = partial(Bug.of, file="kernels/gates.cuh", case="gates-extreme", op="gated_wkv_forward")
backward = partial(Bug.of, file="kernels/gated_wkv.cu", case="gates-extreme",
                   op="gated_wkv_backward")  # fmt: skip
BUGS = [
    forward("gates-zero-key", Kind.NUMERICS, "rsqrtf(fmaxf(e, NORM_EPS * NORM_EPS))", "rsqrtf(e)"),
    forward("readout-gate-squared", Kind.FORMULA, "s.V.fragment()) * gate.get()",
            "s.V.fragment()) * gate.get() * gate.get()", file="kernels/gated_wkv.cu"),
    forward("state-enters-new-document", Kind.MASK, "t + resumes > 0", "t > 0",
            file="kernels/wkv_chunk.cuh", case="seams"),
    forward("summary-without-blend", Kind.TERM, "vectors, v_first); summarize",
            "vectors, false); summarize", file="kernels/gated_wkv.cu", case="gates-pieces"),
    forward("summary-enters-new-document", Kind.MASK, "(piece, positions, resumes,",
            "(piece, positions, false,", file="kernels/gated_wkv.cu", case="gates-pieces"),
    backward("summary-without-weight", Kind.TERM, "gate.get() * p[WEIGHT]", "gate.get()",
             case="gates-pieces"),
    backward("partial-of-last-chunk", Kind.OVERWRITE, "dvector +=", "dvector =", case="seams",
             only="gated_wkv_backward.dvectors"),
    backward("gates-da-sign", Kind.SIGN, "keys.rate - d.a()", "keys.rate + d.a()",
             check="gated_wkv_backward.draw_k"),
    backward("partial-barrier", Kind.BARRIER, "chunk.sync();", "",
             only="gated_wkv_backward.dvectors"),
    backward("gates-slope-overflows", Kind.NUMERICS, "__expf(-fabsf(u))", "__expf(-u)",
             file="kernels/gates.cuh", check="gated_wkv_backward.draw_w"),
]  # fmt: skip
