"""Plants the bugs in worker processes, so that none of them ever touches this one."""

import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from difflib import get_close_matches
from unittest import mock

from rich.console import Console
from rich.progress import track
from rich.text import Text

from gradgate.gpu.runtimes import Runtime, open_runtime
from gradgate.oracle.spec.errors import BackendUnavailableError, GradgateError
from gradgate.parity.gate.cases import CASES
from gradgate.parity.gate.variants import has_kernels_of
from gradgate.parity.planted.catalogue import BUGS
from gradgate.parity.planted.planting import check_applies
from gradgate.parity.planted.report import PlantedReport
from gradgate.parity.planted.trial import Outcome, Status, control, trial
from gradgate.parity.spec.bug import Bug

MOST_WORKERS = 12  # on a GPU, each has a context of its own
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


def run_planted(backend: str, console: Console, names: Sequence[str] = ()) -> PlantedReport:
    """Plants the named bugs, or all, and prints the report. `backend` is auto, cuda or emulated."""
    for name in names:
        if name not in BUGS:
            nearest = get_close_matches(name, BUGS, n=3, cutoff=0)
            raise GradgateError(
                f"No planted bug is called {name!r}; the nearest are {', '.join(nearest)}."
            )
    bugs, runtime = [BUGS[name] for name in dict.fromkeys(names or BUGS)], _open(backend, console)
    if runtime.name != "cuda" and all(bug.needs_gpu for bug in bugs):
        raise BackendUnavailableError(f"{bugs[0].name} lies in code that runs only on a GPU.")
    if any(home_of(bug, runtime.name, runtime.architecture) == "emulated" for bug in bugs):
        open_runtime("emulated")  # which names the remedy if it cannot start
    outcomes = try_bugs(bugs, runtime.name, console, architecture=runtime.architecture)
    report = PlantedReport(runtime.name, runtime.device, runtime.toolchain, outcomes)
    report.print(console)
    return report


def try_bugs(
    bugs: Sequence[Bug],
    backend: str,
    console: Console,
    gate: Sequence[str] = tuple(CASES),
    architecture: int = 80,
) -> list[Outcome]:
    """Runs each bug's case. A bug has survived only if all the cases of `gate` pass too."""
    homes = {bug: home_of(bug, backend, architecture) for bug in bugs}
    outcomes = {b: outcome for b in bugs if (outcome := _without_running(b, homes[b]))}
    homes = {bug: home for bug, home in homes.items() if bug not in outcomes}
    needs = {bug: [(bug.case, p, home) for p in bug.precisions] for bug, home in homes.items()}
    with _workers() as pool:
        # The controls go first, and leave the unedited kernels in the cache for all workers.
        runs = dict.fromkeys(run for own in needs.values() for run in own)
        controls = {run: pool.submit(control, *run) for run in runs}
        trials = {bug: pool.submit(trial, bug, home, gate) for bug, home in homes.items()}
        quiet = not console.is_terminal
        for bug in track(trials, "Planting", console=console, transient=True, disable=quiet):
            try:
                complaint = "".join(controls[run].result() for run in needs[bug])
                outcomes[bug] = trials[bug].result()
            except Exception as error:  # whatever it is, it is no catch
                complaint = f"{type(error).__name__}: {error}"
            if complaint:
                outcomes[bug] = Outcome(bug, Status.ERROR, homes[bug], detail=complaint)
    return [outcomes[bug] for bug in bugs]


def home_of(bug: Bug, backend: str, architecture: int) -> str:
    """The back end that runs the bug, or nothing if it needs another GPU."""
    has_kernels = has_kernels_of(CASES[bug.case], backend, architecture)
    if bug.needs_gpu:
        runs = backend == "cuda" and architecture >= bug.architecture and has_kernels
        return backend if runs else ""
    return backend if has_kernels and not bug.hazardous else "emulated"


def _without_running(bug: Bug, home: str) -> Outcome | None:
    try:
        check_applies(bug.edit)
    except (ValueError, SyntaxError, OSError) as error:
        return Outcome(bug, Status.ERROR, detail=f"The edit no longer applies: {error}")
    return None if home else Outcome(bug, Status.NEEDS_GPU)


def _open(backend: str, console: Console) -> Runtime:
    if backend != "auto":
        return open_runtime(backend)
    try:
        return open_runtime("cuda")
    except BackendUnavailableError as reason:
        console.print(Text(f"Using the emulated back end. {reason}"))
        return open_runtime("emulated")


@contextmanager
def _workers() -> Iterator[ProcessPoolExecutor]:
    """A pool of single-threaded workers. They are spawned, since CUDA does not survive a fork."""
    count = min(os.cpu_count() or 1, MOST_WORKERS)
    with mock.patch.dict(os.environ, ONE_THREAD):
        pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)
