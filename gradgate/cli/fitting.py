"""Whether a run's flags fit a card, and which changes to them do."""

import math
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from gradgate.backends import Backend
from gradgate.cli.run_flags import RunFlags
from gradgate.gpu.budget import Fit, best_fit, in_gib
from gradgate.gpu.runtimes.base import Runtime
from gradgate.oracle.spec.config import RwkvConfig
from gradgate.oracle.spec.errors import GradgateError, check_positive
from gradgate.oracle.spec.lora import Lora
from gradgate.training.planning.capacity import Capacity
from gradgate.training.planning.dry_run import Outline, outline_run
from gradgate.training.planning.gpus import CARDS, described_card

SHORTEST_ROW = 128
GPUS = (2, 4, 8)  # that a machine commonly has

Change = dict[str, Any]  # of flags, by their fields' names


class Remedy(NamedTuple):
    change: Change
    fit: Fit

    @property
    def flags(self) -> list[str]:
        pairs = self.change.items()
        return [word for name, v in pairs for word in (f"--{name.replace('_', '-')}", str(v))]


def fit_run(flags: RunFlags, card: Runtime) -> tuple[Outline, Fit]:
    """By the accounting that `train` itself starts with."""
    if flags.memory_limit is not None:
        check_positive("--memory-limit", flags.memory_limit)
    card.limit = (flags.memory_limit or math.inf) * 2**30
    ranks = flags.gpus or 1
    sharded = ranks if ranks > 1 else 0
    capacity = Capacity(lambda: Backend(flags.precision, card), flags.memory_limit, sharded)
    data = replace(flags.of_data(), capacity=capacity)
    run = outline_run(flags.of_model(), data, flags.of_settings() | {"ranks": ranks})
    return run, best_fit(card, run.config, flags.precision, run.shapes, flags.recompute, sharded)


def remedies(flags: RunFlags, run: Outline, fit: Fit, card: Runtime) -> Iterator[Remedy]:
    """Each has been planned in full, and fits. Those that keep more of the model come first."""
    if fit.needed <= fit.free:
        enough = {"memory_limit": float(in_gib(fit.budget.total).split()[0])}
        if (found := _tried(flags, enough, card)) and found.fits:
            yield Remedy(enough, found)
    for lighter in _lighter_models(flags, run):
        if remedy := _least_cut(flags, lighter, _cuts(run), card):
            yield remedy
            if "seq_len" not in remedy.change:  # a lighter model would keep no more of the step
                break
    for gpus in (count for count in GPUS if count > run.settings.ranks):
        if (found := _tried(flags, {"gpus": gpus}, card)) and found.fits:
            yield Remedy({"gpus": gpus}, found)
            break
    if fit.needed > fit.free:
        for larger in map(described_card, CARDS):
            found = _tried(flags, {}, larger) if larger.free_bytes() >= fit.needed else None
            if found and found.fits:
                yield Remedy({"card": larger.device}, found)
                break


def _least_cut(
    flags: RunFlags, lighter: Change, cuts: Iterable[Change], card: Runtime
) -> Remedy | None:
    """One after the other, since very short segments need more memory again."""
    for cut in cuts:
        if fit := _tried(flags, lighter | cut, card):
            if fit.fits:
                return Remedy(lighter | cut, fit)
            if fit.budget.weights + fit.budget.optimiser > min(fit.free, fit.allowed):
                break
    return None


def _tried(flags: RunFlags, change: Change, card: Runtime) -> Fit | None:
    """None if the run cannot take the change, such as rows too short for any example."""
    with suppress(GradgateError), warnings.catch_warnings(action="ignore"):
        return fit_run(replace(flags, **change), card)[1]
    return None


def _lighter_models(flags: RunFlags, run: Outline) -> Iterator[Change]:
    """The model as it is, and then ever lighter."""
    change: Change = {}
    yield change
    if flags.precision == "strict":
        yield (change := {"precision": "fast"})
    if flags.model is None or flags.add_attention or flags.train_only == "attention":
        return
    if run.config.trains_base:
        yield (change := change | {"lora_rank": Lora.rank})
    if not run.config.quantize:
        yield change | {"quantize": "nf4"}


def _cuts(run: Outline) -> Iterator[Change]:
    """No cut, then the same step in ever smaller pieces, and then ever shorter rows."""
    config, settings, cut = run.config, run.settings, Change()
    yield cut
    for size in range(min(settings.batch_size // 2, 4096), 0, -1):
        if not settings.batch_size % size:
            steps = settings.accumulation_steps * settings.batch_size // size
            yield (cut := {"batch_size": size, "accumulation_steps": steps})
    length, flag = run.shapes.largest[1], "seq_len"
    if isinstance(config, RwkvConfig) and not config.attention_blocks:
        length, flag = min(config.segment or length, length), "segment"
    while (length := 1 << max((length - 1).bit_length() - 1, 0)) >= SHORTEST_ROW:
        yield cut | {flag: length}
