"""`gradgate plan`."""

import json
import shlex
from typing import TYPE_CHECKING, Annotated

from typer import Option

from gradgate.cli.reports import FAILED
from gradgate.terminal import say
from gradgate.training.config import TrainConfig

if TYPE_CHECKING:
    from gradgate.gpu.budget import Fit
    from gradgate.training.planning.dry_run import RunSizes

GIB = 2**30


def plan(
    options: TrainConfig,
    card: Annotated[
        str | None,
        Option(
            metavar="NAME|GIB",
            help="The GPU to plan for, by name or memory, such as H100, 4090 or 24. Default: the "
            "one here.",
        ),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the plan as a JSON object.")] = False,
) -> int:
    """Say whether a run would fit a GPU, and what to change if not.

    It takes the flags of train, and loads no weights. Without --data, every row counts as full.
    Exits 0 if the run fits, 1 if not.
    """
    from gradgate.training.config_file import with_files
    from gradgate.training.planning.fitting import fit_run, remedies, report
    from gradgate.training.planning.gpus import open_gpu

    options, runtime = with_files(options), open_gpu(card)
    run, fit = fit_run(options, runtime)
    if not as_json:
        _show(run, fit, runtime.device)
    found = [] if fit.fits else list(remedies(options, run, fit, runtime))
    if as_json:
        say(json.dumps(report(run, fit, runtime.device, found)))
    elif not fit.fits:
        say("Each of these fits:" if found else "No flag makes it fit; it takes a smaller model.")
        changes = [shlex.join(remedy.flags) for remedy in found]
        for change, remedy in zip(changes, found, strict=True):
            say(f"  {change:<{max(map(len, changes))}}   {remedy.fit.budget}")
    return 0 if fit.fits else FAILED


def _show(run: "RunSizes", fit: "Fit", gpu: str) -> None:
    from gradgate.training.planning.fitting import memory_parts
    from gradgate.training.summary import show_model, show_optimizer

    show_model(run.config)
    show_optimizer(run.config, run.settings)
    say("Batch  {} x {} tokens at most".format(*run.shapes.largest))
    say(f"GPU    {gpu}, with {fit.free / GIB:.2f} GiB free")
    if (ranks := run.settings.ranks) > 1:
        say(f"Ranks  {ranks}, each with such a batch and GPU, and a shard of the optimiser")
    say(f"Memory {fit.budget}")
    for name, nbytes in memory_parts(fit.budget).items():
        say(f"  {nbytes / GIB:7.2f}  {name}")
    say(f"  {(fit.needed - fit.budget.total) / GIB:7.2f}  more for the driver")
    spare = min(fit.free - fit.needed, fit.allowed - fit.budget.total) / GIB
    say(f"It fits, with {spare:.2f} GiB to spare." if fit.fits else f"{fit.lack}.")
