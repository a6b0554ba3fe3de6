"""Muon on the device: AdamW for the first buckets, and orthogonalised momentum for the others.

A rank may hold only pieces of a matrix, but must orthogonalise it whole. So each puts its pieces'
directions in place of the weights that the passes read, which are replaced in any case, and the
ranks gather those. A matrix is then orthogonalised by every rank that holds any of it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import NamedTuple

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops.muon import muon_momentum, muon_update
from gradgate.gpu.optimizers import newton_schulz
from gradgate.gpu.optimizers.adamw import DeviceAdamW
from gradgate.gpu.tensor import BFLOAT16, Tensor
from gradgate.gpu.weights.shards import Piece
from gradgate.oracle.spec.optimizers import Muon
from gradgate.oracle.spec.parameters import Parameter

# The elements that are orthogonalised side by side: at most so many, and this share of a rank's.
# Each takes up to four bfloat16 temporaries, so they need no more than AdamW's v would.
LARGEST_WAVE, WAVE_SHARE = 1 << 27, 0.5


class Matrix(NamedTuple):
    """Some or all rows of a parameter, their elements in the layout, and this rank's pieces."""

    parameter: Parameter
    shape: tuple[int, int]
    span: slice
    pieces: Sequence[Piece]


Stack = Sequence[Matrix]  # of one shape


class DeviceMuon(DeviceAdamW):
    @property
    def exchanged(self) -> list[tuple[Tensor, Tensor]]:
        real, shards = self._store.real, self._store.shards
        buckets = [] if shards.is_whole else shards.buckets
        return [(real[x.whole], real[x.part]) for x in buckets if x.is_orthogonalized]

    def record(self, p: Program, squares: Tensor, loss: Tensor, verdict: Tensor) -> None:
        factors = self._record_adamw(p, squares, loss, verdict)
        momentum = partial(self._momentum, p, verdict, factors)
        if not self._store.shards.is_whole:
            for matrix in self._matrices:
                momentum(matrix, self._real(matrix))
            return

        def start(stack: Stack, y: Tensor, spare: Tensor) -> None:
            for k, matrix in enumerate(stack):
                momentum(matrix, spare[k])
            newton_schulz.start(p, spare, y)

        self._record_waves(p, start, verdict)

    def record_rest(self, p: Program, verdict: Tensor) -> None:
        def start(stack: Stack, y: Tensor, spare: Tensor) -> None:
            for k, matrix in enumerate(stack):
                newton_schulz.start(p, self._real(matrix), y[k : k + 1])

        self._record_waves(p, start, verdict)

    def _record_waves(
        self, p: Program, start: Callable[[Stack, Tensor, Tensor], None], verdict: Tensor
    ) -> None:
        """Record each stage for all stacks of a wave, so that they get streams of their own."""
        for wave in self._waves():
            pairs = [[p.empty(len(stack), *stack[0].shape) for _ in range(2)] for stack in wave]
            for stack, pair in zip(wave, pairs, strict=True):
                start(stack, *pair)
            results = [newton_schulz.iterate(p, *pair) for pair in pairs]
            for stack, y in zip(wave, results, strict=True):
                for k, matrix in enumerate(stack):
                    self._update(p, verdict, matrix, y[k])

    def _momentum(
        self, p: Program, verdict: Tensor, factors: Tensor, matrix: Matrix, direction: Tensor
    ) -> None:
        m, grad = self._store.moments["m"].reshape(-1), self._store.grad.reshape(-1)
        for piece in matrix.pieces:
            tensors = m[piece.held], grad[piece.whole], direction.reshape(-1)[piece.within]
            muon_momentum(p, *tensors, self._settings, verdict, factors)

    def _update(self, p: Program, verdict: Tensor, matrix: Matrix, y: Tensor) -> None:
        master, real = self._store.master.reshape(-1), self._store.real.reshape(-1)
        scale = Muon.rms * math.sqrt(max(matrix.shape)) / newton_schulz.GAIN
        group = matrix.parameter.lr_scale, matrix.parameter.decays
        for piece in matrix.pieces:
            rounded = real[piece.whole] if real.dtype == BFLOAT16 else None
            tensors = master[piece.held], rounded, y.reshape(-1)[piece.within]
            muon_update(p, *tensors, scale, *group, self._settings, verdict)

    def _real(self, matrix: Matrix) -> Tensor:
        return self._store.real.reshape(-1)[matrix.span].reshape(1, *matrix.shape)

    def _waves(self) -> Iterator[list[Stack]]:
        """The matrices in waves of stacks. One that is larger than a wave has its own."""
        held = sum(x.held.stop - x.held.start for matrix in self._matrices for x in matrix.pieces)
        most, size = min(LARGEST_WAVE, WAVE_SHARE * held), 0
        wave = defaultdict[tuple[int, int], list[Matrix]](list)
        for matrix in sorted(self._matrices, key=lambda x: (-math.prod(x.shape), x.shape)):
            if wave and size + math.prod(matrix.shape) > most:
                yield [wave.pop(shape) for shape in list(wave)]
                size = 0
            wave[matrix.shape].append(matrix)
            size += math.prod(matrix.shape)
        if wave:
            yield list(wave.values())

    @cached_property
    def _matrices(self) -> list[Matrix]:
        """Those of which this rank holds anything."""
        shards, found = self._store.shards, []
        for name, parts in shards.matrices.items():
            first, C = shards.layout.elements_of(name).start, shards.table[name].shape[1]
            for rows in parts:
                span = slice(first + rows.start * C, first + rows.stop * C)
                if pieces := shards.pieces(span):
                    shape = rows.stop - rows.start, C
                    found.append(Matrix(shards.table[name], shape, span, pieces))
        return found
