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
    span: int,
    state: Array | None,
    rounding: Rounding | None = None,
) -> Expected:
    y, final, _ = run_wkv(by_head(positions, r, w, k, v, a, b), state, positions, span, rounding)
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
    span: int,
    state: Array | None,
    dfinal_state: Array | None,
    rounding: Rounding | None = None,
) -> Expected:
    dy, *inputs = by_head(positions, dy, r, w, k, v, a, b)
    *_, backward = run_wkv(inputs, state, positions, span, rounding)
    *grads, dstate = backward(dy, dfinal_state)
    expected = {f"d{c}": d.reshape(r.shape) for c, d in zip("rwkvab", grads, strict=True)}
    return expected | ({} if state is None else {"dstate": dstate})


def by_head(positions: Array, *tensors: Array) -> list[Array]:
    """Reshapes each (rows,C) to (B,T,H,N)."""
    return [x.reshape(*positions.shape, -1, HEAD_SIZE) for x in tensors]


def run_wkv(
    inputs: list[Array], state: Array | None, positions: Array, span: int, rounding: Rounding | None
) -> tuple[Array, Array, Callable[[Array, Array | None], Sequence[Array]]]:
    """Runs the token loop, or with a `rounding` the chunked form. A state that is None is zero.

    Returns y, the final state, and the backward pass as a function of their gradients.
    """
    r, w, k, v, a, b = inputs
    zeros = np.zeros((len(r), r.shape[2], HEAD_SIZE, HEAD_SIZE))
    if rounding:
        chunked = ChunkedWkv(r, w, k, v, a, b, positions, rounding, span)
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
        return {"positions": draw.positions(B, T, *SPANS), "span": draw.choice(SPANS)} | x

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


CASES = [
    WkvCase("wkv7-carried", B=3, T=139, H=2, documents=DOCUMENTS, carried=True),
    WkvCase("wkv7-decay", B=1, T=512, H=1, carried=True, strongest=256),
    WkvCase("wkv7-aligned", B=1, T=37, H=2, aligned=True, span=16),
    WkvCase("wkv7-many-heads", B=43, T=17, H=3, span=16),  # two windows, the second narrower
    WkvCase("wkv7-huge", B=1, T=139, documents=((100,),), carried=True, magnitude=HUGE),
]
SUBJECTS = {"wkv": Wkv()}

forward = partial(Bug.of, file="kernels/wkv_scan.cuh", case="wkv7-aligned", op="wkv_forward")
backward = partial(Bug.of, file="kernels/wkv_gradients.cuh", case="wkv7-aligned", op="wkv_backward")
BUGS = [
    forward("wkv-state-across-documents", Kind.CARRY, "state[c] = Tile{};", "{}",
            case="wkv7-carried", check="wkv_forward.y"),
    forward("wkv-state-transposed", Kind.TRANSPOSE, "read_tile(initial + rows(span) + TILE * c, N)",
            "widened(rounded(read_tile(initial + (span.head * N + TILE * c) * N + TILE * "
            "state_row(), N)).t())", case="wkv7-carried"),
    forward("wkv-barrier-after-pairs", Kind.BARRIER, "__syncthreads();", "", before="if (carries)"),
    forward("wkv-barrier-after-scan", Kind.BARRIER, "__syncthreads();", "",
            before="handoff.release", case="wkv7-carried"),
    forward("wkv-barrier-after-output", Kind.BARRIER, "__syncthreads();", "", before="return s; }"),
    forward("semaphore-unawaited", Kind.WAIT, "semaphore_wait(semaphore(span), span.step);", ";",
            check="launch"),
    forward("turn-never-given", Kind.ENDLESS, "handoff.release(span);", "", check="launch"),
    forward("wkv-initial-state", Kind.CARRY, "handoff{state,", "handoff{nullptr,",
            after="positions); Handoff", file="kernels/wkv.cu", case="wkv7-carried"),
    forward("wkv-barrier-within-decay", Kind.BARRIER, "__syncthreads();", "", after="+ total); }",
            file="kernels/wkv_chunk.cuh"),
    forward("wkv-barrier-after-absorbing", Kind.BARRIER, "__syncthreads();", "",
            before="return decay", file="kernels/wkv_chunk.cuh"),
    forward("invert-barrier-after-store", Kind.BARRIER, "__syncwarp();", "", after="TILE, lower);",
            file="kernels/triangle.cuh"),
    forward("invert-barrier-after-solve", Kind.BARRIER, "__syncwarp();", "", after="* column[s]; }",
            file="kernels/triangle.cuh"),
    forward("invert-barrier-before-load", Kind.BARRIER, "__syncwarp();", "",
            before="return read_tile", file="kernels/triangle.cuh"),
    forward("turns-not-cleared", Kind.ENDLESS, "semaphores[i] = 0", "{}",
            file="kernels/semaphores.cu", check="launch"),
    forward("wkv-too-little-shared", Kind.STRAY, "CHUNK * CHUNK) + 16", "CHUNK * CHUNK)",
            file="ops/spans.py", check="launch"),
    backward("wkv-decay-of-state", Kind.TERM, "(K); PerRow handed_on = carried +",
             "(K); PerRow handed_on =", check="wkv_backward.dw"),
    backward("wkv-barrier-after-pair-gradients", Kind.BARRIER, "__syncthreads();", "",
             before="key_gradients"),
    backward("wkv-barrier-after-key-gradients", Kind.BARRIER, "__syncthreads();", "",
             after="at_last();"),
    backward("wkv-dw-of-log-decay", Kind.FORMULA, "d.log_decay() * x.log_decay", "d.log_decay()",
             file="kernels/wkv.cu", check="wkv_backward.dw"),
    backward("order-forwards-both-ways", Kind.INDEX, "order.backward ? steps - 1 - step : step",
             "step", file="kernels/wkv_span.cuh"),
    backward("wkv-gradients-aliased", Kind.ALIAS, "*(p.empty(*dy.shape) for _ in x)",
             "*[p.empty(*dy.shape)] * len(x)", file="ops/wkv.py"),
]  # fmt: skip
