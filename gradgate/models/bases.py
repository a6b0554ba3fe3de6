"""Checking that a model is the base that an adapter or a state was trained on."""

import re
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from gradgate.formats.huggingface.hub import split_revision
from gradgate.models.adapters import SavedAdapter
from gradgate.models.reading import read_base
from gradgate.models.source import Source
from gradgate.oracle.spec.errors import GradgateError


def check_base(source: Source, adapter: SavedAdapter) -> None:
    """Refuse a model that is not the one that the adapter was trained on."""
    if not _is_base(source, adapter):
        own = f", {adapter.base}" if adapter.base else ""
        raise GradgateError(
            f"{adapter.name} was trained on another model than {source.base}; use its own "
            f"base{own}, or add --allow-other-base if this is meant."
        )


def _is_base(source: Source, adapter: SavedAdapter) -> bool:
    """Compare by the adapter's digest, else by its base's weights if those are here, else by name.

    An adapter that says nothing of its base fits any.
    """
    if source.digest is None or source.base is None:  # only described, without its weights
        return True
    if adapter.base_digest:
        return source.digest.matches(adapter.base_digest)
    if not adapter.base or adapter.base == source.base:
        return True
    with suppress(GradgateError, OSError):  # another machine's path may mean anything here
        if Path(adapter.base).exists() and (named := read_base(adapter.base).base_digest):
            return source.digest.matches(named)
    return _model_name(adapter.base) == _model_name(source.base)


def _model_name(location: str) -> str:
    """The last part of a model's name or path, or the name within a path in the Hub's cache."""
    path = PureWindowsPath(split_revision(location)[0])  # which takes either kind of slash
    cached = re.search(r"/models--[^/]+--([^/]+)/snapshots/", path.as_posix())
    return (cached[1] if cached else path.name).casefold()
