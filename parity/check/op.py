"""What describes an op to the check: its cases, its inputs and its oracle."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
from numpy.random import Generator

from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.errors import GradgateError
from gradgate.parity.check.dtypes import Dtype, is_half, shifted_grids
from gradgate.parity.check.limits import Limits
from gradgate.parity.compare.metric import largest
from gradgate.parity.spec.rounding import Rounding

PLAIN, HUGE, TINY = "", "huge values", "tiny values"

MOST_ELEMENTS = 2**27  # in the oracle's largest array, which is then 1 GiB

# The gate rounds its oracle exactly where its kernels do, so one draw serves. Another kernel's
# errors are independent of the oracle's, and in a small case one draw can be far from typical.
DRAWS = 8

Sizes = list[tuple[int, ...]]
Table = list[tuple[tuple[int, ...], str]]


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
    ranges: dict[str, tuple[float, float]] = field(default_factory=dict)  # that inputs stay in
    copies: dict[str, Array] = field(default_factory=dict)  # of each element, at real sizes
    wide: tuple[str, ...] = ()  # the inputs that are never narrower than float32
    order: tuple[str, ...] = ()  # of the arguments, if it is another

    @property
    def gradients(self) -> list[str]:
        return [f"d{name}" for name in self.inputs]

    @property
    def arguments(self) -> dict[str, Any]:
        both = {**self.inputs, **self.fixed}
        return {name: both[name] for name in self.order or both}

    def mapped(self, change: Callable[[str, Array], Array]) -> "Problem":
        """Change each array among the arguments and the upstream gradients, given its name."""

        def changed(arrays: Mapping[str, Any]) -> dict[str, Any]:
            return {
                k: x if isinstance(x, int) else change(k, np.asarray(x)) for k, x in arrays.items()
            }

        inputs, upstream = changed(self.inputs), changed(self.upstream)
        return replace(self, inputs=inputs, upstream=upstream, fixed=changed(self.fixed))

    def rounded_to(self, dtype: Dtype) -> "Problem":
        """Round every floating-point array to `dtype`, but hold it in float64."""
        return self.mapped(lambda _, x: x.astype(dtype).astype(np.float64) if is_real(x) else x)


class UndefinedError(Exception):
    """The op has no finite result on the inputs that were drawn, so the case is left out."""


@dataclass(frozen=True)
class Op(ABC):
    """An op that can be checked. Its fields are the user's options."""

    @property
    @abstractmethod
    def least(self) -> dict[str, int]:
        """Its sizes, each with the least value that tests something."""

    @property
    @abstractmethod
    def table(self) -> Table:
        """The sizes and the kind of values of each case, before any limits."""

    @property
    @abstractmethod
    def real(self) -> Sizes:
        """Sizes as in real models."""

    @property
    @abstractmethod
    def periods(self) -> dict[str, tuple[str, int]]:
        """The sizes along which it is independent, with their axes and how many slices to draw."""

    @property
    @abstractmethod
    def signature(self) -> str: ...

    @abstractmethod
    def draw(self, case: Case, rng: Generator, dtype: Dtype) -> Problem:
        """Draw inputs within the range of `dtype`, not yet rounded to it."""

    @abstractmethod
    def oracle(self, problem: Problem, rounding: Rounding | None = None) -> dict[str, Array]:
        """Return the outputs, then the gradients, with NaN where a value is not known.

        With a `rounding`, round wherever an honest kernel may, except for the results themselves.
        """

    @abstractmethod
    def axes(self, tensor: str) -> tuple[str, ...]:
        """Return the names of the axes of an argument or a result."""

    @property
    def name(self) -> str:
        return type(self).__module__.rpartition(".")[2]

    @property
    def options(self) -> dict[str, object]:
        return asdict(self)

    @property
    def given(self) -> tuple[str, ...]:
        """The names of what a kernel is given: the arguments and the upstream gradients."""
        arguments, outputs = (re.findall(r"\w+", x) for x in self.signature[2:].split("->"))
        return *arguments, *(f"d{name}" for name in outputs)

    def cases(self, limits: Limits) -> list[Case]:
        """Return the table's cases, smallest first, with each size moved to an allowed one."""
        fitted = (
            self.fit(Case(dict(zip(self.least, sizes, strict=True)), values), limits)
            for sizes, values in self.table
        )
        cases = list({case.name: case for case in fitted}.values())
        for case in cases:
            if self.elements(case.sizes) > MOST_ELEMENTS:
                raise GradgateError(f"The limits make a case too large to check: {case.name}.")
        return sorted(cases, key=lambda c: (c.sizes.get("T", 0), math.prod(c.sizes.values())))

    def fit(self, case: Case, limits: Limits) -> Case:
        """Move each size of a case to an allowed one."""
        return Case({size: limits.fit(size, n) for size, n in case.sizes.items()}, case.values)

    def elements(self, sizes: Mapping[str, int]) -> int:
        """Return the size of the oracle's largest array."""
        return math.prod(sizes.values())

    def period(self, sizes: Mapping[str, int]) -> dict[str, int]:
        """Return the sizes of the part of a large case that is drawn. The rest repeats it."""
        return {**sizes, **{size: min(sizes[size], n) for size, (_, n) in self.periods.items()}}

    def roundings(self, problem: Problem, dtype: Dtype) -> list[Rounding]:
        """Return the roundings from whose errors the bounds are derived."""
        return list(shifted_grids(dtype, DRAWS)) if is_half(dtype) else []

    def other_scale(self, tensor: str, problem: Problem, exact: Mapping[str, Array]) -> float:
        """Return what a result is measured against if not itself, as when it is zero. Else 0."""
        return max(largest(exact[x]) for x in problem.gradients) if tensor in problem.zeros else 0

    def adopt_choices(self, problem: Problem, got: Mapping[str, Array], dtype: Dtype) -> Problem:
        """Tell the oracle what it needs to know of the kernel's results, such as a tie-break."""
        return problem

    def traits(self, sizes: Mapping[str, Array]) -> dict[str, Array]:
        """Return the op's own likely causes of failure, each with the cases that have it."""
        return {}

    def hint(self, failed: Sequence[Case]) -> str:
        """Return a likely mistake, if the failed cases point to one."""
        return ""


def is_real(x: Array) -> bool:
    """Whether an array holds real numbers, not indices."""
    return x.dtype.kind not in "iub"


def summed_in_parts(x: Array, parts: Array | int, rounding: Rounding) -> Array:
    """Round a sum as if it were stored after each of its parts.

    n roundings err √n times as much as one, and the last of them is the stored result's.
    """
    return x + np.sqrt(parts - 1) * (rounding(x) - x)
