"""Checks of the gated delta rule."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import delta_rule as gpu
from gradgate.gpu.ops.carried_state import CarriedState
from gradgate.gpu.ops.delta_gates import Gates
from gradgate.gpu.ops.delta_rule import (
    CHUNKS,
    HEAD_SIZES,
    TILE,
    DeltaHeads,
    DeltaResult,
    DeltaSaved,
    Qkv,
)
from gradgate.gpu.tensor import FLOAT32, INT32, Tensor
from gradgate.oracle.ops import delta_rule
from gradgate.oracle.ops.attention import share_heads_backward, share_heads_forward
from gradgate.oracle.ops.l2_norm import l2_norm_forward
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.ops.delta_rule_rounded import ChunkedDeltaRule
from gradgate.parity.samples import DOCUMENTS, HUGE, document_positions, spread, uniform
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.case import OpCase
from gradgate.parity.spec.reference import Expected, reference
from gradgate.parity.spec.rounding import Rounding, exact
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs, Maker, OpSubject, Uploads

# Beyond this many elements, the oracle's states for each token take too long, and the chunked form
# without rounding is the truth.
MOST_STATE_ELEMENTS = 1 << 24

QWEN_HEADS = DeltaHeads(128, 2)
GRADIENTS = ("dq", "dk", "dv", "dbeta", "dg")
STATES = ("before", "after", "dafter", "dbefore")
AXES = {"positions": "B _", "*": "BT HN"} | dict.fromkeys(("q", "k", "dq", "dk"), "BT GN")
AXES |= dict.fromkeys(("beta", "g", "dbeta", "dg"), "BT H1") | dict.fromkeys(STATES, "B H1 _ _")

AXIS_NAMES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("after", "dbefore"), ("batch", "head", "value channel", "key channel")),
    **dict.fromkeys(("dbeta", "dg"), ("tokens", "head")),
    "*": ("tokens", "heads"),
}


class _Rule:
    """The op's arguments as the oracle takes them, and both passes in either form."""

    def __init__(self, x: Inputs) -> None:
        self.positions, N = x["positions"], x["N"]
        B, T = self.positions.shape
        self.q, self.k, self.v = (x[name].reshape(B, T, -1, N) for name in "qkv")
        self.gates = x["beta"].reshape(B, T, -1), x["g"].reshape(B, T, -1)
        self.group, self.zero = x["group"], np.zeros((B, self.v.shape[2], N, N), self.v.dtype)
        self.continues = (self.positions[:, 0] > 0)[:, None, None, None]
        self.before = self.zero if x["before"] is None else x["before"] * self.continues
        self.chunked = None
        if x["rounding"] or T * self.zero.size > MOST_STATE_ELEMENTS:
            rounding = x["rounding"] or exact
            self.chunked = ChunkedDeltaRule(self.q, self.k, *self.gates, self.positions, rounding)

    def forward(self) -> tuple[Array, Array]:
        if self.chunked:
            return self.chunked.forward(self.v, self.before)
        q, k = (share_heads_forward(x, self.group) for x in (self.q, self.k))
        self.inputs = q, k, self.v, *self.gates
        y, self.states = delta_rule.delta_rule_forward(*self.inputs, self.before, self.positions)
        return y, self.states[-1]

    def backward(self, dy: Array, dafter: Array | None) -> list[Array]:
        self.forward()
        dy, dafter = dy.reshape(self.v.shape), self.zero if dafter is None else dafter
        if self.chunked:
            return self.chunked.backward(dy, dafter)
        dq, dk, *others, dbefore = delta_rule.delta_rule_backward(
            dy, dafter, self.states, *self.inputs, self.positions
        )
        shared = (share_heads_backward(d, self.group) for d in (dq, dk))
        return [*shared, *others, dbefore * self.continues]


@reference(AXES, internal=DeltaResult._fields[1:])
def delta_rule_forward(
    q: Array,
    k: Array,
    v: Array,
    beta: Array,
    g: Array,
    positions: Array,
    N: int,
    group: int,
    before: Array | None,
    after: Array | None,
    rounding: Rounding | None = None,
) -> Expected:
    y, state = _Rule(locals()).forward()
    return {"y": y.reshape(v.shape)} | ({} if after is None else {"after": state})


@reference(AXES)
def delta_rule_backward(
    dy: Array,
    q: Array,
    k: Array,
    v: Array,
    beta: Array,
    g: Array,
    positions: Array,
    N: int,
    group: int,
    before: Array | None,
    dafter: Array | None,
    dbefore: Array | None,
    rounding: Rounding | None = None,
) -> Expected:
    *grads, dstate = _Rule(locals()).backward(dy, dafter)
    named = {n: x.reshape(len(dy), -1) for n, x in zip(GRADIENTS, grads, strict=True)}
    return named | ({} if dbefore is None else {"dbefore": dstate})


