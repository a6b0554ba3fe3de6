"""All that checks an op, in one file that is named like the op's launcher and kernel.

Every file here is found by itself, and may define:

    @reference functions   what each launcher of that name must compute, from the oracle's ops
    AXIS_NAMES             what a report calls the axes of their results; see `gate.locations`
    CASES                  its hard cases, which the gate runs and `make kernels` compiles
    SUBJECTS               its fuzzing strategies, and its examples for the tests of every op
    BUGS                   its planted bugs

swiglu.py is a small one to copy.
"""

import pkgutil
from collections.abc import Iterable
from importlib import import_module
from typing import Any, TypeVar

from gradgate.parity.spec.bug import Bug
from gradgate.parity.spec.case import OpCase
from gradgate.parity.spec.reference import REFERENCES
from gradgate.parity.spec.subject import OpSubject

__all__ = ["AXIS_NAMES", "BUGS", "CASES", "REFERENCES", "SUBJECTS", "by_name"]

Item = TypeVar("Item")


def by_name(items: Iterable[tuple[str, Item]]) -> dict[str, Item]:
    """A dict of the pairs. A name that is used twice is an error, since one would be lost."""
    named: dict[str, Item] = {}
    for name, item in items:
        if named.setdefault(name, item) is not item:
            raise ValueError(f"Two cases, subjects or bugs are called {name!r}.")
    return named


def _declared(name: str) -> list[Any]:
    return [getattr(module, name) for module in _MODULES if hasattr(module, name)]


_MODULES = [import_module(f"{__name__}.{file.name}") for file in pkgutil.iter_modules(__path__)]

CASES: list[OpCase] = [case for cases in _declared("CASES") for case in cases]
SUBJECTS: dict[str, OpSubject] = by_name(x for own in _declared("SUBJECTS") for x in own.items())
BUGS: list[Bug] = [bug for bugs in _declared("BUGS") for bug in bugs]
AXIS_NAMES: dict[str, dict[str, tuple[str, ...]]] = {
    op: getattr(import_module(reference.function.__module__), "AXIS_NAMES", {})
    for op, reference in REFERENCES.items()
}
