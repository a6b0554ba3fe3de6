"""WKV restated in chunks, and rounded where its kernels round. The notation is wkv_chunk.cuh's.

Its distance from the oracle is what rounding alone costs, and sets the kernels' bound. Without
rounding it equals the oracle, and the tests hold it to that.

Rounded are: the absorbed keys R, A, B and K; the token-by-token matrices, the inverse and their
gradients; X, U and their gradients; and the state wherever it enters a matmul. With `staged`, as
in our own kernels, so are the gradients of R, A, B, K, V and the log-decay.
"""

import numpy as np

from gradgate.gpu.ops.spans import CHUNK
from gradgate.oracle.spec.arrays import Array
from gradgate.parity.spec.rounding import Rounding, exact


class ChunkedWkv:
    """WKV on inputs (B,T,H,N), held as (chunks,B,H,CHUNK,N). Call `forward` before `backward`."""

    def __init__(
        self,
        r: Array,
        w: Array,
        k: Array,
        v: Array,
        a: Array,
        b: Array,
        positions: Array,
        rounding: Rounding,
        staged: bool = False,
    ) -> None:
        self.T, self.round, self.staged = r.shape[1], rounding, staged
        self.starts = _chunks(((positions == 0) & (np.arange(self.T) > 0))[..., None, None])
        document = self.starts.cumsum(axis=-2)
        self.first, self.last = document == 0, document == document[..., -1:, :]
        self.whole = self.first[..., -1:, :]
        self.up_to = (document == document.mT) & np.tri(CHUNK, dtype=bool)
        self.before = self.up_to & ~np.eye(CHUNK, dtype=bool)

        self.log_decay = _chunks(-np.exp(w))
        g = self.log_decay.cumsum(axis=-2)
        self.faded, self.faded_before, self.grown = np.exp([g, g - self.log_decay, -g])
        self.decay = self.faded[..., -1:, :]
        self.V = _chunks(v)
        self.R, self.A = rounding(_chunks(r) * self.faded), rounding(_chunks(a) * self.faded_before)
        self.B, self.K = rounding(_chunks(b) * self.grown), rounding(_chunks(k) * self.grown)

        self.solve = rounding(np.linalg.inv(np.eye(CHUNK) - self.before * (self.A @ self.B.mT)))
        self.ak = rounding(self.before * (self.A @ self.K.mT))
        self.rb = rounding(self.up_to * (self.R @ self.B.mT))
        self.rk = rounding(self.up_to * (self.R @ self.K.mT))

    def forward(self, state: Array) -> tuple[Array, Array]:
        """Returns y and the final state."""
        self.S, self.U = np.empty((len(self.V), *state.shape)), np.empty_like(self.V)
        for n, V in enumerate(self.V):
            self.S[n] = self.round(state)
            X = self.first[n] * (self.A[n] @ self.S[n].mT) + self.ak[n] @ V
            self.U[n] = self.round(self.solve[n] @ self.round(X))
            state = self._after(n, state)
        Y = self.first * (self.R @ self.S.mT) + self.rb @ self.U + self.rk @ self.V
        return self._tokens(Y), state

    def backward(self, dy: Array, dstate: Array) -> list[Array]:
        """Returns dr, dw, dk, dv, da, db and dstate."""
        R, A, B, K, V, U, S = self.R, self.A, self.B, self.K, self.V, self.U, self.S
        dY, dS, dX = _chunks(dy), np.empty_like(S), np.empty_like(U)
        for n in reversed(range(len(V))):
            dstate = dstate * self.decay[n]
            dS[n] = self.round(dstate)
            dU = self.last[n] * (B[n] @ dS[n].mT) + self.rb[n].mT @ dY[n]
            dX[n] = self.round(self.solve[n].mT @ self.round(dU))
            read = (self.first[n] * dY[n]).mT @ R[n] + (self.first[n] * dX[n]).mT @ A[n]
            dstate = self.whole[n] * dstate + read
        dV = self.last * (K @ dS.mT) + self.ak.mT @ dX + self.rk.mT @ dY

        dab, dak = self.round(self.before * (dX @ U.mT)), self.round(self.before * (dX @ V.mT))
        drb, drk = self.round(self.before * (dY @ U.mT)), self.round(self.before * (dY @ V.mT))
        dB, dK = self.last * (U @ dS), self.last * (V @ dS)
        dR, dA, carried = self.first * (dY @ S), self.first * (dX @ S), _total(self.whole * S * dS)
        handed_on = carried + _total(dB * B + dK * K)
        first = carried + _total(dR * R) + _total((dA * A)[..., 1:, :])
        dR, dA = dR + drb @ B + drk @ K, dA + dab @ B + dak @ K
        dB, dK = dB + dab.mT @ A + drb.mT @ R, dK + dak.mT @ A + drk.mT @ R

        remaining = np.flip(np.flip(dR * R + dA * A - dB * B - dK * K, -2).cumsum(axis=-2), -2)
        later = ~self.starts * (handed_on + remaining - dA * A)
        dlog_decay = np.concatenate([first, later[..., 1:, :]], axis=-2)
        own_b, own_k = np.vecdot(dY, U)[..., None], np.vecdot(dY, V)[..., None]
        dR, dB, dK = dR + own_b * B + own_k * K, dB + own_b * R, dK + own_k * R
        absorbed = map(self.round if self.staged else exact, (dR, dlog_decay, dK, dV, dA, dB))
        factors = self.faded, self.log_decay, self.grown, 1, self.faded_before, self.grown
        return [*(self._tokens(d * x) for d, x in zip(absorbed, factors, strict=True)), dstate]

    def _after(self, n: int, state: Array) -> Array:
        U, V = self.last[n] * self.U[n], self.last[n] * self.V[n]
        return (self.whole[n] * state + U.mT @ self.B[n] + V.mT @ self.K[n]) * self.decay[n]

    def _tokens(self, x: Array) -> Array:
        _, B, H, _, N = x.shape
        return x.transpose(1, 0, 3, 2, 4).reshape(B, -1, H, N)[:, : self.T]


def _chunks(x: Array) -> Array:
    B, T, H, N = x.shape
    padded = np.pad(x, ((0, 0), (0, -T % CHUNK), (0, 0), (0, 0)))
    return np.ascontiguousarray(padded.reshape(B, -1, CHUNK, H, N).transpose(1, 0, 3, 2, 4))


def _total(x: Array) -> Array:
    return x.sum(axis=-2, keepdims=True)
