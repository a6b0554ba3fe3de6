"""`gradgate plan`."""

import json
import shlex
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

from typer import Context, Option

from gradgate.backends import open_kernels
from gradgate.cli.reports import FAILED
from gradgate.cli.run_config import gather_flags
from gradgate.cli.run_flags import takes_run_flags
from gradgate.oracle.spec.errors import BackendUnavailableError, GradgateError
from gradgate.terminal import say

if TYPE_CHECKING:
    from gradgate.cli.fitting import Remedy
    from gradgate.gpu.budget import Budget, Fit
    from gradgate.gpu.runtimes.base import Runtime
    from gradgate.training.planning.dry_run import Outline

GIB = 2**30


@takes_run_flags
def plan(
    context: Context,
    card: Annotated[
        str | None,
        Option(
            metavar="NAME|GIB",
            help="The GPU to plan for, by name or memory, such as H100, 4090 or 24. Default: the "
            "one here.",
        ),
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print the plan as a JSON object.")] = False,
    **values: Any,
) -> int:
    """Say whether a run would fit a GPU, and what to change if not.

    It takes the flags of train, and loads no weights. Without --data, every row counts as full.
    Exits 0 if the run fits, 1 if not.
    """
    from gradgate.cli.fitting import fit_run, remedies

    flags, runtime = gather_flags(context, values), _open_card(card)
    run, fit = fit_run(flags, runtime)
    if not as_json:
        _show(run, fit, runtime.device)
    found = [] if fit.fits else list(remedies(flags, run, fit, runtime))
    if as_json:
        say(json.dumps(_report(run, fit, runtime.device, found)))
    elif not fit.fits:
        say("Each of these fits:" if found else "No flag makes it fit; it takes a smaller model.")
        changes = [shlex.join(remedy.flags) for remedy in found]
        for change, remedy in zip(changes, found, strict=True):
            say(f"  {change:<{max(map(len, changes))}}   {remedy.fit.budget}")
    return 0 if fit.fits else FAILED


def _open_card(name: str | None) -> "Runtime":
    from gradgate.training.planning.gpus import described_card

    try:
        return open_kernels("cuda") if name is None else described_card(name)
    except BackendUnavailableError as reason:
        raise GradgateError(f"Give --card a GPU's name or its GiB. {reason}") from None


def _parts(budget: "Budget") -> dict[str, int]:
    return {
        "weights": budget.weights,
        "optimiser": budget.optimiser,
        "activations": budget.total - budget.weights - budget.optimiser,
    }


def _show(run: "Outline", fit: "Fit", card: str) -> None:
    from gradgate.cli.model_summary import show_model

    show_model(run.config)
    say("Batch  {} x {} tokens at most".format(*run.shapes.largest))
    say(f"Card   {card}, with {fit.free / GIB:.2f} GiB free")
    if (ranks := run.settings.ranks) > 1:
        say(f"Ranks  {ranks}, each with such a batch and card, and a shard of the optimiser")
    say(f"Memory {fit.budget}")
    for name, nbytes in _parts(fit.budget).items():
        say(f"  {nbytes / GIB:7.2f}  {name}")
    say(f"  {(fit.needed - fit.budget.total) / GIB:7.2f}  more for the driver")
    spare = min(fit.free - fit.needed, fit.allowed - fit.budget.total) / GIB
    say(f"It fits, with {spare:.2f} GiB to spare." if fit.fits else f"{fit.lack}.")


def _report(run: "Outline", fit: "Fit", card: str, found: Sequence["Remedy"]) -> dict[str, Any]:
    def peak(budget: "Budget") -> dict[str, float]:
        return {"peak_gib": budget.total / GIB, "recomputed_layers": budget.recompute}

    return {
        "fits": fit.fits,
        "card": card,
        "gpus": run.settings.ranks,
        "free_gib": fit.free / GIB,
        "needed_gib": fit.needed / GIB,
        **peak(fit.budget),
        "layers": fit.budget.layers,
        "largest_batch": run.shapes.largest,
        "parts_gib": {name: nbytes / GIB for name, nbytes in _parts(fit.budget).items()},
        "changes": [{"flags": remedy.flags, **peak(remedy.fit.budget)} for remedy in found],
    }
