"""Attention restated with an online softmax, and rounded where its kernels round.

It takes a block of keys at a time, so rows of any length fit.

Its distance from the oracle is what rounding alone costs, and sets the kernels' bound. Without
rounding it equals the oracle, and the tests hold it to that.

Rounded are: the probabilities and the scores' gradients where they enter a matmul, and the
stored output where the backward reads it. With a selection, so is what each block gives to a
query's output and to its gradient: those parts are stored before they are merged.
"""

from collections.abc import Iterator
from itertools import pairwise, product

import numpy as np

from gradgate.gpu.ops.attention import STAGE_TOKENS
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.spec.rounding import Rounding

Where = tuple[int, Array | slice, int]  # a row, some tokens, a head


class BlockwiseAttention:
    """Attention on (B,T,H,N), dense or over `selected` (B,T,H,top_k). Call `forward` first."""

    def __init__(
        self,
        q: Array,
        k: Array,
        v: Array,
        positions: Array,
        selected: Array | None,
        chunk: int,
        rounding: Rounding,
        window: int = 0,
    ) -> None:
        self.q, self.k, self.v, self.round = q, k, v, rounding
        self.positions, self.selected = positions, selected
        self.window = window or q.shape[1]
        self.chunk = STAGE_TOKENS if selected is None else chunk
        self.scale = q.shape[-1] ** -0.5

    def forward(self) -> Array:
        y = np.zeros(self.q.shape)
        largest, total = np.full((*y.shape[:-1], 1), -np.inf), np.zeros((*y.shape[:-1], 1))
        for queries, keys, scores in self._blocks():
            peak = np.maximum(largest[queries], scores.max(axis=-1, keepdims=True))
            shift = peak if self.selected is None else scores.max(axis=-1, keepdims=True)
            p, rescale = np.exp(scores - shift), np.exp(largest[queries] - peak)
            own_total = p.sum(axis=-1, keepdims=True)
            part = self._stored(self.round(p) @ self.v[keys], own_total)
            y[queries] = y[queries] * rescale + part * np.exp(shift - peak)
            total[queries] = total[queries] * rescale + own_total * np.exp(shift - peak)
            largest[queries] = peak
        self.lse = largest + np.log(total)
        return y / total

    def backward(self, dy: Array, y: Array) -> tuple[Array, Array, Array]:
        """Returns dq, dk and dv."""
        dq, dk, dv = (np.zeros(y.shape) for _ in range(3))
        delta = (dy * self.round(y)).sum(axis=-1, keepdims=True)
        for queries, keys, scores in self._blocks():
            p = np.exp(scores - self.lse[queries])
            dscores = self.round(p * (dy[queries] @ self.v[keys].T - delta[queries]))
            dq[queries] += self._stored(dscores @ self.k[keys] * self.scale)
            dk[keys] = dscores.T @ self.q[queries] * self.scale
            dv[keys] = self.round(p).T @ dy[queries]
        return dq, dk, dv

    def _stored(self, part: Array, unit: Array | float = 1) -> Array:
        return part if self.selected is None else self.round(part / unit) * unit

    def _blocks(self) -> Iterator[tuple[Where, Where, Array]]:
        """For each block of keys: the queries that see it, the keys, and their masked scores."""
        B, T, H, _ = self.q.shape
        for row, head in product(range(B), range(H)):
            for start, end in pairwise([*np.flatnonzero(self.positions[row] == 0), T]):
                for block, begin in enumerate(range(start, end, self.chunk)):
                    stop = min(begin + self.chunk, end)
                    later = np.arange(stop, min(stop + self.window - 1, end))
                    if self.selected is not None:
                        later = later[(self.selected[row, stop:end, head] == block).any(axis=-1)]
                    tokens = np.concatenate([np.arange(begin, stop), later])
                    queries, keys = (row, tokens, head), (row, slice(begin, stop), head)
                    scores = self.q[queries] * self.scale @ self.k[keys].T
                    behind = tokens[:, None] - np.arange(begin, stop)
                    scores[(behind < 0) | (behind >= self.window)] = -np.inf
                    yield queries, keys, scores
