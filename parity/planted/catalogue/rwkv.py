"""Bugs in RWKV's per-token kernels."""

from gradgate.gpu.sources import Edit
from gradgate.parity.planted.bug import Bug, Kind

BUGS = [
    Bug(
        "activation-last-element",
        Kind.MASK,
        Edit(
            "kernels/activation.cu",
            "activate(read_run(x, count))",
            "activate(read_run(x, count - 1))",
        ),
        "rwkvx-small",
        "activation_forward",
    ),
    Bug(
        "activation-slope-of-gradient",
        Kind.FORMULA,
        Edit("kernels/activation.cu", "slope(load<8>(y + start))", "slope(load<8>(dy + start))"),
        "rwkvx-small",
        "activation_backward",
    ),
    Bug(
        "norm-epsilon",
        Kind.FORMULA,
        Edit("kernels/norm_shift.cu", "EPS = 1e-5f", "EPS = 1e-6f"),
        "norms-extreme",
        "norm_shift_forward",
    ),
    Bug(
        "norm-variance-in-one-pass",
        Kind.NUMERICS,
        Edit(
            "kernels/norm_shift.cu",
            "centred(i) * centred(i)",
            "input[i] * input[i] - mean[i] * mean[i]",
        ),
        "norms-extreme",
        "norm_shift_forward",
        precisions=("strict",),
    ),
    Bug(
        "norm-idle-lanes-count",
        Kind.MASK,
        Edit("kernels/norm_shift.cu", "strip.live() ? own : PerRow{}", "own"),
        "norms-extreme",
        "norm_shift_forward",
    ),
    Bug(
        "norm-idle-lanes-count-back",
        Kind.MASK,
        Edit("kernels/norm_shift.cu", "strip.live() ? sums : Values<2>{}", "sums"),
        "norms-extreme",
        "norm_shift_backward",
    ),
    Bug(
        "norm-first-group-again",
        Kind.STALE,
        Edit("kernels/norm_shift.cu", "fetch_group(first + GROUP)", "fetch_group(first)"),
        "norms-tall",
        "norm_shift_forward",
    ),
    Bug(
        "norm-always-one-turn",
        Kind.ALIAS,
        Edit("kernels/norm_shift.cu", "row & 1", "0"),
        "norms-extreme",
        "norm_shift_backward",
    ),
    Bug(
        "shift-across-documents",
        Kind.CARRY,
        Edit("kernels/norm_shift.cu", "upcoming_positions[i] == 0", "first + i == 0"),
        "norms-extreme",
        "norm_shift_forward",
    ),
    Bug(
        "shift-back-across-strips",
        Kind.CARRY,
        Edit("kernels/norm_shift.cu", "positions[strip.end] == 0", "positions[strip.end] <= 1"),
        "norms-extreme",
        "norm_shift_backward",
    ),
    Bug(
        "shift-back-across-documents",
        Kind.CARRY,
        Edit("kernels/norm_shift.cu", "position == 0 ? Vec{} : to_earlier", "to_earlier"),
        "norms-extreme",
        "norm_shift_backward",
    ),
]
