"""The gated delta rule, one token at a time. It is WKV with one decay for a whole head.

Each head keeps a matrix S[value channel, key channel]. With column vectors, a token does

    S = exp(g) S        fade
    w = v - S k         by how much the state is wrong about this key
    S = S + β w kᵀ      correct it by a share β
    y = S q / √N        read
"""

import numpy as np

from gradgate.oracle.ops.state import carried, outer, read_state
from gradgate.oracle.spec.arrays import Array


def delta_rule_forward(
    q: Array, k: Array, v: Array, beta: Array, g: Array, state: Array, positions: Array
) -> tuple[Array, Array]:
    """q, k (B,T,H,N), v (B,T,H,M), beta, g (B,T,H), state (B,H,M,N) -> y (B,T,H,M), states.

    `states[t]` is the state before token t, so `states[-1]` is the final one.
    The initial state belongs to a row's first document; later ones start from zero.
    """
    T = q.shape[1]
    y, states = np.empty_like(v), np.empty((T + 1, *state.shape), state.dtype)
    states[0] = state
    for t in range(T):
        inputs = (x[:, t] for x in (q, k, v, beta, g))
        y[:, t], states[t + 1] = _step(carried(states[t], positions, t), *inputs)
    return y, states


def delta_rule_final(
    q: Array, k: Array, v: Array, beta: Array, g: Array, state: Array, positions: Array
) -> tuple[Array, Array]:
    """`delta_rule_forward` without a backward -> y, and only the final state."""
    y = np.empty_like(v)
    for t in range(q.shape[1]):
        inputs = (x[:, t] for x in (q, k, v, beta, g))
        y[:, t], state = _step(carried(state, positions, t), *inputs)
    return y, state


def _step(S: Array, q: Array, k: Array, v: Array, beta: Array, g: Array) -> tuple[Array, Array]:
    S = np.exp(g)[..., None, None] * S
    w = v - read_state(S, k)
    S = S + outer(beta[..., None] * w, k)
    return q.shape[-1] ** -0.5 * read_state(S, q), S


def delta_rule_backward(
    dy: Array,
    dstate: Array,
    states: Array,
    q: Array,
    k: Array,
    v: Array,
    beta: Array,
    g: Array,
    positions: Array,
) -> tuple[Array, Array, Array, Array, Array, Array]:
    """dy, and dstate for the final state -> dq, dk, dv, dbeta, dg, dstate for the initial one."""
    decay, scale = np.exp(g)[..., None, None], q.shape[-1] ** -0.5
    dq, dk, dv, dbeta, dg = map(np.empty_like, (q, k, v, beta, g))
    dS = dstate
    for t in reversed(range(q.shape[1])):
        faded, share = decay[:, t] * carried(states[t], positions, t), beta[:, t, :, None]
        w = v[:, t] - read_state(faded, k[:, t])

        # y = scale S q
        dq[:, t] = scale * read_state(states[t + 1].mT, dy[:, t])
        dS = dS + scale * outer(dy[:, t], q[:, t])

        # S = faded + β w kᵀ, where w = v - faded k
        dcorrection = read_state(dS, k[:, t])
        dbeta[:, t], dv[:, t] = (dcorrection * w).sum(axis=-1), share * dcorrection
        dk[:, t] = read_state(dS.mT, share * w) - read_state(faded.mT, dv[:, t])
        dfaded = dS - outer(dv[:, t], k[:, t])

        # faded = exp(g) S
        dg[:, t] = (dfaded * faded).sum(axis=(-2, -1))
        dS = carried(decay[:, t] * dfaded, positions, t)
    return dq, dk, dv, dbeta, dg, dS
