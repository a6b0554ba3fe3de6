"""Checks of WKV. The truth is the oracle's token loop, and the chunked form sets the bound."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops import wkv as gpu
from gradgate.gpu.ops.spans import CHUNK, SPANS, longest_span
from gradgate.gpu.ops.wkv import WkvInputs
from gradgate.gpu.tensor import FLOAT32, Tensor
from gradgate.oracle.ops import wkv
from gradgate.oracle.ops.unit_length import unit_length_forward
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.layers import HEAD_SIZE
from gradgate.parity.ops.wkv_rounded import ChunkedWkv
from gradgate.parity.samples import DOCUMENTS, HUGE, spread, uniform
from gradgate.parity.spec.bug import Bug, Kind
from gradgate.parity.spec.case import OpCase
from gradgate.parity.spec.reference import Expected, added, reference
from gradgate.parity.spec.rounding import Rounding
from gradgate.parity.spec.strategies import Draw
from gradgate.parity.spec.subject import Inputs, LastRow, Maker, OpSubject, Uploads

AXES = {"positions": "B _", "*": "BT HN"} | dict.fromkeys(
    ("state", "final_state", "dstate", "dfinal_state"), "B H _ _"
)

STRONGEST, WEAKEST = -0.5, -20  # of w

STATE = ("batch", "head", "value channel", "key channel")
AXIS_NAMES = {"*state": STATE, "*": ("tokens", "heads")}


@reference(AXES, internal=("saved",))
def wkv_forward(
    r: Array,
    w: Array,
    k: Array,
    v: Array,
    a: Array,
    b: Array,
    positions: Array,
    state: Array | None,
    rounding: Rounding | None = None,
) -> Expected:
    y, final, _ = run_wkv(by_head(positions, r, w, k, v, a, b), state, positions, rounding)
    return {"y": y.reshape(positions.size, -1)} | ({} if state is None else {"final_state": final})


@reference(AXES)
def wkv_backward(
    dy: Array,
    r: Array,
    w: Array,
    k: Array,
    v: Array,
    a: Array,
    b: Array,
    positions: Array,
    state: Array | None,
    dfinal_state: Array | None,
    rounding: Rounding | None = None,
) -> Expected:
    dy, *inputs = by_head(positions, dy, r, w, k, v, a, b)
    *_, backward = run_wkv(inputs, state, positions, rounding)
    *grads, dstate = backward(dy, dfinal_state)
    expected = {f"d{c}": d.reshape(r.shape) for c, d in zip("rwkvab", grads, strict=True)}
    return expected | ({} if state is None else {"dstate": dstate})


def by_head(positions: Array, *tensors: Array) -> list[Array]:
    """Reshapes each (rows,C) to (B,T,H,N)."""
    return [x.reshape(*positions.shape, -1, HEAD_SIZE) for x in tensors]


def run_wkv(
    inputs: list[Array], state: Array | None, positions: Array, rounding: Rounding | None
) -> tuple[Array, Array, Callable[[Array, Array | None], Sequence[Array]]]:
    """Runs the token loop, or with a `rounding` the chunked form. A state that is None is zero.

    Returns y, the final state, and the backward pass as a function of their gradients.
    """
    r, w, k, v, a, b = inputs
    zeros = np.zeros((len(r), r.shape[2], HEAD_SIZE, HEAD_SIZE))
    if rounding:
        chunked = ChunkedWkv(r, w, k, v, a, b, positions, rounding, staged=True)
        y, final = chunked.forward(added(state, zeros))
        return y, final, lambda dy, dS: chunked.backward(dy, added(dS, zeros))
    y, states = wkv.wkv_forward(r, w, k, v, a, b, added(state, zeros), positions)
    saved = states, r, w, k, v, a, b, positions
    return y, states[-1].copy(), lambda dy, dS: wkv.wkv_backward(dy, added(dS, zeros), *saved)


@dataclass(frozen=True)
class WkvCase(OpCase):
    """WKV alone. `carried` adds a random initial state, and a gradient for the final one.

    The first `strongest` tokens have the strongest decay and the rest the weakest; if that is 0,
    decays are random. With `aligned`, a head's tokens erase along nearly the same direction, as
    repeated tokens do, so each one depends strongly on all before it in its chunk.
    """

    carried: bool = False
    strongest: int = 0
    aligned: bool = False
    span: int = SPANS[-1]  # or the longest that the GPU holds

    def record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        shape = self.B, self.T, self.H, HEAD_SIZE
        with ThreadPoolExecutor() as pool:
            r, k, v, dy, key = pool.map(
                lambda rng: spread(rng, shape, self.magnitude), rng.spawn(5)
            )
        if self.aligned:
            key += 3 * key[:, :1]
        w, key = uniform(rng, shape, -6, -0.5), unit_length_forward(key)
        if self.strongest:
            w[:, : self.strongest], w[:, self.strongest :] = -0.5, -12
        a, b = -key, key * uniform(rng, shape, 0, 1)
        x = WkvInputs(*(self.upload(p, array) for array in (r, w, k, v, a, b)))

        state, dfinal = None, None
        if self.carried:
            states = spread(rng, (2, self.B, self.H, HEAD_SIZE, HEAD_SIZE), self.magnitude**2)
            state, dfinal = (p.runtime.tensor(array, FLOAT32) for array in states)
        span = min(self.span, longest_span(p))
        wkv_saved = gpu.wkv_forward(p, x, positions, span, state).saved
        p.phase = "backward"
        gpu.wkv_backward(p, self.upload(p, dy), x, positions, span, wkv_saved, state, dfinal)


def draw_division(draw: Draw) -> Inputs:
    """Draws what divides a batch among blocks, from whole rows to a piece for each span."""
    return {"span": draw.choice(SPANS), "processors": draw.choice((2, 4, 7, 132))}


class Wkv(OpSubject):
    intricate = True

    def strategy(self, draw: Draw) -> Inputs:
        B, T, H = draw.size(2), draw.size(200, *SPANS), draw.size(2)
        shape, N = (B * T, H * HEAD_SIZE), HEAD_SIZE
        x = {name: draw.values(*shape, odds=8) for name in ("r", "k", "v", "dy")}
        # As in the model, a has length 1 or 0 and b points against it, or the state would explode.
        key = unit_length_forward(draw.values(B * T, H, N)).reshape(shape)
        rate = draw.between(*draw.choice([(0, 1), (0, 1), (1, 1), (0, 0)]), *shape)
        x |= {"w": self._decays(draw, B, T, H * N).reshape(shape), "a": -key, "b": key * rate}
        if draw.one_in(2):
            x |= {name: draw.values(B, H, N, N) for name in ("state", "dfinal_state")}
        return {"positions": draw.positions(B, T, *SPANS), **x, **draw_division(draw)}

    def examples(self, make: Maker, C: int) -> list[Inputs]:
        """Two tensors stand in for five, so that a huge batch fits on the device."""
        x = dict.fromkeys("rv", make.rows(C)) | dict.fromkeys(
            "kab", make.rows(C, low=-1 / 8, high=1 / 8)
        )
        return [x | {"w": make.rows(C, low=-4.5, high=-0.5), "dy": make.rows(C), "span": 32}]

    def far_examples(self, make: Maker, C: int) -> list[Inputs]:
        state = make.fixed(1, C // HEAD_SIZE, HEAD_SIZE, HEAD_SIZE).view(LastRow)
        return [{**x, "state": state, "dfinal_state": state} for x in self.examples(make, C)]

    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        inputs = WkvInputs(*map(up.real, WkvInputs._fields)), up.positions(), up.span()
        state, dfinal = up.float32("state"), up.float32("dfinal_state")
        wkv_saved = gpu.wkv_forward(p, *inputs, state).saved
        p.phase = "backward"
        gpu.wkv_backward(p, up.real("dy"), *inputs, wkv_saved, state, dfinal)

    def _decays(self, draw: Draw, B: int, T: int, C: int) -> Array:
        w = draw.between(-6, STRONGEST, B, T, C)
        match draw.choice(("mixed", "mixed", "strong, then weak", "weak, then strong", "extremes")):
            case "strong, then weak":
                w[:], w[:, : draw.size(T, CHUNK)] = WEAKEST, STRONGEST
            case "weak, then strong":
                w[:], w[:, : draw.size(T, CHUNK)] = STRONGEST, WEAKEST
            case "extremes":
                w[:] = draw.rng.choice([STRONGEST, WEAKEST], w.shape)
        return w


# With few processors a block takes a whole row on any GPU, and with enough a piece of one.
CASES = [
    WkvCase("wkv7-carried", B=3, T=139, H=2, documents=DOCUMENTS, carried=True, hopper=False),
    WkvCase("wkv7-decay", B=1, T=512, H=1, carried=True, strongest=256),
    WkvCase("wkv7-aligned", B=1, T=37, H=2, aligned=True, span=16),
    WkvCase("wkv7-pieces", B=2, T=217, documents=((70, 75),), carried=True, strongest=1, span=32,
            hopper=False, processors=8),
    WkvCase("wkv7-huge", B=1, T=139, documents=((100,),), carried=True, magnitude=HUGE),
]  # fmt: skip
SUBJECTS = {"wkv": Wkv()}

forward = partial(Bug.of, file="kernels/wkv_scan.cuh", case="wkv7-aligned", op="wkv_forward")
backward = partial(Bug.of, file="kernels/wkv_gradients.cuh", case="wkv7-aligned", op="wkv_backward")
chunk = partial(forward, file="kernels/wkv_chunk.cuh")
pieces = partial(forward, file="kernels/wkv_pieces.cuh", case="wkv7-pieces")
BUGS = [
    forward("wkv-state-across-documents", Kind.CARRY, "state[c] = Tile{};", "{}",
            case="wkv7-carried", check="wkv_forward.y"),
    forward("wkv-barrier-after-pairs", Kind.BARRIER, "chunk.sync();", "", before="Scanned scanned"),
    forward("wkv-barrier-after-output", Kind.BARRIER, "chunk.sync();", "", before="return s; }"),
    forward("handoff-unawaited", Kind.WAIT, "named_barrier<true>", "named_barrier<false>",
            case="wkv7-carried"),
    forward("handoff-never-given", Kind.ENDLESS, "WARPGROUPS > 1 && !chunk.last", "false",
            case="wkv7-carried", check="launch"),
    forward("handoff-to-nobody", Kind.STRAY, " && !chunk.last", "", case="wkv7-carried",
            check="launch"),
    forward("wkv-initial-state", Kind.CARRY, "summaries, state, piece", "summaries, nullptr, piece",
            file="kernels/wkv.cu", case="wkv7-carried"),
    chunk("wkv-barrier-within-decay", Kind.BARRIER, "chunk.sync();", "", after="+ total); }"),
    chunk("wkv-barrier-after-absorbing", Kind.BARRIER, "chunk.sync();", "", before="return decay"),
    pieces("wkv-state-transposed", Kind.TRANSPOSE, "read_tile(initial + state_offset(head, c), N)",
           "transposed(read_tile(initial + state_offset(head, c), N))"),
    pieces("pieces-transition-untransposed", Kind.TRANSPOSE, "summary.transition[c][i]",
           "summary.transition[i][c]"),
    pieces("pieces-first-summary-skipped", Kind.CARRY, "earlier = 0", "earlier = 1"),
    pieces("pieces-barrier-before-scans", Kind.BARRIER, "__syncthreads();", "",
           before="piece.each_step"),
    pieces("pieces-barrier-after-pairs", Kind.BARRIER, "chunk.sync();", ""),
    pieces("pieces-barrier-after-scans", Kind.BARRIER, "__syncthreads();", "", before="Summary&"),
    pieces("pieces-barrier-before-summary", Kind.BARRIER, "__syncthreads();", "",
           after="/ WARPGROUPS];"),
    pieces("pieces-barrier-after-summary", Kind.BARRIER, "__syncthreads();", "", after="sum; });"),
    pieces("pieces-barrier-before-scan", Kind.BARRIER, "__syncthreads();", "", before="} DEVICE"),
    pieces("pieces-barrier-after-scan", Kind.BARRIER, "__syncthreads();", "", after="return;"),
    pieces("summary-without-keys", Kind.INDEX, "k, w, k, v, a, b", "k, w, b, v, a, b",
           file="kernels/wkv.cu"),
    pieces("summary-without-dy", Kind.INDEX, "r, w, r, dy, a, b", "r, w, r, r, a, b",
           file="kernels/wkv.cu", op="wkv_backward"),
    forward("invert-barrier-after-store", Kind.BARRIER, "__syncwarp();", "", after="TILE, lower);",
            file="kernels/triangle.cuh"),
    forward("invert-barrier-after-solve", Kind.BARRIER, "__syncwarp();", "", after="* column[s]; }",
            file="kernels/triangle.cuh"),
    forward("invert-barrier-before-load", Kind.BARRIER, "__syncwarp();", "",
            before="return read_tile", file="kernels/triangle.cuh"),
    forward("wkv-too-little-shared", Kind.STRAY, "7 * CHUNK * row", "6 * CHUNK * row",
            file="ops/spans.py", check="launch"),
    backward("wkv-decay-of-state", Kind.TERM, "handed_on = carried +", "handed_on =",
             check="wkv_backward.dw"),
    backward("wkv-saved-state-unawaited", Kind.WAIT, "wait_for_copies();", ""),
    backward("wkv-barrier-after-saved-state", Kind.BARRIER, "chunk.sync();", "",
             before="recompute_recalled"),
    backward("wkv-barrier-after-scan", Kind.BARRIER, "chunk.sync();", "", before="pair_gradient"),
    backward("wkv-barrier-after-pair-gradients", Kind.BARRIER, "chunk.sync();", "",
             before="key_gradients"),
    backward("wkv-barrier-after-key-gradients", Kind.BARRIER, "chunk.sync();", "",
             before="return {s, decay}"),
    backward("wkv-dw-of-log-decay", Kind.FORMULA, "d.log_decay() * x.log_decay", "d.log_decay()",
             file="kernels/wkv.cu", check="wkv_backward.dw"),
    backward("order-forwards-both-ways", Kind.INDEX, "piece.chunks - 1 - step", "step",
             file="kernels/wkv_span.cuh"),
    backward("wkv-gradients-aliased", Kind.ALIAS, "*(p.empty(*dy.shape) for _ in x)",
             "*[p.empty(*dy.shape)] * len(x)", file="ops/wkv.py"),
]  # fmt: skip
