"""Kernels for `gradgate.check` that share no code with the oracle. `bug` plants a mistake.

They compute in float32 (or float64, if given that) and store in their inputs' dtype.
"""

import numpy as np


def widened(*arrays):
    return [x.astype(np.result_type(np.float32, f"f{x.itemsize}")) for x in arrays]


def flash(q, k, v, positions=None, *, block=128, style="flash", bug=None, visible=None):
    """Attention that rounds where GPU kernels do, with keys in blocks from the last to the first.

    The "cudnn" style scales ds before it is rounded, and "efficient" makes ds from rounded p too.
    """
    dtype, (B, T, H, N), group = q.dtype, q.shape, q.shape[2] // k.shape[2]
    repeat = (lambda x: np.tile(x, (1, group, 1, 1))) if bug == "groups" else None
    q, k, v = (x.swapaxes(1, 2) for x in widened(q, k, v))
    k, v = (repeat(x) if repeat else x.repeat(group, axis=1) for x in (k, v))
    scale = 1 / 8 if bug == "scale" else N**-0.5

    def rounded(x):
        return x.astype(dtype).astype(q.dtype)

    if visible is None:
        visible = np.tri(T, dtype=bool)
    if positions is not None and bug != "documents":
        document = (positions == 0).cumsum(axis=1)[:, None]
        visible = visible & (document[..., None] == document[..., None, :])
    s = np.where(visible, q @ k.mT * scale, -100 if bug == "finite mask" else -np.inf)
    if bug == "rounded scores":
        s = rounded(s)
    peak, total, y = np.full((B, H, T, 1), -1e30, q.dtype), 0, 0
    for start in reversed(range(0, T, block)):
        part = s[..., start : start + block]
        higher = np.maximum(peak, part.max(axis=-1, keepdims=True))
        p, shrink = np.exp(part - higher), 1 if bug == "rescale" else np.exp(peak - higher)
        y = y * shrink + rounded(p) @ v[:, :, start : start + block]
        total, peak = total * shrink + p.sum(axis=-1, keepdims=True), higher
    y, lse = rounded(y / total), peak + np.log(total)

    def backward(dy):
        dy = widened(dy)[0].swapaxes(1, 2)
        if bug == "ones":
            dy = np.ones_like(dy)
        p = np.exp(s - lse)
        mean = 0 if bug == "mean" else (dy * y).sum(axis=-1, keepdims=True)
        ds = (rounded(p) if style == "efficient" else p) * (dy @ v.mT - mean)
        ds = rounded(ds) * scale if style == "flash" else rounded(ds * scale)
        dq, dk, dv = (x.swapaxes(1, 2) for x in (ds @ k, ds.mT @ q, rounded(p).mT @ dy))
        if bug == "tail":
            dv[:, T - T % 16 :] = 0
        if bug == "last key" and T > 256:
            dk[:, -1] = 0
        if bug == "last head":
            dq[:, :, -1] = dq[:, :, 0]
        dk, dv = (rounded(x).reshape(B, T, -1, group, N).sum(axis=3) for x in (dk, dv))
        return [x.astype(dtype) for x in (dq, dk, dv)]

    return y.swapaxes(1, 2).astype(dtype), backward


