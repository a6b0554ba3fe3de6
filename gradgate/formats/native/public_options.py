"""A run's options as others may see them: in a model card, or in a tracker."""

import re
import tomllib
from pathlib import Path
from typing import Any

from gradgate.formats.native.run_folder import RESOLVED
from gradgate.formats.text import read_text
from gradgate.oracle.spec.errors import GradgateError

LOCAL = "(local)"  # stands for a path

_PRIVATE = ("system", "columns", "sample_prompts")  # they quote the user's data
_LOCATIONS = ("data", "eval_data", "model", "adapter", "tokenizer", "chat_template")
# A relative path can look like a name on the Hub, but a run adds the commit to each of those.
_ON_THE_HUB = re.compile(r"(?:hf:)?(\w[\w.-]*/\w[\w.-]*)(?:[/:].*)?@[0-9a-f]{40}", re.ASCII)


def stored_options(run: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(run / RESOLVED))
    except (ValueError, RecursionError) as error:
        raise GradgateError(f"{run / RESOLVED} is not valid TOML: {error}.") from None


def public_options(run: Path) -> dict[str, Any]:
    """Read a run's options, without its paths and without what quotes the data."""
    options = stored_options(run)
    if revision := options.pop("revision", None):
        options["model"] = f"{options.get('model')}@{revision}"
    return {name: _public(name, v) for name, v in options.items() if name not in _PRIVATE}


def repository_of(location: object) -> str | None:
    """The OWNER/NAME of a model or a data set that came from the Hub."""
    found = _ON_THE_HUB.fullmatch(str(location))
    return found[1] if found else None


def _public(name: str, value: Any) -> Any:
    if isinstance(value, list):
        return [_public(name, item) for item in value]
    if name in _LOCATIONS:
        return value if repository_of(value) or value in ("bytes", "world") else LOCAL
    return LOCAL if isinstance(value, str) and value.startswith("/") else value
