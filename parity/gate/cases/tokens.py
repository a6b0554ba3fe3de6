"""The per-token ops by themselves, at values and sizes that the small models never reach."""

from dataclasses import dataclass, field

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops.attention import Heads
from gradgate.gpu.ops.cached_attention import cache_append
from gradgate.gpu.ops.embedding import embedding_backward, embedding_forward
from gradgate.gpu.ops.gated_wkv import VECTORS, Projections, gated_wkv_backward, gated_wkv_forward
from gradgate.gpu.ops.norm_shift import norm_shift_backward, norm_shift_forward
from gradgate.gpu.ops.pad import crop, pad
from gradgate.gpu.ops.rms_norm import rms_norm_backward, rms_norm_forward
from gradgate.gpu.ops.rope_table import rope_table
from gradgate.gpu.ops.spans import SPANS, longest_span
from gradgate.gpu.ops.swiglu import swiglu_backward, swiglu_forward
from gradgate.gpu.tensor import FLOAT32, INT32, Tensor
from gradgate.oracle.ops.unit_length import SHORTEST, unit_length_forward
from gradgate.oracle.spec.config import HEAD_SIZE
from gradgate.oracle.spec.transformer import Rope
from gradgate.parity.gate.cases.ops import OpCase
from gradgate.parity.samples import spread, uniform


@dataclass(frozen=True)
class NormCase(OpCase):
    """LayerNorm with a shift, and RMSNorm, on rows of H heads' width.

    If `extreme`, a third of the rows are so small that ε counts, and a third lie far from zero.
    """

    extreme: bool = False

    def _record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        rows, C, eps = self.B * self.T, self.H * HEAD_SIZE, 1e-5
        values = spread(rng, (rows, C))
        if self.extreme:
            values[::3] *= 3e-3
            values[1::3] += 300
        x, dy, dresidual = (self._upload(p, a) for a in (values, *spread(rng, (2, rows, C))))
        vectors, dvectors = (p.runtime.tensor(a, FLOAT32) for a in uniform(rng, (2, 3, C), 0.2, 1))

        stats = norm_shift_forward(p, x, positions, vectors).stats
        rms_norm_forward(p, x, vectors[0], eps)
        p.phase = "backward"
        dys = dy.reshape(1, rows, C)
        norm_shift_backward(p, dys, dresidual, x, positions, vectors, stats, dvectors, True)
        rms_norm_backward(p, dy, dresidual, x, vectors[0], eps, dvectors[0], True, p.empty(rows, C))


@dataclass(frozen=True)
class GatesCase(OpCase):
    """If `extreme`, keys are zero or too short to be normalised, and exp overflows in the gates."""

    extreme: bool = False
    span: int = SPANS[-1]  # or the longest that the card holds

    def _record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        shape, C = (self.B * self.T, self.H, HEAD_SIZE), self.H * HEAD_SIZE
        _, k, w, a, *_, v_gate = projections = spread(rng, (len(Projections._fields), *shape))
        if self.extreme:
            k[1], k[2] = 0, unit_length_forward(k[2]) * SHORTEST / 2
            for gate in (w, a, v_gate):
                gate[3] *= 100
        x = Projections(*(self._upload(p, array) for array in projections))
        dout, dv_later = (self._upload(p, array) for array in spread(rng, (2, *shape)))
        vectors = p.runtime.tensor(uniform(rng, (len(VECTORS), C), 0.5, 1.5), FLOAT32)
        inputs = x, vectors, positions, min(self.span, longest_span(p))

        _, y, trace = gated_wkv_forward(p, *inputs)
        assert y and trace
        p.phase = "backward"
        drk, dvectors = p.empty(2, *y.shape), p.empty(*vectors.shape, dtype=FLOAT32)
        gated_wkv_backward(p, dout, dv_later, *inputs, y, trace, drk[0], drk[1], dvectors, False)


@dataclass(frozen=True)
class WideCase(OpCase):
    """Rows of H heads' width, too wide for one turn of a block's loop or for one block."""

    def _record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        rows, C, V = self.B * self.T, self.H * HEAD_SIZE, 3

        def random(width: int) -> Tensor:
            return self._upload(p, spread(rng, (rows, width)))

        ids, gate_up = p.runtime.tensor(rng.integers(V, size=rows), INT32), random(2 * C)
        embedding_forward(p, ids, p.runtime.tensor(spread(rng, (V, C)), p.real))
        cache_append(p, random(3 * C), positions, random(2 * C), Heads(2 * HEAD_SIZE))
        swiglu_forward(p, gate_up)
        p.phase = "backward"
        swiglu_backward(p, random(C), gate_up, p.empty(rows, C))
        embedding_backward(p, random(C), ids, p.empty(V, C, dtype=FLOAT32), accumulate=False)


@dataclass(frozen=True)
class SkewedCase(OpCase):
    """The embedding's gradient where a few of V tokens fill most rows, and many never occur."""

    V: int = 64

    def _record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        rows, C = self.B * self.T, self.H * HEAD_SIZE
        tokens = rng.permutation(self.V)[rng.zipf(1.3, rows) % self.V]
        ids, dy = p.runtime.tensor(tokens, INT32), self._upload(p, spread(rng, (rows, C)))
        p.phase = "backward"
        embedding_backward(p, dy, ids, p.empty(self.V, C, dtype=FLOAT32), accumulate=False)


@dataclass(frozen=True)
class FarRopeCase(OpCase):
    """The rotations of tokens from `first` on."""

    rope: Rope = field(default_factory=Rope)
    first: int = 0

    def _record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        far = p.runtime.tensor(self.first + np.arange(self.T)[None], INT32)
        rope_table(p, far, self.rope, HEAD_SIZE)


@dataclass(frozen=True)
class WindowCase(OpCase):
    """An adapter's windows, each in an allocation of its own.

    In a model they are views of a flat buffer, where an overrun lands in a neighbour, not a band.
    """

    def _record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        inner, outer, corner = (self.T, 3), (self.T + 5, 8), (2, 4)
        pad(p, self._upload(p, spread(rng, inner)), p.empty(*outer), *corner, scale=1.5)
        p.phase = "backward"
        whole, out = (p.runtime.tensor(spread(rng, shape), FLOAT32) for shape in (outer, inner))
        crop(p, whole, out, *corner, scale=1.5, accumulate=True)
