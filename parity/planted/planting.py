"""Makes an edit in memory: to a kernel as it is compiled, or to a function that is loaded."""

import ast
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from importlib import import_module
from types import CodeType
from typing import Any

from gradgate.gpu.runtimes import Runtime, open_runtime
from gradgate.gpu.runtimes.emulated import EmulatedRuntime
from gradgate.gpu.sources import Edit

PATIENCE_S = 2  # no block of the gate's cases takes half as long


def check_applies(edit: Edit) -> None:
    """Raises if the edit no longer applies. This imports nothing, so it works without a GPU."""
    if edit.path.suffix == ".py":
        _edited_function(edit)
    else:
        edit.result()


@contextmanager
def planted(edit: Edit | None, backend: str) -> Iterator[Runtime]:
    """Yields a new runtime that has the bug, and removes the bug afterwards."""
    runtime = open_runtime(backend)
    if isinstance(runtime, EmulatedRuntime):
        runtime.patience_s = PATIENCE_S
    if edit is None or edit.path.suffix != ".py":
        runtime.edit = edit
        yield runtime
        return
    # Exchanging the code reaches every name under which the function has been imported.
    code = _edited_function(edit)
    module = import_module("gradgate.gpu." + edit.file.removesuffix(".py").replace("/", "."))
    member = reduce(getattr, code.co_qualname.split("."), module)
    wrapped: Any = getattr(member, "fget", getattr(member, "func", member))
    function = inspect.unwrap(wrapped)
    real, function.__code__ = function.__code__, code
    try:
        yield runtime
    finally:
        function.__code__ = real


def _edited_function(edit: Edit) -> CodeType:
    """The new code of the one function or method whose body the edit changes."""
    text = edit.result()
    before, after = (dict(_bodies(ast.parse(x).body)) for x in (edit.path.read_text("utf-8"), text))
    changed = [name for name in before if before[name] != after.get(name)]
    if len(changed) != 1:
        raise ValueError(f"The edit changes {len(changed)} functions of {edit.file}, not one.")
    code = compile(text, edit.path, "exec")
    for name in changed[0]:
        code = next(c for c in code.co_consts if isinstance(c, CodeType) and c.co_name == name)
    return code


def _bodies(nodes: list[ast.stmt], *path: str) -> Iterator[tuple[tuple[str, ...], list[str]]]:
    for node in nodes:
        if isinstance(node, ast.FunctionDef):
            yield (*path, node.name), [ast.dump(statement) for statement in node.body]
        elif isinstance(node, ast.ClassDef):
            yield from _bodies(node.body, *path, node.name)
