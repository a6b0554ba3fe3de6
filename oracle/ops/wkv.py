"""WKV, the recurrence at the heart of RWKV-7, one token at a time.

Each head keeps a matrix S[value channel, key channel]. With column vectors, a token does

    u = S a                              recall what is stored under the key a
    S = S diag(decay) + u bᵀ + v kᵀ      fade, write u back under b, write v under k
    y = S r                              read

where decay = exp(-exp(w)). The model makes b point against a, so the middle term erases.
"""

import numpy as np

from gradgate.oracle.ops.state import carried, outer, read_state
from gradgate.oracle.spec.arrays import Array


def wkv_forward(
    r: Array, w: Array, k: Array, v: Array, a: Array, b: Array, state: Array, positions: Array
) -> tuple[Array, Array]:
    """r, w, k, v, a, b (B,T,H,N), state (B,H,N,N), positions (B,T) -> y (B,T,H,N), states.

    `states[t]` (B,H,N,N) is the state before token t, so `states[-1]` is the final one.
    The initial state belongs to a row's first document; later ones start from zero.
    """
    T = r.shape[1]
    y = np.empty_like(v)
    states = np.empty((T + 1, *state.shape), state.dtype)
    states[0] = state
    for t in range(T):
        inputs = (x[:, t] for x in (r, w, k, v, a, b))
        y[:, t], states[t + 1] = _step(carried(states[t], positions, t), *inputs)
    return y, states


def wkv_final(
    r: Array, w: Array, k: Array, v: Array, a: Array, b: Array, state: Array, positions: Array
) -> tuple[Array, Array]:
    """`wkv_forward` without a backward -> y, and only the final state."""
    y = np.empty_like(v)
    for t in range(r.shape[1]):
        inputs = (x[:, t] for x in (r, w, k, v, a, b))
        y[:, t], state = _step(carried(state, positions, t), *inputs)
    return y, state


def _step(
    S: Array, r: Array, w: Array, k: Array, v: Array, a: Array, b: Array
) -> tuple[Array, Array]:
    u, decay = read_state(S, a), np.exp(-np.exp(w))
    S = S * decay[..., None, :]
    S += np.stack([u, v], axis=-1) @ np.stack([b, k], axis=-2)  # u bᵀ + v kᵀ
    return read_state(S, r), S


def wkv_backward(
    dy: Array,
    dstate: Array,
    states: Array,
    r: Array,
    w: Array,
    k: Array,
    v: Array,
    a: Array,
    b: Array,
    positions: Array,
) -> tuple[Array, Array, Array, Array, Array, Array, Array]:
    """dy, and dstate for the final state -> dr, dw, dk, dv, da, db, dstate for the initial one.

    Time runs backwards, and dS carries everything that later tokens want from the state.
    """
    decay = np.exp(-np.exp(w))
    dr, ddecay, dk, dv, da, db = (np.empty_like(r) for _ in range(6))
    dS = dstate
    for t in reversed(range(r.shape[1])):
        before, after = carried(states[t], positions, t), states[t + 1]
        u = read_state(before, a[:, t])

        # y = after r
        dr[:, t] = read_state(after.mT, dy[:, t])
        dS = dS + outer(dy[:, t], r[:, t])

        # after = before diag(decay) + u bᵀ + v kᵀ
        ddecay[:, t] = (dS * before).sum(axis=-2)
        du, db[:, t] = read_state(dS, b[:, t]), read_state(dS.mT, u)
        dv[:, t], dk[:, t] = read_state(dS, k[:, t]), read_state(dS.mT, v[:, t])

        # u = before a
        da[:, t] = read_state(before.mT, du)
        dS = carried(dS * decay[:, t, :, None] + outer(du, a[:, t]), positions, t)

    dw = ddecay * decay * -np.exp(w)
    return dr, dw, dk, dv, da, db, dS
