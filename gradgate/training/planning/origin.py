"""The second stage of a run: its plan, although what it started from may change or vanish."""

from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from gradgate.formats.huggingface.hub import split_revision
from gradgate.formats.native.checkpoint import read_checkpoint, read_progress
from gradgate.formats.native.run_folder import (
    BEST,
    RESOLVED,
    RunFolder,
    checkpoints_in,
)
from gradgate.models import Source
from gradgate.models.locations import is_gone
from gradgate.models.reading import MissingBaseError
from gradgate.oracle.spec.errors import GradgateError
from gradgate.terminal import say
from gradgate.training.config import TrainConfig
from gradgate.training.config_file import read_config
from gradgate.training.identity import Identity, began_from, beginning_of, belongs_to_a_run
from gradgate.training.planning.capacity import Capacity
from gradgate.training.planning.plan import Plan, plan_run
from gradgate.training.request import Request


def plan_for(request: Request, capacity: Capacity) -> Plan:
    """Plan a new or resumed run.

    Its own checkpoint stands in for a starting model or adapter that is gone, or for another run
    that has changed since and that the options still name.
    """
    with request.rows.naming_rows():
        return _plan(request.options, request.folder, request.saved, capacity)


def _plan(options: TrainConfig, folder: RunFolder, saved: Identity, capacity: Capacity) -> Plan:
    planned = partial(plan_run, capacity=capacity, saved=saved if folder.continued else None)
    if not (folder.continued and checkpoints_in(folder.path)):
        return planned(options)

    def from_own_checkpoint() -> Plan:
        own = replace(options, model=str(folder.path), preset=None, revision=None)
        plan = planned(replace(own, adapter=None, add_attention=None))
        assert plan.source.checkpoint
        return replace(plan, began=beginning_of(read_progress(plan.source.checkpoint).identity))

    starts = [name for name in (options.adapter, options.model) if name]
    if gone := next(filter(is_gone, starts), None):
        with suppress(MissingBaseError):
            plan = from_own_checkpoint()
            say(f"{gone} is gone, but the checkpoint has all that the run needs of it.")
            return plan
    plan, other = planned(options), next(filter(belongs_to_a_run, starts), None)
    if other and _starts_as_before(options, folder.path) and not began_from(saved, plan.source):
        plan = from_own_checkpoint()
        say(f"{other} has changed, but the checkpoint has all that the run needs of it.")
        return plan
    return from_own_checkpoint() if _base_has_moved(folder, options, plan.source) else plan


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


def _base_has_moved(folder: RunFolder, options: TrainConfig, source: Source) -> bool:
    """Whether the run began from an adapter whose base on the Hub has had a commit since."""
    name, commit = split_revision(str(source.base))
    if commit is None or name == split_revision(str(options.model))[0]:
        return False
    with suppress(GradgateError):
        before = split_revision(str(read_checkpoint(checkpoints_in(folder.path)[-1]).base))
        return before[0] == name and before[1] not in (None, commit)
    return False
