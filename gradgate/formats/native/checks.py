"""`checks.json`: where each stretch of a run's steps was taken, and how it was checked."""

from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from gradgate.files import atomic_write
from gradgate.formats.native.run_folder import CHECKS


@dataclass
class Stretch:
    """The steps that one process took, from `first_step` up to the next stretch.

    The audits of the `unjudged_steps` left some result unjudged. metrics.jsonl has their errors.
    """

    first_step: int
    planned_steps: int  # of the whole run, which decided these steps' rates
    version: str
    backend: str
    device: str | None
    gated: bool
    unjudged_steps: list[int] = field(default_factory=list)
    failed_step: int | None = None


def read_stretches(folder: Path) -> list[Stretch]:
    """The run's stretches, oldest first. A file that is missing or damaged vouches for nothing."""
    try:
        return msgspec.json.decode((folder / CHECKS).read_bytes(), type=list[Stretch])
    except (OSError, msgspec.DecodeError):
        return []


def write_stretch(folder: Path, stretch: Stretch) -> None:
    """Put a stretch last, in place of what is known of its steps."""
    first = stretch.first_step
    earlier = [other for other in read_stretches(folder) if other.first_step < first]
    for other in earlier:
        other.unjudged_steps = [step for step in other.unjudged_steps if step < first]
        if other.failed_step and other.failed_step >= first:
            other.failed_step = None
    with atomic_write(folder / CHECKS) as file:
        file.write(msgspec.json.format(msgspec.json.encode([*earlier, stretch]), indent=1) + b"\n")


def note_audit(folder: Path, step: int, failed: bool) -> None:
    """Add to the last stretch an audit that `failed`, or else one that left results unjudged."""
    for stretch in read_stretches(folder)[-1:]:
        if failed:
            stretch.failed_step = step
        else:
            stretch.unjudged_steps.append(step)
        write_stretch(folder, stretch)
