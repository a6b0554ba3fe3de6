"""A run of `gradgate train` from its plan to its last line, whether new, resumed or stopped."""

import shlex
import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING

from gradgate.backends import Backend, open_backend
from gradgate.cli.data_summary import show_data
from gradgate.cli.model_summary import show_model
from gradgate.cli.progress import follow
from gradgate.cli.run_config import resolved_config, starts_as_before
from gradgate.cli.run_flags import RunFlags
from gradgate.distributed.launch import launcher_of
from gradgate.formats.huggingface.hub import split_revision
from gradgate.formats.native.metrics import read_metrics
from gradgate.formats.native.run_folder import TENSORBOARD, RunFolder
from gradgate.formats.native.tensorboard import Events, check_tensorboard
from gradgate.models.places import pinned
from gradgate.oracle.spec.errors import GradgateError
from gradgate.signals import SIGNALLED, StopRequest
from gradgate.terminal import say
from gradgate.training.loop import StepRecord, Trainer
from gradgate.training.planning.capacity import Capacity
from gradgate.training.planning.plan import Plan, plan_run
from gradgate.training.saving.curve import Curve
from gradgate.training.saving.disk_space import check_disk_space
from gradgate.training.saving.identity import identity_of, ranks_of_a_step, warn_of_another_machine
from gradgate.training.saving.origin import identity_in, plan_in
from gradgate.training.saving.saves import Saves

if TYPE_CHECKING:
    from gradgate.distributed.coordinator import Coordinator


def run_in(folder: RunFolder, flags: RunFlags, team: "Coordinator | None" = None) -> int:
    """The exit status. Of a team's ranks, only the first comes here."""
    if flags.tensorboard:
        check_tensorboard()
    if flags.model is not None and not flags.data and not folder.continued:
        raise GradgateError("--model needs --data, the text or the examples to tune it on.")
    flags = _with_commits(flags)
    given, saved = flags.of_settings(), identity_in(folder)
    if flags.pack is None and "packing" in saved:  # a run that has begun does not choose again
        flags = replace(flags, pack=bool(saved["packing"]))
    given["ranks"] = ranks_of_a_step(saved, given, team.size if team else 1)
    start = team.open if team else open_backend
    started = cache(partial(start, flags.backend, flags.precision, not flags.deterministic))
    capacity = Capacity(started, flags.memory_limit, team.size if team else 0)
    data = replace(flags.of_data(), continued=folder.continued, capacity=capacity)
    plan_for = partial(plan_run, flags=data, settings=given)
    same_start = folder.continued and starts_as_before(flags, folder.path)
    plan = plan_in(folder, flags.of_model(), plan_for, say, same_start)
    saves, steps = Saves(folder, plan, flags.keep), plan.settings.steps
    if folder.continued:
        saves.go_back(identity_of(plan, flags.precision))
    if (taken := saves.progress.step) >= steps:
        say(f"The run in {folder.path} has already finished, at step {taken}.")
        saves.rotate()
        if flags.tensorboard:
            _events(folder).close()
        Curve(folder.path).finish()
        _show_results(saves)
        return 0

    backend = started()
    in_float64 = backend.name == "cpu" and backend.precision == "strict"
    check_disk_space(folder, plan, flags.keep, taken, itemsize=8 if in_float64 else 4)
    _show_plan(plan, backend, team)
    if saves.latest:
        say(f"Resuming from {saves.latest}, at step {taken + 1}.")
        if saves.held_out_data_changed:
            say("The held-out data has changed, so later losses are compared only with each other.")
    elif flags.resume:
        say(f"{folder.path} has no checkpoint yet, so the run starts from step 1.")
    toml = resolved_config(flags, plan, backend.name)
    trainer, curve = Trainer(plan, backend, saves, say, team), Curve(folder.path)
    if saves.latest:
        warn_of_another_machine(saves.progress.identity, trainer.identity)

    def signal() -> int | None:
        return stop.signal or (team.signal if team else None)

    # Ctrl-C may have ended whatever reads the output, and mpirun kills all if it cannot write.
    stop = StopRequest(quiet=team is not None)
    try:
        with stop, closing(trainer.run(toml, signal)) as records:
            watched = _watched(records, folder, curve, flags.tensorboard)
            follow(watched, steps, flags.log_every, taken)
    finally:
        if folder.is_claimed:
            curve.finish()

    if backend.runtime and backend.name == "cuda":
        say(f"Peak   {backend.runtime.peak_bytes / 2**30:.3f} GiB allocated on the GPU")
    if (number := signal()) and saves.progress.step < steps:
        again = shlex.join(["gradgate", "train", "--resume", "--out", str(folder.path)])
        if team and not flags.gpus:
            again = f"{launcher_of(team.size)} {again}"
        say(f"Stopped and saved after step {saves.progress.step}. To go on: {again}")
        return SIGNALLED + number
    _show_results(saves)
    return 0


def _with_commits(flags: RunFlags) -> RunFlags:
    """With whatever comes from the Hub pinned, so that the run's config finds it again."""
    if flags.model is None:
        return flags
    model, revision = split_revision(pinned(flags.model, flags.revision))
    adapter = flags.adapter and pinned(flags.adapter)
    return replace(flags, model=model, revision=revision, adapter=adapter)


def _show_plan(plan: Plan, backend: Backend, team: "Coordinator | None") -> None:
    show_model(plan.config)
    show_data(plan.data, plan.settings)
    say(f"Using  {backend}")
    if team:
        settings = plan.settings.dealt_to(team.size)
        fewest, more = divmod(settings.micro_batches, team.size)
        batches = f"{fewest} or {fewest + 1}" if more else fewest
        say(f"Ranks  {team}; each takes {batches} x {settings.batch_size} rows of a step")


def _watched(
    records: Iterable[StepRecord], folder: RunFolder, curve: Curve, tensorboard: bool
) -> Iterator[StepRecord]:
    """The same records, once the curve and TensorBoard have had them."""
    events = None
    try:
        for record in records:
            try:
                if tensorboard and events:
                    events.add(record.metrics())
                elif tensorboard:  # only now is there a folder, whose metrics include this step
                    events = _events(folder)
            except GradgateError as error:
                tensorboard = False
                warnings.warn(f"{error} The run goes on without TensorBoard.", stacklevel=2)
            curve.refresh()
            yield record
    finally:
        if events:
            with suppress(GradgateError):  # a resume writes them anew
                events.close()


def _events(folder: RunFolder) -> Events:
    return Events(folder.path / TENSORBOARD, read_metrics(folder.metrics_path))


def _show_results(saves: Saves) -> None:
    if saves.best and saves.best[1] != saves.latest:
        loss, path = saves.best
        say(f"The best checkpoint is not the last but {path}, with held-out loss {loss:.4f}.")
    if saves.folder.adapter_path.exists():
        say(f"The adapter is in {saves.folder.adapter_path}, in PEFT's format.")
