"""The reference for plain matrix products."""

from collections.abc import Mapping
from typing import Any

from gradgate.oracle.spec.arrays import Array
from gradgate.parity.references.registry import Axes, Expected, added, reference


def _matmul_axes(arguments: Mapping[str, Any]) -> Axes:
    stack = "K " * (len(arguments["a"].shape) - 2)
    return {
        "a": stack + ("_ S" if arguments["transpose_a"] else "S _"),
        "b": stack + ("S _" if arguments["transpose_b"] else "_ S"),
        "*": stack + "S S",
    }


@reference(_matmul_axes)
def matmul(a: Array, b: Array, transpose_a: bool, transpose_b: bool, add: Array | None) -> Expected:
    return {"out": added(add, (a.mT if transpose_a else a) @ (b.mT if transpose_b else b))}
