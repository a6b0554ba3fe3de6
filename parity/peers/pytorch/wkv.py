"""WKV in chunks, as batched matmuls."""

import torch
from torch import Tensor
from torch.nn import functional

# The strongest decay over 64 tokens is 1e-17, whose inverse is still well inside bfloat16's range.
CHUNK = 64


def wkv(r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Run WKV on (B,T,H,N) inputs from a zero state S, kept as [key channel, value channel].

    Matmuls run in r's dtype; decays, the solve and the state in at least float32.
    """
    B, T, H, N = r.shape
    low, high = r.dtype, torch.promote_types(r.dtype, torch.float32)
    r, w, k, v, a, b = (_chunks(x) for x in (r, w, k, v.to(low), a, b))

    # With the decay since the chunk's start folded into the vectors, every term is a matmul.
    log_decay = -w.to(high).exp()
    faded = log_decay.cumsum(dim=-2)
    fade, unfade = faded.exp(), (-faded).exp()
    a = (a * (faded - log_decay).exp()).to(low)
    r, k, b = (r * fade).to(low), (k * unfade).to(low), (b * unfade).to(low)

    # What a token recalls depends on what earlier ones did: u = recall @ S + local.
    eye = torch.eye(CHUNK, dtype=high, device=r.device)
    chain = eye - (a @ b.mT).tril(-1).to(high)
    inverse = torch.linalg.solve_triangular(chain, eye, upper=False, unitriangular=True).to(low)
    recall, local = inverse @ a, inverse @ ((a @ k.mT).tril(-1) @ v)

    # So a whole chunk takes S to keep @ S + write.
    last = fade[..., -1, :, None]
    keep = last * (torch.eye(N, dtype=high, device=r.device) + b.mT @ recall)
    write = last * (b.mT @ local + k.mT @ v)
    S = _scan_states(keep, write).to(low)

    y = r @ S + (r @ b.mT).tril() @ (recall @ S + local) + (r @ k.mT).tril() @ v
    return y.reshape(B, H, -1, N)[:, :, :T].transpose(1, 2)


def _chunks(x: Tensor) -> Tensor:
    """Reshape (B,T,H,N) to (B·H, chunks, CHUNK, N), padded with zeros."""
    B, T, H, N = x.shape
    if T % CHUNK:
        x = functional.pad(x, (0, 0, 0, 0, 0, -T % CHUNK))
    return x.transpose(1, 2).contiguous().view(B * H, -1, CHUNK, N)


def _scan_states(keep: Tensor, write: Tensor) -> Tensor:
    """Return the state before each chunk, from keep and write (B·H, chunks, N, N), serially."""
    states = [torch.zeros_like(write[:, 0])]
    with torch.autocast(keep.device.type, enabled=False):
        for kept, written in zip(keep.unbind(1)[:-1], write.unbind(1)[:-1], strict=True):
            states.append(torch.baddbmm(written, kept, states[-1]))
    return torch.stack(states, dim=1)