def both_passes(
    p: Program,
    dy: Tensor,
    qkv: Qkv,
    gates: Gates,
    positions: Tensor,
    heads: DeltaHeads,
    carried: CarriedState,
    stages: int,
) -> None:
    _, *saved = gpu.delta_rule_forward(p, qkv, gates, positions, heads, carried, stages)
    p.phase = "backward"
    gpu.delta_rule_backward(
        p, dy, qkv, gates, positions, heads, DeltaSaved(*saved), carried, stages
    )


def unit_heads(x: Array, N: int) -> Array:
    return l2_norm_forward(x.reshape(-1, N)).reshape(x.shape)


@dataclass(frozen=True)
class DeltaCase(OpCase):
    """The rule on H value heads. The log-decays lie between -exp(`decays`), evenly in the exponent.

    A share of the tokens have -100 instead, which `wipes` the state. With `alike`, a head's keys
    have that much in common. If it is `carried`, the first row continues from a state.
    """

    heads: DeltaHeads = QWEN_HEADS
    decays: tuple[float, float] = (-7, 0)
    wipes: float = 0
    alike: float = 0
    carried: bool = False
    stages: int = 0

    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        (N, group), shape = self.heads, (self.B * self.T, self.H)
        q, k = spread(rng, (2, shape[0], self.H // group * N))
        k += self.alike * spread(rng, k.shape[1:])
        v, dy = (self.random(p, rng, self.H * N) for _ in range(2))
        qkv = Qkv(self.upload(p, unit_heads(q, N)), self.upload(p, unit_heads(k, N)), v)
        g = np.where(
            rng.random(shape) < self.wipes, -100, -np.exp(uniform(rng, shape, *self.decays))
        )
        gates = Gates(*(p.runtime.tensor(x, FLOAT32) for x in (uniform(rng, shape, 0, 1), g)))
        states = spread(rng, (4 * self.carried, self.B, self.H, N, N), self.magnitude / 4)
        if self.carried:
            places = document_positions(self.B, self.T, self.documents)
            places[0, : min((*self.documents[0], self.T))] += 7
            positions = p.runtime.tensor(places, INT32)
        carried = CarriedState(*(p.runtime.tensor(x, FLOAT32) for x in states))  # type: ignore[arg-type]
        both_passes(p, dy, qkv, gates, positions, self.heads, carried, self.stages)


class DeltaRule(OpSubject):
    op = "delta_rule"  # for its subclass in another file too
    intricate = True
    head_sizes: tuple[int, ...] = (32, *HEAD_SIZES)
    dinput = "dq"

    def strategy(self, draw: Draw) -> Inputs:
        heads, tiles = (
            DeltaHeads(draw.choice(self.head_sizes), draw.size(3)),
            (TILE, *CHUNKS.values()),
        )
        B, G, N = draw.size(2), draw.size(2), heads.N
        positions, H = (
            draw.positions(B, draw.size(200 * 32 // N + 30, *tiles), *tiles),
            G * heads.group,
        )
        rows, strongest = positions.size, draw.choice((0, -6, 3, 6))
        x = {name: unit_heads(draw.values(rows, G * N), N) for name in "qk"}
        x |= {name: draw.values(rows, H * N) for name in ("v", "dy")}
        x |= {"beta": draw.between(-0.1, 1.1, rows, H).clip(0, 1), "positions": positions}
        x |= {"g": -np.exp(draw.between(strongest - 8, strongest, rows, H))}
        if draw.one_in(3):
            x |= {name: draw.values(B, H, N, N) for name in STATES}
            x["positions"] = positions + 7 * (positions == np.arange(positions.shape[1]))
        return x | heads._asdict() | {"stages": draw.size(2)}

    def examples(self, make: Maker, C: int, N: int = 64) -> list[Inputs]:
        x = {name: make.rows(C, low=-0.125, high=0.125) for name in ("q", "k", "v", "dy")}
        gates = {"beta": make.rows(C // N, low=0), "g": make.rows(C // N, high=0)}
        return [x | gates | DeltaHeads(N)._asdict()]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        qkv, gates = Qkv(*map(up.real, Qkv._fields)), Gates(*map(up.float32, Gates._fields))
        carried, positions = CarriedState(*map(up.float32, STATES)), up.indices("positions", 2**31)
        heads = DeltaHeads(x["N"], x["group"])
        both_passes(p, up.real("dy"), qkv, gates, positions, heads, carried, x.get("stages", 0))


SMALL = DeltaCase("delta-rule", B=2, T=139, H=4, documents=DOCUMENTS, heads=DeltaHeads(32, 2))
_ROW = replace(SMALL, B=1, H=2, documents=())
_REAL = replace(_ROW, heads=QWEN_HEADS, hopper=False)
CASES = [
    SMALL,
    # On so many processors, each head is divided among blocks.
    replace(_REAL, name="delta-rule-real", alike=1, magnitude=HUGE, processors=8),
    # Whole heads in a block, and as little shared memory as any GPU has.
    replace(_REAL, name="delta-rule-whole", T=65, heads=DeltaHeads(128), stages=1),
    replace(_ROW, name="delta-rule-wiped", H=3, heads=DeltaHeads(64, 3), wipes=0.5),
    replace(_ROW, name="delta-rule-strong", decays=(3, 4.6)),  # dg is far below the other results
    replace(_ROW, name="delta-rule-lasting", T=300, decays=(-12, -6), alike=4),
    replace(
        SMALL, name="delta-rule-carried", T=70, documents=((), (9,)), decays=(-7, -3), carried=True
    ),
]
SUBJECTS = {"delta-rule": DeltaRule()}

forward = partial(Bug.of, file="kernels/delta_rule.cu", case="delta-rule", op="delta_rule_forward")
backward = partial(Bug.of, file="kernels/delta_rule.cu", case="delta-rule",
                   op="delta_rule_backward")  # fmt: skip
SCAN, TILES = "kernels/delta_scan.cuh", "kernels/delta_tiles.cuh"
BUGS = [
    forward("delta-crosses-documents", Kind.MASK, "places[i] == 0 ||", ""),
    forward("delta-state-never-fades", Kind.CARRY, "fade(s.factors), s.k.write", "s.k.write",
            file=SCAN),
    forward("delta-writes-outputs-as-errors", Kind.WIRING, "states, w, y);", "states, y, w);",
            after="scan.forward(s, chunk,"),
    forward("delta-key-head-by-remainder", Kind.INDEX, "head / (H / G);", "head % G;",
            file="kernels/delta_chunk.cuh"),
    backward("delta-copies-past-tail", Kind.TAIL, "if (t < tokens) put", "put", file=TILES),
    forward("delta-operand-not-transposed", Kind.TRANSPOSE, "read_shared<!TRANSPOSE, true>",
            "read_shared<true, true>", file="kernels/padded_tile.cuh"),
    forward("delta-quarters-unswapped", Kind.TRANSPOSE, "m % 2 * 2 + m / 2", "m",
            file="kernels/saved_tile.cuh"),
    forward("delta-stage-barrier", Kind.BARRIER, "__syncthreads();", "", before="if (STAGES == 2"),
    forward("delta-only-stage-barrier", Kind.BARRIER, "__syncthreads(),", "",
            case="delta-rule-whole"),
    forward("delta-barrier-before-pairs", Kind.BARRIER, "__syncthreads();", "",
            before="for (int tile = warp_index();"),
    backward("delta-transposes-too-soon", Kind.BARRIER, "__syncwarp();", "", file=SCAN,
             after="const Tokens& x) {", precisions=("strict",)),
    forward("delta-stores-too-soon", Kind.BARRIER, "__syncwarp();", "", file=SCAN,
            after="rounded(x[t]));"),
    backward("delta-decay-clamped", Kind.NUMERICS, "FORGOTTEN : logs[i];",
             "FORGOTTEN : fmaxf(logs[i], -20);", case="delta-rule-strong",
             only="delta_rule_backward.dg"),
    backward("delta-state-gradient-sign", Kind.SIGN, "*= -of_tokens", "*= of_tokens", file=SCAN),
    backward("delta-gradient-not-carried", Kind.CARRY, "factors, dafter, dbefore};",
             "factors, nullptr, dbefore};", before="scan_head<true>"),
    backward("delta-decay-misses-state", Kind.TERM, "decay * through + within + other_tokens",
             "within + other_tokens",
             file="kernels/delta_gradients.cuh", case="delta-rule-lasting",
             only="delta_rule_backward.dg"),
    backward("delta-last-head-of-group", Kind.OVERWRITE, "+= head.of_pairs(d,",
             "= head.of_pairs(d,"),
    backward("delta-slices-forget", Kind.CARRY, "dafter = dbefore", "pass",
             file="ops/delta_rule.py"),
    backward("delta-barrier-before-head", Kind.BARRIER, "__syncthreads();", "",
             before="s.head.dv.copy_out"),
    backward("delta-barrier-after-head", Kind.BARRIER, "__syncthreads();", "",
             before="if (c > 0) continue;"),
    backward("delta-barrier-after-heads", Kind.BARRIER, "__syncthreads();", "",
             after="rounded(dproducts[i])); });"),
]  # fmt: skip
