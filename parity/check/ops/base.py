"""What every op tells the check."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import ClassVar

from numpy.random import Generator

from gradgate.oracle.rounding import Rounding
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.errors import GradgateError
from gradgate.parity.check.cases import PLAIN, Case, Problem
from gradgate.parity.check.dtypes import Dtype
from gradgate.parity.check.limits import Limits
from gradgate.parity.samples import document_positions

Axes = tuple[str, ...]
BY_HEAD = "batch", "token", "head", "channel"

HUGE, TINY, ZERO_KEYS = "huge values", "tiny values", "zero keys"

SHORT = 8  # with fewer tokens, awkward values or documents could leave a whole gradient near zero
MOST_NUMBERS = 2**27  # in the oracle's largest array, which is then 1 GiB


@dataclass(frozen=True)
class Op(ABC):
    """Its fields are the user's options."""

    name: ClassVar[str]
    least: ClassVar[dict[str, int]]  # its sizes, each with the least value that tests something
    table: ClassVar[list[tuple[tuple[int, ...], str]]]  # the cases, before any limits
    rounds: ClassVar[bool] = False  # whether the gate lets it round intermediates
    shortest: ClassVar[int] = 1  # a case with fewer tokens gets plain values

    @property
    @abstractmethod
    def signature(self) -> str: ...

    @abstractmethod
    def draw(self, case: Case, rng: Generator, dtype: Dtype) -> Problem:
        """Inputs within the range of `dtype`, not yet rounded to it."""

    @abstractmethod
    def oracle(self, problem: Problem, rounding: Rounding | None = None) -> dict[str, Array]:
        """Outputs, then gradients. `rounding` is given only to an op that `rounds`."""

    @abstractmethod
    def axes(self, tensor: str) -> Axes:
        """What each of the tensor's axes counts."""

    @property
    def options(self) -> dict[str, object]:
        return asdict(self)

    def cases(self, limits: Limits) -> list[Case]:
        """The table, with each size moved to one that is allowed. Smallest first."""
        fitted = (
            self._fit(Case(dict(zip(self.least, sizes, strict=True)), values), limits)
            for sizes, values in self.table
        )
        cases = list({case.name: case for case in fitted}.values())
        for case in cases:
            if self._numbers(case.sizes) > MOST_NUMBERS:
                raise GradgateError(f"The limits make a case too large to check: {case.name}.")
        if self.options.get("documents") and all(case.sizes["T"] < SHORT for case in cases):
            raise GradgateError(f"Documents need limits that allow a T of {SHORT} or more.")
        return sorted(cases, key=lambda case: (case.sizes["T"], math.prod(case.sizes.values())))

    def settle(self, problem: Problem, outputs: Mapping[str, Array], dtype: Dtype) -> Problem:
        """Where the op leaves the kernel a choice, adopts the one that its `outputs` show."""
        return problem

    def _fit(self, case: Case, limits: Limits) -> Case:
        sizes = {size: limits.fit(size, n) for size, n in case.sizes.items()}
        return Case(sizes, case.values if sizes["T"] >= self.shortest else PLAIN)

    def _numbers(self, sizes: Mapping[str, int]) -> int:
        return math.prod(sizes.values())


def draw_positions(rng: Generator, B: int, T: int, documents: bool) -> Array:
    """Documents start on a tile's edge and anywhere; in the first row, one has a single token."""
    if not documents or T < SHORT:
        return document_positions(B, T).astype("int32")
    starts = [{int(rng.integers(1, T // 4)), T - int(rng.integers(1, T // 4))} for _ in range(B)]
    starts[0].add(min(starts[0]) + 1)
    starts[-1].add((T - 1) // 16 * 16 or T // 2)
    return document_positions(B, T, [sorted(row) for row in starts]).astype("int32")


def draw_zeroed(rng: Generator, T: int) -> Array:
    """Which tokens get zero keys: the first, and a third of the middle ones."""
    zeroed = rng.random(T) < 1 / 3
    zeroed[0], zeroed[1], zeroed[-1] = True, False, False
    return zeroed
