"""Finding out before the first step whether a run's folder can hold its checkpoints."""

import os
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

from gradgate.backends import Backend
from gradgate.files import trying_to
from gradgate.formats.native.run_folder import RunFolder, checkpoints_in, nearest_existing
from gradgate.oracle.spec.errors import GradgateError
from gradgate.oracle.spec.parameters import parameter_table, trainable_table
from gradgate.training.planning.plan import Plan

# What HDF5 adds: headers and indexes, and the padding of each dataset's last chunks.
FILE_BYTES, DATASET_BYTES, PADDING = 16_000, 600, 1.02
METRICS_LINE_BYTES = 200
_LONGEST_NAME = "n" * 80  # no path within a run's folder is longer


def check_disk_space(
    folder: RunFolder, plan: Plan, keep: int, taken: int, backend: Backend
) -> None:
    """Refuse a folder that cannot hold the checkpoints after step `taken`. It stays as it is."""
    nearest = nearest_existing(folder.path)
    with trying_to(f"use {folder.path} as the run's folder"):
        has_links = _try_names(folder.path, nearest)
        present = len(checkpoints_in(folder.path)) if folder.continued else 0
        free = shutil.disk_usage(nearest).free
    in_float64 = backend.name == "cpu" and backend.precision == "strict"
    size = checkpoint_bytes(plan, itemsize=8 if in_float64 else 4)
    kept = keep + bool(backend.runtime) * (1 + plan.data.has_held_out)  # the last and best audited
    count = max(_most_checkpoints(plan, kept, taken, present, has_links) - present, 1)
    share = 3 if plan.settings.optimizer == "adamw" else 2  # the rest of a checkpoint is moments
    adapter = size // share if plan.config.lora else 0  # the old one stays until the new is whole
    others = 2 * adapter + METRICS_LINE_BYTES * min(plan.settings.steps - taken, 10_000)

    def refusal(reason: str) -> GradgateError:
        what = "a checkpoint" if count == 1 else f"{count:,} checkpoints"
        fewer = ", or lower --keep" if keep > 1 and count > 2 else ""
        return GradgateError(
            f"{folder.path} cannot hold {what} of {_in_units(size)}: {reason}; make room or choose "
            f"another --out{fewer}."
        )

    if count * size + others > free:
        raise refusal(f"its disk has {_in_units(free)} free")
    try:
        _try_allocating(nearest, size, count)
    except OSError as error:
        raise refusal(error.strerror or str(error)) from None


def checkpoint_bytes(plan: Plan, itemsize: int) -> int:
    """A little more than one of the run's checkpoints takes."""
    config, trained = plan.config, trainable_table(plan.config)
    holders = plan.settings.optimizer_type.holders(config).values()
    sizes = [itemsize * trained[name].size for names in (trained, *holders) for name in names]
    if config.trains_base:
        sizes += [4 * p.size for name, p in parameter_table(config).items() if name not in trained]
        sizes += [tensor.nbytes for tensor in plan.source.carried.values()]
    sizes += [
        len(t.encode()) for t in (plan.tokenizer.definition, *plan.source.model_files.values())
    ]
    return FILE_BYTES + DATASET_BYTES * len(sizes) + int(PADDING * sum(sizes))


def _most_checkpoints(plan: Plan, keep: int, taken: int, present: int, has_links: bool) -> int:
    """The most that exist at one time: the kept ones, the best, and one that is being written."""
    settings, last = plan.settings, plan.settings.steps
    scheduled = (last - 1) // settings.save_every - taken // settings.save_every
    kept = min(keep, present + scheduled + 1)  # the last is one that the clock asks for
    scores = plan.data.has_held_out
    best = scores and min(settings.eval_every, settings.save_every) < last
    copies = 0 if has_links else scores + best
    return min(kept + best + 1, present + last - taken) + copies


def _try_names(path: Path, nearest: Path) -> bool:
    """Try the path's missing parts in a temporary folder, and return whether links work there."""
    with tempfile.TemporaryDirectory(prefix=".", dir=nearest) as trial:
        inner = Path(trial, *(part for part in path.relative_to(nearest).parts if part != ".."))
        inner.mkdir(parents=True, exist_ok=True)
        (inner / _LONGEST_NAME).touch()
        try:
            (inner / "link").symlink_to(_LONGEST_NAME)
        except OSError:
            return False
    return True


def _try_allocating(folder: Path, size: int, count: int) -> None:
    """Allocate temporary files, which alone shows a quota or a limit on a file's size."""
    with ExitStack() as stack:
        for _ in range(min(count, 100)):  # a process may open only so many
            file = stack.enter_context(tempfile.TemporaryFile(dir=folder))
            file.truncate(size)
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)


def _in_units(nbytes: int) -> str:
    return f"{nbytes / 2**30:,.1f} GiB" if nbytes >= 2**30 else f"{nbytes / 2**20:,.1f} MiB"
