"""Attention's references for a sample of the tokens, which cost as much as reading a row does.

A sampled query attends to all its keys, and a sampled key takes its gradient from all its queries.
The latter needs every query's softmax, so the backward takes the forward's `lse` and `y` as the
kernel does, and the forward's reference checks both. They round where `attention_rounded` does.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np
from numpy.typing import DTypeLike

from gradgate.oracle.spec.arrays import Array
from gradgate.parity.compare.sampling import HeadLayout
from gradgate.parity.spec.reference import Expected, reference
from gradgate.parity.spec.rounding import Rounding, exact

AXES = {"positions": "B _", "selected": "B _ H _", "qkv": "BT 3HN"}


@dataclass(frozen=True)
class Head:
    """One query head of one row: q, k and v (T,N), and MoBA's `selected` (T,top_k) if any."""

    q: Array
    k: Array
    v: Array
    positions: Array
    selected: Array | None
    chunk: int
    window: int
    round: Rounding

    @property
    def scale(self) -> float:
        return float(self.q.shape[-1] ** -0.5)

    def scores(self, queries: Array, keys: Array) -> Array:
        """The scaled scores (queries, keys), and -inf where the query does not see the key."""
        t = queries[:, None]
        visible = (t - self.positions[t] <= keys) & (keys <= t)
        if self.window:
            visible &= t - self.window < keys
        if self.selected is not None:
            block = self.positions // self.chunk
            chosen = np.column_stack([block[queries], self.selected[queries]])
            visible &= (chosen[..., None] == block[keys]).any(axis=1)
        return np.where(visible, self.q[queries] * self.scale @ self.k[keys].T, -np.inf)

    def over_keys(self, weights: Array, values: Array) -> Array:
        """weights (queries,T) @ values (T,N). MoBA stores each block's part before it adds them."""
        if self.selected is None:
            return self.round(weights) @ values
        edges = pairwise([*np.flatnonzero(self.positions % self.chunk == 0), len(values)])
        parts = [self.round(self.round(weights[:, a:b]) @ values[a:b]) for a, b in edges]
        return np.add.reduce(parts)


@reference(
    AXES | {"y": "Bt HN", "lse": "Bt H1"},
    internal=("queries", "firsts", "starts", "places"),
    as_stored=True,
)
def attention_forward(
    qkv: Array,
    positions: Array,
    selected: Array | None,
    chunk: int,
    N: int,
    group: int,
    picked: Array,
    dtype: DTypeLike,
    window: int = 0,
    rounding: Rounding = exact,
) -> Expected:
    (B, T), H = positions.shape, qkv.shape[1] // (group + 2) // N * group
    y, lse = np.zeros((B, len(picked), H, N)), np.zeros((B, len(picked), H))
    for row, h, head in _heads(qkv, positions, selected, chunk, window, N, group, rounding, dtype):
        scores = head.scores(picked, np.arange(T))
        peak = scores.max(axis=-1, keepdims=True)
        total = (p := np.exp(scores - peak)).sum(axis=-1, keepdims=True)
        y[row, :, h] = head.over_keys(p, head.v) / total
        lse[row, :, h] = (peak + np.log(total))[:, 0] / head.scale
    return {"y": y.reshape(-1, H * N), "lse": lse.reshape(-1, H)}


@reference(AXES | {"dy": "BT HN", "y": "BT HN", "lse": "BT H1", "out": "Bt 3HN"}, as_stored=True)
def attention_backward(
    dy: Array,
    y: Array,
    lse: Array,
    qkv: Array,
    positions: Array,
    selected: Array | None,
    chunk: int,
    N: int,
    group: int,
    picked: Array,
    dtype: DTypeLike,
    window: int = 0,
    rounding: Rounding = exact,
) -> Expected:
    (B, T), every = positions.shape, np.arange(positions.shape[1])
    dy, y, lse = dy.reshape(B, T, -1, N), y.reshape(B, T, -1, N), lse.reshape(B, T, -1, 1)
    dq = np.zeros((B, len(picked), dy.shape[2], N))
    dk, dv = np.zeros((2, B, len(picked), dy.shape[2] // group, N))
    for row, h, head in _heads(qkv, positions, selected, chunk, window, N, group, rounding, dtype):
        d, stored, shift = (x[row, :, h].astype(dtype) for x in (dy, y, lse))
        delta, shift = (d * stored).sum(axis=-1, keepdims=True), shift * head.scale

        p = np.exp(head.scores(picked, every) - shift[picked])
        dscores = p * (d[picked] @ head.v.T - delta[picked])
        dq[row, :, h] = head.over_keys(dscores, head.k) * head.scale

        p = np.exp(head.scores(every, picked) - shift)
        dscores = p * (d @ head.v[picked].T - delta)
        dk[row, :, h // group] += rounding(dscores).T @ head.q * head.scale
        dv[row, :, h // group] += rounding(p).T @ d
    return {"out": np.concatenate([dq, dk, dv], axis=2).reshape(-1, qkv.shape[1])}


def _heads(
    qkv: Array,
    positions: Array,
    selected: Array | None,
    chunk: int,
    window: int,
    N: int,
    group: int,
    rounding: Rounding,
    dtype: DTypeLike,
) -> Iterator[tuple[int, int, Head]]:
    """Widens one head at a time. All of a long row's at once would take gigabytes."""
    q, k, v = HeadLayout(N=N, group=group).heads_of(qkv.reshape(*positions.shape, -1))
    for row, shared in product(range(len(q)), range(k.shape[2])):
        keys, values = k[row, :, shared].astype(dtype), v[row, :, shared].astype(dtype)
        for h in range(shared * group, (shared + 1) * group):
            own = q[row, :, h].astype(dtype), keys, values, positions[row]
            chosen = None if selected is None else selected[row, :, h]
            yield row, h, Head(*own, chosen, chunk, window, rounding)
