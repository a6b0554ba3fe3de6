"""Jinja as transformers sets it up for chat templates. This runs in sandbox.py's child.

Jinja's sandbox keeps a template from running code. The operating system keeps it from taking too
much time or memory, which one expression can do even while it is compiled.
"""

import json
import pickle
import signal
import sys
from collections.abc import Iterable, Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NamedTuple, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace


class Request(NamedTuple):
    job: bytes  # the template's source and its variables, pickled
    seconds: float
    memory: int  # bytes
    longest: int  # characters of output


class Response(NamedTuple):
    text: bytes = b""  # UTF-8
    problem: str = ""  # why there is no text
    line: int | None = None  # of a syntax error


class _Generation(Extension):
    """Accepts and ignores transformers' {% generation %}, since replies are found without it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"**"})

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        """Refuse a huge power, which grows so slowly that only the time limit would end it."""
        if isinstance(left, int) and isinstance(right, int) and left.bit_length() * right > 4096:
            raise SecurityError("it makes too large a number")
        return super().call_binop(context, operator, left, right)


@lru_cache(8)
def _compiled(source: str) -> Template:
    sandbox = _Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols])
    del sandbox.globals["lipsum"]
    sandbox.globals |= {
        "raise_exception": _raise_exception,
        "strftime_now": lambda pattern: datetime.now().strftime(pattern),
        # Functions, since the classes themselves have methods that the sandbox lets through.
        "dict": lambda *args, **kwargs: dict(*args, **kwargs),
        "namespace": _namespace,
    }
    sandbox.filters["tojson"] = _tojson
    tree = sandbox.parse(source)
    _check_public(reference.attr for reference in tree.find_all(nodes.NSRef))
    return sandbox.from_string(tree)


def _rendered(source: str, variables: Mapping[str, Any] | None, longest: int) -> str:
    """Render at most `longest` characters. Without variables, the template is only compiled."""
    template, pieces, size = _compiled(source), [], 0
    for piece in () if variables is None else template.generate(variables):
        pieces.append(piece)
        if (size := size + len(piece)) > longest:
            raise SecurityError(f"it writes more than {longest:,} characters")
    return "".join(pieces)


def _namespace(*args: Any, **kwargs: Any) -> Namespace:
    attributes = dict(*args, **kwargs)
    _check_public(attributes)
    return Namespace(attributes)


def _check_public(names: Iterable[object]) -> None:
    """Refuse a name such as `__html__`, which Python would call from outside the sandbox."""
    if any(str(name).startswith("_") for name in names):
        raise SecurityError("a namespace's attribute begins with an underscore")


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """transformers' `tojson`. Jinja's own escapes HTML and sorts the keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _limit(seconds: float, memory: int) -> None:
    """Limit this process: SIGPROF ends it after the CPU time, and larger allocations fail."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, seconds)
    if sys.platform == "linux":
        import resource

        _, most = resource.getrlimit(resource.RLIMIT_AS)
        allowed = memory if most == resource.RLIM_INFINITY else min(memory, most)
        resource.setrlimit(resource.RLIMIT_AS, (allowed, most))


def respond(request: Request) -> Response:
    """Render under the request's limits, which stay on this process. Call it only in the child."""
    _limit(request.seconds, request.memory)
    try:
        source, variables = pickle.loads(request.job)
        return Response(_rendered(source, variables, request.longest).encode())
    except MemoryError:
        _compiled.cache_clear()
        return Response(problem=f"it needs more than {request.memory >> 20:,} MiB of memory")
    except Exception as error:  # whatever Python raises for an expression of the template's
        line = error.lineno if isinstance(error, TemplateSyntaxError) else None
        return Response(b"", str(error)[:300].removesuffix(".") or type(error).__name__, line)
