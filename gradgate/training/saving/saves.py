"""A run's checkpoints: writing them, keeping the newest and the best, and going back to one."""

import json
import math
import os
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from gradgate.export.peft_folder import write_peft_folder
from gradgate.export.text_side import TextSide, text_side
from gradgate.files import atomic_write, trying_to
from gradgate.formats.native.checkpoint import (
    CHECKPOINT,
    Checkpoint,
    Progress,
    newest_intact,
    read_progress,
    read_trained,
    write_checkpoint,
)
from gradgate.formats.native.hdf5 import text_attribute
from gradgate.formats.native.metrics import rewind_metrics, sync_metrics
from gradgate.formats.native.run_folder import (
    BASE,
    BEST,
    RunFolder,
    checkpoint_name,
    checkpoints_in,
)
from gradgate.formats.weights import LazyWeights
from gradgate.models import Source
from gradgate.oracle.spec.arrays import Weights
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.optimizers import OptimizerState
from gradgate.training.identity import Identity, belongs_to_a_run, check_same, migrated
from gradgate.training.planning.plan import Plan

_HELD_OUT_DIGEST = "digest of the held-out tokens"


class _Entry(NamedTuple):
    """What decides whether a checkpoint stays. An `interim` one does not count for `--keep`.

    An `annealed` one ended a schedule that decayed, and outlasts the run's extension.
    """

    step: int = 0
    updates: int = -1
    loss: float | None = None  # on the held-out data that has this digest
    digest: object = None
    interim: bool = False
    annealed: bool = False


class Saves:
    """A run's checkpoints. `latest` is the newest, if there is one, and `progress` what it says."""

    def __init__(self, folder: RunFolder, plan: Plan, keep: int) -> None:
        self.folder, self._plan, self._keep = folder, plan, keep
        self.settings = plan.settings
        self._untrained, self._carried = plan.source.saved_untrained()
        self.latest: Path | None = None
        self.progress = Progress(step=0)
        self._entries: dict[Path, _Entry] = {}  # oldest first
        self._rotation_is_due = False
        self._audited_step = math.inf

    @property
    def best(self) -> tuple[float, Path] | None:
        """The lowest loss on the run's held-out data, and the first checkpoint that has it."""
        return _best_of(self._entries, self._plan.data.identity.get(_HELD_OUT_DIGEST))

    def is_beaten_by(self, loss: float | None) -> bool:
        """Whether a checkpoint with this held-out loss would be the best."""
        return loss is not None and loss < (self.best or (math.inf,))[0]

    def claim(self, identity: Identity, toml: str, rows: Iterable[Path] = ()) -> None:
        """Start the run's folder, with all that a resume needs: its config, base and rows."""
        self.folder.claim(identity, toml)
        _keep_base(self.folder, self._plan.source)
        for path in rows:
            _copy(path, self.folder.path / path.name)

    def go_back(self, identity: Identity) -> None:
        """Leave the folder as its newest sound checkpoint's save would have, uninterrupted.

        If it holds another run than `identity`'s, nothing in it changes.
        """
        folder, found = self.folder, checkpoints_in(self.folder.path)
        if found:
            self.latest = newest_intact(found, moments=True)
            self.progress = read_progress(self.latest)
            if not self.progress.identity:
                raise GradgateError(
                    f"{self.latest} does not say which run made it, so it cannot be resumed; give "
                    "it to a new run as --model."
                )
        saved = migrated(self.progress.identity or folder.identity(), identity, self._plan.source)
        check_same(saved, identity, folder.path, self.progress.step)

        folder.clear_partial_files()
        sound = found.index(self.latest) + 1 if self.latest else 0
        for path in found[sound:]:
            _set_aside(path, "damaged")
        rewind_metrics(folder.metrics_path, self.progress.step)
        self._entries = {path: _read_entry(path) for path in found[:sound]}
        if self.latest:
            self._follow_up(read_trained(self.latest)[0])

    @property
    def held_out_data_changed(self) -> bool:
        """Whether the newest checkpoint was scored on other held-out data."""
        now = self._plan.data.identity.get(_HELD_OUT_DIGEST)
        return bool(self.latest) and self.progress.identity.get(_HELD_OUT_DIGEST) != now

    def write(
        self, progress: Progress, weights: Weights, optimizer: OptimizerState, interim: bool = False
    ) -> Path:
        """Put the metrics and a new checkpoint on the disk. Only `rotate` removes older ones."""
        source, path = self._plan.source, self.folder.path / checkpoint_name(progress.step)
        checkpoint = Checkpoint(
            config=source.config,
            weights=LazyWeights.joined(weights, self._untrained),
            tokenizer=self._plan.tokenizer.definition,
            step=progress.step,
            settings=asdict(self.settings),
            model_files=source.model_files,
            base=source.base,
            base_digest=source.base_digest,
            carried=self._carried,
        )
        sync_metrics(self.folder.metrics_path)
        write_checkpoint(path, checkpoint, optimizer, progress)
        self.latest, self.progress = path, progress
        self._entries[path] = _entry(progress, optimizer.updates, interim)
        self._follow_up(weights)
        return path

    def vouch_for(self, step: float) -> None:
        """Count the checkpoints up to this step as audited."""
        self._audited_step, self._rotation_is_due = step, bool(self._entries)

    def rotate(self) -> None:
        """Remove all but the newest and the best, and the same of the audited ones.

        Call it once the newest has proved good.
        """
        if not self._rotation_is_due:
            return
        entries, self._rotation_is_due = self._entries, False
        counted = [path for path in entries if path == self.latest or not entries[path].interim]
        audited = {path: x for path, x in entries.items() if x.step <= self._audited_step}
        digests = {entry.digest for entry in entries.values()}
        bests = (_best_of(among, digest) for among in (entries, audited) for digest in digests)
        kept = {*counted[-self._keep :], *(best[1] for best in bests if best), *list(audited)[-1:]}
        kept |= {path for path, entry in entries.items() if entry.annealed}
        for path in entries.keys() - kept:
            with trying_to(f"remove {path}"):
                path.unlink(missing_ok=True)
            del entries[path]

    def withdraw(self, updates: int) -> None:
        """Set aside each checkpoint whose weights have had this many updates, and have diverged."""
        self._withdraw(lambda entry: entry.updates >= updates, "diverged")

    def withdraw_unaudited(self) -> None:
        """Set aside each checkpoint from after the last audit that passed."""
        self._withdraw(lambda entry: entry.step > self._audited_step, "unaudited")

    def _withdraw(self, is_bad: Callable[[_Entry], bool], reason: str) -> None:
        bad = [path for path, entry in self._entries.items() if is_bad(entry)]
        if not bad:
            return
        for path in filter(Path.exists, bad):
            _set_aside(path, reason)
        self.latest = next(filter(Path.exists, reversed(self._entries)), None)
        if self.latest:
            self.progress = read_progress(self.latest)
            self._follow_up(read_trained(self.latest)[0])
        else:
            self.progress = Progress(step=0)
            shutil.rmtree(self.folder.adapter_path, ignore_errors=True)
            (self.folder.path / BEST).unlink(missing_ok=True)

    @cached_property
    def _text(self) -> TextSide:
        return text_side(self._plan.source, self._plan.tokenizer)

    def _follow_up(self, weights: Weights) -> None:
        """Write the adapter and `best.h5` after a checkpoint. Doing it twice does no harm."""
        self._entries = {p: entry for p, entry in self._entries.items() if p.exists()}  # or renamed
        source, best = self._plan.source, self.best and self.best[1]
        if source.config.lora:
            path = self.folder.adapter_path
            write_peft_folder(path, source, weights, self._text)
        _point(self.folder.path / BEST, best)
        self._rotation_is_due = True


