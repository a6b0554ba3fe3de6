"""Whether a run's flags fit a card, and which changes to them do."""

import math
import warnings
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from gpu.budget import Fit, best_fit, in_gib
from gpu.runtimes.base import Runtime
from gradgate.cli.run_flags import RunFlags
from gradgate.training.cards import CARDS, described_card
from gradgate.training.outline import Outline, outline_run
from oracle.spec.config import RwkvConfig
from oracle.spec.errors import GradgateError, check_positive
from oracle.spec.transformer import Lora

SHORTEST_ROW = 128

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
    run = outline_run(flags.of_model(), flags.of_data(), flags.of_settings())
    return run, best_fit(card, run.config, flags.precision, run.shapes, flags.recompute)


def remedies(flags: RunFlags, run: Outline, fit: Fit, card: Runtime) -> Iterator[Remedy]:
    """Each has been planned in full, and fits. Those that change the result least come first."""
    if fit.needed <= fit.free:
        yield from _tried(flags, {"memory_limit": float(in_gib(fit.budget.total).split()[0])}, card)
    cuts = list(_cuts(run))
    for lighter in _lighter_models(flags, run):
        changes = [lighter | cut for cut in cuts]

        def fits(change: Change) -> bool:
            return bool(_tried(replace(flags, recompute=True), change, card))

        if fits(changes[-1]):
            least = bisect_left(changes, True, hi=len(changes) - 1, key=fits)
            yield from _tried(flags, changes[least], card)
            if not cuts[least].keys() & {"seq_len"}:  # no lighter model would keep more
                break
    if fit.needed > fit.free:
        for name in CARDS:
            larger = described_card(name)
            if larger.free_bytes() >= fit.needed and (found := _tried(flags, {}, larger)):
                yield Remedy({"card": name}, found[0].fit)
                break


def _tried(flags: RunFlags, change: Change, card: Runtime) -> list[Remedy]:
    """The change, if the run can take it and then fits."""
    try:
        with warnings.catch_warnings(action="ignore"):
            fit = fit_run(replace(flags, **change), card)[1]
    except GradgateError:  # such as rows too short for any example
        return []
    return [Remedy(change, fit)] if fit.fits else []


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
            yield (
                cut := {"batch_size": size, "accumulation_steps": settings.rows_per_step // size}
            )
    length, flag = run.shapes.largest[1], "seq_len"
    if isinstance(config, RwkvConfig) and not config.attention_blocks:
        length, flag = min(config.segment or length, length), "segment"
    while (length := 1 << max((length - 1).bit_length() - 1, 0)) >= SHORTEST_ROW:
        yield cut | {flag: length}
