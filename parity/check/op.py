"""What describes an op to the check: its cases, its inputs and its oracle."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, ClassVar

from numpy.random import Generator

from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.errors import GradgateError
from gradgate.parity.check.dtypes import Dtype
from gradgate.parity.check.limits import Limits
from gradgate.parity.spec.rounding import Rounding

PLAIN, HUGE, TINY = "", "huge values", "tiny values"

MOST_ELEMENTS = 2**27  # in the oracle's largest array, which is then 1 GiB


@dataclass(frozen=True)
class Case:
    """The sizes of one call. `values` names what is awkward about its inputs, if anything is."""

    sizes: dict[str, int]
    values: str = PLAIN

    @property
    def name(self) -> str:
        shape = " ".join(f"{size}={n}" for size, n in self.sizes.items())
        return f"{shape}, {self.values}" if self.values else shape


@dataclass(frozen=True)
class Problem:
    """The arrays that are drawn for a case. The kernel is called with `inputs`, then `fixed`."""

    inputs: dict[str, Array]
    upstream: dict[str, Array]  # each output's gradient, by the output's name
    fixed: dict[str, Array | int] = field(default_factory=dict)  # these get no gradient
    zeros: tuple[str, ...] = ()  # the gradients that are zero by structure
    by_row: bool = True  # false where small rows are ill-conditioned
    small: dict[str, Array] = field(default_factory=dict)  # masks of elements that others dwarf
    oracle_only: dict[str, Any] = field(default_factory=dict)

    @property
    def gradients(self) -> list[str]:
        return [f"d{name}" for name in self.inputs]


@dataclass(frozen=True)
class Op(ABC):
    """An op that can be checked. Its fields are the user's options."""

    least: ClassVar[dict[str, int]]  # its sizes, each with the least value that tests something
    table: ClassVar[list[tuple[tuple[int, ...], str]]]  # the cases, before any limits
    rounds: ClassVar[bool] = False  # whether the gate lets it round intermediates

    @property
    @abstractmethod
    def signature(self) -> str: ...

    @abstractmethod
    def draw(self, case: Case, rng: Generator, dtype: Dtype) -> Problem:
        """Draw inputs within the range of `dtype`, not yet rounded to it."""

    @abstractmethod
    def oracle(self, problem: Problem, rounding: Rounding | None = None) -> dict[str, Array]:
        """Return the outputs, then the gradients. Only an op that `rounds` gets a `rounding`."""

    @abstractmethod
    def axes(self, tensor: str) -> tuple[str, ...]:
        """Return the names of a tensor's axes."""

    @property
    def name(self) -> str:
        return type(self).__module__.rpartition(".")[2]

    @property
    def options(self) -> dict[str, object]:
        return asdict(self)

    def cases(self, limits: Limits) -> list[Case]:
        """Return the table's cases, smallest first, with each size moved to an allowed one."""
        fitted = (
            self._fit(Case(dict(zip(self.least, sizes, strict=True)), values), limits)
            for sizes, values in self.table
        )
        cases = list({case.name: case for case in fitted}.values())
        for case in cases:
            if self._elements(case.sizes) > MOST_ELEMENTS:
                raise GradgateError(f"The limits make a case too large to check: {case.name}.")
        return sorted(cases, key=lambda case: (case.sizes["T"], math.prod(case.sizes.values())))

    def adopt_choices(self, problem: Problem, got: Mapping[str, Array], dtype: Dtype) -> Problem:
        """Where the op leaves the kernel a choice, give the oracle the one that `got` shows."""
        return problem

    def traits(self, sizes: Mapping[str, Array]) -> dict[str, Array]:
        """Return the op's own likely causes of failure, each with the cases that have it."""
        return {}

    def hint(self, failed: Sequence[Case]) -> str:
        """Return a likely mistake, if the failed cases point to one."""
        return ""

    def _fit(self, case: Case, limits: Limits) -> Case:
        return Case({size: limits.fit(size, n) for size, n in case.sizes.items()}, case.values)

    def _elements(self, sizes: Mapping[str, int]) -> int:
        return math.prod(sizes.values())
