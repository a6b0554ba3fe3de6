"""Bugs in code that only a GPU runs: the inline PTX, cuBLASLt's calls and a graph's capture."""

from gpu.sources import Edit
from parity.planted.bug import Bug, Kind

BUGS = [
    Bug(
        "ptx-pair-exchanged",
        Kind.INDEX,
        Edit("kernels/ptx.cuh", '"f"(high), "f"(low)', '"f"(low), "f"(high)'),
        "loss-l2wrap",
        "cross_entropy",
        needs_gpu=True,
    ),
    Bug(
        "ptx-rounds-to-zero",
        Kind.NUMERICS,
        Edit("kernels/ptx.cuh", "cvt.rn.bf16x2", "cvt.rz.bf16x2"),
        "rows-wide",
        "swiglu_forward",
        needs_gpu=True,
    ),
    Bug(
        "ptx-bf16-registers-exchanged",
        Kind.INDEX,
        Edit(
            "kernels/ptx.cuh",
            'bf16.f32 "\n      "{%0, %1, %2, %3}, {%4, %5, %6, %7}',
            'bf16.f32 "\n      "{%0, %1, %2, %3}, {%4, %6, %5, %7}',
        ),
        "attention-sharp",
        "attention_forward",
        needs_gpu=True,
    ),
    Bug(
        "ptx-tf32-registers-exchanged",
        Kind.INDEX,
        Edit(
            "kernels/ptx.cuh",
            'tf32.f32 "\n      "{%0, %1, %2, %3}, {%4, %5, %6, %7}',
            'tf32.f32 "\n      "{%0, %1, %2, %3}, {%4, %6, %5, %7}',
        ),
        "attention-sharp",
        "attention_forward",
        precisions=("strict",),
        needs_gpu=True,
    ),
    Bug(
        "ptx-stmatrix-not-transposed",
        Kind.TRANSPOSE,
        Edit(
            "kernels/ptx.cuh",
            "stmatrix.sync.aligned.m8n8.x4.trans",
            "stmatrix.sync.aligned.m8n8.x4",
        ),
        "wkv7-aligned",
        "wkv_forward",
        needs_gpu=True,
        architecture=90,
    ),
    Bug(
        "stmatrix-quarters-exchanged",
        Kind.INDEX,
        Edit(
            "kernels/tile.cuh", "lane_offset(stride, !TRANSPOSE)", "lane_offset(stride, TRANSPOSE)"
        ),
        "wkv7-aligned",
        "wkv_forward",
        needs_gpu=True,
        architecture=90,
    ),
    Bug(
        "ptx-ldmatrix-not-transposed",
        Kind.TRANSPOSE,
        Edit(
            "kernels/ptx.cuh",
            "ldmatrix.sync.aligned.m8n8.x4.trans",
            "ldmatrix.sync.aligned.m8n8.x4",
        ),
        "attention-sharp",
        "attention_forward",
        needs_gpu=True,
    ),
    Bug(
        "ptx-half-a-copy",
        Kind.SHORT,
        Edit("kernels/ptx.cuh", "valid ? 16 : 0", "valid ? 8 : 0"),
        "attention-sharp",
        "attention_forward",
        needs_gpu=True,
    ),
    Bug(
        "cublas-adds-nothing",
        Kind.TERM,
        Edit("runtimes/cublas.py", "(_ONE, launch.add)", "(_ZERO, launch.add)"),
        "rwkvx-small",
        "matmul",
        needs_gpu=True,
    ),
    Bug(
        "cublas-first-of-a-pair",
        Kind.SHORT,
        Edit("runtimes/cublas.py", "if batch > 1:", "if batch > 2:"),
        "rwkvx-small",
        "matmul",
        needs_gpu=True,
    ),
    Bug(
        "capture-misses-last-launch",
        Kind.SHORT,
        Edit(
            "runtimes/cuda.py",
            "self._launch(launch, stream)\n",
            "launch is launches[-1] or self._launch(launch, stream)\n",
        ),
        "rwkvx-small",
        check="adamw rwkv.emb.weight",
        only="adamw ",
        needs_gpu=True,
    ),
]
