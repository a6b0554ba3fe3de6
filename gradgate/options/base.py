"""Declaring an option, and holding a value to its declaration."""

import difflib
import inspect
import json
import os
import re
import reprlib
import sys
from collections.abc import Collection, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

import msgspec

from gradgate.options.data import Data, Rows, paths_or_rows
from gradgate.oracle.spec.errors import GradgateError

_NOUNS = {
    bool: "true or false",
    int: "a whole number",
    float: "a finite number",
    str: "a string",
    Path: "a path",
}


@dataclass(frozen=True)
class Option:
    """An option's help and limits. It annotates a type: `Annotated[int, Option(...)]`.

    The limits of a tuple hold for each item. A flag separates those by commas, unless they are
    `verbatim`: then it is repeated. Such items of the form NAME=VALUE may be given as a dict.
    """

    help: str
    group: str = ""  # its heading in `train --help` and in the reference
    metavar: str | None = None  # by default, one for its type
    least: float | None = None
    above: float | None = None
    most: float | None = None  # by default, what 64 bits hold
    below: float | None = None
    choices: tuple[str, ...] = ()  # of a string whose type is no Literal
    flag: str | None = None  # if that is not its name with dashes
    verbatim: bool = False

    def choices_for(self, kind: Any) -> tuple[str, ...]:
        return get_args(kind) if get_origin(kind) is Literal else self.choices


@dataclass(frozen=True, init=False)
class Options:
    """The base of frozen dataclasses whose fields are options, checked on construction.

    None stands for an option's default. `vars` of an instance holds only what was given.
    """

    def __init__(self, **given: Any) -> None:
        known = {field.name: field for field in fields(self)}
        if given.keys() == known.keys():  # `dataclasses.replace` passes the defaults too
            given = {name: v for name, v in given.items() if v is not known[name].default}
        for name, value in given.items():
            if name not in known:
                hint = did_you_mean(name, known) or f"the options are {', '.join(known)}."
                raise GradgateError(f"There is no option {name}; {hint}")
            if value is not None or known[name].default is MISSING:
                object.__setattr__(self, name, checked(name, known[name].type, value))

    @classmethod
    def parameters(cls) -> list[inspect.Parameter]:
        """The options as keyword parameters, for a signature."""
        return [
            inspect.Parameter(
                field.name,
                inspect.Parameter.KEYWORD_ONLY,
                default=inspect.Parameter.empty if field.default is MISSING else field.default,
                annotation=field.type,
            )
            for field in fields(cls)
        ]


def declaration(hint: Any) -> tuple[Any, Option]:
    """Split an annotation into its type, without None, and its `Option`."""
    kind, option = get_args(hint)
    return get_args(kind)[0] if NoneType in get_args(kind) else kind, option


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def did_you_mean(name: str, known: Collection[str]) -> str | None:
    near = difflib.get_close_matches(name.lower(), known, n=1)
    return f"did you mean {near[0]}?" if near else None


def checked(label: str, hint: Any, value: Any) -> Any:
    """Convert a value to its option's type, within its limits. `label` names it in errors."""
    kind, option = declaration(hint)
    if kind == Data:
        return checked_data(label, value)
    if get_origin(kind) is tuple:
        return _items(label, get_args(kind), option, value)
    return _converted(label, kind, option, value)


def checked_data(label: str, value: Any) -> Data:
    """Convert a value to a tuple of paths, or to `Rows`."""
    if isinstance(data := paths_or_rows(label, value), Rows):
        return data
    return tuple(_converted(f"Each of {label}", Path, Option(label), path) for path in data)


def _items(label: str, kinds: tuple[Any, ...], option: Option, value: Any) -> tuple[Any, ...]:
    """Convert a list, or a flag's words, to a tuple of these `kinds`."""
    if option.verbatim:
        return _texts(label, option, value)
    if isinstance(value, str):
        words = [word.strip() for word in value.split(",")]
        items: list[Any] = words if kinds[0] is str else [_as_number(x, kinds[0]) for x in words]
    elif isinstance(value, Set) and kinds[0] is str:
        items = sorted(value, key=str)
    else:
        is_list = isinstance(value, Sequence) or getattr(value, "shape", ()) != ()
        items = list(value) if is_list else [value]
    if not items or (... not in kinds and len(items) != len(kinds)):
        wanted = "at least one value" if ... in kinds else f"{len(kinds)} values"
        raise GradgateError(f"{label} must have {wanted}, not {reprlib.repr(value)}.")
    return tuple(_converted(f"Each of {label}", kinds[0], option, item) for item in items)


def _texts(label: str, option: Option, value: Any) -> tuple[str, ...]:
    """Convert a text, or any number of them, to a tuple. A dict's values are spelt as JSON."""
    if isinstance(value, Mapping) and "=" in (option.metavar or ""):
        with suppress(TypeError, ValueError):
            value = [f"{name}={json.dumps(item)}" for name, item in value.items()]
    is_list = isinstance(value, Sequence | Set) and not isinstance(value, str)
    items = value if is_list else [value]
    texts = tuple(_converted(f"Each of {label}", str, Option(label), item) for item in items)
    if re.search("[\ud800-\udfff]", "".join(texts)):
        raise GradgateError(f"{label} is not valid UTF-8.")
    return texts


def _as_number(word: str, kind: type) -> float | str:
    try:
        return kind(word)
    except ValueError:
        return word


def _converted(label: str, kind: Any, option: Option, value: Any) -> Any:
    value = _as_typed(value, kind, option)
    choices = option.choices_for(kind)
    wanted = f"one of {', '.join(choices)}" if choices else _NOUNS[kind]
    if option.metavar == "SOURCE":
        wanted = "a path or a name"
    with suppress(msgspec.ValidationError):
        found: Any = msgspec.convert(value, str if kind is Path else kind)
        if kind in (int, float):
            if not (limit := _broken_limit(found, option)):
                return found
            wanted = f"{wanted} {limit}"
        elif kind is Path:
            if found and "\0" not in found:
                return Path(found)
        elif not choices or found in choices:
            return found
    raise GradgateError(f"{label} must be {wanted}, not {reprlib.repr(value)}.")


def _as_typed(value: Any, kind: Any, option: Option) -> Any:
    """Turn what Python has in place of a flag's word into that word, as a shell would pass it."""
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str) and (kind is Path or option.metavar in ("SOURCE", "FILE")):
        return os.path.expanduser(value)  # noqa: PTH111, as Path's can raise
    with suppress(TypeError):  # of items that are no strings
        if option.metavar == "LIST" and isinstance(value, list | tuple | set):
            return ",".join(value)
        if "=" in (option.metavar or "") and isinstance(value, dict):
            return ",".join(map("=".join, value.items()))
    return value.item() if getattr(value, "shape", None) == () else value  # one of NumPy's scalars


def _broken_limit(number: float, option: Option) -> str | None:
    if option.least is not None and not number >= option.least:
        return f"of at least {option.least}"
    if option.above is not None and not number > option.above:
        return f"above {option.above}"
    if option.below is not None and not number < option.below:
        return f"below {option.below}"
    most = option.most or (2**63 - 1 if isinstance(number, int) else sys.float_info.max)
    return None if number <= most else f"of at most {most:,}"
