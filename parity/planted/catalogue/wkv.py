"""Bugs in WKV."""

from gpu.sources import Edit
from parity.planted.bug import Bug, Kind

BUGS = [
    Bug(
        "wkv-initial-state",
        Kind.CARRY,
        Edit("kernels/wkv.cu", "positions, state, y,", "positions, nullptr, y,"),
        "wkv7-carried",
        "wkv_forward",
    ),
    Bug(
        "wkv-dv-overwritten",
        Kind.OVERWRITE,
        Edit("kernels/wkv.cu", "(dtrace), T, H, accumulate", "(dtrace), T, H, false"),
        "rwkvx-small",
        "wkv_backward",
        check="wkv_backward.dv",
    ),
    Bug(
        "wkv-decay-of-state",
        Kind.TERM,
        Edit("kernels/wkv.cu", "handed_on = carried +", "handed_on ="),
        "wkv7-carried",
        "wkv_backward",
        check="wkv_backward.dw",
    ),
    Bug(
        "wkv-decay-across-documents",
        Kind.CARRY,
        Edit("kernels/wkv.cu", "    carried = Tile{};\n", ""),
        "wkv7-carried",
        "wkv_backward",
    ),
    Bug(
        "wkv-first-token-never-decays",
        Kind.MASK,
        Edit("kernels/wkv.cu", "return t == 0;", "return t < 0;"),
        "wkv7-carried",
        "wkv_backward",
        check="wkv_backward.dw",
    ),
    Bug(
        "wkv-sees-itself",
        Kind.MASK,
        Edit("kernels/wkv_chunk.cuh", "return s < t &&", "return s <= t &&"),
        "wkv7-carried",
        "wkv_forward",
    ),
    Bug(
        "wkv-padding-decays",
        Kind.MASK,
        Edit("kernels/wkv_chunk.cuh", "return t < chunk.tokens;", "return t <= chunk.tokens;"),
        "wkv7-carried",
        "wkv_forward",
    ),
    Bug(
        "wkv-write-past-end",
        Kind.TAIL,
        Edit("kernels/wkv_chunk.cuh", "stride, x, tokens);", "stride, x);"),
        "wkv7-carried",
        "wkv_forward",
        check="launch",
    ),
    Bug(
        "wkv-state-across-documents",
        Kind.CARRY,
        Edit("kernels/wkv_scan.cuh", "state[c] = Tile{};", "{}"),
        "wkv7-carried",
        "wkv_forward",
        check="wkv_forward.y",
    ),
    Bug(
        "wkv-state-transposed",
        Kind.TRANSPOSE,
        Edit(
            "kernels/wkv_scan.cuh",
            "read_tile(initial + own_rows + TILE * c, N)",
            "widened(rounded(read_tile(initial + (head * N + TILE * c) * N + TILE "
            "* warp_index(), N)).t())",
        ),
        "wkv7-carried",
        "wkv_forward",
    ),
    Bug(
        "wkv-barrier-before-prepare",
        Kind.BARRIER,
        Edit("kernels/wkv_scan.cuh", "__syncthreads();  // the last group", "// the last group"),
        "wkv7-carried",
        "wkv_forward",
    ),
    Bug(
        "wkv-barrier-after-prepare",
        Kind.BARRIER,
        Edit("kernels/wkv_scan.cuh", "positions);\n      __syncthreads();", "positions);"),
        "wkv7-carried",
        "wkv_forward",
    ),
    Bug(
        "invert-barrier-after-store",
        Kind.BARRIER,
        Edit("kernels/wkv_scan.cuh", "lower);\n  __syncwarp();", "lower);"),
        "wkv7-carried",
        "wkv_forward",
    ),
    Bug(
        "invert-barrier-after-solve",
        Kind.BARRIER,
        Edit("kernels/wkv_scan.cuh", "__syncwarp();\n  if (lane_index()", "if (lane_index()"),
        "wkv7-aligned",
        "wkv_forward",
    ),
    Bug(
        "invert-barrier-before-load",
        Kind.BARRIER,
        Edit("kernels/wkv_scan.cuh", "__syncwarp();\n  return", "return"),
        "wkv7-carried",
        "wkv_forward",
    ),
]
