"""Whether a run fits a GPU's memory, and which changes to its options make it fit."""

import math
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from gradgate.backends import Backend
from gradgate.gpu.budget import Budget, Fit, best_fit, in_gib
from gradgate.gpu.runtimes.base import Runtime
from gradgate.options.base import flag_of
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.group import Group
from gradgate.oracle.spec.lora import Lora
from gradgate.training.config import TrainConfig
from gradgate.training.planning.capacity import Capacity
from gradgate.training.planning.dry_run import RunSizes, dry_run
from gradgate.training.planning.gpus import GPUS, described_gpu

GIB = 2**30
SHORTEST_ROW = 128
GPU_COUNTS = (2, 4, 8)  # that a machine commonly has

Change = dict[str, Any]  # options by name


class Remedy(NamedTuple):
    """A change to the options, and how the run then fits."""

    change: Change
    fit: Fit

    @property
    def flags(self) -> list[str]:
        pairs = self.change.items()
        return [word for name, v in pairs for word in (flag_of(name), str(v))]


def fit_run(options: TrainConfig, gpu: Runtime) -> tuple[RunSizes, Fit]:
    """Measure a run against a GPU, by the accounting that `train` itself starts with."""
    gpu.limit = (options.memory_limit or math.inf) * GIB
    ranks = options.gpus or 1
    sharded = ranks if ranks > 1 else 0
    capacity = Capacity(lambda: Backend(options.precision, gpu), options.memory_limit, sharded)
    run = dry_run(replace(options, ranks=ranks), capacity)
    group = Group.planned(sharded)
    sizes = run.config, options.precision, run.shapes
    return run, best_fit(gpu, *sizes, options.recompute, group, run.settings.optimizer_type)


def remedies(options: TrainConfig, run: RunSizes, fit: Fit, gpu: Runtime) -> Iterator[Remedy]:
    """Yield changes that fit, each planned in full. Those that keep more of the model are first."""
    if fit.needed <= fit.free:
        enough = {"memory_limit": float(in_gib(fit.budget.total).split()[0])}
        if (found := _tried(options, enough, gpu)) and found.fits:
            yield Remedy(enough, found)
    for lighter in _lighter_models(options, run):
        if remedy := _least_cut(options, lighter, _cuts(run), gpu):
            yield remedy
            if "seq_len" not in remedy.change:  # a lighter model would keep no more of the step
                break
    for gpus in (count for count in GPU_COUNTS if count > run.settings.ranks):
        if (found := _tried(options, {"gpus": gpus}, gpu)) and found.fits:
            yield Remedy({"gpus": gpus}, found)
            break
    if fit.needed > fit.free:
        for larger in map(described_gpu, GPUS):
            found = _tried(options, {}, larger) if larger.free_bytes() >= fit.needed else None
            if found and found.fits:
                yield Remedy({"card": larger.device}, found)
                break


def memory_parts(budget: Budget) -> dict[str, int]:
    return {
        "weights": budget.weights,
        "optimiser": budget.optimiser,
        "activations": budget.total - budget.weights - budget.optimiser,
    }


def report(run: RunSizes, fit: Fit, gpu: str, found: Sequence[Remedy]) -> dict[str, Any]:
    """The object that `plan --json` prints."""

    def peak(budget: Budget) -> dict[str, float]:
        return {"peak_gib": budget.total / GIB, "recomputed_layers": budget.recompute}

    return {
        "fits": fit.fits,
        "card": gpu,
        "gpus": run.settings.ranks,
        "free_gib": fit.free / GIB,
        "needed_gib": fit.needed / GIB,
        **peak(fit.budget),
        "layers": fit.budget.layers,
        "largest_batch": run.shapes.largest,
        "parts_gib": {name: nbytes / GIB for name, nbytes in memory_parts(fit.budget).items()},
        "changes": [{"flags": remedy.flags, **peak(remedy.fit.budget)} for remedy in found],
    }


def _least_cut(
    options: TrainConfig, lighter: Change, cuts: Iterable[Change], gpu: Runtime
) -> Remedy | None:
    """Find the first cut that fits. They are tried in turn, as tiny segments need more again."""
    for cut in cuts:
        if fit := _tried(options, lighter | cut, gpu):
            if fit.fits:
                return Remedy(lighter | cut, fit)
            if fit.budget.weights + fit.budget.optimiser > min(fit.free, fit.allowed):
                break
    return None


def _tried(options: TrainConfig, change: Change, gpu: Runtime) -> Fit | None:
    """Fit the changed run. None if it is invalid, as with rows too short for any example."""
    with suppress(GradgateError), warnings.catch_warnings(action="ignore"):
        return fit_run(replace(options, **change), gpu)[1]
    return None


def _lighter_models(options: TrainConfig, run: RunSizes) -> Iterator[Change]:
    """The model as it is, and then ever lighter."""
    change: Change = {}
    yield change
    if options.precision == "strict":
        yield (change := {"precision": "fast"})
    if options.model is None or options.add_attention or options.train_only == "attention":
        return
    if run.config.trains_base:
        yield (change := change | {"lora_rank": Lora.rank})
    if not run.config.quantize:
        yield change | {"quantize": "nf4"}


def _cuts(run: RunSizes) -> Iterator[Change]:
    """No cut, then the same step in ever smaller pieces, and then ever shorter rows."""
    config, settings, cut = run.config, run.settings, Change()
    yield cut
    for size in range(min(settings.batch_size // 2, 4096), 0, -1):
        if not settings.batch_size % size:
            steps = settings.accumulation_steps * settings.batch_size // size
            yield (cut := {"batch_size": size, "accumulation_steps": steps})
    length, flag = run.shapes.largest[1], "seq_len"
    if config.takes_segments:
        length, flag = min(config.segment or length, length), "segment"
    while (length := 1 << max((length - 1).bit_length() - 1, 0)) >= SHORTEST_ROW:
        yield cut | {flag: length}
