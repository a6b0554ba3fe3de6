"""Every op in a short program of its own, at any size and with almost nothing on the host."""

import numpy as np
import pytest

from gradgate.gpu.graph.program import Program
from gradgate.gpu.graph.programs import run_once
from gradgate.gpu.ops.activation import activation_backward, activation_forward
from gradgate.gpu.ops.adamw import (
    SEGMENT,
    Optimised,
    adamw_decide,
    adamw_measure,
    adamw_update,
    settings_of,
)
from gradgate.gpu.ops.attention import Heads, Pattern, attention_backward, attention_forward
from gradgate.gpu.ops.cached_attention import cache_append, cached_attention
from gradgate.gpu.ops.cross_entropy import cross_entropy
from gradgate.gpu.ops.embedding import embedding_backward, embedding_forward
from gradgate.gpu.ops.gated_wkv import VECTORS, Projections, gated_wkv_backward, gated_wkv_forward
from gradgate.gpu.ops.hopper_matmul import (
    Factors,
    adapted_matmul,
    matmul_swiglu_backward,
    matmul_swiglu_forward,
)
from gradgate.gpu.ops.lora import lora_backward
from gradgate.gpu.ops.matmul import matmul
from gradgate.gpu.ops.moba import moba_select
from gradgate.gpu.ops.nf4 import nf4_decode, nf4_encode
from gradgate.gpu.ops.nf4_matmul import nf4_matmul
from gradgate.gpu.ops.norm_shift import norm_shift_backward, norm_shift_forward
from gradgate.gpu.ops.pad import crop, pad
from gradgate.gpu.ops.reduce_partials import reduce_partials
from gradgate.gpu.ops.rms_norm import rms_norm_backward, rms_norm_forward
from gradgate.gpu.ops.rope_table import rope_table
from gradgate.gpu.ops.rotary import HeadGradients, HeadVectors, rotary_backward, rotary_forward
from gradgate.gpu.ops.spans import N, longest_span
from gradgate.gpu.ops.swiglu import swiglu_backward, swiglu_forward
from gradgate.gpu.ops.wkv import WkvInputs, wkv_backward, wkv_forward
from gradgate.gpu.tensor import FLOAT32, FLOAT64, INT32, UINT8, Tensor
from gradgate.oracle.spec.nf4 import BLOCK, NF4_VALUES
from gradgate.oracle.spec.transformer import Rope
from gradgate.parity.compare.bounds import ADAMW_SETTINGS
from gradgate.parity.compare.metric import compare_all
from gradgate.parity.gate.cases.products import packed_matrix
from gradgate.parity.gate.variants import can_run_hopper, forced

RECORDERS = {}
SPAN = 32  # or the longest that the card holds


class OpProgram:
    """B rows of T tokens and C channels. The last row is the same for any B; the others are zero.

    Inputs have no memory until `run`. They lie on a coarse grid, so a sum of their products is
    exact in any order. A `name` that begins with hopper_ takes Hopper's kernels, and skips the
    test where they do not run. Any other takes the portable ones.
    """

    def __init__(self, name, runtime, precision, B, T, C):
        self._hopper = name.startswith("hopper_")
        if self._hopper and not can_run_hopper(runtime, precision):
            pytest.skip("needs Hopper's kernels")
        self.p, self.B, self.T, self.C = Program(runtime, precision), B, T, C
        self._rng, self._tails = np.random.default_rng(0), {}
        self.positions = self.ending_in([np.arange(T)], INT32)
        self.last_tokens = (B - 1) * T + self._rng.permutation(T)
        with self.variants():
            RECORDERS[name](self.p, self, C)

    def variants(self):
        """Within this, ops take the same kernels as this program's."""
        return forced(self.p.runtime, self._hopper, self.p.runtime.processors)

    def ending_in(self, tail, dtype):
        tail = np.asarray(tail)
        tensor = self.p.empty(self.B * len(tail), *tail.shape[1:], dtype=dtype)
        self._tails[tensor] = tail
        return tensor

    def draw(self, *shape, low=-1, high=1):
        return low + (high - low) / 32 * self._rng.integers(33, size=shape)

    def rows(self, *shape, dtype=None, **limits):
        return self.ending_in(self.draw(self.T, *shape, **limits), dtype)

    def fixed(self, *shape, dtype=FLOAT32):
        """A tensor that does not grow with B."""
        return self.p.runtime.tensor(self.draw(*shape), dtype)

    @property
    def nbytes(self):
        buffers = {x.buffer for launch in self.p.launches for x, _ in launch.accesses()}
        return sum(buffer.nbytes for buffer in buffers)

    def run(self, inspector):
        runtime = self.p.runtime
        for tensor, tail in self._tails.items():
            tensor.buffer.memory = runtime.zeros(tensor.shape, tensor.dtype).buffer.memory
            runtime.upload(tensor[-len(tail) :], tail)
        run_once(self.p, inspector)

    def written(self):
        """The results and arguments that the ops write, by "call: op.name"."""
        targets = {x for launch in self.p.launches for x, writes in launch.accesses() if writes}
        return {
            f"{index}: {call.name}.{name}": x
            for index, call in enumerate(self.p.calls)
            for name, x in (flattened(call.arguments) | call.results).items()
            if isinstance(x, Tensor) and x in targets
        }


