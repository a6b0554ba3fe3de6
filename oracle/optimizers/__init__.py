"""The optimisers, one a file. Each updates one parameter, given its clipped gradient."""

from collections.abc import Mapping, Sequence

import numpy as np

from gradgate.oracle.optimizers.adamw import adamw_update
from gradgate.oracle.optimizers.muon import muon_update
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.optimizers import Muon, Optimizer
from gradgate.oracle.spec.parameters import Parameter


def update_parameter(
    p: Parameter,
    matrices: Sequence[slice],
    weight: Array,
    grad: Array,
    moments: Mapping[str, Array],
    update: int,
    optimizer: Optimizer,
) -> tuple[Array, dict[str, Array]]:
    """The new weight and moments: by Muon if it has `matrices` there, as rows, or else by AdamW."""
    m, group = moments["m"], (p.lr_scale, p.decays)
    if isinstance(optimizer, Muon) and matrices:
        parts = (muon_update(weight[x], grad[x], m[x], optimizer, *group) for x in matrices)
        weight, m = map(np.vstack, zip(*parts, strict=True))
        return weight, {"m": m}
    weight, m, v = adamw_update(weight, grad, (m, moments["v"]), update, optimizer, *group)
    return weight, {"m": m, "v": v}
