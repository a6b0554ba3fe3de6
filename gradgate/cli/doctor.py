"""`gradgate doctor`."""

import platform
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from gradgate.backends import BackendName
from gradgate.cli.reports import FAILED
from gradgate.terminal import say
from gradgate.version import __version__

if TYPE_CHECKING:
    from gradgate.doctor import Finding


def doctor(
    backend: Annotated[
        BackendName, Option(help="Exit with 1 unless this back end works. auto always does.")
    ] = "auto",
) -> None:
    """Say what is missing on this machine, and how to mend it."""
    from gradgate.doctor import examine_cuda, examine_emulator, examine_extras

    say(f"gradgate {__version__}, Python {platform.python_version()}, {platform.platform()}")
    works = {
        "cuda": _show("The cuda back end, which trains on a GPU", examine_cuda()),
        "emulated": _show("The emulated back end, which checks without one", examine_emulator()),
        "cpu": True,
    }
    _show("Optional extras", examine_extras(), lack="absent")
    say("")
    say(f"Back ends that work here: {', '.join(name for name in works if works[name])}.")
    if not works.get(backend, True):
        raise Exit(FAILED)


def _show(title: str, findings: Sequence["Finding"], lack: str = "PROBLEM") -> bool:
    """Print the findings, and return whether all is well."""
    say("")
    say(title)
    for subject, found, remedy in findings:
        say(f"  {lack if remedy else 'ok':8} {subject}: {found}")
        if remedy:
            say(f"  {'':8} Remedy: {remedy}")
    return not any(finding.remedy for finding in findings)