def _best_of(entries: Mapping[Path, _Entry], digest: object) -> tuple[float, Path] | None:
    scored = [
        (x.loss, path) for path, x in entries.items() if x.loss is not None and x.digest == digest
    ]
    return min(scored, key=lambda pair: pair[0], default=None)


def _keep_base(folder: RunFolder, source: Source) -> None:
    """Link or copy a base that is another run's checkpoint, since that run may remove it."""
    base, kept = Path(str(source.base)), folder.path / BASE
    is_a_runs = base.suffix == ".h5" and belongs_to_a_run(base)
    if source.config.trains_base or not is_a_runs or kept.exists():
        return
    with trying_to(f"keep {base} as {kept}"):
        try:
            os.link(base, kept)
        except OSError:
            _copy(base, kept)


def _entry(progress: Progress, updates: int, interim: bool) -> _Entry:
    identity = progress.identity
    annealed = progress.step == identity.get("steps") and identity.get("schedule") != "constant"
    loss, digest = progress.held_out_loss, identity.get(_HELD_OUT_DIGEST)
    return _Entry(progress.step, updates, loss, digest, interim, annealed)


def _read_entry(path: Path) -> _Entry:
    """A checkpoint's entry. One that has a loss but is off the schedule was saved as the best."""
    with suppress(GradgateError), CHECKPOINT.opened(path) as file:
        progress, settings = read_progress(path), json.loads(text_attribute(file, "settings"))
        scheduled = progress.step % settings["save_every"] == 0
        interim = not scheduled and progress.held_out_loss is not None
        return _entry(progress, int(file["optimizer"].attrs["updates"]), interim)
    return _Entry()  # a damaged one is not the best


def _set_aside(path: Path, reason: str) -> None:
    with trying_to(f"set {path} aside"):
        path.replace(f"{path}.{reason}")


def _point(link: Path, target: Path | None) -> None:
    """Make `link` stand for a checkpoint beside it. Without symbolic links, it is a copy."""
    if not target:
        if link.is_symlink() and not link.exists():
            link.unlink()
        return
    partial = link.with_name(f"{link.name}.{os.getpid()}.partial")
    with suppress(OSError):
        partial.symlink_to(target.name)
        partial.replace(link)
        return
    with suppress(GradgateError):  # there is no sound copy yet
        if read_progress(link) == read_progress(target):
            return
    _copy(target, link)


def _copy(source: Path, target: Path) -> None:
    with atomic_write(target) as copy, source.open("rb") as file:
        shutil.copyfileobj(file, copy)