def moba(q, k, v, chunk, top_k, positions=None, *, ties="later", coarse=False, bug=None):
    """MoBA. `coarse` rounds block means and scores to the inputs' dtype, which moves near-ties."""
    B, T, H, _ = q.shape
    places = np.tile(np.arange(T), (B, 1)) if positions is None else positions
    queries, keys = widened(q, k.repeat(H // k.shape[2], axis=2))
    store = q.dtype if coarse else queries.dtype

    def mask(ties):
        visible = np.zeros((B, H, T, T), bool)
        for b, t in np.ndindex(B, T):
            start, own = t - places[b, t], t - places[b, t] % chunk
            visible[b, :, t, own : t + 1] = True
            if own == start:
                continue
            blocks = keys[b, start:own].reshape(-1, chunk, *keys.shape[2:])
            means = blocks[:, : chunk - (bug == "short mean")].mean(axis=1).astype(store)
            scores = (means.astype(queries.dtype) * queries[b, t]).sum(axis=-1).astype(store)
            scores = scores.astype(np.float64)
            order = np.argsort(scores if ties == "later" else -scores, axis=0, kind="stable")
            rank = np.argsort(order[::-1] if ties == "later" else order, axis=0)
            chosen = (rank < top_k) | (bug == "dense")
            if bug == "threshold":
                chosen = scores >= np.where(chosen, scores, np.inf).min(axis=0)
            visible[b, :, t, start:own] = chosen.repeat(chunk, axis=0).T
        return visible

    y, backward = flash(q, k, v, visible=mask(ties))
    if bug == "chooses again":
        _, backward = flash(q, k, v, visible=mask("earlier"))
    return y, backward


def wkv7(r, w, k, v, a, b, state=None, positions=None, *, bug=None):
    """WKV-7, in which each token is one matrix M, with S <- S M + v kᵀ."""
    dtype, (B, T, H, N) = r.dtype, r.shape
    r, w, k, v, a, b = (x.swapaxes(0, 1)[..., None] for x in widened(r, w, k, v, a, b))
    rate = np.exp(np.maximum(w, -8) if bug == "clamp" else w)
    M = np.exp(-rate) * np.eye(N, dtype=r.dtype) + a * b.mT
    if positions is not None:
        M[1:] *= (positions.T > 0)[1:, :, None, None, None]
    S = [np.zeros((B, H, N, N), r.dtype) if state is None else state]
    if bug == "transposed state":
        S = [state.mT]
    for t in range(T):
        S.append(S[-1] @ M[t] + v[t] * k[t].mT)
    S = np.stack(S)
    y = S[1:] @ r
    if bug == "inverse decay":  # as a kernel with one long chunk would compute it
        faded = np.exp(-rate.cumsum(axis=0))
        y = y * (faded * (1 / faded))

    def tokens(x):
        return x[..., 0].swapaxes(0, 1).astype(dtype)

    def backward(upstream):
        dy, carry = (upstream, 0) if state is None else upstream
        dy, dS = widened(dy)[0].swapaxes(0, 1)[..., None], np.empty_like(M)
        for t in reversed(range(T)):
            dS[t] = carry + dy[t] * r[t].mT
            carry = 0 if bug == "carry" and t % 64 == 0 else dS[t] @ M[t].mT
        dM = S[:-1].mT @ dS
        if positions is not None:
            dM[1:] *= (positions.T > 0)[1:, :, None, None, None]
        dw = np.einsum("...ii->...i", dM)[..., None] * np.exp(-rate) * -rate
        grads = S[1:].mT @ dy, -dw if bug == "sign" else dw, dS.mT @ v, dS @ k, dM @ b, dM.mT @ a
        return [*map(tokens, grads), *([] if state is None else [carry])]

    return tokens(y) if state is None else (tokens(y), S[-1]), backward


def gated_delta_rule(q, k, v, g, beta, state=None, positions=None, *, bug=None):
    """The gated delta rule, in which each token is one matrix M, with S <- M S + β k vᵀ."""
    dtype, (B, T, H, N), G = v.dtype, v.shape, k.shape[2]
    shared = np.arange(H) % G if bug == "groups" else np.arange(H) // (H // G)
    inputs = widened(q[:, :, shared], k[:, :, shared], v, g[..., None], beta[..., None])
    q, k, v, g, beta = (x.swapaxes(0, 1)[..., None] for x in inputs)
    decay = np.exp(np.maximum(g, -5) if bug == "clamp" else g)
    if positions is not None and bug != "documents":
        decay[1:] *= (positions.T > 0)[1:, :, None, None, None]
    M = decay * (np.eye(N, dtype=v.dtype) - beta * k * k.mT)
    S = [np.zeros((B, H, N, N), v.dtype) if state is None else state]
    if bug == "transposed state":
        S = [state.mT]
    for t in range(T):
        S.append(M[t] @ S[-1] + beta[t] * k[t] * v[t].mT)
    S = np.stack(S)
    y = S[1:].mT @ q / N**0.5
    if bug == "late mask":  # of the decays between 8 tokens, which overflow above the diagonal
        y[8:] += 0 * np.exp(g.cumsum(axis=0)[:-8] - g.cumsum(axis=0)[8:])

    def tokens(x):
        return x[..., 0].swapaxes(0, 1)

    def backward(upstream):
        dy, carry = (upstream, 0) if state is None else upstream
        dy, dS = widened(dy)[0].swapaxes(0, 1)[..., None] / N**0.5, np.empty_like(M)
        for t in reversed(range(T)):
            dS[t] = carry + q[t] * dy[t].mT
            carry = 0 if bug == "carry" and t % 64 == 0 else M[t] @ dS[t]
        dM = dS @ S[:-1].mT
        dk = beta * (dS @ v - decay * (dM + dM.mT) @ k)
        dq, dk = (tokens(x).reshape(B, T, G, -1, N).sum(axis=3) for x in (S[1:] @ dy, dk))
        dg = (dM * M).sum(axis=(-2, -1)).swapaxes(0, 1)
        dbeta = tokens(k.mT @ (dS @ v - decay * dM @ k))[..., 0]
        dq, dk, dv, dbeta = (x.astype(dtype) for x in (dq, dk, tokens(beta * dS.mT @ k), dbeta))
        return [dq, dk, dv, dg, dbeta, *([] if state is None else [carry])]

    y = tokens(y).astype(dtype)
    return y if state is None else (y, S[-1]), backward


def norm(x, weight, bias=None, *, eps=None, bug=None):
    """LayerNorm, or RMSNorm if there is no bias."""
    dtype, centred = x.dtype, bias is not None
    eps = eps or (1e-5 if centred else 1e-6)
    x, weight = widened(x, weight)
    given, mean = x, centred * x.mean(axis=-1, keepdims=True)
    x = x - mean
    C = x.shape[-1]
    width = C + -C % 32 if bug == "padded" else C
    squares = (x.astype(dtype) ** 2).astype(x.dtype) if bug == "narrow squares" else x * x
    if bug == "one pass":
        squares = given * given - mean * mean
    inverse = (squares.sum(axis=-1, keepdims=True) / width + eps) ** -0.5
    unit = x * inverse

    def backward(dy):
        (dy,) = widened(dy)
        g = dy * weight
        if bug == "from the output":
            g = dy * weight**2 / weight
        stretch = (g * unit).sum(axis=-1, keepdims=True) / width
        if bug == "wide" and C > 4096:
            stretch = 0
        dx = (g - unit * stretch - centred * g.mean(axis=-1, keepdims=True)) * inverse
        rows = slice(-1, None) if bug == "overwritten" else slice(None)
        grads = dx, (dy * unit)[rows].sum(axis=(0, 1)), dy.sum(axis=(0, 1))
        return [d.astype(dtype) for d in grads[: 2 + centred]]

    return (unit * weight + (widened(bias)[0] if centred else 0)).astype(dtype), backward


def cross_entropy(logits, targets, *, reduction="none", bug=None):
    dtype, rows, kept = logits.dtype, np.arange(len(targets)), targets != -100
    (x,) = widened(logits)
    if bug != "no shift":
        x = x - x.max(axis=1, keepdims=True)
    log_p = x - np.log(np.exp(x).sum(axis=1, keepdims=True))
    count = 1 if reduction != "mean" else len(rows) if bug == "divisor" else int(kept.sum())
    loss = -log_p[rows, targets * kept] * kept / count

    def backward(dloss):
        d = np.exp(log_p)
        if bug == "tail":
            d[:, 65536:] = 0
        if bug == "filtered":
            d[d < 2**-14] = 0
        d[rows, targets * kept] -= kept
        weight = 1 if bug == "upstream" else widened(dloss)[0]
        return (d * (weight * (kept | (bug == "ignored")) / count)[:, None]).astype(dtype)

    return (loss if reduction == "none" else loss.sum()).astype(dtype), backward


def eager_norm(x, weight):
    """RMSNorm as Llama writes it, which stores the normalised x and each product."""
    unit, backward = norm(x, np.ones_like(weight))

    def both(dy):
        return backward(dy * weight)[0], widened(dy * unit)[0].sum(axis=(0, 1)).astype(x.dtype)

    return unit * weight, both


def swiglu(gate, up, *, bug=None):
    dtype, (x,) = gate.dtype, widened(gate)
    x = x.clip(-30, 30) if bug == "clamp" else x
    sigmoid = np.exp(-np.logaddexp(0, -x))
    silu = (x * sigmoid).astype(dtype)
    slope = sigmoid * (1 + (bug != "slope") * x * (1 - sigmoid))
    return silu * up, lambda dy: ((widened(dy * up)[0] * slope).astype(dtype), dy * silu)


def rope(x, cos, sin, *, interleaved=False, bug=None):
    def turn(x, sin):
        half = x.shape[-1] // 2
        a, b = (
            (np.s_[..., ::2], np.s_[..., 1::2])
            if interleaved
            else (np.s_[..., :half], np.s_[..., half:])
        )
        y = np.empty_like(x)
        y[a], y[b] = (
            x[a] * cos[:, None] - x[b] * sin[:, None],
            x[b] * cos[:, None] + x[a] * sin[:, None],
        )
        return y

    return turn(x, sin), lambda dy: turn(dy, sin if bug == "same way" else -sin)


def head(x, weight, targets, *, bug=None):
    """A linear layer and its cross-entropy, with the logits and their gradient stored."""
    dtype, (x, weight) = x.dtype, widened(x, weight)
    loss, backward = cross_entropy((x @ weight.T).astype(dtype), targets)

    def both(dloss):
        (dlogits,) = widened(backward(dloss))
        rows = slice((len(x) - 1) // 32 * 32 if bug == "last chunk" else 0, None)
        return (dlogits @ weight).astype(dtype), (dlogits[rows].T @ x[rows]).astype(dtype)

    return loss, both
