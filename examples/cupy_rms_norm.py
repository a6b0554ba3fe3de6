"""RMSNorm as two CuPy RawKernels, from cupy_rms_norm.cu. It needs a GPU.

python examples/cupy_rms_norm.py
gradgate check rms_norm examples/cupy_rms_norm.py:rms_norm
"""

import sys
from pathlib import Path

import cupy

import gradgate

THREADS = 256  # as in the source
SOURCE = Path(__file__).with_suffix(".cu").read_text()
forward_kernel = cupy.RawKernel(SOURCE, "forward")
backward_kernel = cupy.RawKernel(SOURCE, "backward")


def rms_norm(x, weight):
    """x [B, T, C], weight [C] -> y, and a function from dy to dx and dweight."""
    if not x.dtype == weight.dtype == cupy.float32:
        raise TypeError("These kernels take float32.")
    x, weight = cupy.ascontiguousarray(x), cupy.ascontiguousarray(weight)
    rows, C = x.size // weight.size, cupy.int32(weight.size)
    y, inverse_rms = cupy.empty_like(x), cupy.empty(rows, cupy.float32)
    forward_kernel((rows,), (THREADS,), (x, weight, y, inverse_rms, C))

    def backward(dy):
        dy = cupy.ascontiguousarray(dy)
        dx, dweight = cupy.empty_like(x), cupy.zeros_like(weight)
        backward_kernel((rows,), (THREADS,), (dy, x, weight, inverse_rms, dx, dweight, C))
        return dx, dweight

    return y, backward


if __name__ == "__main__":
    report = gradgate.check("rms_norm", rms_norm, framework="cupy")
    print(report)
    sys.exit(not report.passed)
