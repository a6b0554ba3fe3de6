"""The learning rate's schedules: a linear warm-up, and then one of four ways to the final rate."""

import math
from typing import Literal

Schedule = Literal["cosine", "linear", "constant", "wsd"]

FIRST_SHARE = 0.01  # of the peak, at which a warm-up starts
FINAL_SHARE = 0.1  # by default
DECAY_SHARE = 0.2  # of the steps, in which wsd decays by default


def share_of_peak(
    schedule: Schedule, step: int, steps: int, warmup: int, final: float, decay: int | None
) -> float:
    """The rate of a step, from 1, as a share of the peak. The last step has the `final` share.

    Warm-up–stable–decay holds the peak until the last `decay` steps, and then falls linearly.
    """
    if step <= warmup:
        return FIRST_SHARE + (1 - FIRST_SHARE) * (step - 1) / warmup
    last_at_peak = warmup + 1
    if schedule == "wsd":
        last_at_peak = max(steps - (decay or math.ceil(DECAY_SHARE * steps)), last_at_peak)
    if schedule == "constant" or step <= last_at_peak:
        return 1.0
    progress = (step - last_at_peak) / (steps - last_at_peak)
    if schedule == "cosine":
        return (1 + final) / 2 + (1 - final) / 2 * math.cos(math.pi * progress)
    return 1 - (1 - final) * progress
