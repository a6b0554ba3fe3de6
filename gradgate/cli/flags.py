"""Typer's flags, made from the library's declarations of its options."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import typer
from typer.core import TyperCommand

from gradgate.options.base import Option, Options, checked, declaration, flag_of
from gradgate.options.data import Data

_METAVARS = {int: "N", float: "X", str: "TEXT", Path: "PATH", Data: "PATH"}
_CONTEXT = inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)


class GroupedCommand(TyperCommand):
    """A command whose help lists its flags under their groups."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                group = getattr(parameter, "rich_help_panel", None) or "Options"
                groups.setdefault(group, []).append(record)
        for group, records in groups.items():
            with formatter.section(group):
                formatter.write_dl(records)


def with_flags(command: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a command so that Typer can read its signature.

    A parameter that is declared with an `Option` becomes a flag. One whose type is a class of
    `Options` becomes a flag for each field, and gets an instance with those that were typed.
    """
    own = inspect.signature(command).parameters
    classes = {n: p.annotation for n, p in own.items() if _is_options(p.annotation)}
    flat = {"context": _CONTEXT}
    for name, parameter in own.items():
        flat |= {
            p.name: p for p in (classes[name].parameters() if name in classes else [parameter])
        }

    @wraps(command)
    def run(context: typer.Context, **values: Any) -> Any:
        typed = {name: value for name, value in values.items() if _was_typed(context, name)}
        for name, value in typed.items():
            if _is_declared(flat[name]):
                kind, option = declaration(flat[name].annotation)
                if get_origin(kind) is tuple and not option.verbatim:
                    typed[name] = value = ",".join(value)  # of a flag that was repeated
                checked(flag_of(name), flat[name].annotation, value)  # so that errors name the flag
        values["context"] = context
        for name, kind in classes.items():
            values[name] = kind(
                **{p.name: typed[p.name] for p in kind.parameters() if p.name in typed}
            )
        return command(**{name: values[name] for name in own})

    flags = [_as_flag(p).replace(kind=p.KEYWORD_ONLY) for p in flat.values()]
    vars(run)["__signature__"] = inspect.Signature(flags)
    run.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return run


def _is_options(annotation: Any) -> bool:
    return inspect.isclass(annotation) and issubclass(annotation, Options)


def _is_declared(parameter: inspect.Parameter) -> bool:
    return any(isinstance(part, Option) for part in get_args(parameter.annotation))


def _was_typed(context: typer.Context, name: str) -> bool:
    source = context.get_parameter_source(name)
    return source is not None and source.name == "COMMANDLINE"


def _as_flag(parameter: inspect.Parameter) -> inspect.Parameter:
    """Put Typer's annotation in place of an `Option`. A switch gets a --no- form too."""
    if not _is_declared(parameter):
        return parameter
    kind, option = declaration(parameter.annotation)
    spelling = option.flag or flag_of(parameter.name)
    if kind is bool and not option.flag:
        spelling += f"/{flag_of(f'no_{parameter.name}')}"
    flag = typer.Option(
        spelling,
        help=option.help,
        metavar=option.metavar or _METAVARS.get(kind),
        show_default=kind is not bool,
        rich_help_panel=option.group,
    )
    if kind == Data:
        return parameter.replace(annotation=Annotated[list[Path] | None, flag], default=None)
    if get_origin(kind) is tuple:
        return parameter.replace(annotation=Annotated[list[str] | None, flag], default=None)
    return parameter.replace(annotation=Annotated[get_args(parameter.annotation)[0], flag])
