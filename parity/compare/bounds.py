"""Every bound of the gate. None is ever widened to make a kernel pass."""

import math
from collections.abc import Sequence

import numpy as np

from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.optimizers import AdamW

# max|gpu - oracle| / max|oracle|: for the whole model in `strict`, and for each replayed op
# beyond the rounding of its stored result. Float32 matmuls stay some fifty times below it, and
# plain tf32 or bfloat16 matmuls cannot meet it.
GATE = 1e-3

# The absolute error of an updated weight up to 1, where float32's own spacing is 1e-7. With these
# settings, a missing weight decay errs a thousand times more.
ADAMW = 1e-6
ADAMW_SETTINGS = AdamW(lr=1e-2, weight_decay=0.1, max_grad_norm=1.0)

# How far a selected block's score may fall short of the best, relative to the largest score.
# The kernel scores in float32, after a mean over up to a few thousand keys.
SELECTION = 1e-5

# A graph replay against the same step run op by op. Every sum has a fixed order, so they are equal.
GRAPH = 0.0

# An op that only finds or moves values.
COPY = 0.0

# Two runs of the kernels that round alike, but may group the terms of a float32 sum differently.
REGROUPED = 1e-5

# Where a gradient is zero because its terms cancel, float64 leaves up to this share of the largest.
ORACLE_NOISE = 1e-14

# How much worse than the rounded oracle a kernel may be.
MARGIN = 3
ROUNDED_CEILING = 0.5  # at 1, a result of all zeros would pass

# The rounded oracle runs this many times, rounding differently each time: a few, and more only if
# a result is then beyond its bound.
DRAWS = (4, 32)
DEVIATIONS = 10
COSINE_CEILING = 0.5  # a larger bound would let a gradient point almost anywhere

# The oracle's backward pass against finite differences, relative to a typical slope. Float64
# cannot resolve that in a slope below this share of the function itself, so it is the least scale.
DIFFERENCES = 1e-6
FAINTEST_SLOPE = 1e-4

# Where two runs of the kernels are compared, nothing tells a zero gradient from float32's noise.
# So no tensor is measured against less than this share of the run's largest.
FAINTEST_RESULT = 1e-3

# A fuzzed case is ill-conditioned, and excused, if the rounded oracle misses too in one of this
# many ways of rounding.
EXCUSE_DRAWS = 32

# Among thousands of cases the kernels also meet rare roundings. So an oracle that has come within
# this factor of their error gets this many ways instead. In a model, an op that is beyond its bound
# by more than this factor gets no further DRAWS.
NEAR_MISS = 5
NEAR_MISS_DRAWS = 1024

# A trained model's outliers would hide errors in its other tokens. So an audit also measures by
# themselves the rows up to this many times the median row, but not so finely that regrouping the
# outliers' sums would show.
ORDINARY_ROW, FAINTEST_ROWS = 8, REGROUPED / GATE

# In a real step: a result below the first may consist of denormals, which the kernels flush, and an
# input above the second may overflow in any product.
UNDERFLOW, DIVERGED = 2.0**-80, 2.0**50

EXCUSED_SHARE = 0.05  # of a run's cases, at most
FEWEST_CASES = 100  # a shorter run is too small a sample for a share, and counts as this many

# The bias that `gradgate check` allows, as a share of a result's RMS. Tensor cores truncate, which
# is no mistake but has a sign. In a 16-bit kernel they cut float32 operands to tf32, by up to
# 2⁻¹¹ on average, and the op amplifies that as it does any rounding. In a float32 kernel they cut
# each partial sum by up to 2⁻²⁴ on average, and a sum may have some two thousand of those.
HALF_BIAS = 2**-11
FLOAT32_BIAS = 2**-13

# A bias must show in each of this many independent trials, which chance does once in 2²⁴ times.
BIAS_TRIALS = 24

# The share of its bound by which a float32 result may differ between two calls. Adding n terms in
# another order moves a sum by about √n 2⁻²⁴, which reaches this at three million terms.
REORDERED = 0.1


def rounded_op_bound(rounded_oracle_error: float) -> float:
    """Return the bound of an op that rounds intermediates, from the rounded oracle's error."""
    if not math.isfinite(rounded_oracle_error):
        return GATE
    return min(max(GATE, MARGIN * rounded_oracle_error), ROUNDED_CEILING)


def error_limits(errors: Array) -> Array:
    """Return how far a right kernel may err, from the rounded oracle's errors (draws, ...).

    Where many roundings add up, every draw errs by nearly as much, and MARGIN times that is ample.
    Where one ill-conditioned token dominates, the error is the size of one normal variable, which
    is beyond that for four draws once in 25. So with enough draws to know their spread, it reaches
    DEVIATIONS past their mean: such a variable goes further less than once in 100,000.
    """
    limits = MARGIN * np.sqrt(np.mean(errors**2, axis=0))
    if len(errors) >= DRAWS[-1]:
        limits = np.maximum(limits, errors.mean(axis=0) + DEVIATIONS * errors.std(axis=0))
    return np.asarray(limits)


def redrawn_op_bound(own_bounds: Sequence[float]) -> float:
    """Return an op's bound, from the `rounded_op_bound` of each of several draws."""
    return min(float(error_limits(np.array(own_bounds) / MARGIN)), ROUNDED_CEILING)


def cosine_bounds(distances: Array) -> list[float]:
    """Return each gradient's bound on 1 - cosine, from the rounded oracle's (draws, gradients).

    No bound is below the median one, or an angle of GATE.
    """
    angles = np.sqrt(2 * np.nan_to_num(distances, nan=2).clip(max=2))  # 1 - cosine is angle² / 2
    limits = error_limits(angles)
    limits = limits.clip(min=max(np.median(limits), GATE))
    return [min(x**2 / 2, COSINE_CEILING) for x in limits.tolist()]


def excused_bound(rounded_oracle_error: float, bound: float) -> float:
    """Return a fuzzed check's bound, which is relaxed only if the rounded oracle misses it too."""
    misses = bound <= rounded_oracle_error < math.inf
    return MARGIN * rounded_oracle_error if misses else bound
