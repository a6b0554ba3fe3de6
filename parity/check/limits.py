"""The sizes that a kernel says it takes."""

from bisect import bisect_left
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from gradgate.oracle.spec.errors import GradgateError, check_size

LARGEST = 2**31 - 1


class Limits:
    """The allowed values of each size: those that are `declared`, from the op's `least` up."""

    def __init__(self, least: Mapping[str, int], **declared: Any) -> None:
        self._declared = {kind: _read(kind, given, least) for kind, given in declared.items()}
        self._allowed = {size: self._allow(size, lowest) for size, lowest in least.items()}

    def fit(self, size: str, wanted: int) -> int:
        """Return the first allowed value from `wanted` up, or else the last."""
        allowed = self._allowed[size]
        return allowed[min(bisect_left(allowed, wanted), len(allowed) - 1)]

    def describe(self, sizes: Iterable[str] | None = None) -> list[str]:
        words = {"multiple_of": "a multiple of ", "at_least": "≥ ", "at_most": "≤ ", "one_of": "= "}
        return [
            f"{size} {words[kind]}{' or '.join(map(str, limits[size]))}"
            for size in sizes or self._allowed
            for kind, limits in self._declared.items()
            if size in limits
        ]

    def _allow(self, size: str, least: int) -> Sequence[int]:
        def declared(kind: str, *default: int) -> Sequence[int]:
            return self._declared.get(kind, {}).get(size, default)

        step, low = declared("multiple_of", 1)[0], max(declared("at_least", 1)[0], least)
        allowed: Sequence[int] = range(low + -low % step, declared("at_most", LARGEST)[0] + 1, step)
        if listed := declared("one_of"):
            allowed = [n for n in listed if n in allowed]
        if not allowed:
            limits = " and ".join(self.describe([size]))
            raise GradgateError(f"No {size} from {least} up meets the limits: {limits}.")
        return allowed


def _read(kind: str, given: Any, sizes: Mapping[str, int]) -> dict[str, list[int]]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        raise GradgateError(
            f"{kind} must map sizes to numbers, as {{'T': 16}} does, not {given!r}."
        )
    limits = {}
    for size, value in given.items():
        if size not in sizes:
            raise GradgateError(f"This op has no size {size!r}; it has {', '.join(sizes)}.")
        several = kind == "one_of" and isinstance(value, list | tuple | set | frozenset | range)
        numbers = [_plain(n) for n in (value if several and value else [value])]
        for number in numbers:
            check_size(f"The limit on {size}", number, 1)
        limits[size] = sorted(set(numbers))
    return limits


def _plain(number: Any) -> Any:
    return int(number) if isinstance(number, Integral) and not isinstance(number, bool) else number
