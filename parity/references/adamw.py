"""References for clipping and AdamW."""

import numpy as np

from gradgate.oracle import adamw
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.config import AdamW
from gradgate.parity.compare import bounds
from gradgate.parity.compare.metric import LEAST_SCALE, largest
from gradgate.parity.references.registry import Expected, Versus, reference

PIECE = 1 << 14  # segments; a large model's gradient is never widened to float64 whole


@reference({}, as_stored=True)
def adamw_measure(grad: Array) -> Expected:
    norm = adamw.global_norm(grad[first : first + PIECE] for first in range(0, len(grad), PIECE))
    # Float32 loses each square that is below its normal numbers, as of a gradient under 1e-19.
    lost = grad.size * LEAST_SCALE if norm else 0
    return {"out": Versus(np.array([norm**2]), bounds.GATE, max(norm**2, lost / bounds.GATE))}


@reference({"verdict": "K"}, internal=("out",))
def adamw_decide(squares: Array, loss: Array, settings: Array, updates: Array) -> Expected:
    norm = np.sqrt(squares[0])
    applied = np.isfinite(norm + loss[0]) and settings[-1] > 0
    return {"verdict": np.array([norm, applied]), "updates": updates + applied}


@reference({"settings": "_", "updates": "_", "verdict": "_", "*": "S _"})
def adamw_update(
    weight: Array,
    m: Array,
    v: Array,
    rounded: Array | None,
    grad: Array,
    groups: Array,
    settings: Array,
    updates: Array,
    verdict: Array,
) -> Expected:
    step, (norm, applied) = AdamW(*settings[:-1].tolist()), verdict
    if applied:
        clipped = grad * adamw.clip_factor(norm, step.max_grad_norm)
        weight, m, v = adamw.adamw_update(
            weight, clipped, m, v, int(updates[0]), step, groups[:, :1], groups[:, 1:]
        )
    new = Versus(weight, bounds.ADAMW, scale=max(1, largest(weight)))
    copies = ("weight",) if rounded is None else ("weight", "rounded")
    return {"m": m, "v": v, **dict.fromkeys(copies, new)}
