"""What a run has recorded about the checkpoint that is being exported."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from gradgate.formats.huggingface.hub import Folder
from gradgate.formats.native.checkpoint import Progress, read_checkpoint, read_progress
from gradgate.formats.native.checks import Stretch, read_stretches
from gradgate.formats.native.metrics import Metrics, read_metrics
from gradgate.formats.native.public_options import public_options, stored_options
from gradgate.formats.native.run_folder import (
    ADAPTER,
    BEST,
    IDENTITY,
    METRICS,
    checkpoint_name,
    checkpoints_in,
)
from gradgate.models import Source
from gradgate.oracle.spec.errors import GradgateError

# These tell one run from another, and no resume changes them.
_LASTING = ("seed", "lr", "digest of the training tokens", "digest of the starting weights")


@dataclass(frozen=True)
class RunRecord:
    """A checkpoint's progress and public options. The rest is empty if it has left its run."""

    checkpoint: Path
    progress: Progress
    options: dict[str, Any]
    metrics: list[Metrics] = field(default_factory=list)
    stretches: list[Stretch] = field(default_factory=list)
    system: str | None = None  # the run's --system, which is not public


def record_of(source: Source, origin: str) -> RunRecord | None:
    """The record of the checkpoint that has these weights. `origin` names the adapter, if any."""
    is_adapted = source.config.lora or source.config.has_state
    path = _holder_of_adapter(source, origin) if is_adapted else source.checkpoint
    if not path or not path.exists():  # its run may have removed it since it was loaded
        return None
    progress, settings, folder = read_progress(path), read_checkpoint(path).settings, path.parent
    with suppress(GradgateError, ValueError):
        identity = Folder(folder).fields(IDENTITY).values
        is_in_place = path.name in (checkpoint_name(progress.step), BEST)
        if is_in_place and all(identity.get(key) == progress.identity.get(key) for key in _LASTING):
            # run.toml is that of the newest resume, which may have changed a setting.
            options = {name: settings.get(name, v) for name, v in public_options(folder).items()}
            metrics, stretches = list(read_metrics(folder / METRICS)), read_stretches(folder)
            system = stored_options(folder).get("system")
            return RunRecord(path, progress, options, metrics, stretches, system)
    return RunRecord(path, progress, dict(settings))


def _holder_of_adapter(source: Source, origin: str) -> Path | None:
    """Find the checkpoint by its weights, since `source.checkpoint` may be that of the base."""
    place = Path(os.path.realpath(origin))
    place = place.parent if place.name == ADAPTER else place
    candidates = checkpoints_in(place)[::-1] if place.is_dir() else [place]
    return next((x for x in (source.checkpoint, *candidates) if x and _holds(x, source)), None)


def _holds(path: Path, source: Source) -> bool:
    with suppress(GradgateError, KeyError):
        saved = read_checkpoint(path)
        if source.digest and saved.base_digest and source.digest.matches(saved.base_digest):
            return saved.config.lora == source.config.lora and all(
                np.array_equal(np.asarray(weight, "f4"), np.asarray(source.weights[name], "f4"))
                for name, weight in saved.weights.items()
            )
    return False