def flattened(arguments):
    """The fields of a named tuple count as arguments."""
    flat = {}
    for name, x in arguments.items():
        flat |= x._asdict() if isinstance(x, tuple) else {name: x}
    return flat


def run_poisoned(program):
    """An inspector that checks nothing, but fills each temporary with NaN before it is written."""
    for call in program.calls:
        for buffer in call.fresh:
            program.runtime.poison(buffer)
        for launch in call.launches:
            program.runtime.run(launch)


def failed(checks):
    assert checks
    return [check for check in checks if not check.passed]


def assert_close(got, expected, bound):
    failures = failed(compare_all(got, expected, bound))
    assert not failures, failures


def record_again(p, call, changes):
    """The same op on the same arguments, but for those in `changes`."""

    def changed(name, x):
        return x._make(map(changed, x._fields, x)) if isinstance(x, tuple) else changes.get(name, x)

    globals()[call.name](p, **{name: changed(name, x) for name, x in call.arguments.items()})


def recorder(record):
    RECORDERS[record.__name__.removeprefix("_")] = record
    return record


@recorder
def _head(p, make, V):
    x, weight, dlogits = make.rows(32), make.fixed(V, 32, dtype=p.real), make.rows(V)
    matmul(p, x, weight, transpose_b=True)
    matmul(p, dlogits, weight)
    matmul(p, dlogits, x, transpose_a=True, out=p.empty(V, 32, dtype=FLOAT32))


@recorder
def _loss(p, make, V):
    logits = make.rows(V + -V % 8, low=-8, high=8)
    targets = make.ending_in(V - 1 - np.arange(make.T), INT32)
    cross_entropy(p, logits, targets, p.runtime.tensor([1, 0.125], FLOAT32), V)


@recorder
def _embedding(p, make, C):
    """The table has a row for each token, so it grows too."""
    ids = make.ending_in(make.last_tokens, INT32)
    embedding_forward(p, ids, make.rows(C))
    embedding_backward(p, make.rows(C), ids, make.rows(C, dtype=FLOAT32), accumulate=False)


@recorder
def _activation(p, make, C):
    x = make.rows(C)
    activation_forward(p, x, "tanh")
    activation_backward(p, make.rows(C), x, "tanh")


@recorder
def _swiglu(p, make, C):
    gate_up = make.rows(2 * C)
    swiglu_forward(p, gate_up)
    swiglu_backward(p, make.rows(C), gate_up, make.rows(C))


@recorder
def _rms_norm(p, make, C):
    x, weight = make.rows(C), make.fixed(C)
    rms_norm_forward(p, x, weight, 1e-2)
    dy, dresidual, y = (make.rows(C) for _ in range(3))
    rms_norm_backward(p, dy, dresidual, x, weight, 1e-2, make.fixed(C), False, y)


@recorder
def _norm_shift(p, make, C):
    inputs = make.rows(C), make.positions, make.fixed(3, C)
    y, stats = norm_shift_forward(p, *inputs)
    dy = make.rows(C).reshape(*y.shape)
    norm_shift_backward(p, dy, make.rows(C), *inputs, stats, make.fixed(3, C), False)


@recorder
def _rope_table(p, make, C):
    rope_table(p, make.positions, Rope(), C)


