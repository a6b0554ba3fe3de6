"""Bugs in the splitting of float32 factors for tensor cores."""

from gradgate.gpu.sources import Edit
from gradgate.parity.planted.bug import Bug, Kind

BUGS = [
    Bug(
        "split-loses-remainder",
        Kind.NUMERICS,
        Edit("kernels/split.cu", "whole - highs", "whole - whole"),
        "products",
        "matmul",
        precisions=("strict",),
    ),
    Bug(
        "split-first-of-a-batch",
        Kind.INDEX,
        Edit("kernels/split.cu", "x += earlier_rows * k;", ""),
        "products",
        "matmul",
        precisions=("strict",),
    ),
    Bug(
        "split-padding-not-zero",
        Kind.MASK,
        Edit("kernels/split.cu", "x[at] : 0", "x[at] : 1"),
        "products",
        "matmul",
        precisions=("strict",),
    ),
    Bug(
        "split-past-last-row",
        Kind.TAIL,
        Edit("kernels/split.cu", "top + r >= rows", "top + r > rows"),
        "products",
        "matmul",
        precisions=("strict",),
    ),
    Bug(
        "split-barrier",
        Kind.BARRIER,
        Edit("kernels/split.cu", "__syncthreads();", ""),
        "products",
        "matmul",
        precisions=("strict",),
    ),
    Bug(
        "split-remainders-meet",
        Kind.NUMERICS,
        Edit("ops/matmul.py", "not transpose_b, 1)", "not transpose_b, 0)"),
        "products",
        "matmul",
        precisions=("strict",),
    ),
]
