"""`gradgate fuzz`."""

import math
import secrets
import shlex
import tempfile
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from gradgate.backends import open_kernels
from gradgate.cli.reports import FAILED, JsonOption, choose, prepare_report, write_report
from gradgate.files import trying_to
from gradgate.options.shared import BackendOption
from gradgate.oracle.spec.errors import GradgateError, check_positive
from gradgate.terminal import say

MINUTES = 5


def fuzz(
    minutes: Annotated[
        float | None,
        Option(
            metavar="X", help=f"Stop after this many minutes. Default: {MINUTES}, without --cases."
        ),
    ] = None,
    cases: Annotated[
        int | None, Option(metavar="N", min=1, help="Stop after this many distinct cases.")
    ] = None,
    seed: Annotated[
        int | None, Option(metavar="N", min=0, help="Decides the random cases. Default: a new one.")
    ] = None,
    subject: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Fuzz only this op, model or property; may be repeated."),
    ] = None,
    out: Annotated[
        Path, Option(metavar="DIR", file_okay=False, help="Where failing cases are saved.")
    ] = Path("fuzz-failures"),
    backend: BackendOption = "auto",
    json: JsonOption = None,
) -> None:
    """Check the kernels against the oracle on random cases.

    A failure is shrunk and saved, for parity --replay. Ctrl-C ends the run with its report. Exits 0
    if the kernels pass, 1 if not, 2 if it could not run.
    """
    try:
        from hypothesis.configuration import set_hypothesis_home_dir
    except ImportError:
        raise GradgateError("Fuzzing needs Hypothesis: install gradgate's extra fuzz.") from None
    from rich.console import Console

    from gradgate.formats.native.trial import write_trial
    from gradgate.gpu.sources import cache_folder

    set_hypothesis_home_dir(cache_folder("hypothesis"))
    from gradgate.parity.fuzz.report import print_report
    from gradgate.parity.fuzz.search import Search
    from gradgate.parity.fuzz.subjects import SUBJECTS, subjects_for
    from gradgate.parity.fuzz.trial import Trial

    def keep(trial: Trial) -> str:
        path = out / f"{trial.subject}-{trial.fingerprint}.h5"
        with trying_to(f"write {path}"):
            out.mkdir(parents=True, exist_ok=True)
        write_trial(path, trial)
        again = ["gradgate", "parity", "--backend", runtime.name, "--replay", str(path)]
        say(f"A case of {trial.subject} failed. Run it again with: {shlex.join(again)}")
        return str(path)

    asked = choose("subject", subject or [], {name: name for name in SUBJECTS})
    if minutes is not None:
        check_positive("--minutes", minutes)
    seconds = 60 * (minutes or (math.inf if cases else MINUTES))
    seed = secrets.randbelow(10**6) if seed is None else seed
    prepare_report(json)
    with trying_to(f"write to {out}"):  # it is made only for a failure, which must not be lost
        tempfile.TemporaryFile(dir=next(x for x in (out, *out.parents) if x.exists())).close()
    runtime, console = open_kernels(backend, guarded=True), Console()
    subjects = subjects_for(runtime, asked)
    say(f"Fuzzing with seed {seed}, {runtime.device}.")
    with console.status("Compiling") as status:
        search = Search(runtime, subjects, keep, seed, status.update)
        report = search.run(seconds, cases or math.inf)
    print_report(console, report)
    write_report(json, report.as_json())
    if not report.passed:
        raise Exit(FAILED)
