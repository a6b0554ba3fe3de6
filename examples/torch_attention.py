"""PyTorch's attention passes. A copy with the same forward and one bug in its backward fails.

python examples/torch_attention.py
gradgate check attention examples/torch_attention.py:attention --dtype bfloat16
gradgate check attention examples/torch_attention.py:wrong_attention --dtype bfloat16
"""

import sys

import torch
from torch.nn.functional import scaled_dot_product_attention

import gradgate


def attention(q, k, v):
    """Causal attention on gradgate's layout, [B, T, H, N]. PyTorch's is [B, H, T, N]."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    grouped = k.shape[1] < q.shape[1]
    return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=grouped).transpose(1, 2)


class WrongAttention(torch.autograd.Function):
    """In dk, the first query of each later 64-token tile misses the key just before it."""

    @staticmethod
    def forward(ctx, q, k, v):
        ctx.save_for_backward(q, k, v)
        return attention(q, k, v)

    @staticmethod
    def backward(ctx, dy):
        wide = torch.promote_types(dy.dtype, torch.float32)
        q, k, v, dout = (x.transpose(1, 2).to(wide) for x in (*ctx.saved_tensors, dy))
        time, scale = torch.arange(q.shape[2], device=q.device), q.shape[3] ** -0.5
        query, key = time[:, None], time[None, :]
        p = (q @ k.mT * scale).masked_fill(key > query, -torch.inf).softmax(dim=-1)
        dp = dout @ v.mT
        ds = p * (dp - (p * dp).sum(dim=-1, keepdim=True)) * scale
        missed = (query % 64 == 0) & (key == query - 1)
        grads = ds @ k, ds.masked_fill(missed, 0).mT @ q, p.mT @ dout
        return tuple(x.transpose(1, 2).to(dy.dtype) for x in grads)


def wrong_attention(q, k, v):
    return WrongAttention.apply(q, k, v)


if __name__ == "__main__":
    right, wrong = (
        gradgate.check("attention", fn, framework="torch", dtype=torch.bfloat16)
        for fn in (attention, wrong_attention)
    )
    print(right, wrong, sep="\n\n")
    sys.exit(not right.passed or wrong.passed)
