"""What a run started from, which may change or vanish while the run goes on."""

import os
import shutil
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from gradgate.files import atomic_write, trying_to
from gradgate.formats.huggingface.hub import split_revision
from gradgate.formats.native.checkpoint import read_checkpoint, read_progress
from gradgate.formats.native.run_folder import (
    BASE,
    BEST,
    IDENTITY,
    RESOLVED,
    RunFolder,
    checkpoints_in,
)
from gradgate.models import Source
from gradgate.models.locations import Location, is_gone, pinned
from gradgate.models.reading import MissingBaseError
from gradgate.oracle.spec.errors import GradgateError
from gradgate.terminal import say
from gradgate.training.config import TrainConfig
from gradgate.training.config_file import read_config
from gradgate.training.planning.capacity import Capacity
from gradgate.training.planning.plan import Plan, plan_run
from gradgate.training.saving.identity import Identity, began_from, beginning_of, ranks_of_a_step


def as_begun(options: TrainConfig, folder: RunFolder, ranks: int) -> TrainConfig:
    """Fix what a resume must find again: the Hub's commits, the packing and a step's rows."""
    if options.model is not None:
        if not options.data and not folder.continued:
            raise GradgateError("--model needs --data, the text or the examples to tune it on.")
        model, revision = split_revision(pinned(options.model, options.revision))
        adapter = options.adapter and pinned(options.adapter)
        options = replace(options, model=model, revision=revision, adapter=adapter)
    saved = _identity_in(folder)
    if options.pack is None and "packing" in saved:
        options = replace(options, pack=bool(saved["packing"]))
    return replace(options, ranks=ranks_of_a_step(saved, vars(options), ranks))


def plan_in(folder: RunFolder, options: TrainConfig, capacity: Capacity) -> Plan:
    """Plan a new or resumed run in its folder.

    Its own checkpoint stands in for a starting model or adapter that is gone, or for another run
    that has changed since and that the options still name.
    """
    if saved := _identity_in(folder):
        options = _with_model_of(options, saved)
    plan_for = partial(plan_run, capacity=capacity, saved=saved if folder.continued else None)
    if not (folder.continued and checkpoints_in(folder.path)):
        return plan_for(options)

    def from_own_checkpoint() -> Plan:
        own = replace(options, model=str(folder.path), preset=None, revision=None)
        plan = plan_for(replace(own, adapter=None, add_attention=None))
        assert plan.source.checkpoint
        return replace(plan, began=beginning_of(read_progress(plan.source.checkpoint).identity))

    starts = [name for name in (options.adapter, options.model) if name]
    if gone := next(filter(is_gone, starts), None):
        with suppress(MissingBaseError):
            plan = from_own_checkpoint()
            say(f"{gone} is gone, but the checkpoint has all that the run needs of it.")
            return plan
    plan, other = plan_for(options), next(filter(_belongs_to_a_run, starts), None)
    if other and _starts_as_before(options, folder.path) and not began_from(saved, plan.source):
        plan = from_own_checkpoint()
        say(f"{other} has changed, but the checkpoint has all that the run needs of it.")
        return plan
    return from_own_checkpoint() if _base_has_moved(folder, options, plan.source) else plan


def _identity_in(folder: RunFolder) -> Identity:
    """The identity of a run that is continued, or else {}. `Saves.go_back` reports any damage."""
    if folder.continued:
        for path in reversed(checkpoints_in(folder.path)):
            with suppress(GradgateError):
                return read_progress(path).identity
        with suppress(GradgateError):
            return folder.identity()
    return {}


def keep_base(folder: RunFolder, source: Source) -> None:
    """Link or copy a base that is another run's checkpoint, since that run may remove it."""
    base, kept = Path(str(source.base)), folder.path / BASE
    is_a_runs = base.suffix == ".h5" and _belongs_to_a_run(base)
    if source.config.trains_base or not is_a_runs or kept.exists():
        return
    with trying_to(f"keep {base} as {kept}"):
        try:
            os.link(base, kept)
        except OSError:
            with base.open("rb") as file, atomic_write(kept) as copy:
                shutil.copyfileobj(file, copy)


def _starts_as_before(options: TrainConfig, run: Path) -> bool:
    """Whether --model and --adapter name the places that the run's config does, or their run."""
    saved = read_config(run / RESOLVED) if (run / RESOLVED).exists() else {}

    def is_same(now: str | None, before: str | None) -> bool:
        if not (now and before):
            return now == before
        place = Path(now).parent if Path(now).name == BEST else Path(now)
        return place.resolve() in (earlier := Path(before).resolve(), earlier.parent)

    return is_same(options.model, saved.get("model")) and is_same(
        options.adapter, saved.get("adapter")
    )


def _belongs_to_a_run(location: Location) -> bool:
    """Whether it is a run's folder, or lies in one."""
    return any((folder / IDENTITY).exists() for folder in (Path(location), Path(location).parent))


def _with_model_of(options: TrainConfig, saved: Identity) -> TrainConfig:
    """The options, with the choices that the model's files made when the run began.

    The identity holds the run to its base, be that its starting adapter's own or not.
    """
    options = replace(options, allow_other_base=True)
    if options.model and saved.get("model attention_blocks"):
        options = replace(
            options,
            chunk=saved["model chunk"] if options.chunk is None else options.chunk,
            top_k=saved["model top_k"] if options.top_k is None else options.top_k,
        )
    if options.adapter and options.quantize is None:
        options = replace(options, quantize=saved.get("model quantize") or "none")
    return options


def _base_has_moved(folder: RunFolder, options: TrainConfig, source: Source) -> bool:
    """Whether the run began from an adapter whose base on the Hub has had a commit since."""
    name, commit = split_revision(str(source.base))
    if commit is None or name == split_revision(str(options.model))[0]:
        return False
    with suppress(GradgateError):
        before = split_revision(str(read_checkpoint(checkpoints_in(folder.path)[-1]).base))
        return before[0] == name and before[1] not in (None, commit)
    return False
