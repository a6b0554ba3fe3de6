"""An op as the fuzzer and the generic tests see it: how to make its inputs, and how to call it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import numpy as np

from gradgate.gpu.graph.program import Program
from gradgate.gpu.ops.spans import SPANS, longest_span
from gradgate.gpu.runtimes.base import Runtime
from gradgate.gpu.tensor import FLOAT32, INT32, DType, Tensor
from gradgate.oracle.spec.arrays import Array
from gradgate.oracle.spec.batch import Batch
from gradgate.oracle.spec.config import Precision
from gradgate.parity.compare.metric import Check
from gradgate.parity.spec.differences import Arrays, check_slopes
from gradgate.parity.spec.reference import REFERENCES, expected
from gradgate.parity.spec.strategies import Draw

# Arrays, numbers and flags by name. A model's sizes stand under "config".
Inputs = Mapping[str, Any]


class Uploads:
    """Puts named inputs on the device. An optional one that is absent becomes None."""

    def __init__(self, p: Program, inputs: Inputs) -> None:
        self._p, self._inputs = p, inputs

    def real(self, name: str) -> Any:
        return self._upload(name, self._p.real)

    def float32(self, name: str) -> Any:
        return self._upload(name, FLOAT32)

    def indices(self, name: str, limit: int, least: int = 0) -> Tensor:
        """Checks their range first: the kernels trust indices, and these may come from a file."""
        if not least <= self._inputs[name].min() <= self._inputs[name].max() < limit:
            raise ValueError(f"{name} must lie from {least} to {limit - 1}")
        return self._p.runtime.tensor(self._inputs[name], INT32)

    def positions(self) -> Tensor:
        given = self._inputs["positions"]
        checked = Batch.of(1, np.zeros_like(given), positions=given).positions
        return self._p.runtime.tensor(checked, INT32)

    def span(self) -> int:
        """WKV's span, cut to what this GPU holds: it may have been drawn on another."""
        return min(int(self._inputs.get("span", SPANS[-1])), longest_span(self._p))

    def _upload(self, name: str, dtype: DType) -> Tensor | None:
        return self._p.runtime.tensor(self._inputs[name], dtype) if name in self._inputs else None


class LastRow(np.ndarray[Any, Any]):
    """The last row of an input that grows with the batch. Its other rows are zero."""


class Maker:
    """Makes inputs for B rows of T tokens, with almost nothing on the host however large B is.

    Values lie on a coarse grid, so a sum of their products is exact in any order.
    """

    def __init__(self, B: int, T: int) -> None:
        self.T, self._rng = T, np.random.default_rng(0)
        self.last_tokens = ((B - 1) * T + self._rng.permutation(T)).view(LastRow)

    def fixed(self, *shape: int, low: float = -1, high: float = 1) -> Array:
        """An input that does not grow with the batch."""
        return low + (high - low) / 32 * self._rng.integers(33, size=shape)

    def rows(self, *shape: int, low: float = -1, high: float = 1) -> LastRow:
        """An input that has this shape for each token."""
        return self.fixed(self.T, *shape, low=low, high=high).view(LastRow)


class Far(NamedTuple):
    """The sizes for an op's case of 64-bit offsets.

    The last row ends a little short of a multiple of 2³², so a signed offset that wraps is
    negative, and faults. With so many processors, a persistent kernel's block takes one tile.
    """

    B: int = (2**28 - 2**20) // 15
    T: int = 15
    C: int = 64
    processors: int = 2**26


class OpSubject(ABC):
    """An op under test. Its inputs carry the names of its references' parameters."""

    hopper: Literal["never", "also", "only"] = "never"  # whether it takes Hopper's kernels
    fp8 = False  # it needs a GPU that has FP8, and has no `strict`
    intricate = False  # it has many ways to go wrong, so it is fuzzed three times as often
    far: Far | None = Far()

    # For the finite differences. By default the gradient of `x` is called `dx`.
    op = ""  # the references are `op`_forward and `op`_backward; by default, the file's name
    dout = "dy"  # the input that is the gradient of the forward's first result
    dinput = "out"  # the backward's result that is the gradient of the forward's first input
    addends: tuple[str, ...] = ()  # inputs that the backward only adds to its results

    @abstractmethod
    def strategy(self, draw: Draw) -> Inputs:
        """Random inputs, for the fuzzer."""

    @abstractmethod
    def examples(self, make: Maker, C: int) -> list[Inputs]:
        """Inputs of width C, for the tests of odd widths, unaligned views and 64-bit offsets.

        `positions` is added to each. An array that is given twice becomes one tensor.
        """

    def upgraded(self, x: Inputs) -> Inputs:
        """The inputs of a case that an earlier version may have saved, as `record` takes them."""
        return x

    def far_examples(self, make: Maker, C: int) -> list[Inputs]:
        """The inputs for its case of 64-bit offsets."""
        return self.examples(make, C)

    @abstractmethod
    def record(self, p: Program, up: Uploads, x: Inputs) -> None:
        """Records the forward and the backward pass."""

    def programs(self, runtime: Runtime, precision: Precision, x: Inputs) -> Iterator[Program]:
        """Every program of a trial. Each has run before the next is asked for."""
        p = Program(runtime, precision)
        self.record(p, Uploads(p, x), x)
        yield p

    def differences(self, x: Inputs) -> list[Check]:
        """Checks the backward reference against finite differences of the forward one."""
        op = self.op or type(self).__module__.rpartition(".")[2]
        if f"{op}_backward" not in REFERENCES:
            return []

        def terms(inputs: Arrays) -> Array:
            (_, first), *others = expected(f"{op}_forward", inputs).items()
            weighted = [first * x[self.dout], *(y * x[f"d{n}"] for n, y in others if f"d{n}" in x)]
            return np.concatenate([term.ravel() for term in weighted])

        alone = {name: value for name, value in x.items() if name not in self.addends}
        d = expected(f"{op}_backward", alone | {"accumulate": False})
        names = REFERENCES[f"{op}_forward"].parameters
        gradients = {name: f"d{name}" for name in names if name in x}
        gradients |= {names[0]: self.dinput} if self.dinput in d else {}
        return check_slopes(terms, x, {n: d[dn] for n, dn in gradients.items() if dn in d})
