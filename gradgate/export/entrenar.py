"""An adapter as entrenar's checkpoint, with what its training left: moments, step and loss."""

import math
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np

from gradgate.formats.entrenar import EntrenarCheckpoint
from gradgate.formats.native.checkpoint import read_progress, read_trained
from gradgate.formats.native.metrics import read_metrics
from gradgate.formats.native.run_folder import METRICS
from gradgate.models import Source
from gradgate.models.locations import locate
from gradgate.oracle.spec.lora import Lora
from gradgate.oracle.spec.optimizers import OptimizerState
from gradgate.oracle.spec.parameters import trainable_table

_NO_STATE = OptimizerState(0, {"m": {}, "v": {}})


def as_entrenar(source: Source, lora: Lora, origin: str) -> EntrenarCheckpoint:
    """Convert an adapter, with the moments and loss of `origin` if that is a run's."""
    weights = {name: np.asarray(source.weights[name]) for name in trainable_table(source.config)}
    state, loss, targets = source.optimizer, source.loss, source.config.targets
    if state is None:
        state, loss = _from_run(origin) or (_NO_STATE, None)

    if missing := [name for name in targets if name not in lora.targets]:
        message = f"entrenar needs all seven modules, so {', '.join(missing)} are added with B = 0."
        warnings.warn(message, stacklevel=2)
    lora, rng = replace(lora, targets=targets), np.random.default_rng(0)
    zeros = {}
    for name, parameter in trainable_table(replace(source.config, lora=lora)).items():
        zeros[name] = np.broadcast_to(np.float32(0), shape := parameter.shape)
        if name not in weights:  # A must not be zero as well, or neither could ever learn
            is_a = name.endswith("lora_A.weight")
            weights[name] = rng.uniform(-1, 1, shape) / math.sqrt(shape[1]) if is_a else zeros[name]
    state = replace(state, moments={kind: {**zeros, **x} for kind, x in state.moments.items()})
    return EntrenarCheckpoint(lora, weights, state, loss or 0.0, source.config.quantize)


def _from_run(origin: str) -> tuple[OptimizerState, float | None] | None:
    if not (Path(origin).exists() and isinstance(path := locate(origin), Path)):
        return None
    rows, step = read_metrics(path.with_name(METRICS)), read_progress(path).step
    loss = next((row.get("loss") for row in rows if row["step"] == step), None)
    state = read_trained(path)[1]
    if len(state.moments["v"]) < len(state.moments["m"]):  # Muon's, from which Adam cannot go on
        state = _NO_STATE
    return state, loss if isinstance(loss, float) and math.isfinite(loss) else None