@recorder
def _rotary(p, make, C):
    raw, table = make.rows(3 * C), make.rows(2, N // 2, dtype=FLOAT32)
    settings = table, HeadVectors(None, make.fixed(N), make.fixed(N)), Heads(), 1e-2
    rotary_forward(p, raw, *settings)
    gradients = HeadGradients(None, make.fixed(N), make.fixed(N))
    rotary_backward(p, make.rows(3 * C), raw, *settings, gradients, False)


def _attend(p, qkv, dy, pattern):
    attention_backward(p, dy, qkv, pattern, attention_forward(p, qkv, pattern))


@recorder
def _attention(p, make, C):
    _attend(p, make.rows(3 * C), make.rows(C), Pattern(make.positions))


RECORDERS["hopper_attention"] = _attention


@recorder
def _moba(p, make, C):
    qkv = make.rows(3 * C)
    selected = moba_select(p, qkv, make.positions, chunk=4, top_k=2)
    _attend(p, qkv, make.rows(C), Pattern(make.positions, selected, chunk=4))


@recorder
def _cache_append(p, make, C):
    positions = make.ending_in(make.last_tokens, INT32).reshape(1, -1)
    cache_append(p, make.rows(3 * C), positions, make.rows(2 * C), Heads())


@recorder
def _cached_attention(p, make, C):
    cache = make.fixed(make.T, 2 * C, dtype=p.real)
    cached_attention(p, make.rows(3 * C), make.positions.reshape(1, -1), cache, Heads())


# Where an op reads many tensors, a few stand in for them all, so that they fit on the device.
def _wkv_inputs(make, C):
    x, small = make.rows(C), make.rows(C, low=-1 / 8, high=1 / 8)
    return WkvInputs(x, make.rows(C, low=-4.5, high=-0.5), small, x, small, small)


@recorder
def _wkv(p, make, C):
    inputs = _wkv_inputs(make, C), make.positions, min(SPAN, longest_span(p))
    wkv_backward(p, make.rows(C), *inputs, wkv_forward(p, *inputs).trace)


@recorder
def _wkv_state(p, make, C):
    state = make.ending_in(make.draw(1, C // N, N, N), FLOAT32)
    wkv_forward(p, _wkv_inputs(make, C), make.positions, 16, state)


def _gated_inputs(p, make, C):
    x, y = make.rows(C), make.rows(C)
    projections = Projections(r=x, raw_k=y, raw_w=x, raw_a=y, raw_v=x, g=y, v_first=y, v_gate=x)
    return projections, make.fixed(len(VECTORS), C), make.positions, min(SPAN, longest_span(p))


@recorder
def _gated_wkv(p, make, C):
    inputs, d = _gated_inputs(p, make, C), make.rows(C)
    _, y, trace = gated_wkv_forward(p, *inputs)
    results = p.empty(*y.shape), p.empty(*y.shape), make.fixed(len(VECTORS), C)
    gated_wkv_backward(p, d, d, *inputs, y, trace, *results, False)


@recorder
def _gated_wkv_inference(p, make, C):
    gated_wkv_forward(p, *_gated_inputs(p, make, C), training=False)


@recorder
def _pad(p, make, C):
    pad(p, make.rows(C), make.rows(C + 3), top=0, left=1, scale=0.5)
    whole, part = make.rows(C + 3, dtype=FLOAT32), make.rows(C, dtype=FLOAT32)
    crop(p, whole, part, top=0, left=2, scale=0.5, accumulate=True)


@recorder
def _reduce_partials(p, make, C):
    reduce_partials(p, make.rows(C, dtype=FLOAT32), make.fixed(C), accumulate=True)


@recorder
def _nf4(p, make, _):
    weight, values = make.rows(BLOCK), p.runtime.tensor(NF4_VALUES, FLOAT32)
    blocks = weight.shape[0]
    packed, scales = p.empty(blocks, BLOCK // 2, dtype=UINT8), p.empty(blocks, dtype=FLOAT32)
    nf4_encode(p, weight, values, packed, scales)
    nf4_decode(p, packed, scales, values, p.empty(blocks, BLOCK))


@recorder
def _nf4_matmul(p, make, C):
    matrix, x, dy = packed_matrix(p.runtime, make.draw(C, BLOCK)), make.rows(BLOCK), make.rows(C)
    nf4_matmul(p, x, matrix, True, add=dy)
    nf4_matmul(p, dy, matrix, False)


RECORDERS["hopper_nf4_matmul"] = _nf4_matmul


@recorder
def _lora(p, make, C):
    b, db = make.fixed(2 * C, 16, dtype=p.real), make.fixed(2 * C, 16)
    lora_backward(p, make.rows(2 * C), make.rows(32), b, [C, C], 2.0, db, True)


@recorder
def _hopper_matmul(p, make, C):
    x, b = make.rows(C), make.fixed(C, C, dtype=p.real)
    for transposed in (True, False):
        adapted_matmul(p, x, b, transposed, Factors(x, b), add=make.rows(C))


@recorder
def _hopper_swiglu(p, make, C):
    x, widen, down = make.rows(C), *(make.fixed(n, C, dtype=p.real) for n in (2 * C, C))
    matmul_swiglu_forward(p, x, widen, Factors(x, widen))
    matmul_swiglu_backward(p, x, down, Factors(x, down), make.rows(2 * C))


@recorder
def _adamw(p, make, _):
    grad, weight, m = (make.rows(SEGMENT, dtype=FLOAT32) for _ in range(3))
    v = make.rows(SEGMENT, dtype=FLOAT32, low=1, high=2)
    state = Optimised(weight, m, v, make.rows(SEGMENT) if p.precision == "fast" else None)
    settings = p.runtime.tensor(settings_of(ADAMW_SETTINGS, trained=1), FLOAT64)
    shared = settings, p.runtime.tensor([6], INT32), make.fixed(2)
    factors = adamw_decide(p, adamw_measure(p, grad), make.fixed(1), *shared)
    groups = make.rows(2, dtype=FLOAT32, low=0.5, high=1)
    adamw_update(p, state, grad, groups, *shared, factors)
