"""Bugs in RWKV's per-token kernels."""

from gpu.sources import Edit
from parity.planted.bug import Bug, Kind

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
        Edit("kernels/activation.cu", "slope(read_run(y, count))", "slope(read_run(dy, count))"),
        "rwkvx-small",
        "activation_backward",
    ),
    Bug(
        "gates-erase-sign",
        Kind.SIGN,
        Edit("kernels/gates.cu", "row, -erase_key", "row, erase_key"),
        "gates-extreme",
        "gates_forward",
    ),
    Bug(
        "gates-da-sign",
        Kind.SIGN,
        Edit("kernels/gates.cu", "rate - in(da)", "rate + in(da)"),
        "rwkvx-small",
        "gates_backward",
        check="gates_backward.draw_k",
    ),
    Bug(
        "gates-zero-key",
        Kind.NUMERICS,
        Edit("kernels/gates.cu", "1 / fmaxf(length, SHORTEST)", "1 / length"),
        "gates-extreme",
        "gates_forward",
    ),
    Bug(
        "gates-short-key",
        Kind.FORMULA,
        Edit("kernels/gates.cu", "(length.clamped ? 0 : along)", "along"),
        "gates-extreme",
        "gates_backward",
    ),
    Bug(
        "gates-softplus-overflows",
        Kind.NUMERICS,
        Edit(
            "kernels/gates.cu",
            "fminf(e, 0) - __logf(1 + __expf(-fabsf(e)))",
            "-__logf(1 + __expf(-e))",
        ),
        "gates-extreme",
        "gates_forward",
    ),
    Bug(
        "gates-later-blocks",
        Kind.OVERWRITE,
        Edit("kernels/gates.cu", "dlater + dvalue * share", "dvalue * share"),
        "gates-extreme",
        "gates_backward",
        check="dv_first",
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
            "sum(centred * centred)) / C",
            "sum(input * input)) / C - mean * mean",
        ),
        "norms-extreme",
        "norm_shift_forward",
        precisions=("strict",),
    ),
    Bug(
        "norm-idle-lanes-count",
        Kind.MASK,
        Edit("kernels/norm_shift.cu", "strip.live() ? input - mean : Vec{}", "input - mean"),
        "norms-extreme",
        "norm_shift_forward",
    ),
    Bug(
        "shift-across-documents",
        Kind.CARRY,
        Edit("kernels/norm_shift.cu", "positions[row] == 0) previous", "row == 0) previous"),
        "norms-extreme",
        "norm_shift_forward",
    ),
    Bug(
        "shift-back-across-strips",
        Kind.CARRY,
        Edit("kernels/norm_shift.cu", "positions[strip.end] > 0", "positions[strip.end] > 1"),
        "norms-extreme",
        "norm_shift_backward",
    ),
    Bug(
        "readout-gate-squared",
        Kind.FORMULA,
        Edit("kernels/readout.cu", ".value * gate", ".value * gate * gate"),
        "rwkvx-small",
        "readout_forward",
    ),
    Bug(
        "readout-bias-overwritten",
        Kind.OVERWRITE,
        Edit("kernels/readout.cu", "dp[BIAS] += dz;", "dp[BIAS] = dz;"),
        "rwkvx-small",
        "readout_backward",
        check="readout_backward.dvectors[1]",
    ),
]
