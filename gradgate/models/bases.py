"""Whether a model is the base that an adapter or a state was trained on."""

import re
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from gradgate.formats.huggingface.hub import split_revision
from gradgate.models.adapters import Tuning
from gradgate.models.reading import read_base
from gradgate.models.source import Source
from gradgate.oracle.spec.errors import GradgateError


def check_base(source: Source, tuning: Tuning) -> None:
    """Refuse a model that is not the one that the tuning was trained on."""
    if not _is_base(source, tuning):
        own = f", {tuning.base}" if tuning.base else ""
        raise GradgateError(
            f"{tuning.name} was trained on another model than {source.base}; use its own "
            f"base{own}, or add --allow-other-base if this is meant."
        )


def _is_base(source: Source, tuning: Tuning) -> bool:
    """Compare by the tuning's digest, else by its base's weights if those are here, else by name.

    A tuning that says nothing of its base fits any.
    """
    if source.digest is None or source.base is None:  # only described, without its weights
        return True
    if tuning.base_digest:
        return source.digest.matches(tuning.base_digest)
    if not tuning.base or tuning.base == source.base:
        return True
    with suppress(GradgateError, OSError):  # another machine's path may mean anything here
        if Path(tuning.base).exists() and (named := read_base(tuning.base).base_digest):
            return source.digest.matches(named)
    return _model_name(tuning.base) == _model_name(source.base)


def _model_name(location: str) -> str:
    """The last part of a model's name or path, or the name within a path in the Hub's cache."""
    path = PureWindowsPath(split_revision(location)[0])  # which takes either kind of slash
    cached = re.search(r"/models--[^/]+--([^/]+)/snapshots/", path.as_posix())
    return (cached[1] if cached else path.name).casefold()
