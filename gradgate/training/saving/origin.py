"""What a run started from, which may change or vanish while the run goes on."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from gradgate.files import atomic_write, trying_to
from gradgate.formats.huggingface.hub import split_revision
from gradgate.formats.native.checkpoint import read_checkpoint, read_progress
from gradgate.formats.native.run_folder import BASE, IDENTITY, RunFolder, checkpoints_in
from gradgate.models import Source
from gradgate.models.places import Location, is_gone
from gradgate.models.reading import MissingBaseError
from gradgate.models.source import DENSE
from gradgate.oracle.spec.errors import GradgateError
from gradgate.training.planning.model_plan import ModelFlags
from gradgate.training.planning.plan import Plan
from gradgate.training.saving.identity import Identity, began_from, beginning_of


def plan_in(
    folder: RunFolder,
    flags: ModelFlags,
    plan_for: Callable[[ModelFlags], Plan],
    say: Callable[[str], None],
    same_start: bool,
) -> Plan:
    """A run's own checkpoint stands in for a starting model or adapter that is gone.

    So it does for another run that has changed since, if the flags name the `same_start` as before.
    """
    if saved := identity_in(folder):
        flags = _as_begun(flags, saved)
    if not (folder.continued and checkpoints_in(folder.path)):
        return plan_for(flags)

    def from_own_checkpoint() -> Plan:
        own = replace(flags, model=str(folder.path), revision=None)
        plan = plan_for(replace(own, adapter=None, add_attention=None))
        assert plan.source.checkpoint
        return replace(plan, began=beginning_of(read_progress(plan.source.checkpoint).identity))

    starts = [name for name in (flags.adapter, flags.model) if name]
    if gone := next(filter(is_gone, starts), None):
        with suppress(MissingBaseError):
            plan = from_own_checkpoint()
            say(f"{gone} is gone, but the checkpoint has all that the run needs of it.")
            return plan
    plan, other = plan_for(flags), next(filter(_belongs_to_a_run, starts), None)
    if same_start and other and not began_from(saved, plan.source):
        plan = from_own_checkpoint()
        say(f"{other} has changed, but the checkpoint has all that the run needs of it.")
        return plan
    return from_own_checkpoint() if _base_has_moved(folder, flags, plan.source) else plan


def identity_in(folder: RunFolder) -> Identity:
    """The identity of a run that is continued, or else {}. `Saves.go_back` reports any damage."""
    if folder.continued:
        for path in reversed(checkpoints_in(folder.path)):
            with suppress(GradgateError):
                return read_progress(path).identity
        with suppress(GradgateError):
            return folder.identity()
    return {}


def keep_base(folder: RunFolder, source: Source) -> None:
    """Link or copy a base that is another run's checkpoint, since that run may remove it."""
    base, kept = Path(str(source.base)), folder.path / BASE
    is_a_runs = base.suffix == ".h5" and _belongs_to_a_run(base)
    if source.config.trains_base or not is_a_runs or kept.exists():
        return
    with trying_to(f"keep {base} as {kept}"):
        try:
            os.link(base, kept)
        except OSError:
            with base.open("rb") as file, atomic_write(kept) as copy:
                shutil.copyfileobj(file, copy)


def _belongs_to_a_run(location: Location) -> bool:
    """Whether it is a run's folder, or lies in one."""
    return any((folder / IDENTITY).exists() for folder in (Path(location), Path(location).parent))


def _as_begun(flags: ModelFlags, saved: Identity) -> ModelFlags:
    """The flags, with the choices that the model's files or the data made when the run began.

    The identity holds the run to its base, be that its starting adapter's own or not.
    """
    tokens = tuple(saved.get("model lora tokens", ()))
    flags = replace(flags, begun=True, tokens=tokens, allow_other_base=True)
    if flags.model and saved.get("model attention_blocks"):
        flags = replace(
            flags,
            chunk=saved["model chunk"] if flags.chunk is None else flags.chunk,
            top_k=saved["model top_k"] if flags.top_k is None else flags.top_k,
        )
    if flags.adapter and flags.quantize is None:
        flags = replace(flags, quantize=saved.get("model quantize") or DENSE)
    return flags


def _base_has_moved(folder: RunFolder, flags: ModelFlags, source: Source) -> bool:
    """Whether the run began from an adapter whose base on the Hub has had a commit since."""
    name, commit = split_revision(str(source.base))
    if commit is None or name == split_revision(str(flags.model))[0]:
        return False
    with suppress(GradgateError):
        before = split_revision(str(read_checkpoint(checkpoints_in(folder.path)[-1]).base))
        return before[0] == name and before[1] not in (None, commit)
    return False
