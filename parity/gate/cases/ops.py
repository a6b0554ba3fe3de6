"""Ops by themselves, forward and backward, on inputs that no random model makes."""

from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from gradgate.gpu.graph.placement import place_apart
from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops.attention import RWKV_HEADS, Heads, attention_backward, attention_forward
from gradgate.gpu.ops.cross_entropy import cross_entropy
from gradgate.gpu.ops.moba import attention_pattern
from gradgate.gpu.ops.spans import SPANS, longest_span
from gradgate.gpu.ops.wkv import WkvInputs, wkv_backward, wkv_forward
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.tensor import FLOAT32, INT32, Tensor
from gradgate.oracle.ops.unit_length import unit_length_forward
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.config import HEAD_SIZE, Precision
from gradgate.parity.compare import kinds
from gradgate.parity.compare.sampling import Geometry
from gradgate.parity.gate.replay import Replay
from gradgate.parity.report.results import CaseResult
from gradgate.parity.samples import document_positions, random_batch, spread, uniform


@dataclass(frozen=True)
class OpCase(ABC):
    name: str
    B: int
    T: int
    H: int = 1
    documents: tuple[tuple[int, ...], ...] = ()

    def run(self, runtime: Runtime, precision: Precision, seed: int = 0) -> CaseResult:
        replay = Replay()
        replay(self.program(runtime, precision, seed))
        return CaseResult(self.name, precision, {kinds.OPS: replay.checks()})

    def program(self, runtime: Runtime, precision: Precision, seed: int = 0) -> Program:
        """Ready to run, on inputs of its own."""
        p = Program(runtime, precision)
        positions = runtime.tensor(document_positions(self.B, self.T, self.documents), INT32)
        self._record(p, positions, np.random.default_rng(seed))
        place_apart(p)
        runtime.load(p.variants)
        return p

    @abstractmethod
    def _record(self, p: Program, positions: Tensor, rng: Generator) -> None: ...

    def _upload(self, p: Program, array: Array) -> Tensor:
        return p.runtime.tensor(array.reshape(self.B * self.T, -1), p.real)


@dataclass(frozen=True)
class WkvCase(OpCase):
    """`carried` adds a random initial state, and a gradient for the final one.

    The first `strongest` tokens have the strongest decay and the rest the weakest; if that is 0,
    decays are random. With `aligned`, a head's tokens erase along nearly the same direction, as
    repeated tokens do, so each one depends strongly on all before it in its chunk.
    """

    carried: bool = False
    strongest: int = 0
    aligned: bool = False
    span: int = SPANS[-1]  # or the longest that the card holds

    def _record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        shape = self.B, self.T, self.H, HEAD_SIZE
        with ThreadPoolExecutor() as pool:
            r, k, v, dy, key = pool.map(lambda rng: spread(rng, shape), rng.spawn(5))
        if self.aligned:
            key += 3 * key[:, :1]
        w, key = uniform(rng, shape, -6, -0.5), unit_length_forward(key)
        if self.strongest:
            w[:, : self.strongest], w[:, self.strongest :] = -0.5, -12
        a, b = -key, key * uniform(rng, shape, 0, 1)
        x = WkvInputs(*(self._upload(p, array) for array in (r, w, k, v, a, b)))

        state, dfinal = None, None
        if self.carried:
            states = spread(rng, (2, self.B, self.H, HEAD_SIZE, HEAD_SIZE))
            state, dfinal = (p.runtime.tensor(array, FLOAT32) for array in states)
        span = min(self.span, longest_span(p))
        trace = wkv_forward(p, x, positions, span, state).trace
        p.phase = "backward"
        wkv_backward(p, self._upload(p, dy), x, positions, span, trace, state, dfinal)


@dataclass(frozen=True)
class AttentionCase(OpCase):
    """`sharpness` multiplies the scores. With `tied`, every block holds the same keys."""

    chunk: int = 64
    top_k: int = 0
    sharpness: float = 1
    tied: bool = False
    heads: Heads = RWKV_HEADS

    def _record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        N, group = self.heads
        values = spread(rng, (self.B, self.T, (self.H + 2 * self.H // group) * N))
        q, k, _ = Geometry(self.B, N, group).heads_of(values)
        q *= self.sharpness
        if self.tied:
            k[:] = k[:, np.arange(self.T) % self.chunk]
        qkv, dy = self._upload(p, values), self._upload(p, spread(rng, q.shape))
        pattern = attention_pattern(p, qkv, positions, self.chunk, self.top_k)
        attended = attention_forward(p, qkv, pattern, self.heads)
        p.phase = "backward"
        attention_backward(p, dy, qkv, pattern, attended, self.heads)


@dataclass(frozen=True)
class LossCase(OpCase):
    """L2Wrap as heavy as the loss: at its usual strength it is below the gate's bound.

    Logits are large, and so coarse that the largest is often tied. The padding is larger still.
    """

    V: int = 64

    def _record(self, p: Program, positions: Tensor, rng: Generator) -> None:
        logits = np.round(uniform(rng, (self.B, self.T, self.V + -self.V % 64), 60, 120) * 2) / 2
        logits[0, 0, self.V - 2 : self.V] = 125  # tied neighbours
        logits[..., self.V :] = 130
        batch = random_batch(rng, self.V, document_positions(self.B, self.T), ignored=0.3)
        targets = p.runtime.tensor(batch.targets.ravel(), INT32)
        weights = p.runtime.tensor([0.25, 0.002], FLOAT32)
        cross_entropy(p, self._upload(p, logits), targets, weights, self.V)
