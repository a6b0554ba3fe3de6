"""Kill a training run again and again, resume it each time, and compare it with an unbroken one.

    python scripts/kill_and_resume.py -- --preset rwkvx-small --save-every 25 --deterministic

After `--` come train's flags, less --out. Moments go by the run's progress: half lie in a random
step, and half at a random share of a save's bytes. The status is 0 if every kill interrupted work,
at least one left a half-written checkpoint, and both runs end with the same bytes.
"""

import argparse
import filecmp
import json
import os
import random
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from gradgate.files import partial_files
from gradgate.formats.native.run_folder import (
    ADAPTER,
    METRICS,
    RESOLVED,
    checkpoint_name,
    checkpoints_in,
)

POLL_S = 0.0005
STARTING_POLL_S = 0.005  # until the run has printed its plan
REACH = 0.9  # of the run, so that a kill that comes late still finds it at work
ROOT = Path(__file__).resolve().parent.parent


class Moment(NamedTuple):
    """When to kill: at a share of a step's save, or of the step after it."""

    step: int
    in_save: bool
    share: float


class Run:
    def __init__(self, flags: Sequence[str], folder: Path) -> None:
        self.flags, self.folder, self.log = flags, folder, folder.with_suffix(".log")

    def start(self, *more: str, alone: bool = False) -> "subprocess.Popen[bytes]":
        """Start the run: if `alone`, without its flags and from another working directory."""
        command = [sys.executable, "-m", "gradgate", "train", *(() if alone else self.flags)]
        path = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
        with self.log.open("ab") as log:
            return subprocess.Popen(
                [*command, "--out", self.folder, *more],
                cwd=self.folder.parent if alone else None,
                env=os.environ | {"PYTHONPATH": path},
                stdout=log,
                stderr=log,
            )

    def finish(self, *more: str) -> None:
        if status := self.start(*more).wait():
            sys.exit(f"{self.log.read_text()[-2000:]}\n{self.folder.name}: exit status {status}")

    def bytes_logged(self) -> int:
        return self.log.stat().st_size if self.log.exists() else 0

    def steps_taken(self) -> int:
        path = self.folder / METRICS
        return path.read_bytes().count(b"\n") if path.exists() else 0

    def step_saved(self) -> int:
        found = checkpoints_in(self.folder) if self.folder.exists() else []
        return int(found[-1].stem.removeprefix("step-")) if found else 0

    def bytes_being_saved(self, step: int, pid: int) -> int:
        with suppress(FileNotFoundError):
            return (self.folder / f"{checkpoint_name(step)}.{pid}.partial").stat().st_size
        return -1

    def metrics(self) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (self.folder / METRICS).read_text().splitlines()]


def draw_moments(rng: random.Random, kills: int, steps: int, every: int) -> list[Moment]:
    reach = range(1, int(REACH * steps))
    if len(reach) < max(2 * kills, every):
        sys.exit(f"{steps} steps are too few for {kills} kills, with a save every {every}.")
    in_saves = rng.choices(reach[every - 1 :: every], k=(kills + 1) // 2)
    in_steps = rng.sample(reach, kills // 2)
    moments = [Moment(step, True, 0.9 * rng.random()) for step in in_saves]
    return sorted(moments + [Moment(step, False, rng.random()) for step in in_steps])


def kill_at(moment: Moment, run: Run, unbroken: Run, every: int, alone: bool) -> tuple[bool, str]:
    """Resume the run and kill it -> whether that was inside a save, and where it was."""
    size, rows = checkpoints_in(unbroken.folder)[-1].stat().st_size, unbroken.metrics()
    taken, saved, logged = run.steps_taken(), run.step_saved(), run.bytes_logged()
    process = run.start("--resume", alone=alone)

    def wait_until(reached: Callable[[], bool]) -> None:
        while process.poll() is None and not reached():
            time.sleep(POLL_S if run.bytes_logged() > logged else STARTING_POLL_S)

    try:
        if moment.in_save:
            step = min(max(moment.step, saved + every), len(rows))
            wait_until(
                lambda: (
                    run.bytes_being_saved(step, process.pid) >= moment.share * size
                    or run.step_saved() >= step
                )
            )
        else:  # lines up to `taken` may be the last process's
            wait_until(lambda: run.steps_taken() >= max(moment.step, taken + 1))
            row = rows[moment.step]
            time.sleep(moment.share * row["tokens"] / (row["tokens_per_s"] or 1))
    finally:
        process.kill()
    if process.wait() >= 0 or run.step_saved() == len(rows):
        sys.exit(f"{run.log.read_text()[-2000:]}\nThe run ended before it was killed.")

    taken, began = run.steps_taken(), f"started from step {saved + 1}, killed"
    if (written := run.bytes_being_saved(taken, process.pid)) >= 0:
        return True, f"{began} inside the save of step {taken}, at {written:,} of {size:,} bytes"
    if partial_files(run.folder / ADAPTER):
        return False, f"{began} while writing the adapter of step {taken}"
    return False, f"{began} after the metrics of step {taken}"


def comparisons(run: Run, unbroken: Run) -> Iterator[tuple[str, bool]]:
    """Each thing that is compared, and whether the two runs have it alike."""

    def names(folder: Path) -> list[Path]:
        """The folder's files, but for TensorBoard's events, whose names hold a time."""
        found = (path for path in folder.rglob("*") if not path.name.startswith("events."))
        return sorted(path.relative_to(folder) for path in found)

    def untimed(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
        return [row | {"tokens_per_s": None} for row in rows]

    yield "the names of the files", names(run.folder) == names(unbroken.folder)
    yield f"{METRICS}, but for its speeds", untimed(run.metrics()) == untimed(unbroken.metrics())
    for name in names(unbroken.folder):
        if name.suffix == ".h5" or name.parent.name == ADAPTER or name.name == RESOLVED:
            ours, theirs = run.folder / name, unbroken.folder / name
            yield str(name), ours.exists() and filecmp.cmp(ours, theirs, shallow=False)


def kill_and_resume(flags: Sequence[str], folder: Path, kills: int, seed: int) -> bool:
    unbroken, run = Run(flags, folder / "unbroken"), Run(flags, folder / "killed")
    unbroken.finish()
    config, rng = tomllib.loads((unbroken.folder / RESOLVED).read_text()), random.Random(seed)
    every, in_saves = config["save_every"], 0
    for number, moment in enumerate(draw_moments(rng, kills, config["steps"], every), 1):
        in_save, where = kill_at(moment, run, unbroken, every, alone=number % 2 == 0)
        in_saves += in_save
        print(f"kill {number:2}: {where}", flush=True)
    run.finish("--resume")

    compared = dict(comparisons(run, unbroken))
    for name, same in compared.items():
        print(f"{'same' if same else 'DIFFERENT'}: {name}")
    passed = all(compared.values()) and in_saves > 0
    print(f"{'Passed' if passed else 'Failed'}: {kills} kills, {in_saves} inside a save.")
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0, help="of the moments")
    parser.add_argument("--folder", type=Path, help="a new one, to keep both runs and their logs")
    parser.add_argument("flags", nargs="*", help="train's")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.folder or Path(scratch, "runs")).absolute()
        folder.mkdir(parents=True)
        return 0 if kill_and_resume(options.flags, folder, options.kills, options.seed) else 1


if __name__ == "__main__":
    sys.exit(main())
