"""A run's checkpoints: writing them, keeping the newest and the best, and going back to one."""

import os
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from gradgate.files import trying_to
from gradgate.formats.adapter import write_adapter
from gradgate.formats.checkpoint import (
    Checkpoint,
    Progress,
    newest_sound,
    read_progress,
    read_trained,
    write_checkpoint,
)
from gradgate.formats.metrics import rewind_metrics, sync_metrics
from gradgate.formats.run_folder import BEST, RunFolder, checkpoint_name, checkpoints_in
from gradgate.formats.weights import LazyWeights
from gradgate.training.identity import Identity, check_same
from gradgate.training.plan import Plan
from oracle.spec.arrays import Weights
from oracle.spec.engine import OptimizerState
from oracle.spec.errors import GradgateError


class Saves:
    """`latest` is the newest checkpoint, if there is one, and `progress` what that says."""

    def __init__(self, folder: RunFolder, plan: Plan, keep: int) -> None:
        self.folder, self._plan, self._keep = folder, plan, keep
        self.latest: Path | None = None
        self.progress = Progress(step=0)
        self._losses: dict[Path, float | None] = {}  # held out, of each checkpoint

    @property
    def best(self) -> tuple[float, Path] | None:
        """The lowest held-out loss, and the first checkpoint that has it."""
        scored = [(loss, path) for path, loss in self._losses.items() if loss is not None]
        return min(scored, key=lambda pair: pair[0], default=None)

    def go_back(self, identity: Identity) -> None:
        """Leave the folder as its newest sound checkpoint's save would have, uninterrupted.

        If it holds another run than `identity`'s, nothing in it changes.
        """
        folder, found = self.folder, checkpoints_in(self.folder.path)
        if found:
            self.latest = newest_sound(found, moments=True)
            self.progress = read_progress(self.latest)
            if not self.progress.identity:
                raise GradgateError(
                    f"{self.latest} does not say which run made it, so it cannot be resumed; give "
                    "it to a new run as --model."
                )
        check_same(self.progress.identity or folder.identity(), identity, folder.path)

        folder.clear_partial_files()
        sound = found.index(self.latest) + 1 if self.latest else 0
        for path in found[sound:]:
            with trying_to(f"set {path} aside"):
                path.replace(f"{path}.damaged")
        rewind_metrics(folder.metrics_path, self.progress.step)
        for path in found[:sound]:
            self._losses[path] = None
            with suppress(GradgateError):  # a damaged one is not the best
                self._losses[path] = read_progress(path).held_out_loss
        if self.latest:
            self._follow_up(read_trained(self.latest)[0])

    def write(self, progress: Progress, weights: Weights, optimizer: OptimizerState) -> Path:
        """Nothing is removed until the new checkpoint and the metrics up to it are on the disk."""
        source, path = self._plan.source, self.folder.path / checkpoint_name(progress.step)
        checkpoint = Checkpoint(
            config=source.config,
            weights=LazyWeights.joined(weights, source.saved_untrained),
            tokenizer=self._plan.tokenizer.definition,
            step=progress.step,
            settings=asdict(self._plan.settings),
            companions=source.companions,
            base=source.base,
            base_digest=source.base_digest,
        )
        sync_metrics(self.folder.metrics_path)
        write_checkpoint(path, checkpoint, optimizer, progress)
        self.latest, self.progress, self._losses[path] = path, progress, progress.held_out_loss
        self._follow_up(weights)
        return path

    def _follow_up(self, weights: Weights) -> None:
        """What a save does after its checkpoint. Doing it twice does no harm."""
        self._losses = {p: loss for p, loss in self._losses.items() if p.exists()}  # or renamed
        source, best = self._plan.source, self.best and self.best[1]
        if source.config.lora:
            path = self.folder.adapter_path
            write_adapter(path, source.config, weights, str(source.base), source.companions)
        self._link(best)
        for path in list(self._losses)[: -self._keep]:
            if path != best:
                with trying_to(f"remove {path}"):
                    path.unlink(missing_ok=True)
                del self._losses[path]

    def _link(self, best: Path | None) -> None:
        link = self.folder.path / BEST
        partial = link.with_name(f"{BEST}.{os.getpid()}.partial")
        with suppress(OSError):  # some file systems have no links
            if best:
                partial.symlink_to(best.name)
                partial.replace(link)
            elif link.is_symlink():
                link.unlink()
