"""The first stage of a run: resolving its options, which nothing changes afterwards."""

import os
from collections.abc import Collection, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradgate.formats.datasets.hub import with_commit
from gradgate.formats.huggingface.hub import pinned, split_revision
from gradgate.formats.native.run_folder import RunFolder, dated_folder
from gradgate.formats.native.tensorboard import check_tensorboard
from gradgate.formats.native.wandb import check_wandb
from gradgate.options.data import check_weights
from gradgate.oracle.spec.errors import GradgateError
from gradgate.training.config import TrainConfig
from gradgate.training.identity import Identity, choices_in, identity_in, ranks_of_a_step
from gradgate.training.rows import RowFiles

_open_folders: dict[RunFolder, Path] = {}  # of this process's runs, with their real paths


class NeedsRanksError(GradgateError):
    """The options ask for several GPUs, but no launcher has started a process for each."""

    def __init__(self, gpus: int) -> None:
        super().__init__(
            f"gpus={gpus} takes a process for each GPU; run gradgate train --gpus {gpus}, or start "
            f"this program with mpirun -n {gpus}."
        )
        self.gpus = gpus


@dataclass(frozen=True)
class Request:
    """A run's final options, and its open folder.

    `saved` is the identity of the run that it continues, or else empty, and `inherited` names the
    options that came from it. `rows` are the files of any rows in memory. `launched` counts the
    ranks that a launcher started, and is 0 without one.
    """

    options: TrainConfig
    folder: RunFolder
    saved: Identity
    inherited: Collection[str]
    rows: RowFiles
    launched: int


@contextmanager
def resolved(options: TrainConfig, launched: int, here: Path) -> Iterator[Request]:
    """Complete the options from the launcher, the Hub and the run that they resume.

    A relative `out` starts from `here`.
    """
    if not launched and options.gpus and options.gpus > 1:
        raise NeedsRanksError(options.gpus)
    # The launcher overrides a file's count.
    fixed: dict[str, Any] = {"gpus": options.gpus if launched in (0, options.gpus) else None}
    if options.tensorboard:
        check_tensorboard()
    if options.wandb:
        check_wandb()
    with ExitStack() as stack:
        out = options.out or stack.enter_context(dated_folder(here / "runs"))
        folder = stack.enter_context(_opened(here / out, options.resume))
        rows = stack.enter_context(closing(RowFiles()))
        data = rows.paths_of("data", options.data, mixed=bool(options.data_weights))
        check_weights(options.data_weights, len(data))
        eval_data = rows.paths_of("eval_data", options.eval_data)
        # A name on the Hub gets its commit, so that a resume finds the same files.
        fixed["data"] = tuple(map(with_commit, data)) or None
        fixed["eval_data"] = tuple(map(with_commit, eval_data)) or None
        if options.model is not None:
            if not options.data and not folder.continued:
                raise GradgateError("--model needs --data, the text or the examples to tune it on.")
            model, revision = split_revision(pinned(options.model, options.revision))
            adapter = options.adapter and pinned(options.adapter)
            fixed |= {"model": model, "revision": revision, "adapter": adapter}
        saved = identity_in(folder)
        fixed["ranks"] = ranks_of_a_step(saved, vars(options), launched or 1)
        inherited = choices_in(saved, vars(options))
        final = TrainConfig(**vars(options) | inherited | fixed)
        yield Request(final, folder, saved, inherited.keys(), rows, launched)


@contextmanager
def _opened(path: Path, resume: bool) -> Iterator[RunFolder]:
    """Open a run's folder. Its lock keeps out other processes, but not this one's trainers."""
    real = Path(os.path.realpath(path))
    for other, place in list(_open_folders.items()):
        if place == real and (other.continued or other.is_claimed):
            raise GradgateError(f"Another Trainer is training in {path}.")
    with RunFolder(path, resume) as folder:
        _open_folders[folder] = real
        try:
            yield folder
        finally:
            del _open_folders[folder]
