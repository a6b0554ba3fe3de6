"""The reference of every command and flag, as Markdown, from the command line's own definitions."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any, Literal, NamedTuple, get_args, get_origin, get_type_hints

from typer.main import get_command

from gradgate.cli import app
from scripts.markdown import table

EXTENDS = {"plan": "train"}  # a command that takes all the flags of another


class Flag(NamedTuple):
    """An option, or an argument."""

    name: str
    value: str
    meaning: str
    group: str = ""

    @property
    def row(self) -> list[str]:
        usage = f"{self.name} {self.value}".strip()
        return [cell.replace("|", r"\|") for cell in (f"`{usage}`", self.meaning)]


def commands() -> dict[str, Any]:
    return get_command(app).commands


def command_reference() -> str:
    """Write a section for each command. A flag that several share is explained once."""
    flags = {name: list(_flags_of(command)) for name, command in commands().items()}
    for name, other in EXTENDS.items():
        assert set(flags[other]) <= set(flags[name])
        flags[name] = [flag for flag in flags[name] if flag not in flags[other]]
    uses = Counter(flag for some in flags.values() for flag in some)
    shared = sorted(flag for flag in uses if uses[flag] > 1)
    sections = [_section(name, flags[name], shared) for name in flags]
    return "\n".join([*sections, f"### Shared flags\n\n{_table(shared)}"])


def _section(name: str, flags: list[Flag], shared: list[Flag]) -> str:
    summary = commands()[name].help.partition("\n\n")[0]
    sentences = [" ".join(summary.split())]
    if name in EXTENDS:
        sentences.append(f"Takes all the flags of `{EXTENDS[name]}`.")
    if names := ", ".join(f"`{flag.name}`" for flag in flags if flag in shared):
        sentences.append(f"[Shared flags](#shared-flags): {names}.")
    own = [flag for flag in flags if flag not in shared]
    tables = [_table(some, group) for group, some in groupby(own, lambda flag: flag.group)]
    return "\n".join([f"### `gradgate {name}`\n", *sentences, "", *tables])


def _table(flags: Iterable[Flag], group: str = "") -> str:
    return table([group or "Flag", "Meaning"], (flag.row for flag in flags))


def _flags_of(command: Any) -> Iterator[Flag]:
    types = get_type_hints(command.callback.__wrapped__)
    for parameter in command.params:
        meaning, default = parameter.help, parameter.default
        if parameter.param_type_name == "argument":
            yield Flag(parameter.metavar, "", meaning)
            continue
        if parameter.required:
            meaning += " Required."
        elif default is not None and not parameter.is_flag:
            meaning += f" Default: {default}."
        name = parameter.opts[0]
        if parameter.is_flag and default is None:  # neither form is the default
            name = " / ".join([name, *parameter.secondary_opts])
        value = "" if parameter.is_flag else parameter.metavar or _choices(types[parameter.name])
        yield Flag(name, value, meaning, parameter.rich_help_panel or "")


def _choices(annotation: Any) -> str:
    """The values of a flag that has no metavar: those of a Literal, which may be optional."""
    if get_origin(annotation) is Literal:
        return "|".join(get_args(annotation))
    return _choices(get_args(annotation)[0])
