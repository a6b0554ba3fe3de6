"""RWKV's sequence ops on a segment with others on both sides, at sizes that take many blocks."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops.carried_state import CarriedState
from gradgate.gpu.ops.gated_wkv import VECTORS, Projections, gated_wkv_backward, gated_wkv_forward
from gradgate.gpu.ops.norm_shift import norm_shift_backward, norm_shift_forward
from gradgate.gpu.ops.spans import N, longest_span
from gradgate.gpu.tensor import FLOAT32, INT32, Tensor
from gradgate.parity.gate.cases.ops import OpCase
from gradgate.parity.samples import document_positions, spread, uniform


@dataclass(frozen=True)
class SeamCase(OpCase):
    """Every row but the second continues a document."""

    def _record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        B, rows, C = self.B, self.B * self.T, self.H * N
        places = document_positions(B, self.T + 1, self.documents)[:, 1:]
        places[1] = np.arange(self.T)
        positions = p.runtime.tensor(places, INT32)

        def seam(*entry: int) -> CarriedState:
            before, dafter = (p.runtime.tensor(a, FLOAT32) for a in spread(rng, (2, B, *entry)))
            after, dbefore = (p.empty(B, *entry, dtype=FLOAT32) for _ in range(2))
            return CarriedState(before, after, dafter, dbefore)

        def vectors(count: int) -> Tensor:
            return p.runtime.tensor(uniform(rng, (count, C), 0.2, 1), FLOAT32)

        x, dy, *projections = (self._upload(p, a) for a in spread(rng, (10, rows, C)))
        norm, shift = (x, positions, vectors(3)), seam(C)
        wkv = Projections(*projections), vectors(len(VECTORS)), positions, longest_span(p)
        state = seam(self.H, N, N)

        stats = norm_shift_forward(p, *norm, shift).stats
        _, y, trace = gated_wkv_forward(p, *wkv, seam=state)
        assert y and trace
        p.phase = "backward"
        norm_shift_backward(p, dy.reshape(1, rows, C), None, *norm, stats, vectors(3), False, shift)
        results = p.empty(rows, C), p.empty(rows, C), vectors(len(VECTORS))
        gated_wkv_backward(p, dy, None, *wkv, y, trace, *results, False, state)
