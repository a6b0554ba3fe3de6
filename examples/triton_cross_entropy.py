"""Cross-entropy as two Triton kernels. With TRITON_INTERPRET=1 it runs without a GPU.

python examples/triton_cross_entropy.py
gradgate check cross_entropy examples/triton_cross_entropy.py:cross_entropy --dtype float16
"""

import sys

import torch
import triton
import triton.language as tl

import gradgate

BLOCK = 1024


@triton.jit
def forward_kernel(logits, targets, losses, lses, V: tl.constexpr, block: tl.constexpr):
    """Compute a row's loss and log-sum-exp, with a running maximum."""
    row = tl.program_id(0).to(tl.int64)
    row_max = tl.full((), float("-inf"), tl.float32)
    total = tl.zeros((), tl.float32)
    for start in range(0, V, block):
        column = start + tl.arange(0, block)
        x = tl.load(logits + row * V + column, column < V, float("-inf")).to(tl.float32)
        new_max = tl.maximum(row_max, tl.max(x))
        total = total * tl.exp(row_max - new_max) + tl.sum(tl.exp(x - new_max))
        row_max = new_max
    lse = row_max + tl.log(total)
    target = tl.load(targets + row)
    wanted = tl.load(logits + row * V + tl.maximum(target, 0)).to(tl.float32)
    tl.store(losses + row, tl.where(target == -100, 0.0, lse - wanted))
    tl.store(lses + row, lse)


@triton.jit
def backward_kernel(dlosses, logits, targets, lses, dlogits, V: tl.constexpr, block: tl.constexpr):
    """Compute one block of a row of dlogits."""
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * block + tl.arange(0, block)
    target = tl.load(targets + row)
    weight = tl.where(target == -100, 0.0, tl.load(dlosses + row))
    x = tl.load(logits + row * V + column, column < V, float("-inf")).to(tl.float32)
    p = tl.exp(x - tl.load(lses + row))
    tl.store(dlogits + row * V + column, weight * tl.where(column == target, p - 1, p), column < V)


class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, targets):
        T, V = logits.shape
        losses, lses = (logits.new_empty(T, dtype=torch.float32) for _ in range(2))
        forward_kernel[(T,)](logits, targets, losses, lses, V, BLOCK)
        ctx.save_for_backward(logits, targets, lses)
        return losses

    @staticmethod
    def backward(ctx, dlosses):
        logits, targets, lses = ctx.saved_tensors
        (T, V), dlogits = logits.shape, torch.empty_like(logits)
        grid = T, triton.cdiv(V, BLOCK)
        backward_kernel[grid](dlosses.contiguous(), logits, targets, lses, dlogits, V, BLOCK)
        return dlogits, None


def cross_entropy(logits, targets):
    """logits [T, V], targets [T] -> each token's loss in float32, 0 where the target is -100."""
    return CrossEntropy.apply(logits.contiguous(), targets.contiguous())


if __name__ == "__main__":
    report = gradgate.check("cross_entropy", cross_entropy, framework="torch")
    print(report)
    sys.exit(not report.passed)
