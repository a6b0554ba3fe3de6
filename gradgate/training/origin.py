"""Finding what a resumed run started from, which may not last as long as the run does."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gradgate.formats.checkpoint import read_progress
from gradgate.formats.run_folder import IDENTITY, RunFolder, checkpoint_name, checkpoints_in
from gradgate.sources import Source
from gradgate.sources.places import is_gone
from gradgate.sources.reading import MissingBaseError
from gradgate.training.identity import Identity, beginning_of
from gradgate.training.model_plan import ModelFlags
from gradgate.training.plan import Plan
from oracle.spec.errors import GradgateError


def plan_in(
    folder: RunFolder,
    flags: ModelFlags,
    plan_for: Callable[[ModelFlags], Plan],
    say: Callable[[str], None],
) -> Plan:
    """A run's own checkpoint stands in for a starting model or adapter that is gone."""
    gone = next((name for name in (flags.model, flags.adapter) if name and is_gone(name)), None)
    if gone and folder.continued and checkpoints_in(folder.path):
        with suppress(MissingBaseError):
            own = replace(flags, model=str(folder.path), adapter=None, add_attention=None)
            plan = plan_for(own)
            assert plan.source.checkpoint
            say(f"{gone} is gone, but the checkpoint has all that the run needs of it.")
            return replace(plan, began=beginning_of(read_progress(plan.source.checkpoint).identity))
    return plan_for(flags)


def identity_in(folder: RunFolder) -> Identity:
    """Of the run that is continued, or else empty. `Saves.go_back` reports any damage."""
    if folder.continued:
        for path in reversed(checkpoints_in(folder.path)):
            with suppress(GradgateError):
                return read_progress(path).identity
        with suppress(GradgateError):
            return folder.identity()
    return {}


def warn_of_a_passing_base(source: Source) -> None:
    """An adapter or a state is lost with its base, and a run removes its older checkpoints."""
    base = Path(str(source.base))
    if source.config.trains_base or not (base.match("step-*.h5") and base.is_file()):
        return
    steps = read_progress(base).identity.get("steps", 0)
    if base.with_name(IDENTITY).exists() and not base.with_name(checkpoint_name(steps)).exists():
        warnings.warn(
            f"{base} is of an unfinished run, which may remove it, and this run is lost without "
            "it; start from a copy.",
            stacklevel=2,
        )
