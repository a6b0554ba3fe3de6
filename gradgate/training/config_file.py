"""Reading a run's options from TOML files, which lie beneath those that are given directly."""

import glob
import os
import sys
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from gradgate.formats.datasets.hub import is_on_hub, without_revision
from gradgate.formats.huggingface.hub import split_revision
from gradgate.formats.native.run_folder import IDENTITY, RESOLVED, run_of
from gradgate.formats.text import read_text
from gradgate.options.base import checked, declaration, did_you_mean
from gradgate.options.data import Data, Rows
from gradgate.oracle.spec.errors import GradgateError
from gradgate.training.config import EXCLUSIVE, TrainConfig
from gradgate.training.identity import FIRST_OPTIMIZER

KEYS = {field.name: field.type for field in fields(TrainConfig) if field.name != "config"}
_NAMES_OR_PATHS = ("model", "adapter", "tokenizer")
_DATA = ("data", "eval_data")
_TOKENIZER_NAMES = ("bytes", "world")


def with_files(config: TrainConfig) -> TrainConfig:
    """Fill in a config from its `config` file, and then from the run that it resumes."""
    given = dict(vars(config))
    if path := given.pop("config", None):
        options = read_config(path)
        # A run folder of format version 1 names no optimiser, and its preset's may have changed.
        if path.name == RESOLVED and path.with_name(IDENTITY).exists():
            options.setdefault("optimizer", FIRST_OPTIMIZER)
        given = _over(options, given)
    if given.get("resume"):
        if "out" not in given:
            raise GradgateError("--resume needs --out, the folder of the run to go on with.")
        if os.path.exists(saved := given["out"] / RESOLVED):  # noqa: PTH110, as Path's can raise
            given = _over(read_config(saved), given)
        elif given.keys() <= {
            "out",
            "resume",
            "steps",
            "epochs",
        }:  # hardly meant as the default run
            raise GradgateError(
                f"{given['out']} has no {RESOLVED} to resume from; check --out, or give the run's "
                "flags too."
            )
    return TrainConfig(**given)


def read_config(path: Path) -> dict[str, Any]:
    """Read and check a file's options. Its relative paths start from its own folder."""
    try:
        table = tomllib.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise GradgateError(f"{path} is not valid TOML: {error}.") from None
    options: dict[str, Any] = {}
    for key, value in table.items():
        name, label = key.replace("-", "_"), f"{key} in {path}"
        if isinstance(value, dict):
            raise GradgateError(f"{path} has the table [{key}], but every key belongs at the top.")
        if name not in KEYS:
            hint = did_you_mean(name, KEYS) or "the keys are the flags of train."
            raise GradgateError(f"{path} has the unknown key {key}; {hint}")
        if name in options:
            raise GradgateError(f"{path} sets {name} twice.")
        if isinstance(value, list) and declaration(KEYS[name])[0] == Data:  # paths, never rows
            found = checked(label, KEYS[name], [_as_path(item, label) for item in value])
        else:
            is_text = name in ("system", "sample_prompts")
            found = checked(label, KEYS[name], value if is_text else _spellable(value, label))
        if isinstance(found, Rows):
            raise GradgateError(f"{label} must be a path or a list of paths.")
        options[name] = anchored(name, found, path.parent)
    return options


def options_of_run(sources: Sequence[str]) -> dict[str, Any]:
    """The options of the first source that is a run or lies in one, or else {}."""
    run = run_of(sources)
    return read_config(run / RESOLVED) if run else {}


def anchored(name: str, value: Any, folder: Path) -> Any:
    """Make an option's paths absolute. What may be a name on the Hub is a path if it exists."""
    if isinstance(value, tuple):
        return tuple(anchored(name, item, folder) for item in value)
    is_name = name not in _NAMES_OR_PATHS or (name == "tokenizer" and value in _TOKENIZER_NAMES)
    if (is_name and not isinstance(value, Path)) or (name in _DATA and is_on_hub(value)):
        return value
    given = os.path.expanduser(value)  # noqa: PTH111, as Path's can raise
    path = folder.resolve() / given
    if os.path.lexists(path):
        return type(value)(Path(os.path.realpath(path.parent), path.name))
    if name in _DATA and glob.escape(given) != given:
        return Path(glob.escape(str(folder.resolve())), given)
    return path if isinstance(value, Path) else value


def _over(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
    """Merge two sets of options. A name on the Hub that is given again keeps its revision."""
    displaced = {name for pair in EXCLUSIVE if later.keys() & pair for name in pair}
    if "model" in displaced and later.get("model") != earlier.get("model"):
        displaced.add("revision")
    if later.get("adapter") == split_revision(earlier.get("adapter", ""))[0]:
        later = {name: value for name, value in later.items() if name != "adapter"}
    merged = {name: value for name, value in earlier.items() if name not in displaced} | dict(later)
    for name in _DATA:
        if isinstance(paths := later.get(name), tuple) and isinstance(earlier.get(name), tuple):
            pinned = {without_revision(path): path for path in earlier[name]}
            merged[name] = tuple(pinned.get(path, path) for path in paths)
    return merged


def _as_path(item: Any, label: str) -> Any:
    return Path(_spellable(item, label)) if isinstance(item, str) else item


def _spellable(value: Any, label: str) -> Any:
    """Refuse a string that a command line could not have held."""
    if isinstance(value, str):
        if not value or "\0" in value:
            raise GradgateError(f"{label} is {value!r}, but that names nothing.")
        if os.fsdecode(value.encode(sys.getfilesystemencoding(), "replace")) != value:
            raise GradgateError(f"This locale cannot spell {label}; use a UTF-8 one.")
    return value
