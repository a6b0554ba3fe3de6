"""The gated delta rule restated in chunks, and rounded where its kernels round.

Its distance from the oracle is what rounding alone costs, and sets the kernels' bound. Without
rounding it equals the oracle, and the tests hold it to that. It keeps one state for each chunk, so
rows of any length fit. The names are those of delta_chunk.cuh.
"""

from functools import reduce
from typing import NamedTuple

import numpy as np

from gradgate.gpu.ops.delta_rule import CHUNKS, TILE
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.spec.rounding import Rounding

CHUNK = CHUNKS["fast"]
FORGOTTEN = -1000  # as in delta_rule.cu


class Chunk(NamedTuple):
    """A chunk's tokens (B,H,tokens,...). The factors for each token have a last axis of 1."""

    tokens: slice
    q: Array
    k: Array
    beta: Array
    decays: Array
    from_start: Array
    to_end: Array
    m: Array
    p: Array


class ChunkedDeltaRule:
    """The rule on q, k (B,T,G,N), beta, g (B,T,H) and positions (B,T). Call `forward` first."""

    def __init__(
        self, q: Array, k: Array, beta: Array, g: Array, positions: Array, rounding: Rounding
    ) -> None:
        self.round, self.scale, self.group = rounding, q.shape[-1] ** -0.5, g.shape[2] // q.shape[2]
        q, k = (x.swapaxes(1, 2).repeat(self.group, axis=1) for x in (q, k))
        g = np.where(positions[..., None] == 0, FORGOTTEN, g.astype(float).clip(min=FORGOTTEN))
        beta, g = (x.swapaxes(1, 2)[..., None] for x in (beta, g))
        parts = (slice(first, first + CHUNK) for first in range(0, positions.shape[1], CHUNK))
        self.chunks = [self._chunk(at, *(x[:, :, at] for x in (q, k, beta, g))) for at in parts]

    def forward(self, v: Array, state: Array) -> tuple[Array, Array]:
        """v (B,T,H,N), state (B,H,N,N) -> y, and the final state."""
        R, v, outputs = self.round, v.swapaxes(1, 2), []
        self.saved: list[tuple[Array, Array]] = []
        for c in self.chunks:
            S = R(state)
            w = self._solve(c.m, v[:, :, c.tokens] - c.from_start * (c.k @ S.mT))
            outputs.append(self.scale * c.from_start * (c.q @ S.mT) + c.p @ R(w))
            state = c.from_start[:, :, -1:] * state + R(c.to_end * c.beta * w).mT @ c.k
            self.saved.append((S, R(w)))
        return np.concatenate(outputs, axis=2).swapaxes(1, 2), state

    def backward(self, dy: Array, dstate: Array) -> list[Array]:
        """-> dq, dk, dv, dbeta, dg, and the initial state's gradient."""
        R, dy, parts = self.round, dy.swapaxes(1, 2), []
        for c, (S, w) in zip(self.chunks[::-1], self.saved[::-1], strict=True):
            d, dS = dy[:, :, c.tokens], R(dstate)
            dv = self._solve(c.m.mT, c.p.mT @ d + c.to_end * c.beta * (c.k @ dS.mT), backward=True)
            parts.append(self._gradients(c, d, dv, w, S, dS))
            dstate = c.from_start[:, :, -1:] * dstate + R(self.scale * c.from_start * d).mT @ c.q
            dstate = dstate - R(c.from_start * dv).mT @ c.k
        joined = (np.concatenate(x[::-1], axis=2).swapaxes(1, 2) for x in zip(*parts, strict=True))
        return [*joined, dstate]

    def _chunk(self, tokens: slice, q: Array, k: Array, beta: Array, g: Array) -> Chunk:
        running = g.cumsum(axis=2)
        logs = np.tril(running - running.mT), running, running[:, :, -1:] - running
        decays, from_start, to_end = (np.exp(x).astype(q.dtype) for x in logs)
        decays = np.tril(decays)
        m = -np.tril(k @ k.mT * decays, -1) * beta.mT
        p = self.round(self.scale * (q @ k.mT) * decays * beta.mT)
        return Chunk(tokens, q, k, beta, decays, from_start, to_end, m, p)

    def _solve(self, m: Array, x: Array, backward: bool = False) -> Array:
        """(I - m)⁻¹ x, by substitution in tiles."""
        R, solved = self.round, np.zeros_like(x)
        for first in range(0, x.shape[2], TILE)[:: -1 if backward else 1]:
            at = slice(first, first + TILE)
            own = m[:, :, at, at]
            inverse = np.linalg.inv(np.eye(own.shape[-1], dtype=x.dtype) - own)
            solved[:, :, at] = R(inverse) @ R(x[:, :, at] + R(m[:, :, at]) @ R(solved))
        return solved

    def _gradients(
        self, c: Chunk, dy: Array, exact_dv: Array, w: Array, S: Array, dS: Array
    ) -> list[Array]:
        def dots(a: Array, b: Array) -> Array:
            return (a * b).sum(axis=-1, keepdims=True)

        def summed(x: Array) -> Array:
            return x.reshape(len(x), -1, self.group, *x.shape[2:]).sum(axis=2)

        def accumulated(x: Array) -> Array:
            """Hopper's kernel rounds this sum after each value head."""
            first, *others = (x[:, member :: self.group] for member in range(self.group))
            return reduce(lambda total, own: self.round(total + own), others, self.round(first))

        dv = self.round(exact_dv)
        read, probed = self.scale * c.from_start * (dy @ S), -c.from_start * (dv @ S)
        written = c.to_end * (w @ dS)
        dp, dm = self.scale * (dy @ w.mT) * c.decays, -np.tril(dv @ w.mT * c.decays, -1)
        terms, to_state = dp * (c.q @ c.k.mT) + dm * (c.k @ c.k.mT), dots(c.k, written)
        dbeta = terms.sum(axis=-2) + to_state[..., 0]

        # All that arrives at a token from before token t, for each t, summed from t on.
        arriving = np.tril(terms * c.beta.mT, -1)
        earlier = np.pad(arriving[..., :-1], ((0, 0),) * 3 + ((1, 0),)).cumsum(axis=-1)
        dg = np.tril(earlier + dots(c.q, read) + dots(c.k, probed)).sum(axis=-2)
        dg[..., 1:] += (c.beta * to_state)[:, :, :-1, 0].cumsum(axis=-1)
        dg += c.from_start[:, :, -1] * (S * dS).sum(axis=(-2, -1))[..., None]

        dp, dm = (accumulated(x * c.beta.mT) for x in (dp, dm))
        q, k = c.q[:, :: self.group], c.k[:, :: self.group]
        dk = summed(probed + c.beta * written) + dp.mT @ q + (dm + dm.mT) @ k
        return [summed(read) + dp @ k, dk, exact_dv, dbeta, dg]
