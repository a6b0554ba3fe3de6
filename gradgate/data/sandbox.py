"""Jinja as transformers sets it up for chat templates, with limits on time and size."""

import json
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, TemplateSyntaxError, nodes, pass_context
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from gradgate.formats.row import RowError
from oracle.spec.errors import GradgateError

SECONDS = 10  # for one conversation
LONGEST = 2**26  # characters or items in one value


class Template:
    """A chat template, which is a stranger's program. `origin` names it in messages."""

    def __init__(self, text: str, origin: str, variables: Mapping[str, Any]) -> None:
        self._sandbox = _Sandbox()
        self._variables = variables
        try:
            self._compiled = self._sandbox.from_string(_metered(self._sandbox.parse(text)))
        except Exception as error:  # Python's own compiler has limits too
            line = f", line {error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
            raise GradgateError(f"{origin}{line}: not a valid template ({_why(error)}).") from None

    def render(self, variables: Mapping[str, Any]) -> str:
        self._sandbox.deadline = time.monotonic() + SECONDS
        pieces, size = [], 0
        try:
            for piece in self._compiled.generate({**self._variables, **variables}):
                pieces.append(piece)
                _check_size(size := size + len(piece))
            text = "".join(pieces)
            text.encode()
        except Exception as error:  # whatever Python raises for an expression of the template's
            raise RowError(f"the chat template fails on the conversation ({_why(error)})") from None
        return text


class _Generation(Extension):
    """{% generation %} marks replies for transformers. They are found without it."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Sandbox(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def __init__(self) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
        )
        self.deadline = 0.0
        del self.globals["lipsum"]
        self.globals |= {
            "raise_exception": _raise_exception,
            "strftime_now": lambda pattern: datetime.now().strftime(pattern),
            # Functions, since the classes themselves have methods that the sandbox lets through.
            "dict": lambda *args, **kwargs: dict(*args, **kwargs),
            "namespace": _namespace,
        }
        self.filters |= {
            "tojson": _with_small_numbers(_tojson),
            "center": _with_small_numbers(self.filters["center"]),
            "indent": _with_small_numbers(self.filters["indent"]),
            # Taking the context keeps Jinja from evaluating these two while it compiles.
            "_timed": pass_context(lambda _, items: self._timed(items)),
            "_small": pass_context(lambda _, value: _small(value)),
        }

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._check_time()
        for argument in (*args, *kwargs.values()):
            _check_size(argument if isinstance(argument, int) else _size(argument))
        return _small(super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for value, times in ((left, right), (right, left)):
            if isinstance(times, int) and isinstance(value, Sized):
                _check_size(len(value) * times)
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length()
            if (bits * right if operator == "**" else bits + right.bit_length()) > 4096:
                raise SecurityError("it makes too large a number")
        return super().call_binop(context, operator, left, right)

    def _timed(self, items: Iterable[Any]) -> Iterator[Any]:
        for item in items:
            self._check_time()
            yield item

    def _check_time(self) -> None:
        if time.monotonic() > self.deadline:
            raise SecurityError(f"it takes more than {SECONDS} seconds")


def _metered(tree: nodes.Template) -> nodes.Template:
    """Look at the clock in every loop, and at the size of whatever is stored."""

    def through(name: str, value: nodes.Node) -> nodes.Filter:
        return nodes.Filter(value, name, [], [], None, None, lineno=value.lineno)

    for loop in list(tree.find_all(nodes.For)):
        loop.iter = through("_timed", loop.iter)
    for assignment in list(tree.find_all(nodes.Assign)):
        assignment.node = through("_small", assignment.node)
    for block in list(tree.find_all(nodes.AssignBlock)):
        block.filter = nodes.Filter(block.filter, "_small", [], [], None, None)
    _check_public(reference.attr for reference in tree.find_all(nodes.NSRef))
    return tree


def _namespace(*args: Any, **kwargs: Any) -> Namespace:
    attributes = dict(*args, **kwargs)
    _check_public(attributes)
    return Namespace(attributes)


def _check_public(names: Iterable[object]) -> None:
    """Python would call an attribute such as `__html__` from outside the sandbox."""
    if any(str(name).startswith("_") for name in names):
        raise SecurityError("a namespace's attribute begins with an underscore")


def _tojson(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own escapes HTML and sorts the keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _with_small_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    def checked(value: Any, *args: Any, **kwargs: Any) -> Any:
        for argument in (*args, *kwargs.values()):
            _check_size(argument if isinstance(argument, int) else 0)
        return function(value, *args, **kwargs)

    return checked


def _small(value: Any) -> Any:
    _check_size(_size(value))
    return value


def _size(value: object) -> int:
    return len(value) if isinstance(value, str | list | tuple) else 0


def _check_size(size: int) -> None:
    if size > LONGEST:
        raise SecurityError(f"it makes a value of more than {LONGEST:,} characters or items")


def _why(error: Exception) -> str:
    return (str(error) or type(error).__name__)[:300].removesuffix(".")
